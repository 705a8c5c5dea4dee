"""When failed work is tried again, and after how long."""

from dataclasses import dataclass

from eagle3pipe.system.errors import is_lasting

_LONGEST_DELAY_SECONDS = 600.0


@dataclass
class Retries:
    """Counts the failures of one piece of work. A job of weeks meets many, so only those in a row count."""

    allowed: int
    first_delay: float
    used: int = 0  # since the work last saved anything
    _most_saved: tuple[int, ...] = ()

    def note(self, saved: tuple[int, ...]) -> None:
        """Restart the count if more is saved than ever before.

        Work that was lost and is done again does not count, or a lasting fault would never end the run.
        """
        if saved > self._most_saved:
            self._most_saved = saved
            self.used = 0

    def grant(self, error: BaseException) -> bool:
        """Use up a retry for this error. False if none is left, or if it cannot help."""
        if self.used == self.allowed or is_lasting(error):
            return False
        self.used += 1
        return True

    @property
    def delay(self) -> float:
        """The seconds to wait before the retry that was last granted. They double with each one."""
        doublings = min(self.used - 1, 50)  # so that the float cannot overflow
        return min(self.first_delay * 2.0**doublings, _LONGEST_DELAY_SECONDS)
