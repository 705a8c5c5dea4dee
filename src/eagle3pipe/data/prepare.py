"""The prepare stage: rows to a SampleSet with its held-out split, and the prompts to evaluate on."""

import filecmp
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from eagle3pipe.data.chat import Chat, load_chat
from eagle3pipe.data.convert import Converted, Converter, convert_rows, first_prompt
from eagle3pipe.data.general import add_general
from eagle3pipe.data.inputs import pinned_commit, prompt_source
from eagle3pipe.data.rows import BadRow, Row
from eagle3pipe.data.shapes import Reading
from eagle3pipe.data.shuffle import drawn
from eagle3pipe.data.sources import estimate_rows, interleave, read_in_turns, read_source
from eagle3pipe.errors import Refusal
from eagle3pipe.files import atomic
from eagle3pipe.progress import track
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import REJECTED, SampleSet, SampleWriter, pack, prompt_digest, unpack
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)

_HOPELESS_ROWS = 10_000  # this many rejected rows before the first sample end the reading


class HoldOut:
    """Decides each prompt's side when it is first seen, so that later rows change nothing.

    The first prompt trains and the second is held out, which gives the smallest sets both sides.
    The others go by their digest until `data.max_held_out` samples are held out.
    """

    def __init__(self, data: DataSettings) -> None:
        self._data = data
        self._first: str | None = None
        self._held: set[str] = set()

    def holds_out(self, prompt: str, held_so_far: int) -> bool:
        self._first = self._first or prompt
        drawn = int(prompt, 16) < self._data.held_out * 2**64 and held_so_far < self._data.max_held_out
        if prompt != self._first and (drawn or not self._held):
            self._held.add(prompt)
        return self.is_held_out(prompt)

    def is_held_out(self, prompt: str) -> bool:
        return prompt in self._held


def prepare_samples(
    data: DataSettings,
    model: ModelSettings,
    target: Target,
    folder: Path,
    confirm: Callable[[], None] = lambda: None,
) -> SampleSet:
    """`folder` is `samples/<fingerprint>` in the run folder. `confirm` may raise once all rows are read."""
    run_dir = folder.parents[1]
    converter = _converter(data, load_chat(model, target))
    if data.max_samples is None and len({entry.weight for entry in data.mix}) > 1:
        log.warning("Without data.max_samples every row of data.mix is used, whatever its weight.")
    streams = [read_source(source, pinned_commit(source, run_dir)) for source in data.sources]
    if data.shuffle and data.max_samples is not None:
        streams = [drawn(stream, data.max_samples, run_dir) for stream in streams]
    rows = interleave(streams, [entry.weight for entry in data.mix] or [1])
    split, chat = HoldOut(data), converter.chat
    with closing(convert_rows(converter, rows)) as outcomes:

        def top_up(writer: SampleWriter) -> None:
            outcomes.close()  # ends its workers
            add_general(writer, data, chat, split.is_held_out, run_dir)

        samples = _store(
            outcomes, split.holds_out, data.max_samples, chat, folder, _name(data), confirm, top_up
        )
    check_rejections(samples, data)
    log.info("Prepared %s.", describe(samples))
    return samples


def prepare_evaluation(
    evaluate: EvaluateSettings,
    data: DataSettings,
    model: ModelSettings,
    target: Target,
    samples: SampleSet | None,
    folder: Path,
    confirm: Callable[[], None] = lambda: None,
) -> SampleSet:
    """Prompts that the target is to answer: those of `evaluate.path`, else the held-out `samples`."""
    chat = load_chat(model, target)
    if evaluate.path is None:
        assert samples is not None
        return _store(_held_out_prompts(samples), _always, evaluate.max_samples, chat, folder, None, confirm)
    source = prompt_source(evaluate, data)
    rows = read_in_turns(source, pinned_commit(source, folder.parents[1], "evaluate.path"), "evaluate.path")
    converter, name = _prompt_converter(source, data, chat), f"evaluate.path={evaluate.path}"
    with closing(convert_rows(converter, rows)) as outcomes:
        prompts = _store(outcomes, _always, evaluate.max_samples, chat, folder, name, confirm)
    if prompts.summary["rejected"]:
        log.warning("%s gave %s; see %s.", name, describe(prompts), prompts.rejected_path)
    if samples and (trained := sum(samples.trains_on(prompt.input_ids) for prompt in prompts)):
        log.warning(
            "%d of the %d prompts of %s are also in the training samples, so the acceptance length will "
            "be too high. Evaluate on other prompts.",
            *(trained, len(prompts), name),
        )
    return prompts


def check_rejections(samples: SampleSet, data: DataSettings) -> None:
    """Show these samples' rejected rows in the run folder, and refuse if they are too many. Cheap."""
    shown = _show_rejected(samples.rejected_path, samples.folder)
    rows, reasons = samples.summary["rows"], samples.summary["rejected"]
    rejected = sum(reasons.values())
    if rejected / rows > data.max_rejected:
        raise Refusal(
            f"{rejected} of {rows} rows ({rejected / rows:.1%}) of {_name(data)} were rejected, more than "
            f"data.max_rejected={data.max_rejected}:\n{_reasons(reasons, samples.first_rejections)}\nAll "
            f"are listed in {shown}.",
            "Correct them, or raise data.max_rejected to go on without them.",
        )


def describe(samples: SampleSet) -> str:
    summary = samples.summary
    counts = {
        "held out": summary["held_out"],
        "general prompts added": summary.get("general"),
        "truncated": summary["truncated"],
        "duplicates removed": summary["duplicates"],
        **{f"rejected ({reason})": count for reason, count in summary["rejected"].items()},
    }
    details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return f"{len(samples):,} samples from {summary['rows']:,} rows{details}"


@dataclass(frozen=True)
class Preview:
    rows: int  # that were read
    samples: list[Sample]
    rejected: dict[str, int]  # rows, by reason
    first_rejections: dict[str, str]  # where and why, for each reason
    mean_prompt_tokens: float  # unsupervised ones; with `generate`, those of the first prompt
    mean_supervised_tokens: float  # 0 with `generate`
    estimated_rows: int | None  # in the whole source, whatever data.max_samples says


def preview(
    data: DataSettings, model: ModelSettings, target: Target, rows: int, prompts: Source | None = None
) -> Preview:
    """What the first rows give: of the data, or else of these evaluation `prompts`. Nothing is written."""
    chat, sources, limit = load_chat(model, target), data.sources, data.max_samples
    converter, weights, setting = _converter(data, chat), [entry.weight for entry in data.mix], "data.path"
    if prompts:
        sources, limit = [prompts], None
        converter, weights, setting = _prompt_converter(prompts, data, chat), [], "evaluate.path"
    streams = [read_source(source, None, setting) for source in sources]
    samples: dict[str, Sample] = {}
    rejections, split, read, held = _Rejections(), HoldOut(data), 0, 0
    for source, row in islice(interleave(streams, weights or [1]), rows):
        read += 1
        outcome = converter.convert(source, row)
        if isinstance(outcome, BadRow):
            rejections.add(row, outcome)
            continue
        for packed in outcome:
            if packed.id not in samples:
                samples[packed.id] = unpack(
                    packed, row.file, row.number, split.holds_out(packed.prompt, held)
                )
                held += samples[packed.id].held_out
        if limit is not None and len(samples) >= limit:
            break
    kept = list(samples.values())[:limit]
    supervised = sum(sum(sample.loss_mask) for sample in kept)
    unsupervised = sum(len(sample.input_ids) for sample in kept) - supervised
    estimates = [estimate_rows(source) for source in sources]
    total = None if None in estimates else sum(filter(None, estimates))
    count = max(len(kept), 1)
    return Preview(
        read, kept, dict(rejections.counts), rejections.first, unsupervised / count, supervised / count, total
    )


class _Rejections:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, row: Row, error: BadRow) -> None:
        self.counts[error.reason] += 1
        self.first.setdefault(error.reason, f"{row.file}:{row.number}: {error.detail}")


def _converter(data: DataSettings, chat: Chat) -> Converter:
    generate = data.responses == "generate"
    readings = [Reading(source, not generate, chat.template.joint) for source in data.sources]
    return Converter(chat, readings, generate, data.max_length)


def _prompt_converter(source: Source, data: DataSettings, chat: Chat) -> Converter:
    reading = Reading(source, answers=False, joint=chat.template.joint, borrowed=True)
    return Converter(chat, [reading], True, data.max_length)


def _name(data: DataSettings) -> str:
    return "data.mix" if data.mix else f"data.path={data.path}" if data.path else "the bundled prompts"


def _always(prompt: str, held_so_far: int) -> bool:
    return True


def _held_out_prompts(samples: SampleSet) -> Iterator[tuple[Row, Converted]]:
    labels = samples.labels()
    for sample in map(samples.get, samples.ids(held_out=True)):
        ids = (
            sample.input_ids if sample.generate else first_prompt(Tokens(sample.input_ids, sample.loss_mask))
        )
        packed = pack(ids, None, prompt_digest(ids), sample.conversation)
        yield Row(sample.source, sample.row, {}), [replace(packed, label=labels.get(sample.id))]


def _store(
    outcomes: Iterable[tuple[Row, Converted]],
    holds_out: Callable[[str, int], bool],
    limit: int | None,
    chat: Chat,
    folder: Path,
    name: str | None,
    confirm: Callable[[], None],
    top_up: Callable[[SampleWriter], None] = lambda _: None,
) -> SampleSet:
    """`name` is the setting that the rows come from. Without one, an empty set is no error.

    `top_up` may add samples once the rows are in.
    """
    rejections, rows = _Rejections(), 0
    with atomic(folder) as temporary, closing(SampleWriter(temporary)) as writer:
        counts = writer.counts
        with (temporary / REJECTED).open("w") as listing, track("prepare", limit, "samples") as progress:
            for rows, (row, outcome) in enumerate(outcomes, 1):
                if isinstance(outcome, BadRow):
                    rejections.add(row, outcome)
                    entry = {"file": row.file, "line": row.number, "reason": outcome.reason}
                    listing.write(json.dumps(entry | {"detail": outcome.detail}) + "\n")
                else:
                    for packed in outcome:
                        if counts["samples"] != limit:
                            writer.add(
                                packed, row.file, row.number, holds_out(packed.prompt, counts["held_out"])
                            )
                if counts["samples"] == limit or (rows == _HOPELESS_ROWS and not counts["samples"]):
                    break
                if rows % 256 == 0:
                    progress.update(counts["samples"])
            progress.update(counts["samples"], total=counts["samples"])
        top_up(writer)
        confirm()
        if name is not None and not counts["samples"]:
            shown = _show_rejected(temporary / REJECTED, folder)
            if not rows:
                raise Refusal(f"{name} holds no rows.", "Check that it is the file you meant.")
            raise Refusal(
                f"{name} gave no sample: all {rows} rows read were rejected, so raising data.max_rejected "
                f"cannot help:\n{_reasons(rejections.counts, rejections.first)}\nAll are listed in {shown}."
            )
        summary = {"rows": rows, **counts, "rejected": dict(rejections.counts.most_common())}
        facts = {"stop_token_ids": chat.stop_token_ids, "tokenizer_probe": chat.probe}
        writer.finish({"summary": summary, "first_rejections": rejections.first, **facts})
    return SampleSet(folder)


def _show_rejected(listing: Path, folder: Path) -> Path:
    shown = folder.parents[1] / REJECTED
    if not shown.exists() or not filecmp.cmp(listing, shown, shallow=False):
        with atomic(shown) as temporary:
            shutil.copyfile(listing, temporary)
    return shown


def _reasons(counts: dict[str, int], first: dict[str, str]) -> str:
    return "\n".join(f"  {count} x {reason}, first at {first[reason]}" for reason, count in counts.items())
