"""What the recorder shows while it runs."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import httpx

from eagle3pipe.engine.metrics import metric_samples
from eagle3pipe.recorder.rows import Json
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)

_LINE_SECONDS = 5
_METRICS_SECONDS = 2
_DRAFTS, _ACCEPTED = "vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total"
_SGLANG_LENGTH = "sglang:spec_accept_length"


class Traffic:
    """Counts since the recorder started."""

    def __init__(self) -> None:
        self.requests = self.rows = self._text_rows = self._prompt_tokens = self._answer_tokens = 0
        self._dropped: Counter[str] = Counter()
        self._lock = threading.Lock()

    def count_row(self, row: Json) -> None:
        self.rows += 1
        if "token_ids" in row:
            self._prompt_tokens += len(row["prompt_token_ids"])
            self._answer_tokens += len(row["token_ids"])
            return
        self._text_rows += 1
        match row["response"].get("usage"):  # a streamed chat has none, unless the client asked
            case {"input_tokens": int(prompt), "output_tokens": int(answer)} | {
                "prompt_tokens": int(prompt),
                "completion_tokens": int(answer),
            }:
                self._prompt_tokens += prompt
                self._answer_tokens += answer

    def drop(self, reason: str, rows: int = 1) -> None:
        with self._lock:
            self._dropped[reason] += rows

    def describe(self) -> str:
        with self._lock:
            dropped = self._dropped.copy()
        as_text = f" ({self._text_rows:,} as text)" if self._text_rows else ""
        reasons = "; ".join(f"{count:,} x {reason}" for reason, count in dropped.most_common())
        why = f" ({reasons})" if reasons else ""
        return (
            f"{counted(self.requests, 'request')}, {counted(self.rows, 'row')}{as_text}, "
            f"{self._prompt_tokens:,} prompt and {self._answer_tokens:,} answer tokens, "
            f"{dropped.total():,} dropped{why}"
        )


def acceptance_length(metrics: str) -> float | None:
    """Return it from /metrics: since vLLM started, or over SGLang's latest steps. None without a draft."""
    drafts = sum(sample.value for sample in metric_samples(metrics, _DRAFTS))
    accepted = sum(sample.value for sample in metric_samples(metrics, _ACCEPTED))
    if drafts:
        return 1 + accepted / drafts
    by_rank = [sample.value for sample in metric_samples(metrics, _SGLANG_LENGTH) if sample.value]
    return fmean(by_rank) if by_rank else None


def _status_line(traffic: Traffic, client: httpx.Client) -> str:
    try:
        length = acceptance_length(client.get("/metrics").text)
    except httpx.HTTPError:
        return f"{traffic.describe()}; the server's metrics cannot be reached"
    if length is None:
        return f"{traffic.describe()}; the server's metrics show no draft"
    return f"{traffic.describe()}; acceptance length {length:.3f}"


@contextmanager
def showing_status(traffic: Traffic, url: str) -> Iterator[None]:
    """Log a line whenever it has changed, and at the end. A thread does that, since a terminal can block."""
    stopped = threading.Event()

    def show() -> None:
        shown = ""
        is_last = False
        with httpx.Client(base_url=url, timeout=_METRICS_SECONDS, trust_env=False) as client:
            while not is_last:
                is_last = stopped.wait(_LINE_SECONDS)
                line = _status_line(traffic, client)
                if line != shown or is_last:
                    log.info("%s", line)
                shown = line

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(3 * _METRICS_SECONDS)
