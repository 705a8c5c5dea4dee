"""The prepare stage: rows to a SampleSet with its held-out split, and the prompts to evaluate on."""

import filecmp
import json
import logging
import math
import shutil
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from eagle3pipe.data.chat import Chat, load_chat
from eagle3pipe.data.convert import data_converter, first_prompt, prompt_converter
from eagle3pipe.data.general import add_general
from eagle3pipe.data.hold_out import HoldOut
from eagle3pipe.data.inputs import pinned_commit, prompt_source
from eagle3pipe.data.rows import Row
from eagle3pipe.data.sessions import fates_of
from eagle3pipe.data.shuffle import drawn
from eagle3pipe.data.sources import interleave, read_in_turns, read_source
from eagle3pipe.data.tally import Fate, Tally, length_advice, list_reasons, rejection_fix
from eagle3pipe.samples import Tokens, supervised_spans
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import REJECTED, SampleSet, SampleWriter, pack, prompt_digest
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import atomic
from eagle3pipe.system.progress import track
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)

# From a function that tells how many samples are still lacking.
_Fates = Callable[[Callable[[], float]], Generator[Fate, None, None]]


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
    converter = data_converter(data, load_chat(model, target))
    if data.max_samples is None and len({entry.weight for entry in data.mix}) > 1:
        log.warning("Without data.max_samples every row of data.mix is used, whatever its weight.")
    streams = [read_source(source, pinned_commit(source, run_dir)) for source in data.sources]
    if data.shuffle and data.max_samples is not None:
        labels = [f"shuffle source {index}" for index in range(len(data.mix))] or ["shuffle"]
        streams = [
            drawn(stream, data.max_samples, run_dir, label)
            for stream, label in zip(streams, labels, strict=True)
        ]
    rows = interleave(streams, [entry.weight for entry in data.mix] or [1])
    split, chat = HoldOut(data), converter.chat
    fates = partial(fates_of, converter, rows, run_dir, max_rejected=data.max_rejected)
    top_up = partial(add_general, data=data, chat=chat, is_held_out=split.is_held_out, run_dir=run_dir)
    samples = _store(
        "prepare", fates, split.holds_out, data.max_samples, data, chat, folder, _name(data), confirm, top_up
    )
    check_rejections(samples, data)
    log.info("Prepared %s.", describe(samples))
    _warn_of_losses(samples, _name(data))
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
        held_out = _held_out_prompts(samples)
        return _store(
            "prompts", lambda _: held_out, _always, evaluate.max_samples, data, chat, folder, None, confirm
        )
    source = prompt_source(evaluate, data)
    rows = read_in_turns(source, pinned_commit(source, folder.parents[1], "evaluate.path"), "evaluate.path")
    converter, name = prompt_converter(source, data, chat), f"evaluate.path={evaluate.path}"
    fates = partial(
        fates_of, converter, rows, folder.parents[1], max_rejected=data.max_rejected, label="read prompts"
    )
    prompts = _store("prompts", fates, _always, evaluate.max_samples, data, chat, folder, name, confirm)
    if prompts.summary["rejected"]:
        log.warning("%s gave %s; see %s.", name, describe(prompts), prompts.rejected_path)
    _warn_of_losses(prompts, name)
    if samples and (trained := sum(samples.trains_on(prompt.input_ids) for prompt in prompts)):
        log.warning(
            "The training samples also hold %d of the %s of %s, so the acceptance length will be too high. "
            "Evaluate on other prompts.",
            *(trained, counted(len(prompts), "prompt"), name),
        )
    return prompts


def check_rejections(samples: SampleSet, data: DataSettings) -> None:
    """Show these samples' rejected rows in the run folder, and refuse if they are too many. Cheap."""
    shown = _show_rejected(samples.rejected_path, samples.folder)
    rows, reasons = samples.summary["rows"], samples.summary["rejected"]
    rejected = sum(reasons.values())
    if rejected / rows > data.max_rejected:
        raise Refusal(
            f"{rejected} of {rows} rows ({rejected / rows:.1%}) of {_name(data)} "
            f"{'was' if rejected == 1 else 'were'} rejected, more than data.max_rejected={data.max_rejected}:"
            f"{list_reasons(reasons, samples.first_rejections)}\nAll are listed in {shown}.",
            rejection_fix(reasons, samples.summary.get("fitting", []), any_sample=True),
        )


def _warn_of_losses(samples: SampleSet, name: str) -> None:
    if losses := samples.summary["losses"]:
        log.warning(
            "Rows of %s have text that is in no sample:%s",
            name,
            list_reasons(losses, samples.first_rejections),
        )
    if altered := samples.summary["altered"]:
        log.warning(
            "Requests of %s that could not be merged with the ones before: %d, first at %s. Their history "
            "differs from what was asked and answered, as when a client drops reasoning or an answer was "
            "cut off. Each is a sample with its whole history, which takes more tokens but loses nothing.",
            *(name, altered, samples.first_rejections["altered"]),
        )
    if advice := length_advice(samples.summary["fitting"]):
        log.warning("Rows of %s are cut or rejected for their length. %s", name, advice)


def describe(samples: SampleSet) -> str:
    summary = samples.summary
    merged, general = summary.get("merged", 0), summary.get("general", 0)
    sessions = "request merged into its session" if merged == 1 else "requests merged into their sessions"
    counts = {
        "held out": summary["held_out"],
        f"earlier {sessions} (saving {counted(summary.get('saved_tokens', 0), 'token')})": merged,
        "general prompt added" if general == 1 else "general prompts added": general,
        "truncated": summary["truncated"],
        "duplicate removed" if summary["duplicates"] == 1 else "duplicates removed": summary["duplicates"],
        **{f"rejected ({reason})": count for reason, count in summary["rejected"].items()},
        **{f"used without {loss}": count for loss, count in summary.get("losses", {}).items()},
    }
    details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return f"{counted(len(samples), 'sample')} from {counted(summary['rows'], 'row')}{details}"


def _name(data: DataSettings) -> str:
    return "data.mix" if data.mix else f"data.path={data.path}" if data.path else "the bundled prompts"


def _always(prompt: str, held_so_far: int) -> bool:
    return True


def _held_out_prompts(samples: SampleSet) -> Generator[Fate, None, None]:
    """A prompt from each held-out sample.

    A logged session gives one of its requests at random, since the first ones would all be short.
    """
    labels, served = samples.labels(), samples.served()
    for sample in map(samples.get, samples.ids(held_out=True)):
        ids = sample.input_ids
        if sample.id in served:
            spans = supervised_spans(sample.loss_mask)
            ids = ids[: spans[int(sample.id, 16) % len(spans)][0]]
        elif not sample.generate:
            ids = first_prompt(Tokens(ids, sample.loss_mask))
        packed = pack(ids, None, prompt_digest(ids), sample.conversation)
        yield Fate(Row(sample.source, sample.row, {}), [replace(packed, label=labels.get(sample.id))])


def _store(
    label: str,
    fates_for: _Fates,
    holds_out: Callable[[str, int], bool],
    limit: int | None,
    data: DataSettings,
    chat: Chat,
    folder: Path,
    name: str | None,
    confirm: Callable[[], None],
    top_up: Callable[[SampleWriter], None] = lambda _: None,
) -> SampleSet:
    """Write up to `limit` samples to `folder`, under a progress bar called `label`.

    `name` is the setting that the rows come from; without one, an empty set is no error.
    `top_up` may add samples once the rows are in.
    """
    tally = Tally(data.max_rejected)
    with (
        atomic(folder) as temporary,
        closing(SampleWriter(temporary)) as writer,
        track(label, limit, "samples") as progress,
    ):
        counts = writer.counts
        with (
            (temporary / REJECTED).open("w") as listing,
            closing(fates_for(lambda: (limit or math.inf) - counts["samples"])) as fates,
        ):
            for fate in fates:
                tally.add(fate)
                row, error = fate.row, fate.rejection
                if error:
                    entry = {"file": row.file, "line": row.number, "reason": error.reason}
                    listing.write(json.dumps(entry | {"detail": error.detail}) + "\n")
                for packed in fate.samples:
                    if counts["samples"] != limit:
                        writer.add(packed, row.file, row.number, holds_out(fate.side, counts["held_out"]))
                if counts["samples"] == limit or tally.patience.is_lost:
                    break
                if tally.patience.rows % 256 == 0:
                    progress.update(counts["samples"])
        progress.update(counts["samples"])
        top_up(writer)
        progress.update(counts["samples"], total=counts["samples"])
        confirm()
        summary = tally.summary(counts)
        if name is not None and (not counts["samples"] or tally.patience.is_lost):
            raise _hopeless(name, tally, _show_rejected(temporary / REJECTED, folder))
        facts = {"stop_token_ids": chat.stop_token_ids, "tokenizer_probe": chat.probe}
        writer.finish({"summary": summary, "first_rejections": tally.first, **facts})
    return SampleSet(folder)


def _hopeless(name: str, tally: Tally, shown: Path) -> Refusal:
    rows, rejected, patience = tally.patience.rows, tally.rejected, tally.patience
    if not rows:
        return Refusal(f"{name} holds no rows.", "Check that it is the file you meant.")
    fix = rejection_fix(rejected, sorted(tally.fitting.items()), any_sample=False)
    which = "its only row was" if rows == 1 else f"all {rows} rows read were"
    found = f"{name} gave no sample: {which} rejected, so raising data.max_rejected cannot help"
    if patience.is_lost and not patience.found_nothing:
        found = f"{rejected.total()} of the first {rows} rows of {name} were rejected, so no more were read"
        fix += " With data.max_rejected=1 the reading goes on."
    return Refusal(f"{found}:{list_reasons(rejected, tally.first)}\nAll are listed in {shown}.", fix)


def _show_rejected(listing: Path, folder: Path) -> Path:
    shown = folder.parents[1] / REJECTED
    if not shown.exists() or not filecmp.cmp(listing, shown, shallow=False):
        with atomic(shown) as temporary:
            shutil.copyfile(listing, temporary)
    return shown
