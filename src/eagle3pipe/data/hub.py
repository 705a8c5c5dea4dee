"""Hub datasets, and local copies of their repositories, streamed by the `datasets` library."""

import atexit
import gc
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle3pipe.data.locations import choose_split
from eagle3pipe.settings.data import Source
from eagle3pipe.system.errors import one_line
from eagle3pipe.system.hub import HubTrouble, hub_errors


def latest_commit(name: str, setting: str) -> str:
    import huggingface_hub

    with hub_errors(
        f"{setting}={name} is not a local file or folder, and the hub did not give it",
        f"Check the name and the network, run `hf auth login` if it is gated, or set {setting} to a file.",
    ):
        return str(huggingface_hub.dataset_info(name, timeout=20).sha)


def _open(source: Source, commit: str | None, setting: str) -> Any:
    import datasets

    section = setting.partition(".")[0]
    with hub_errors(
        f"{setting}={source.path} does not load as a dataset",
        f"Check the name, {section}.config and the network, and run `hf auth login` if it is gated.",
    ):
        path = str(Path(str(source.path)).expanduser())
        splits = datasets.load_dataset(path, source.config, revision=commit, streaming=True)
    return splits[choose_split([str(name) for name in splits], source, setting)]


def _let_arrow_settle() -> None:
    """Arrow's threads read on after a stream is left, and abort the process if Python is gone by then."""
    gc.collect()
    time.sleep(2)


def stream_rows(source: Source, commit: str | None, setting: str) -> Iterator[dict[str, Any]]:
    dataset = _open(source, commit, setting)
    atexit.unregister(_let_arrow_settle)
    atexit.register(_let_arrow_settle)
    try:
        yield from dataset
    except Exception as error:  # mostly the network, so worth another attempt
        cause = one_line(error) or type(error).__name__
        raise HubTrouble(f"Reading {setting}={source.path} broke off ({cause}).") from error


def count_rows(source: Source, setting: str) -> int | None:
    """As the dataset's card states it."""
    dataset = _open(source, None, setting)
    split = (dataset.info.splits or {}).get(str(dataset.split))
    return (split.num_examples or None) if split else None
