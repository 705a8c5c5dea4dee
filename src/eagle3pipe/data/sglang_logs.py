"""SGLang's own request log, as `--log-requests-format json` writes it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from eagle3pipe.data.rows import BadRow, Row, parse_json
from eagle3pipe.replies import SGLANG_PROMPT

SGLANG_LINE = re.compile(r'\[\d{4}-\d\d-\d\d [\d:]{8}\] (?=\{"timestamp": "[^"]*", "event": "([\w.]+)")')

# At log level 2, this mark stands between the first and the last 1,024 items of a long value.
_CUT_MARK, _CUT_AT = "...", 1024
_FIX = (
    "start SGLang with --log-requests-level 3 and without --incremental-streaming-output, "
    "or put `eagle3pipe record` in front of it"
)


def finished_requests(lines: Iterator[Row]) -> Iterator[Row]:
    """Yield each answered request in the layout of a reply with token ids. Other events are passed over."""
    for row in lines:
        if not isinstance(row.content, str):
            yield row
            continue
        start = SGLANG_LINE.match(row.content)
        if start is None or start[1] != "request.finished":
            continue
        try:
            reply = _as_reply(parse_json(row.content[start.end() :]))
        except BadRow as error:
            yield replace(row, content=BadRow(*error.args))
            continue
        if reply:
            yield replace(row, content=reply)


def _as_reply(event: dict[str, Any]) -> dict[str, Any] | None:
    """Return None for an aborted request, a health check, and the warm-up before several answers."""
    request, result = event.get("obj") or {}, event.get("out") or {}
    facts = result.get("meta_info") or {}
    reason = (facts.get("finish_reason") or {}).get("type")
    is_health_check = str(event.get("rid")).startswith("HEALTH_CHECK")
    if reason == "abort" or is_health_check or facts.get("completion_tokens") == 0:
        return None
    if (request.get("sampling_params") or {}).get("max_new_tokens") == 0:
        return None
    prompt = request.get("input_ids") or result.get("prompt_token_ids") or request.get("text")
    answer = result.get("output_ids")
    if not isinstance(prompt, list | str) or not isinstance(answer, list):
        raise BadRow("cut by SGLang", f"SGLang's log lacks the prompt or the answer's token ids; {_FIX}")
    if _is_cut(prompt) or _is_cut(answer) or len(answer) < (facts.get("completion_tokens") or 0):
        raise BadRow("cut by SGLang", f"SGLang's log has only a part of the prompt or the answer; {_FIX}")
    return {
        SGLANG_PROMPT if isinstance(prompt, str) else "prompt_token_ids": prompt,
        "token_ids": answer,
        "text": result.get("text"),
        "session_id": request.get("session_id"),
    }


def _is_cut(value: list[Any] | str) -> bool:
    return value[_CUT_AT:-_CUT_AT] in (_CUT_MARK, [_CUT_MARK])
