"""Checks of the tokenizer and of the first rows of the data.

Loading a tokenizer takes seconds, so all that needs one is remembered.
"""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, lru_cache

from eagle3pipe.data.chat.encoding import Chat, load_chat
from eagle3pipe.data.inputs import prompt_source
from eagle3pipe.data.prepare import Preview, preview
from eagle3pipe.data.readers.locations import GENERAL_PATH, latest_commit
from eagle3pipe.data.readers.sources import estimate_rows, read_source
from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.data.tally import length_advice, list_reasons, rejection_fix
from eagle3pipe.plan.first_rows import PREVIEW_ROWS, FirstRows, from_limits, from_preview
from eagle3pipe.preflight.cache import CacheEntry, remembered, stamp
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding, Status, refused, worst
from eagle3pipe.settings import Settings
from eagle3pipe.settings.data import Source
from eagle3pipe.settings.evaluate import CHOOSING_SHARE
from eagle3pipe.system.errors import Explained, Refusal
from eagle3pipe.system.hub import HubTrouble
from eagle3pipe.system.units import counted, short_list


def check_tokenizer(context: PreflightContext) -> Finding:
    def probe() -> Finding:
        return worst(_judge_tokenizer(load_chat(context.settings.model, context.target)))

    return remembered("tokenizer", _tokenizer_inputs(context), probe, slow=False)


def _tokenizer_inputs(context: PreflightContext) -> list[object]:
    return [context.settings.model.without(), stamp(context.target.small_files)]


def _judge_tokenizer(chat: Chat) -> Iterator[Finding]:
    fix = "Use the tokenizer files and the template that came with these weights."
    text, ids = chat.probe
    if _normalized(chat.decode(ids)) != _normalized(text):
        message = f"A rendered conversation does not come back from its tokens: {chat.decode(ids)[-120:]!r}."
        yield Finding("fail", message, fix)
    markers = chat.template.markers
    if broken := [each for each, id in markers.items() if each in text and id not in chat.encode(each)]:
        yield Finding("fail", f"The special tokens {short_list(broken)} do not encode to their own ids.", fix)
    if max(ids) >= chat.vocab_size:
        message = f"The tokenizer gives id {max(ids)}, and the model has only {chat.vocab_size} tokens."
        yield Finding("fail", message, fix)
    written = dict.fromkeys(re.findall(r"<\|\w+\|>", text))
    if unknown := [each for each in written if each not in markers and len(chat.encode(each)) > 2]:
        message = f"The template writes {short_list(unknown)}, which the tokenizer takes for plain text."
        yield Finding("warn", message, fix)
    yield Finding("pass", f"A conversation round-trips, and turns end with {chat.template.end_of_turn}.")


def _normalized(text: str) -> str:
    """The text without what some tokenizers change: spaces around special tokens, and accents' forms."""
    return "".join(unicodedata.normalize("NFKC", text).split())


class Sources:
    """The sources that are still to be prepared: whether they can be read, and what their first rows give."""

    def __init__(self, context: PreflightContext) -> None:
        self.context = context
        self._snapshot = Snapshot(context.settings.run_dir)
        evaluate = context.settings.evaluate
        self.prompts = prompt_source(evaluate, context.settings.data) if evaluate.path else None
        self.only_prompts = None if context.trains else self.prompts  # if the command reads no other data
        self.has_tokenizer = False
        with suppress(CannotRun, Refusal):  # for `model` and `tokenizer` to report
            check_tokenizer(context)
            self.has_tokenizer = True
        self.faults: dict[str, list[Finding]] = {}  # by the setting that names the source
        self._versions = []
        for source, setting in self._unprepared():
            try:
                self._versions.append(self._reach(source, setting))
            except (Refusal, HubTrouble) as error:
                self.faults.setdefault(setting, []).append(refused(error))

    def _unprepared(self) -> Iterator[tuple[Source, str]]:
        """Each with the setting that names it."""
        context, data = self.context, self.context.settings.data
        if not self.only_prompts and not (self.has_tokenizer and context.prepared.splits):
            yield from ((source, "data.path") for source in data.sources)
            if data.general:
                yield data.general, GENERAL_PATH
        if self.prompts and not (self.has_tokenizer and context.prepared.evaluations):
            yield self.prompts, "evaluate.path"

    def _reach(self, source: Source, setting: str) -> str:
        """Returns the source's commit on the hub, or a stamp of its files."""
        origin = self._snapshot.locate(source, setting)
        on_hub = origin.kind == "repository" and not origin.files
        # Asking the hub for a commit gives up much sooner than its retrying reader does.
        commit = latest_commit(str(source.path), setting) if on_hub else None
        previewed = self.has_tokenizer and setting == "data.path"
        if not previewed and next(read_source(source, replace(origin, commit=commit), setting), None) is None:
            raise Refusal(f"{setting}={source.path} holds no rows.", "Check that it is the file you meant.")
        return commit or stamp(origin.files)

    @property
    def inputs(self) -> list[object]:
        """What the preview depends on."""
        settings = self.context.settings
        sections = [settings.data.without(), settings.evaluate.without()]
        return [_tokenizer_inputs(self.context), sections, self._versions, self.context.trains]

    @cached_property
    def preview(self) -> Preview:
        settings = self.context.settings
        return preview(
            settings.data,
            settings.model,
            self.context.target,
            settings.run_dir,
            PREVIEW_ROWS,
            self.only_prompts,
        )

    def first_rows(self) -> FirstRows:
        """The samples to come, judged by the first rows if they can be tokenized, or else by the settings."""
        settings = self.context.settings
        if ("evaluate.path" if self.only_prompts else "data.path") in self.faults:
            return from_limits(settings, self.only_prompts, missing="data")
        if not self.has_tokenizer:
            return from_limits(settings, self.only_prompts, missing="tokenizer")
        try:
            entry = CacheEntry("first_rows", self.inputs)
            if stored := entry.read():
                return FirstRows(**stored)
            rows = from_preview(self.preview, settings, self.context.target, self.only_prompts)
            entry.write(asdict(rows))
            return rows
        except (Refusal, HubTrouble):  # for `data` to report
            return from_limits(settings, self.only_prompts, missing="data")

    def count_prompts(self, held_out: int) -> tuple[int, int]:
        """The evaluation prompts to come from so many held-out samples, and how many of them choose."""
        evaluate = self.context.settings.evaluate
        choosing = 0 if self.only_prompts else int(held_out * CHOOSING_SHARE)
        available = held_out - choosing
        if self.prompts:
            available = evaluate.max_samples
        if self.prompts and "evaluate.path" not in self.faults:
            location = self._snapshot.locate(self.prompts, "evaluate.path")
            available = estimate_rows(self.prompts, "evaluate.path", location) or available
        choosing = min(choosing, evaluate.max_choosing)
        return min(available, evaluate.max_samples) + choosing, choosing


@lru_cache(maxsize=1)  # the plan asks too, and must not wait for a silent hub again
def sources_of(context: PreflightContext) -> Sources:
    return Sources(context)


def check_data(context: PreflightContext) -> Finding:
    sources = sources_of(context)
    if sources.has_tokenizer and isinstance(context.prepared_or_error, Explained):
        raise context.prepared_or_error
    if sources.faults:
        return worst(fault for faults in sources.faults.values() for fault in faults)
    if not sources.has_tokenizer:
        raise CannotRun(
            "The data can be read. Rendering it needs the tokenizer; see `model` and `tokenizer`."
        )
    if context.prepared.splits:
        return Finding("pass", "The samples are already prepared.")

    def probe() -> Finding:
        if sources.only_prompts:
            return _judge_prompts(sources.preview)
        return _judge_rows(sources.preview, context.settings)

    return remembered("data", sources.inputs, probe, slow=False)


def _judge_prompts(seen: Preview) -> Finding:
    rows = f"the first {counted(seen.rows, 'row')}"
    if not seen.samples:
        reasons = list_reasons(seen.tally.rejected, seen.tally.first)
        message = f"evaluate.path gives no prompt in {rows}; all are rejected:{reasons}"
        return Finding("fail", message, _rejection_fix(seen))
    return Finding("pass", f"evaluate.path gives {counted(len(seen.samples), 'prompt')} in {rows}.")


def _judge_rows(seen: Preview, settings: Settings) -> Finding:
    """Rejections mostly only warn: prepare follows at once, judges all rows and lists the rejected ones."""
    if not seen.rows:
        return Finding("fail", "The data holds no rows.", "Check that data.path is the file you meant.")
    data, tally = settings.data, seen.tally
    rejected = tally.rejected.total()
    are_rejected = "is rejected" if rejected == 1 else "are rejected"
    if not seen.samples or rejected / seen.rows > data.max_rejected:
        certain = not seen.samples or (settings.until == "preflight" and seen.rows < PREVIEW_ROWS)
        status: Status = "fail" if certain and settings.until != "prepare" else "warn"
        message = f"{rejected} of the first {counted(seen.rows, 'row')} {are_rejected}"
        message += f" (data.max_rejected={data.max_rejected}):{list_reasons(tally.rejected, tally.first)}"
        fix = f"{_rejection_fix(seen)} until=prepare lists them all in rejected.jsonl."
        return Finding(status, message, fix)
    message = f"The first {counted(seen.rows, 'row gives', 'rows give')} {_describe_samples(seen)}."
    if tally.merged:
        message += f" {counted(tally.merged, 'is an earlier request', 'are earlier requests')} of a session."
    if rejected:
        message += f" {rejected} {are_rejected}."
    if tally.fitting.total() > data.max_rejected * (seen.rows - tally.merged):
        advice = length_advice(sorted(tally.fitting.items()))
        return Finding("warn", f"{message} Many are cut at data.max_length={data.max_length}.", advice)
    return Finding("pass", message)


def _describe_samples(seen: Preview) -> str:
    count = sum(sample.generate for sample in seen.samples)
    prompts, samples = counted(count, "prompt"), counted(len(seen.samples), "sample")
    if count == len(seen.samples):
        return f"{prompts} of {seen.mean_prompt_tokens:.0f} tokens on average, which the target will answer"
    if count:
        return f"{samples}, with {prompts} that the target will answer"
    return f"{samples} with {seen.mean_supervised_tokens:.0f} supervised tokens on average"


def _rejection_fix(seen: Preview) -> str:
    return rejection_fix(seen.tally.rejected, sorted(seen.tally.fitting.items()), bool(seen.samples))
