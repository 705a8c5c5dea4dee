"""The prepare stage: rows to a SampleSet with its held-out split."""

import filecmp
import json
import logging
import math
import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from eagle3pipe.data.chat.encoding import Chat, load_chat
from eagle3pipe.data.convert import Converter, data_converter, prompt_converter
from eagle3pipe.data.draw import drawn_by_session, shuffled
from eagle3pipe.data.readers.files import BUNDLED_NAME
from eagle3pipe.data.readers.locations import (
    DATA_PATH,
    EVALUATE_PATH,
    GENERAL_PATH,
    Location,
    locate,
)
from eagle3pipe.data.readers.sources import estimate_rows, interleave, read_source
from eagle3pipe.data.rows import Row
from eagle3pipe.data.sessions import row_results
from eagle3pipe.data.sides import KEYS
from eagle3pipe.data.snapshot import NamedSource, Snapshot
from eagle3pipe.data.tally import RowResult, Tally, describe, list_reasons, rejection_fix, warn_of_losses
from eagle3pipe.samples import Sample
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import REJECTED, Packed, SampleSet, SampleWriter, unpack
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import atomic
from eagle3pipe.system.progress import Progress, track
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)


class _HoldOut:
    """A session is held out if its key is low enough, unless `most` samples are held out already."""

    def __init__(self, share: float, most: float) -> None:
        self._below = share * KEYS
        self._most = most
        self._sessions: set[int] = set()

    def decide(self, session: int, held_so_far: int) -> bool:
        if session < self._below and held_so_far < self._most:
            self._sessions.add(session)
        return session in self._sessions


@dataclass
class Collector:
    """Gives a writer the samples of rows, up to a limit, and counts what became of each row."""

    writer: SampleWriter
    max_samples: int | None
    tally: Tally
    listing: TextIO  # of the rejected rows
    progress: Progress
    snapshot: Snapshot
    local_sources: list[dict[str, Any]] = field(default_factory=list)  # as in SampleSet
    lasting_files: set[str] = field(default_factory=lambda: {BUNDLED_NAME})  # and datasets on the hub

    def locate(self, source: Source, setting: str) -> Location:
        """Return where to read a source, and note it for `clean`."""
        location = self.snapshot.take(source, setting)
        if not location.files:
            self.lasting_files.add(str(source.path))
        elif source.path:
            absolute = source.model_dump() | {"path": _absolute(source.path)}
            digest = self.snapshot.digest(source, setting)
            mounts = [str(folder) for folder in _folders_of(location) if folder.is_mount()]
            entry = {"setting": setting, "source": absolute, "digest": digest, "mounts": mounts}
            self.local_sources.append(entry)
        return location

    def lacking(self) -> float:
        return (self.max_samples or math.inf) - self.writer.counts["samples"]

    def add(self, packed: Packed, result: RowResult, held_out: bool) -> None:
        origin = result.origin
        if origin and result.file in self.lasting_files:
            origin = replace(origin, row_digest=None)
        self.writer.add(packed, result.file, result.line, held_out, origin)

    def collect(self, results: Generator[RowResult, None, None], hold_out: _HoldOut | None = None) -> None:
        """Without a `hold_out` to decide, all samples are held out."""
        counts = self.writer.counts
        with closing(results):
            for result in results:
                self.tally.add(result)
                if result.rejection:
                    why = {"reason": result.rejection.reason, "detail": result.rejection.detail}
                    self.listing.write(json.dumps({"file": result.file, "line": result.line} | why) + "\n")
                for packed in result.samples:
                    if self.lacking() and result.origin:
                        held_out = not hold_out or hold_out.decide(result.origin.session, counts["held_out"])
                        self.add(packed, result, held_out)
                if not self.lacking() or self.tally.limit.is_reached:
                    break
                if self.tally.limit.rows % 256 == 0:
                    self.progress.update(counts["samples"])


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _folders_of(location: Location) -> list[Path]:
    """Return the folders that hold its original files, at any depth."""
    files = location.names.values() or location.files
    return sorted({folder for file in files for folder in Path(file).absolute().parents})


def follow_sources(samples: SampleSet, sources: list[NamedSource], snapshot: Snapshot) -> None:
    """Note where a set's files are now. `clean` would take files that were moved for deleted."""
    paths = {}
    for source, setting in sources:
        with suppress(Refusal):
            if source.path and locate(source, setting).files:
                paths[setting, snapshot.digest(source, setting)] = _absolute(source.path)
    for entry in samples.local_sources or []:
        path = paths.get((entry["setting"], entry["digest"]))
        if path and path != entry["source"]["path"]:
            entry["source"]["path"] = path
            entry["mounts"] = []
            samples.update_facts(local_sources=samples.local_sources)


@contextmanager
def new_set(
    folder: Path, label: str, name: str | None, max_samples: int | None, data: DataSettings, chat: Chat
) -> Iterator[Collector]:
    """Write what the block collects to `folder`, under a progress bar called `label`.

    `name` is the setting that the rows come from; without one, an empty set is no error.
    """
    tally = Tally(data.max_rejected)
    with (
        atomic(folder) as temporary,
        closing(SampleWriter(temporary)) as writer,
        track(label, max_samples, "samples") as progress,
    ):
        with (temporary / REJECTED).open("w") as listing:
            collector = Collector(writer, max_samples, tally, listing, progress, Snapshot(folder.parents[1]))
            yield collector
        progress.update(writer.counts["samples"], total=writer.counts["samples"])
        if name is not None and (not tally.has_samples or tally.limit.is_reached):
            raise tally.refusal(name, _show_rejected(temporary / REJECTED, folder))
        facts = {
            "summary": tally.summary(writer.counts),
            "first_rejections": tally.first,
            "stop_token_ids": chat.stop_token_ids,
            "tokenizer_probe": chat.probe,
            "local_sources": collector.local_sources,
        }
        writer.finish(facts)


def prepare_samples(data: DataSettings, model: ModelSettings, target: Target, folder: Path) -> SampleSet:
    """Write the training and held-out samples to `folder`, which is `samples/<fingerprint>`."""
    run_dir = folder.parents[1]
    chat = load_chat(model, target)
    converter = data_converter(data, chat)
    weights = [entry.weight for entry in data.mix]
    if data.max_samples is None and len(set(weights)) > 1:
        log.warning("Without data.max_samples every row of data.mix is used, whatever its weight.")
    with new_set(folder, "prepare", _name(data), data.max_samples, data, chat) as collector:
        locations = [collector.locate(source, DATA_PATH) for source in data.sources]
        streams = [
            _rows_of(data, index, location, converter, run_dir) for index, location in enumerate(locations)
        ]
        rows = interleave(streams, weights)
        results = row_results(converter, rows, run_dir, collector.lacking, data.max_rejected)
        is_local = any(location.files for location in locations)
        collector.collect(results, _HoldOut(data.held_out, data.most_held_out(is_local)))
        collector.writer.fill_both_sides()
        _add_general(collector, data, chat, run_dir)
    samples = SampleSet(folder)
    check_rejections(samples, data)
    log.info("Prepared %s.", describe(samples))
    warn_of_losses(samples, _name(data))
    return samples


def _rows_of(
    data: DataSettings, index: int, location: Location, converter: Converter, scratch: Path
) -> Iterator[Row]:
    """Return the rows of one source, in the order in which they are to be taken."""
    rows = read_source(data.sources[index], location, DATA_PATH)
    may_grow = bool(location.names)
    shuffle = may_grow if data.shuffle is None else data.shuffle
    if data.max_samples is None or not shuffle:
        return rows
    label = f"shuffle source {index}" if data.mix else "shuffle"
    if may_grow:
        return drawn_by_session(rows, converter, index, data.max_samples, scratch, label)
    return shuffled(rows, data.max_samples, scratch, label)


def _add_general(collector: Collector, data: DataSettings, chat: Chat, run_dir: Path) -> None:
    """Add general prompts to the user's samples, so that a fine-tuned draft forgets less.

    They come after those and on top of them. So the user's samples, the held-out ones among them, are the
    same with any share, and their answers and shards are used again.
    """
    source = data.general
    counts = collector.writer.counts
    before = dict(counts)
    wanted = data.general_samples(counts["samples"] - counts["held_out"])
    if source is None or not wanted:
        return

    def lacking() -> int:
        return before["samples"] + wanted - counts["samples"]

    stream = read_source(source, collector.locate(source, GENERAL_PATH), GENERAL_PATH)
    rows = interleave([shuffled(stream, wanted, run_dir, "shuffle general")])
    results = row_results(prompt_converter(source, data, chat), rows, run_dir, lacking, 1, "read general")
    held_out = collector.writer.held_out_openings()
    first_rejection = ""
    is_usable = False
    with closing(results):
        for result in results:
            if result.rejection and not first_rejection:
                first_rejection = f" {result.file}:{result.line}: {result.rejection.detail}."
            for packed in result.samples:  # a prompt to be answered is one sample
                is_usable = True
                if result.origin and result.origin.opening not in held_out:
                    collector.add(packed, result, held_out=False)
            if not lacking():
                break
    name = f"{GENERAL_PATH}={source.path}" if source.path else "The bundled set"
    if not is_usable:
        raise Refusal(
            f"{name} gives no general prompt.{first_rejection}",
            f"Set {GENERAL_PATH} to other prompts, or data.general_share=0 to train without any.",
        )
    counts["general"] = counts["samples"] - before["samples"]
    counts["duplicates"] = before["duplicates"]
    if lacking():
        log.warning(
            f"{name} gives only {counts['general']} of the {counted(wanted, 'general prompt')} that "
            f"data.general_share={data.general_share:g} asks for. For more, set {GENERAL_PATH} to a larger "
            "dataset."
        )


@dataclass(frozen=True)
class Preview:
    rows: int  # that were read
    samples: list[Sample]  # none is held out
    tally: Tally
    mean_prompt_tokens: float  # unsupervised ones; with `generate`, those of the first prompt
    mean_supervised_tokens: float  # 0 with `generate`
    estimated_rows: int | None  # in the whole source, whatever data.max_samples says
    is_local: bool


def preview(
    data: DataSettings,
    model: ModelSettings,
    target: Target,
    run_dir: Path,
    rows: int,
    prompts: Source | None = None,
) -> Preview:
    """Return what the first rows give: of the data, or else of these evaluation `prompts`. Writes nothing."""
    chat = load_chat(model, target)
    converter = prompt_converter(prompts, data, chat) if prompts else data_converter(data, chat)
    setting = EVALUATE_PATH if prompts else DATA_PATH
    sources = [options.source for options in converter.options]
    weights = [] if prompts else [entry.weight for entry in data.mix]
    located = [(source, Snapshot(run_dir).locate(source, setting)) for source in sources]
    streams = [read_source(source, location, setting) for source, location in located]
    first = islice(interleave(streams, weights), rows)
    max_samples = None if prompts else data.max_samples
    tally = Tally(data.max_rejected)
    found: dict[str, Sample] = {}

    def lacking() -> float:
        return (max_samples or math.inf) - len(found)

    with closing(row_results(converter, first, None, lacking, data.max_rejected, "preview")) as results:
        for result in results:
            tally.add(result)
            for packed in result.samples:
                if lacking() and packed.id not in found:
                    found[packed.id] = unpack(packed, result.file, result.line, held_out=False)
            if not lacking() or tally.limit.is_reached:
                break
    samples = list(found.values())
    supervised = sum(sum(sample.loss_mask) for sample in samples)
    unsupervised = sum(len(sample.input_ids) for sample in samples) - supervised
    estimates = [estimate_rows(source, setting, location) for source, location in located]
    total = None if None in estimates else sum(filter(None, estimates))
    count = max(len(samples), 1)
    is_local = any(location.files for _, location in located)
    return Preview(
        tally.limit.rows, samples, tally, unsupervised / count, supervised / count, total, is_local
    )


def check_rejections(samples: SampleSet, data: DataSettings) -> None:
    """Show these samples' rejected rows in the run folder, and refuse if they are too many. Cheap."""
    shown = _show_rejected(samples.rejected_path, samples.folder)
    rows = samples.summary["rows"]
    reasons = samples.summary["rejected"]
    rejected = sum(reasons.values())
    if rejected / rows > data.max_rejected:
        raise Refusal(
            f"{rejected} of {rows} rows ({rejected / rows:.1%}) of {_name(data)} "
            f"{'was' if rejected == 1 else 'were'} rejected, more than data.max_rejected={data.max_rejected}:"
            f"{list_reasons(reasons, samples.first_rejections)}\nAll are listed in {shown}.",
            rejection_fix(reasons, samples.summary.get("fitting", []), any_sample=True),
        )


def _show_rejected(listing: Path, folder: Path) -> Path:
    shown = folder.parents[1] / REJECTED
    if not shown.exists() or not filecmp.cmp(listing, shown, shallow=False):
        with atomic(shown) as temporary:
            shutil.copyfile(listing, temporary)
    return shown


def _name(data: DataSettings) -> str:
    if data.mix:
        return "data.mix"
    return f"data.path={data.path}" if data.path else "the bundled prompts"
