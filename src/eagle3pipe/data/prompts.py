"""The prompts to evaluate on. Some choose among weights and drafts, and the others give the verdict."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from eagle3pipe.data.chat.encoding import Chat, load_chat
from eagle3pipe.data.convert import first_prompt, prompt_converter
from eagle3pipe.data.inputs import prompt_source
from eagle3pipe.data.prepare import Collector, new_set
from eagle3pipe.data.readers.locations import EVALUATE_PATH
from eagle3pipe.data.readers.sources import interleave, read_in_turns
from eagle3pipe.data.sessions import row_results
from eagle3pipe.data.sides import clues_in_tokens
from eagle3pipe.data.tally import RowResult, describe, warn_of_losses
from eagle3pipe.samples import Tokens, supervised_spans
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.evaluate import CHOOSING_SHARE, EvaluateSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import Origin, SampleSet, pack
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)


def prepare_evaluation(
    evaluate: EvaluateSettings,
    data: DataSettings,
    model: ModelSettings,
    target: Target,
    samples: SampleSet | None,
    folder: Path,
    seen: Iterable[int] = (),
) -> SampleSet:
    """Write the prompts to `folder`. The held-out `samples` give those that choose, if there are any.

    The verdict's come from `evaluate.path`, or else from the other held-out samples. None is of a session
    that is among the training samples or the choosing prompts, or that a draft has `seen`.
    """
    chat = load_chat(model, target)
    sessions = _held_out_sessions(samples, chat) if samples else {}
    choosing = [id for id, origin in sessions.items() if origin.session % 1000 < 1000 * CHOOSING_SHARE]
    if len(choosing) == len(sessions):  # of very few, the verdict needs one
        choosing = choosing[1:]
    name = f"{EVALUATE_PATH}={evaluate.path}" if evaluate.path else None
    with new_set(folder, "prompts", name, evaluate.max_samples, data, chat) as collector:
        seen = set(seen)
        if samples:
            seen |= samples.trained_openings()
            seen.update(*(sessions[id].openings for id in choosing))
            collector.local_sources += samples.local_sources or []
        if evaluate.path:
            collector.collect(_unseen(_read(evaluate, data, chat, collector, folder), seen, collector))
        elif samples:
            others = {id: sessions[id] for id in sessions.keys() - choosing}
            collector.collect(_unseen(_prompts_of(samples, others), seen, collector))
        _require_prompts(collector, name or "the held-out data")
        if samples:
            chosen = {id: sessions[id] for id in choosing[: evaluate.max_choosing]}
            for result in _prompts_of(samples, chosen):
                collector.writer.add_choosing(result.samples[0], result.file, result.line, result.origin)
    prompts = SampleSet(folder)
    if prompts.summary["rejected"]:
        log.warning("%s gave %s; see %s.", name, describe(prompts), prompts.rejected_path)
    elif prompts.summary.get("seen"):
        log.warning("%s gave %s.", name or "The held-out data", describe(prompts))
    warn_of_losses(prompts, name or "")
    return prompts


def _read(
    evaluate: EvaluateSettings, data: DataSettings, chat: Chat, collector: Collector, folder: Path
) -> Generator[RowResult, None, None]:
    source = prompt_source(evaluate, data)
    rows = interleave([read_in_turns(source, collector.locate(source, EVALUATE_PATH), EVALUATE_PATH)])
    converter = prompt_converter(source, data, chat)

    def lacking() -> float:
        """Rows that are seen give nothing, so batches grow with their number."""
        return collector.lacking() + collector.writer.counts.get("seen", 0)

    return row_results(converter, rows, folder.parents[1], lacking, data.max_rejected, "read prompts")


def _unseen(
    results: Generator[RowResult, None, None], seen: set[int], collector: Collector
) -> Generator[RowResult, None, None]:
    counts = collector.writer.counts
    with closing(results):
        for result in results:
            origin = result.origin
            is_seen = origin is not None and (origin.opening in seen or origin.session in seen)
            if is_seen:
                counts["seen"] = counts.get("seen", 0) + len(result.samples)
            yield replace(result, samples=()) if is_seen else result


def _require_prompts(collector: Collector, name: str) -> None:
    counts = collector.writer.counts
    if counts.get("seen") and not counts["samples"]:
        raise Refusal(
            f"All {counts['seen']:,} prompts of {name} are of sessions that a draft to measure has seen, or "
            "will be trained on. Their acceptance length would be too high.",
            f"Give new prompts as {EVALUATE_PATH}, or leave that out to measure on the held-out sessions.",
        )


def _held_out_sessions(samples: SampleSet, chat: Chat) -> dict[str, Origin]:
    """Return one sample of each session, since an interval takes its prompts to be independent.

    They are in the order of their keys, so the first of them are spread over all logs.
    """
    origins = samples.held_out_origins()
    for id in samples.ids(held_out=True):
        if id not in origins:  # of an earlier release
            openings = clues_in_tokens(samples.get(id).input_ids, chat).openings
            origins[id] = Origin(openings[0], openings[0], openings)
    first: dict[int, str] = {}
    for id in sorted(origins):
        first.setdefault(origins[id].session, id)
    return {first[key]: origins[first[key]] for key in sorted(first)}


def _prompts_of(samples: SampleSet, origins: dict[str, Origin]) -> Generator[RowResult, None, None]:
    """Yield a prompt from each sample: that of an answer at random, since the first would all be short."""
    labels = samples.labels()
    sampling = samples.summary.get("sampling") or (None, None)
    for id in sorted(origins, key=lambda id: origins[id].session):
        sample = samples.get(id)
        ids = sample.input_ids
        if not sample.generate:
            starts = [start for start, _ in supervised_spans(sample.loss_mask)]
            starts[0] = len(first_prompt(Tokens(ids, sample.loss_mask)))
            ids = ids[: starts[int(id, 16) % len(starts)]]
        packed = replace(pack(ids, None, sample.conversation), label=labels.get(id))
        yield RowResult(sample.source, sample.row, [packed], origins[id], (sampling[0], sampling[1]))
