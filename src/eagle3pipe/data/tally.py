"""What became of each row, counted, and put into words."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from eagle3pipe.data.rows import TOO_LARGE, BadRow
from eagle3pipe.store.samples import Origin, Packed, SampleSet
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)

_MAX_KINDS = 20  # kinds of loss that are listed; each unread field is one, and there may be any number
_OTHER_FIELDS = "other fields, which are not read"
# Reading ends once this many rows are rejected and they are this share of all; after a fifth as many, if no
# row was usable.
_HOPELESS_ROWS, _HOPELESS_SHARE = 50_000, 0.9
_ROWS_IN_A_LARGE_ONE = 1000  # a row that is too large takes as long to read as this many


@dataclass(frozen=True)
class RowResult:
    """What became of one row."""

    file: str
    line: int
    samples: Sequence[Packed] = ()
    origin: Origin | None = None  # of those
    sampling: tuple[float | None, float | None] = (None, None)  # the temperature and top_p that it asked for
    rejection: BadRow | None = None
    losses: Sequence[str] = ()  # what of it is in no sample
    fitting_length: int = 0  # a data.max_length that would cut nothing off, if this one did
    duplicates: int = 0  # samples that it would repeat
    merged: bool = False  # a later request of its session holds it
    saved_tokens: int = 0  # that it would have taken by itself
    altered: bool = False  # its client changed the history, which therefore could not be merged


class RejectionLimit:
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
    def is_reached(self) -> bool:
        are_most_rejected = self._waste >= _HOPELESS_ROWS and self._rejected > self._share * self.rows
        return are_most_rejected or self.found_nothing

    @property
    def found_nothing(self) -> bool:
        return self._rejected == self.rows >= _HOPELESS_ROWS // 5


class Tally:
    """Counts the results of rows."""

    def __init__(self, max_rejected: float) -> None:
        self.limit = RejectionLimit(max_rejected)
        self.rejected: Counter[str] = Counter()
        self.losses: Counter[str] = Counter()  # rows, by what they lose
        self.first: dict[str, str] = {}  # where each reason or loss was first met, with a reason's detail
        self.fitting: Counter[int] = Counter()  # rows that lack room, by the data.max_length that has it
        self.samplings: Counter[tuple[float | None, float | None]] = Counter()
        self.days: set[str] = set()
        self.duplicates = self.merged = self.saved_tokens = self.altered = 0

    def add(self, result: RowResult) -> None:
        place = f"{result.file}:{result.line}"
        rejection = result.rejection
        self.limit.count(rejection)
        if rejection:
            self.rejected[rejection.reason] += 1
            self.first.setdefault(rejection.reason, f"{place}: {rejection.detail}")
        for loss in set(map(self._kind_of, result.losses)):
            self.losses[loss] += 1
            self.first.setdefault(loss, place)
        if length := (rejection or result).fitting_length:
            self.fitting[length] += 1
        if result.origin:
            self.samplings[result.sampling] += 1
            self.days.update(filter(None, [result.origin.day]))
        if result.merged:
            self.merged += 1
        if result.altered:
            self.altered += 1
            self.first.setdefault("altered", place)
        self.duplicates += result.duplicates
        self.saved_tokens += result.saved_tokens

    @property
    def has_samples(self) -> bool:
        return bool(self.samplings)

    def _kind_of(self, loss: str) -> str:
        is_new_field = "the field" in loss and loss not in self.losses
        return _OTHER_FIELDS if is_new_field and len(self.losses) >= _MAX_KINDS else loss

    def summary(self, counts: Mapping[str, int]) -> dict[str, Any]:
        """Return the summary of a SampleSet. `counts` are those of the samples that were stored."""
        return {
            "rows": self.limit.rows,
            **counts,
            "duplicates": counts["duplicates"] + self.duplicates,
            "merged": self.merged,
            "saved_tokens": self.saved_tokens,
            "altered": self.altered,
            "rejected": dict(self.rejected.most_common()),
            "losses": dict(self.losses.most_common()),
            "fitting": sorted(self.fitting.items()),
            "days": [min(self.days), max(self.days)] if self.days else None,
            "sampling": max(self.samplings, key=self.samplings.__getitem__, default=None),
        }

    def refusal(self, name: str, listing: Path) -> Refusal:
        """Return the error for data that gave no sample, or reached the limit of rejections."""
        rows = self.limit.rows
        if not rows:
            return Refusal(f"{name} holds no rows.", "Check that it is the file you meant.")
        fix = rejection_fix(self.rejected, sorted(self.fitting.items()), any_sample=False)
        if self.limit.is_reached and not self.limit.found_nothing:
            rejected = self.rejected.total()
            found = f"{rejected} of the first {rows} rows of {name} were rejected, so no more were read"
            fix += " With data.max_rejected=1 the reading goes on."
        else:
            which = "its only row was" if rows == 1 else f"all {rows} rows read were"
            found = f"{name} gave no sample: {which} rejected, so raising data.max_rejected cannot help"
        return Refusal(
            f"{found}:{list_reasons(self.rejected, self.first)}\nAll are listed in {listing}.", fix
        )


def describe(samples: SampleSet) -> str:
    summary = samples.summary
    merged = summary.get("merged", 0)
    general = summary.get("general", 0)
    choosing = summary.get("choosing", 0)
    sessions = "request merged into its session" if merged == 1 else "requests merged into their sessions"
    counts = {
        "held out": summary["held_out"] - choosing,
        "more to choose weights and drafts on": choosing,
        f"earlier {sessions} (saving {counted(summary.get('saved_tokens', 0), 'token')})": merged,
        "general prompt added" if general == 1 else "general prompts added": general,
        "left out because training or a draft has seen their sessions": summary.get("seen", 0),
        "truncated": summary["truncated"],
        "duplicate removed" if summary["duplicates"] == 1 else "duplicates removed": summary["duplicates"],
        **{f"rejected ({reason})": count for reason, count in summary["rejected"].items()},
        **{f"used without {loss}": count for loss, count in summary.get("losses", {}).items()},
    }
    details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return f"{counted(len(samples) - choosing, 'sample')} from {counted(summary['rows'], 'row')}{details}"


def warn_of_losses(samples: SampleSet, name: str) -> None:
    first = samples.first_rejections
    if losses := samples.summary["losses"]:
        log.warning(f"Rows of {name} have text that is in no sample:{list_reasons(losses, first)}")
    if altered := samples.summary["altered"]:
        log.warning(
            f"Requests of {name} that could not be merged with the ones before: {altered}, first at "
            f"{first['altered']}. Their history differs from what was asked and answered, as when a client "
            "drops reasoning or an answer was cut off. Each is a sample with its whole history, which takes "
            "more tokens but loses nothing."
        )
    if advice := length_advice(samples.summary["fitting"]):
        log.warning(f"Rows of {name} are cut or rejected for their length. {advice}")


def list_reasons(counts: Mapping[str, int], first: Mapping[str, str]) -> str:
    return "".join(f"\n  {count} x {reason}, first at {first[reason]}" for reason, count in counts.items())


def length_advice(fitting: Sequence[Sequence[int]]) -> str:
    """Return which data.max_length to set, or "" if no row is too long.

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
    """Return what to do about rejected rows. Those that are only too long need no correcting."""
    advice = length_advice(fitting)
    go_on = "raise data.max_rejected to go on without them"
    if advice and rejected.keys() <= {"prompt too long", "answer truncated away"}:
        return f"{advice} Or {go_on}." if any_sample else advice
    correct = f"{advice} Correct the other rows" if advice else "Correct the rows"
    return f"{correct}, or {go_on}." if any_sample else f"{correct}."
