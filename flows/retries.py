"""How often a stage is tried again. A job of weeks meets many faults, so only those in a row count."""

from dataclasses import dataclass

from eagle3pipe.system.errors import is_lasting
from eagle3pipe.system.hub import retry_delay


@dataclass
class Retries:
    allowed: int
    first_delay: float
    used: int = 0  # since the stage last saved any work
    _most_saved: tuple[int, ...] = ()

    def note(self, saved: tuple[int, ...]) -> None:
        """Work that was lost and is done again does not count, or a lasting fault would never end the run."""
        if saved > self._most_saved:
            self._most_saved, self.used = saved, 0

    def grant(self, error: BaseException) -> bool:
        if self.used == self.allowed or is_lasting(error):
            return False
        self.used += 1
        return True

    @property
    def delay(self) -> float:
        """Before the retry that was last granted."""
        return retry_delay(self.first_delay, min(self.used - 1, 50))
