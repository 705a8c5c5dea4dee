"""The rows of a source, local or on the hub: in order, or mixed with others."""

import atexit
import gc
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from eagle3pipe.data.readers.files import count_first_rows, numbered, read_file, table_records
from eagle3pipe.data.readers.locations import DATA_PATH, Location, choose_split, locate
from eagle3pipe.data.rows import Row
from eagle3pipe.settings.data import Source
from eagle3pipe.system.errors import one_line
from eagle3pipe.system.hub import HubTrouble, hub_errors

log = logging.getLogger(__name__)

_TEST_SPLIT = re.compile(r"(?<![a-z])(test|validation|valid|val|eval|dev)(?![a-z])", re.IGNORECASE)
_ESTIMATE_BYTES = 2**22
_OPEN_FILES = 64


def read_source(source: Source, location: Location | None, setting: str) -> Iterator[Row]:
    """Yield its rows, in bounded memory: from that `location`, or else as they are now.

    `setting` names the source, and decides its default split.
    """
    location = location or locate(source, setting)
    if location.kind == "repository":
        yield from numbered(str(source.path), _stream(source, location.commit, setting))
    elif location.kind == "files":
        if setting == DATA_PATH:
            _warn_of_test_files([Path(location.names.get(file, file)) for file in location.files], source)
        yield from _read_files(location.files, location, source)
    elif location.files:
        records = chain.from_iterable(map(table_records, location.files))
        yield from numbered(str(location.files[0].parent), records)


def read_in_turns(source: Source, location: Location, setting: str) -> Iterator[Row]:
    """Return a row of each file in turn, so that the first rows of a folder come from all of its files."""
    if location.kind != "files":
        return read_source(source, location, setting)
    groups = (location.files[start::_OPEN_FILES] for start in range(_OPEN_FILES))
    streams = [_read_files(group, location, source) for group in groups]
    return (row for _, row in interleave(streams))


def _read_files(paths: list[Path], location: Location, source: Source) -> Iterator[Row]:
    return (row for path in paths for row, _ in read_file(path, source, location.names.get(path)))


def _warn_of_test_files(files: list[Path], source: Source) -> None:
    """A downloaded dataset's folder holds its test split too."""
    common = Path(os.path.commonpath([path.absolute() for path in files]))
    tests = [path for path in files if _TEST_SPLIT.search(str(path.absolute().relative_to(common)))]
    if 0 < len(tests) < len(files):
        log.warning(
            f"All files of data.path={source.path} are trained on, also {tests[0]}. To leave it out, "
            "set data.split=train for a folder, or give a narrower glob."
        )


def estimate_rows(source: Source, setting: str, location: Location | None = None) -> int | None:
    """Return its number of rows: from a dataset's card, or else scaled up from the first megabytes."""
    location = location or locate(source, setting)
    if location.kind == "repository":
        dataset = _open_split(source, None, setting)
        split = (dataset.info.splits or {}).get(str(dataset.split))
        return split.num_examples if split and split.num_examples else None
    rows = bytes_read = 0
    for path in location.files:
        count, size = count_first_rows(path, source, _ESTIMATE_BYTES)
        rows += count
        bytes_read += size
        if bytes_read > _ESTIMATE_BYTES:
            break
    return round(rows * sum(path.stat().st_size for path in location.files) / max(bytes_read, 1))


def _open_split(source: Source, commit: str | None, setting: str) -> Any:
    import datasets

    section = setting.partition(".")[0]
    with hub_errors(
        f"{setting}={source.path} does not load as a dataset",
        f"Check the name, {section}.config and the network, and run `hf auth login` if it is gated.",
    ):
        path = str(Path(str(source.path)).expanduser())
        splits = datasets.load_dataset(path, source.config, revision=commit, streaming=True)
    return splits[choose_split([str(name) for name in splits], source, setting)]


def _stream(source: Source, commit: str | None, setting: str) -> Iterator[dict[str, Any]]:
    dataset = _open_split(source, commit, setting)
    atexit.unregister(_let_arrow_settle)
    atexit.register(_let_arrow_settle)
    try:
        yield from dataset
    except Exception as error:  # mostly the network, so worth another attempt
        cause = one_line(error) or type(error).__name__
        raise HubTrouble(f"Reading {setting}={source.path} broke off ({cause}).") from error


def _let_arrow_settle() -> None:
    """Arrow's threads read on after a stream is left, and abort the process if Python is gone by then."""
    gc.collect()
    time.sleep(2)


def interleave(streams: list[Iterator[Row]], weights: Sequence[float] = ()) -> Iterator[tuple[int, Row]]:
    """Yield rows with the index of their stream. Every prefix is in proportion, until a stream runs out."""
    weights = weights or [1] * len(streams)
    taken = dict.fromkeys(range(len(streams)), 0)
    while taken:
        index = min(taken, key=lambda index: (taken[index] + 0.5) / weights[index])
        row = next(streams[index], None)
        if row is None:
            del taken[index]
        else:
            taken[index] += 1
            yield index, row
