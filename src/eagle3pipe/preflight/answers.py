"""Checks of the servers in `engine.answer_urls`, and of the answers that they have left."""

import asyncio
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from eagle3pipe.data.chat import load_chat
from eagle3pipe.engine.answer_server import ServedModel, TokenizerProbe, bears_name, examine
from eagle3pipe.engine.client import Client, NoAnswer, RequestFailed
from eagle3pipe.extraction.authorship import refutation
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding, refused, worst
from eagle3pipe.store.unanswered import answer_files
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.target.facts import Target

_PATIENCE = 60  # seconds for each trial request, which may have to queue behind the user's traffic
_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_LATER = "Its answers are verified once the engine is loaded."


def check_answer_servers(case: PreflightContext) -> Finding:
    """Answering waits for a server that is down, but stops at one that is set up wrongly."""
    splits = case.splits
    probe = splits[0].samples.tokenizer_probe if splits else load_chat(case.settings.model, case.target).probe

    async def ask_all() -> list[Finding | None]:
        return await asyncio.gather(*(_ask(case, url, probe) for url in urls))

    urls = list(dict.fromkeys(case.settings.engine.answer_urls))
    replies, fix = run_async(ask_all()), "Start it, or correct engine.answer_urls."
    findings = [
        reply or Finding("warn", f"{url} does not answer, and is waited for.", fix)
        for url, reply in zip(urls, replies, strict=True)
    ]
    if not any(replies) and not _has_written(case, urls):  # else it may be starting, as after a reboot
        return Finding(
            "fail",
            f"Answers are missing, and no server in engine.answer_urls answers ({', '.join(urls)}).",
            "Start one, correct the address, or remove the setting so that the engine writes them.",
        )
    return worst([*findings, Finding("pass", _LATER)])


def _has_written(case: PreflightContext, urls: list[str]) -> bool:
    """Whether one of these servers has written answers for this run before."""
    writers = [name for split in case.splits for name in split.answers.unverified_servers()]
    return any(name.split()[0] in urls for name in writers)


async def _ask(case: PreflightContext, url: str, probe: TokenizerProbe) -> Finding | None:
    """None if no server listens there."""
    try:
        async with Client(url, os.environ.get("VLLM_API_KEY"), _PATIENCE) as client:
            model = await examine(client, case.settings.model.path, probe)
    except Refusal as refusal:
        return refused(refusal)
    except RequestFailed as error:
        if error.status is None and not isinstance(error, NoAnswer):
            return None
        said = f"gives no answer in {_PATIENCE} s" if error.status is None else f"fails: {one_line(error)}"
        return Finding("warn", f"{url} {said}. It is examined when it works.", "Look at its log.")
    length = case.settings.data.max_length
    if model.context is not None and model.context < length:
        return Finding(
            "fail",
            f"{url} takes {model.context} tokens, fewer than data.max_length={length}.",
            "Lower data.max_length. Or waive this check: the engine then answers the longer samples, up to "
            "the share engine.max_set_aside.",
        )
    return _judge_model(url, model, case.target)


def _judge_model(url: str, model: ServedModel, target: Target) -> Finding:
    serves, fix = f"{url} serves {model.source}", "Give a server of the model in model.path."
    own = [*target.config.get("architectures", []), *target.text_config.get("architectures", [])]
    if own and model.architectures and not set(own) & set(model.architectures):
        return Finding("fail", f"{serves}, a {model.architectures[0]}, and not a {own[0]}.", fix)
    config = _config_of(url, model)
    for key in _SHAPE:
        if key in config and config[key] != target.text_config.get(key):
            return Finding(
                "fail", f"{serves}, whose {key} is {config[key]}, not {target.text_config.get(key)}.", fix
            )
    if bears_name(model.source, target.path):
        return Finding("pass", f"{serves}, with the same tokens.")
    if not target.local and _HUB_ID.fullmatch(model.source):
        return Finding("fail", f"{serves}, not {target.path}.", f"{fix} If it is one, waive this check.")
    return Finding(
        "warn",
        f"{serves}, with the same tokens, but that name does not show it to be {target.path}. {_LATER}",
        "Make sure that it is: all answers of another model would have to be written again.",
    )


def _config_of(url: str, model: ServedModel) -> dict[str, object]:
    """The served model's config, if the server is on this machine and its folder can be read; else empty."""
    if urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1") and Path(model.source).is_absolute():
        with suppress(OSError, ValueError, TypeError, AttributeError):
            config = json.loads(Path(model.source, "config.json").read_bytes())
            return {**config, **(config.get("text_config") or {})}
    return {}


def refuted(case: PreflightContext) -> list[str]:
    """The evidence that stored answers are another model's. redo=extract deletes them, so it has none."""
    files = [] if case.settings.redo == "extract" else answer_files(case.splits)
    return [fault for _, answers in files for fault in answers.refuted().values()]


def check_stored_answers(case: PreflightContext) -> Finding:
    return refused(refutation(refuted(case)))
