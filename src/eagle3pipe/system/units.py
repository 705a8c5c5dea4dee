"""Counts, sizes and durations as people write them."""

import re

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_duration(value: object) -> object:
    """Seconds in text such as `90s`, `10m`, `24h` or `2d`. Anything but text passes through."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
    if not match or match[2] not in _SECONDS:
        raise ValueError("write a duration as seconds, or like 90s, 10m, 24h or 2d")
    return float(match[1]) * _SECONDS[match[2]]


def show_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    if seconds < 3 * 86400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


def show_bytes(count: float) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 sample`, `2,000 samples`. Give `plural` where adding an s is wrong, as in `row is`, `rows are`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def short_list(items: list[str], most: int = 5) -> str:
    """A list for a message, cut short if it is long."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown
