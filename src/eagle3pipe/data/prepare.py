"""The prepare stage: rows to a SampleSet with its held-out split, and the prompts to evaluate on."""

import filecmp
import json
import logging
import math
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from eagle3pipe.data.chat.encoding import Chat, load_chat
from eagle3pipe.data.convert import data_converter, first_prompt, prompt_converter
from eagle3pipe.data.inputs import pinned_commit, prompt_source
from eagle3pipe.data.readers.locations import DATA_PATH, EVALUATE_PATH, GENERAL_PATH
from eagle3pipe.data.readers.sources import estimate_rows, interleave, read_in_turns, read_source, shuffled
from eagle3pipe.data.sessions import row_results
from eagle3pipe.data.tally import RowResult, Tally, describe, list_reasons, rejection_fix, warn_of_losses
from eagle3pipe.samples import Sample, Tokens, supervised_spans
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import REJECTED, SampleSet, SampleWriter, pack, prompt_digest, unpack
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import atomic
from eagle3pipe.system.progress import Progress, track
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)


class _HoldOut:
    """Decides each prompt's side when it is first seen, so that later rows change nothing.

    The first prompt trains and the second is held out, which gives the smallest sets both sides.
    The others go by their digest until `data.max_held_out` samples are held out.
    """

    def __init__(self, data: DataSettings) -> None:
        self._data = data
        self._first: str | None = None
        self.prompts: set[str] = set()  # that are held out

    def decide(self, prompt: str, held_so_far: int) -> bool:
        self._first = self._first or prompt
        drawn = int(prompt, 16) < self._data.held_out * 2**64 and held_so_far < self._data.max_held_out
        if prompt != self._first and (drawn or not self.prompts):
            self.prompts.add(prompt)
        return prompt in self.prompts


@dataclass
class _Collector:
    """Gives a writer the samples of rows, up to a limit, and counts what became of each row."""

    writer: SampleWriter
    max_samples: int | None
    tally: Tally
    listing: TextIO  # of the rejected rows
    progress: Progress

    def lacking(self) -> float:
        return (self.max_samples or math.inf) - self.writer.counts["samples"]

    def collect(self, results: Generator[RowResult, None, None], hold_out: _HoldOut | None) -> None:
        """Without a `hold_out` to decide, all samples are held out."""
        counts = self.writer.counts
        with closing(results):
            for result in results:
                self.tally.add(result)
                if result.rejection:
                    why = {"reason": result.rejection.reason, "detail": result.rejection.detail}
                    self.listing.write(json.dumps({"file": result.file, "line": result.line} | why) + "\n")
                for packed in result.samples:
                    if self.lacking():
                        held_out = hold_out is None or hold_out.decide(result.split_key, counts["held_out"])
                        self.writer.add(packed, result.file, result.line, held_out)
                if not self.lacking() or self.tally.limit.is_reached:
                    break
                if self.tally.limit.rows % 256 == 0:
                    self.progress.update(counts["samples"])


@contextmanager
def _new_set(
    folder: Path, label: str, name: str | None, max_samples: int | None, data: DataSettings, chat: Chat
) -> Iterator[_Collector]:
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
            yield _Collector(writer, max_samples, tally, listing, progress)
        progress.update(writer.counts["samples"], total=writer.counts["samples"])
        if name is not None and (not writer.counts["samples"] or tally.limit.is_reached):
            raise tally.refusal(name, _show_rejected(temporary / REJECTED, folder))
        facts = {"stop_token_ids": chat.stop_token_ids, "tokenizer_probe": chat.probe}
        writer.finish({"summary": tally.summary(writer.counts), "first_rejections": tally.first, **facts})


def prepare_samples(
    data: DataSettings,
    model: ModelSettings,
    target: Target,
    folder: Path,
    confirm: Callable[[], None] = lambda: None,
) -> SampleSet:
    """Write the training and held-out samples to `folder`, which is `samples/<fingerprint>`.

    `confirm` is called once all rows are read, and may raise to discard the result.
    """
    run_dir = folder.parents[1]
    chat = load_chat(model, target)
    weights = [entry.weight for entry in data.mix]
    if data.max_samples is None and len(set(weights)) > 1:
        log.warning("Without data.max_samples every row of data.mix is used, whatever its weight.")
    streams = []
    for index, source in enumerate(data.sources):
        stream = read_source(source, pinned_commit(source, run_dir, DATA_PATH), DATA_PATH)
        if data.shuffle and data.max_samples is not None:
            label = f"shuffle source {index}" if data.mix else "shuffle"
            stream = shuffled(stream, data.max_samples, run_dir, label)
        streams.append(stream)
    rows = interleave(streams, weights)
    hold_out = _HoldOut(data)
    with _new_set(folder, "prepare", _name(data), data.max_samples, data, chat) as collector:
        results = row_results(data_converter(data, chat), rows, run_dir, collector.lacking, data.max_rejected)
        collector.collect(results, hold_out)
        _add_general(collector.writer, hold_out, data, chat, run_dir)
        confirm()
    samples = SampleSet(folder)
    check_rejections(samples, data)
    log.info("Prepared %s.", describe(samples))
    warn_of_losses(samples, _name(data))
    return samples


def _add_general(
    writer: SampleWriter, hold_out: _HoldOut, data: DataSettings, chat: Chat, run_dir: Path
) -> None:
    """Add general prompts to the user's samples, so that a fine-tuned draft forgets less.

    They come after those and on top of them. So the user's samples, the held-out ones among them, are the
    same with any share, and their answers and shards are used again.
    """
    source = data.general
    counts = writer.counts
    before = dict(counts)
    wanted = data.general_samples(counts["samples"] - counts["held_out"])
    if source is None or not wanted:
        return

    def lacking() -> int:
        return before["samples"] + wanted - counts["samples"]

    stream = read_source(source, pinned_commit(source, run_dir, GENERAL_PATH), GENERAL_PATH)
    rows = interleave([shuffled(stream, wanted, run_dir, "shuffle general")])
    results = row_results(prompt_converter(source, data, chat), rows, run_dir, lacking, 1, "read general")
    first_rejection = ""
    is_usable = False
    with closing(results):
        for result in results:
            if result.rejection and not first_rejection:
                first_rejection = f" {result.file}:{result.line}: {result.rejection.detail}."
            for packed in result.samples:  # a prompt to be answered is one sample
                is_usable = True
                if packed.prompt not in hold_out.prompts:
                    writer.add(packed, result.file, result.line, False)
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


def prepare_evaluation(
    evaluate: EvaluateSettings,
    data: DataSettings,
    model: ModelSettings,
    target: Target,
    samples: SampleSet | None,
    folder: Path,
    confirm: Callable[[], None] = lambda: None,
) -> SampleSet:
    """Write the prompts to evaluate on: those of `evaluate.path`, else the held-out `samples`."""
    run_dir = folder.parents[1]
    chat = load_chat(model, target)
    if evaluate.path is None:
        assert samples is not None
        with _new_set(folder, "prompts", None, evaluate.max_samples, data, chat) as collector:
            collector.collect(_held_out_prompts(samples), None)
            confirm()
        return SampleSet(folder)
    name = f"{EVALUATE_PATH}={evaluate.path}"
    source = prompt_source(evaluate, data)
    converter = prompt_converter(source, data, chat)
    rows = interleave([read_in_turns(source, pinned_commit(source, run_dir, EVALUATE_PATH), EVALUATE_PATH)])
    with _new_set(folder, "prompts", name, evaluate.max_samples, data, chat) as collector:
        results = row_results(converter, rows, run_dir, collector.lacking, data.max_rejected, "read prompts")
        collector.collect(results, None)
        confirm()
    prompts = SampleSet(folder)
    if prompts.summary["rejected"]:
        log.warning("%s gave %s; see %s.", name, describe(prompts), prompts.rejected_path)
    warn_of_losses(prompts, name)
    trained = sum(samples.trains_on(prompt.input_ids) for prompt in prompts) if samples else 0
    if trained:
        log.warning(
            f"The training samples also hold {trained} of the {counted(len(prompts), 'prompt')} of {name}, "
            "so the acceptance length will be too high. Evaluate on other prompts."
        )
    return prompts


def _held_out_prompts(samples: SampleSet) -> Generator[RowResult, None, None]:
    """Yield a prompt from each held-out sample.

    A logged session gives one of its requests at random, since the first ones would all be short.
    """
    labels = samples.labels()
    served = samples.served()
    for sample in map(samples.get, samples.ids(held_out=True)):
        ids = sample.input_ids
        if sample.id in served:
            spans = supervised_spans(sample.loss_mask)
            ids = ids[: spans[int(sample.id, 16) % len(spans)][0]]
        elif not sample.generate:
            ids = first_prompt(Tokens(ids, sample.loss_mask))
        packed = pack(ids, None, prompt_digest(ids), sample.conversation)
        yield RowResult(sample.source, sample.row, [replace(packed, label=labels.get(sample.id))])


@dataclass(frozen=True)
class Preview:
    rows: int  # that were read
    samples: list[Sample]  # none is held out
    tally: Tally
    mean_prompt_tokens: float  # unsupervised ones; with `generate`, those of the first prompt
    mean_supervised_tokens: float  # 0 with `generate`
    estimated_rows: int | None  # in the whole source, whatever data.max_samples says


def preview(
    data: DataSettings, model: ModelSettings, target: Target, rows: int, prompts: Source | None = None
) -> Preview:
    """Return what the first rows give: of the data, or else of these evaluation `prompts`. Writes nothing."""
    chat = load_chat(model, target)
    converter = prompt_converter(prompts, data, chat) if prompts else data_converter(data, chat)
    setting = EVALUATE_PATH if prompts else DATA_PATH
    sources = [options.source for options in converter.options]
    weights = [] if prompts else [entry.weight for entry in data.mix]
    first = islice(interleave([read_source(source, None, setting) for source in sources], weights), rows)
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
    estimates = [estimate_rows(source, setting) for source in sources]
    total = None if None in estimates else sum(filter(None, estimates))
    count = max(len(samples), 1)
    return Preview(tally.limit.rows, samples, tally, unsupervised / count, supervised / count, total)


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
