"""What became of each row, counted, and put into words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from eagle3pipe.data.rows import TOO_LARGE, BadRow, Row
from eagle3pipe.store.samples import Packed

_MOST_KINDS = 20  # kinds of loss that are listed; each unread field is one, and there may be any number
_OTHER_FIELDS = "other fields, which are not read"
# Reading ends once this many rows are rejected and they are this share of all; after a fifth as many, if no
# row was usable.
_HOPELESS_ROWS, _HOPELESS_SHARE = 50_000, 0.9
_ROWS_IN_A_LARGE_ONE = 1000  # a row that is too large takes as long to read as this many


@dataclass(frozen=True)
class Fate:
    """What became of one row."""

    row: Row
    samples: Sequence[Packed] = ()
    side: str = ""  # the digest that decides whether they are held out
    rejection: BadRow | None = None
    losses: Sequence[str] = ()  # what of it is in no sample
    fits: int = 0  # a data.max_length that would cut nothing off, if this one did
    duplicates: int = 0  # samples that it would repeat
    merged: bool = False  # a later request of its session holds it
    saved_tokens: int = 0  # that it would have taken by itself
    altered: bool = False  # its client changed the history, which therefore could not be merged


class Patience:
    """Decides when to give up reading. A small archive may hold more bad rows than there is time for."""

    def __init__(self, max_rejected: float) -> None:
        self._share = max(max_rejected, _HOPELESS_SHARE)
        self.rows = self._rejected = self._waste = 0

    def count(self, rejection: BadRow | None) -> None:
        self.rows += 1
        if rejection:
            self._rejected += 1
            self._waste += _ROWS_IN_A_LARGE_ONE if rejection.reason == TOO_LARGE else 1

    @property
    def is_lost(self) -> bool:
        return self.found_nothing or (
            self._waste >= _HOPELESS_ROWS and self._rejected > self._share * self.rows
        )

    @property
    def found_nothing(self) -> bool:
        return self._rejected == self.rows >= _HOPELESS_ROWS // 5


class Tally:
    def __init__(self, max_rejected: float) -> None:
        self.patience = Patience(max_rejected)
        self.rejected: Counter[str] = Counter()
        self.losses: Counter[str] = Counter()  # rows, by what they lose
        self.first: dict[str, str] = {}  # where each reason or loss was first met, with a reason's detail
        self.fitting: Counter[int] = Counter()  # rows that lack room, by the data.max_length that has it
        self.duplicates = self.merged = self.saved_tokens = self.altered = 0

    def add(self, fate: Fate) -> None:
        place, error = f"{fate.row.file}:{fate.row.number}", fate.rejection
        self.patience.count(error)
        if error:
            self.rejected[error.reason] += 1
            self.first.setdefault(error.reason, f"{place}: {error.detail}")
        room = len(self.losses) < _MOST_KINDS
        for loss in {
            each if room or each in self.losses or "`" not in each else _OTHER_FIELDS for each in fate.losses
        }:
            self.losses[loss] += 1
            self.first.setdefault(loss, place)
        if fits := error.fits if error else fate.fits:
            self.fitting[fits] += 1
        self.duplicates += fate.duplicates
        self.merged += fate.merged
        if fate.altered:
            self.altered += 1
            self.first.setdefault("altered", place)
        self.saved_tokens += fate.saved_tokens

    def summary(self, counts: Mapping[str, int]) -> dict[str, Any]:
        """The summary of a SampleSet. `counts` are those of the samples that were stored."""
        return {
            "rows": self.patience.rows,
            **counts,
            "duplicates": counts["duplicates"] + self.duplicates,
            "merged": self.merged,
            "saved_tokens": self.saved_tokens,
            "altered": self.altered,
            "rejected": dict(self.rejected.most_common()),
            "losses": dict(self.losses.most_common()),
            "fitting": sorted(self.fitting.items()),
        }


def list_reasons(counts: Mapping[str, int], first: Mapping[str, str]) -> str:
    return "".join(f"\n  {count} x {reason}, first at {first[reason]}" for reason, count in counts.items())


def length_advice(fitting: Sequence[Sequence[int]]) -> str:
    """Which data.max_length to set. Empty if no row is too long.

    `fitting` has pairs of a data.max_length and the number of rows that need it, in rising order.
    """
    if not fitting:
        return ""
    held = list(accumulate(rows for _, rows in fitting))
    most = next(length for (length, _), rows in zip(fitting, held, strict=True) if rows >= 0.9 * held[-1])
    every = fitting[-1][0]
    rows = "the row that is" if held[-1] == 1 else f"the {held[-1]:,} rows that are"
    less = f", or data.max_length={most} for nine in ten of them" if most < every else ""
    return f"Set data.max_length={every} to fit {rows} too long{less}."


def rejection_fix(rejected: Mapping[str, int], fitting: Sequence[Sequence[int]], any_sample: bool) -> str:
    """What to do about rejected rows. Those that are only too long need no correcting."""
    advice = length_advice(fitting)
    if advice and rejected.keys() <= {"prompt too long", "answer truncated away"}:
        return advice + " Or raise data.max_rejected to go on without them." * any_sample
    correct = "Correct the other rows" if advice else "Correct the rows"
    return f"{advice} {correct}{', or raise data.max_rejected to go on without them' * any_sample}.".lstrip()
