"""Which prompts are kept out of training."""

from eagle3pipe.settings.data import DataSettings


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
