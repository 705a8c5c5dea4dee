"""Progress while answers are being generated.

Many requests are in flight and may end together after minutes, so finished samples alone would show nothing
for that long. The servers' count of generated tokens tells how far the unfinished ones are.
"""

from collections.abc import Callable

from eagle3pipe.system.progress import Progress
from eagle3pipe.system.units import counted


class TokenMeter:
    """`on_tokens` is called for new tokens that can be ours, which show that our requests are not stuck."""

    def __init__(self, max_new_tokens: int, on_tokens: Callable[[], None] = lambda: None) -> None:
        self._max_new_tokens, self._on_tokens = max_new_tokens, on_tokens
        self._reported = 0  # by the servers; it includes the tokens of any other run that shares them
        self._samples = self._tokens = 0  # of the answers that are finished
        self._generating = 0  # requests in flight
        self._furthest = 0.0  # that the bar has been

    def count_generated(self, tokens: int) -> None:
        self._reported += tokens
        if self._reported - self._tokens <= self._generating * self._max_new_tokens:
            self._on_tokens()

    def count_finished(self, tokens: int) -> None:
        """A sample's answers are complete, and have this many tokens."""
        self._samples += 1
        self._tokens += tokens

    def show(self, progress: Progress, generating: int, finished: int = 0) -> None:
        """Adds `finished` samples to the progress. `generating` more are in flight."""
        done, self._generating = progress.done + finished, generating
        unfinished = max(self._reported - self._tokens, 0) if generating else 0
        # Short answers end first, so those in flight are expected to be as long as they may be.
        expected = (self._tokens + generating * self._max_new_tokens) / max(self._samples + generating, 1)
        self._furthest = max(self._furthest, done + min(unfinished / max(expected, 1), generating))
        progress.in_flight, progress.partly_done = generating, min(self._furthest - done, generating)
        tokens = progress.counts["read"] + max(progress.counts["written"], self._tokens + unfinished)
        note = f"{counted(tokens, 'token')}, {tokens / progress.seconds:,.0f} tokens/s"
        progress.update(done, note=note if tokens else "")  # some servers report none until an answer ends
