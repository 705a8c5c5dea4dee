"""Checks of the user's servers in `engine.urls` and `engine.answer_urls`, and of the answers they left."""

import asyncio
import json
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.engine.answer_server import ServedModel, TokenizerProbe, examine, is_named_after, server_name
from eagle3pipe.engine.client import Client, NoAnswer, RequestFailed
from eagle3pipe.extraction.authorship import refutation
from eagle3pipe.preflight.checks.model import DIMENSIONS
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import Finding, refused
from eagle3pipe.store.split import answer_files
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.target.facts import Target

T = TypeVar("T")

_TIMEOUT = 60  # seconds for each trial answer, which may have to queue behind the user's traffic
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_VERIFIED_LATER = "Its answers are verified once the engine is loaded."


async def _ask_all(urls: list[str], ask: Callable[[str], Awaitable[T]]) -> list[T]:
    return await asyncio.gather(*map(ask, urls))


def check_servers(context: PreflightContext) -> Iterator[Finding]:
    """Extraction goes on without a server that is down, but stops at one that is set up wrongly."""
    length = context.settings.data.max_length
    findings = run_async(_ask_all(context.settings.engine.urls, lambda url: _ask_engine(url, length)))
    yield from findings
    if all(finding.status == "warn" for finding in findings):
        yield Finding("fail", "No server in engine.urls is left to extract from.")


async def _ask_engine(url: str, length: int) -> Finding:
    try:
        async with Client(url, os.environ.get("VLLM_API_KEY"), timeout=20) as client, asyncio.timeout(10):
            model = await client.describe()
    except (RequestFailed, TimeoutError) as error:
        status = error.status if isinstance(error, RequestFailed) else None
        if status is None:
            message = f"{url} does not answer ({one_line(error) or 'in 10 s'})."
            return Finding("warn", message, "Start it, or correct engine.urls.")
        if status in (401, 403):
            fix = "Set VLLM_API_KEY to the key that it was started with."
            return Finding("fail", f"{url} refuses our key.", fix)
        message = f"{url} answers /v1/models with status {status} and no model."
        return Finding("warn", message, "Wait for it to load, or correct engine.urls.")
    most = model.get("max_model_len")
    if isinstance(most, int) and most < length:
        message = f"{url} takes {most} tokens, fewer than data.max_length={length}."
        return Finding("fail", message, "Restart it with a larger --max-model-len, or lower data.max_length.")
    return Finding("pass", f"{url} serves {model['id']}.")


def check_answer_servers(context: PreflightContext) -> Iterator[Finding]:
    """Answering waits for a server that is down, but stops at one that is set up wrongly."""
    if context.splits:
        probe = context.splits[0].samples.tokenizer_probe
    else:
        probe = load_chat(context.settings.model, context.target).probe
    urls = list(dict.fromkeys(context.settings.engine.answer_urls))
    findings = run_async(_ask_all(urls, lambda url: _ask_answer_server(context, url, probe)))
    if not any(findings) and not _has_written(context, urls):  # else it may be starting, as after a reboot
        yield Finding(
            "fail",
            f"Answers are missing, and no server in engine.answer_urls answers ({', '.join(urls)}).",
            "Start one, correct the address, or remove the setting so that the engine writes them.",
        )
        return
    fix = "Start it, or correct engine.answer_urls."
    for url, finding in zip(urls, findings, strict=True):
        yield finding or Finding("warn", f"{url} does not answer, and is waited for.", fix)
    yield Finding("pass", _VERIFIED_LATER)


def _has_written(context: PreflightContext, urls: list[str]) -> bool:
    """Whether one of these servers has written answers for this run before."""
    writers = [name for split in context.splits for name in split.answers.unverified_servers()]
    return any(name.split()[0] in map(server_name, urls) for name in writers)


async def _ask_answer_server(context: PreflightContext, url: str, probe: TokenizerProbe) -> Finding | None:
    """What a trial request shows. None if no server listens there."""
    try:
        async with Client(url, os.environ.get("VLLM_API_KEY"), _TIMEOUT) as client:
            model = await examine(client, context.settings.model.path, probe)
    except Refusal as refusal:
        return refused(refusal)
    except RequestFailed as error:
        if error.status is None and not isinstance(error, NoAnswer):
            return None
        fault = f"gives no answer in {_TIMEOUT} s" if error.status is None else f"fails: {one_line(error)}"
        return Finding("warn", f"{url} {fault}. It is examined when it works.", "Look at its log.")
    length = context.settings.data.max_length
    if model.context is not None and model.context < length:
        return Finding(
            "fail",
            f"{url} takes {model.context} tokens, fewer than data.max_length={length}.",
            "Lower data.max_length. Or waive this check: the engine then answers the longer samples, up to "
            "the share engine.max_set_aside.",
        )
    return _judge_model(url, model, context.target)


def _judge_model(url: str, model: ServedModel, target: Target) -> Finding:
    serves = f"{url} serves {model.source}"
    fix = "Give a server of the model in model.path."
    own = [*target.config.get("architectures", []), *target.text_config.get("architectures", [])]
    if own and model.architectures and not set(own) & set(model.architectures):
        return Finding("fail", f"{serves}, a {model.architectures[0]}, and not a {own[0]}.", fix)
    config = _config_of(url, model)
    for key in DIMENSIONS:
        expected = target.text_config.get(key)
        if key in config and config[key] != expected:
            return Finding("fail", f"{serves}, whose {key} is {config[key]}, not {expected}.", fix)
    if is_named_after(model.source, target.path):
        return Finding("pass", f"{serves}, with the same tokens.")
    if not target.local and _HUB_ID.fullmatch(model.source):
        return Finding("fail", f"{serves}, not {target.path}.", f"{fix} If it is one, waive this check.")
    doubt = f"{serves}, with the same tokens, but that name does not show it to be {target.path}."
    fix = "Make sure that it is: all answers of another model would have to be written again."
    return Finding("warn", f"{doubt} {_VERIFIED_LATER}", fix)


def _config_of(url: str, model: ServedModel) -> dict[str, object]:
    """The served model's config, if the server is on this machine and its folder can be read; else empty."""
    if urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1") and Path(model.source).is_absolute():
        with suppress(OSError, ValueError, TypeError, AttributeError):
            config = json.loads(Path(model.source, "config.json").read_bytes())
            return {**config, **(config.get("text_config") or {})}
    return {}


def refuted_answers(context: PreflightContext) -> list[str]:
    """The evidence that stored answers, which extraction would use, are another model's."""
    if not context.will("extract") or context.settings.redo == "extract":  # a redo deletes them
        return []
    return [fault for _, answers in answer_files(context.splits) for fault in answers.refuted().values()]


def check_stored_answers(context: PreflightContext) -> Finding:
    return refused(refutation(refuted_answers(context)))
