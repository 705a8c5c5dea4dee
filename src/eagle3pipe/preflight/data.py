"""Checks of the tokenizer and of the first rows of the data."""

import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from eagle3pipe.data.chat import Chat, load_chat
from eagle3pipe.data.hub import latest_commit
from eagle3pipe.data.inputs import GENERAL_PATH
from eagle3pipe.data.locations import locate
from eagle3pipe.data.preview import Preview
from eagle3pipe.data.sources import read_source
from eagle3pipe.data.tally import Tally, length_advice, list_reasons, rejection_fix
from eagle3pipe.preflight.case import PREVIEW_ROWS, PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding, Status, refusals, some, worst
from eagle3pipe.settings.data import Source
from eagle3pipe.system.errors import Explained, Refusal
from eagle3pipe.system.units import counted

_FILES_FIX = "Use the tokenizer files and the template that came with these weights."


def check_tokenizer(case: PreflightContext) -> Finding:
    chat = load_chat(case.settings.model, case.target)
    (text, ids), problems = chat.probe, []
    if _visible(chat.decode(ids)) != _visible(text):
        message = f"A rendered conversation does not come back from its tokens: {chat.decode(ids)[-120:]!r}."
        problems.append(Finding("fail", message, _FILES_FIX))
    markers = {marker: id for marker, id in chat.template.markers.items() if marker in text}
    if broken := [marker for marker, id in markers.items() if id not in chat.encode(marker)]:
        problems.append(
            Finding("fail", f"The special tokens {some(broken)} do not encode to their own ids.", _FILES_FIX)
        )
    if max(ids) >= chat.vocab_size:
        message = f"The tokenizer gives id {max(ids)}, and the model has only {chat.vocab_size} tokens."
        problems.append(Finding("fail", message, _FILES_FIX))
    if unknown := _unknown_markers(chat, text):
        message = f"The template writes {some(unknown)}, which the tokenizer takes for plain text."
        problems.append(Finding("warn", message, _FILES_FIX))
    return worst(problems, f"A conversation round-trips, and turns end with {chat.template.end_of_turn}.")


def _visible(text: str) -> str:
    """Some tokenizers put spaces around special tokens, or normalise accents."""
    return "".join(unicodedata.normalize("NFKC", text).split())


def _unknown_markers(chat: Chat, text: str) -> list[str]:
    written = dict.fromkeys(re.findall(r"<\|\w+\|>", text))
    return [
        marker for marker in written if marker not in chat.template.markers and len(chat.encode(marker)) > 2
    ]


def check_data(case: PreflightContext) -> Finding:
    if has_tokenizer(case) and isinstance(case.preparation, Explained):
        raise case.preparation
    if faults := source_faults(case):
        return worst([fault for each in faults.values() for fault in each])
    if not has_tokenizer(case):
        raise CannotRun(
            "The data can be read. Rendering it needs the tokenizer; see `model` and `tokenizer`."
        )
    if case.prepared:
        return Finding("pass", "The samples are already prepared.")
    return _judge_rows(case) if case.reads_data else _judge_prompts(case)


@lru_cache(maxsize=1)
def has_tokenizer(case: PreflightContext) -> bool:
    with suppress(CannotRun, Refusal):  # for `model` and `tokenizer` to report
        return bool(load_chat(case.settings.model, case.target))
    return False


@lru_cache(maxsize=1)  # the plan asks too, and must not wait for a silent hub again
def source_faults(case: PreflightContext) -> dict[str, list[Finding]]:
    """Why sources that are still to be prepared cannot be read, by the setting that names them."""
    data, done = case.settings.data, case.prepared if has_tokenizer(case) else None
    sources = [] if done or not case.reads_data else [(source, "data.path") for source in data.sources]
    if sources and data.general:
        sources.append((data.general, GENERAL_PATH))
    if case.prompts and not (done and done.evaluations):
        sources.append((case.prompts, "evaluate.path"))
    faults: dict[str, list[Finding]] = {}
    for source, setting in sources:
        previewed = has_tokenizer(case) and setting == "data.path"
        for fault in refusals(_reach, source, setting, not previewed):
            faults.setdefault(setting, []).append(fault)
    return faults


def _reach(source: Source, setting: str, read: bool) -> None:
    """Asking the hub for a commit gives up much sooner than its retrying reader does."""
    on_hub = locate(source, setting).kind == "repository" and not Path(str(source.path)).expanduser().exists()
    commit = latest_commit(str(source.path), setting) if on_hub else None
    if read and next(read_source(source, commit, setting), None) is None:
        raise Refusal(f"{setting}={source.path} holds no rows.", "Check that it is the file you meant.")


def _judge_prompts(case: PreflightContext) -> Finding:
    seen = case.preview
    if not seen.samples:
        message = f"evaluate.path gives no prompt in {_first(seen)}; all are rejected:{_reasons(seen.tally)}"
        return Finding("fail", message, _fix(seen))
    return Finding("pass", f"evaluate.path gives {counted(len(seen.samples), 'prompt')} in {_first(seen)}.")


def _judge_rows(case: PreflightContext) -> Finding:
    """Rejections mostly only warn: prepare follows at once, judges all rows and lists the rejected ones."""
    seen, data, until = case.preview, case.settings.data, case.settings.until
    if not seen.rows:
        return Finding("fail", "The data holds no rows.", "Check that data.path is the file you meant.")
    tally, rejected = seen.tally, seen.tally.rejected.total()
    if not seen.samples or rejected / seen.rows > data.max_rejected:
        certain = not seen.samples or (until == "preflight" and seen.rows < PREVIEW_ROWS)
        limit = f"data.max_rejected={data.max_rejected}"
        message = f"{rejected} of {_first(seen)} {_are(rejected)} rejected ({limit}):{_reasons(tally)}"
        status: Status = "fail" if certain and until != "prepare" else "warn"
        return Finding(status, message, f"{_fix(seen)} until=prepare lists them all in rejected.jsonl.")
    prompts, samples = sum(sample.generate for sample in seen.samples), counted(len(seen.samples), "sample")
    if prompts == len(seen.samples):
        content = (
            f"{counted(prompts, 'prompt')} of {seen.mean_prompt_tokens:.0f} tokens on average, "
            "which the target will answer"
        )
    elif prompts:
        content = f"{samples}, with {counted(prompts, 'prompt')} that the target will answer"
    else:
        content = f"{samples} with {seen.mean_supervised_tokens:.0f} supervised tokens on average"
    message = f"The first {counted(seen.rows, 'row gives', 'rows give')} {content}."
    if tally.merged:
        message += f" {counted(tally.merged, 'is an earlier request', 'are earlier requests')} of a session."
    if rejected:
        message += f" {rejected} {_are(rejected)} rejected."
    if tally.fitting.total() > data.max_rejected * (seen.rows - tally.merged):
        advice = length_advice(sorted(tally.fitting.items()))
        return Finding("warn", f"{message} Many are cut at data.max_length={data.max_length}.", advice)
    return Finding("pass", message)


def _first(seen: Preview) -> str:
    return f"the first {counted(seen.rows, 'row')}"


def _are(count: int) -> str:
    return "is" if count == 1 else "are"


def _reasons(tally: Tally) -> str:
    return list_reasons(tally.rejected, tally.first)


def _fix(seen: Preview) -> str:
    return rejection_fix(seen.tally.rejected, sorted(seen.tally.fitting.items()), bool(seen.samples))
