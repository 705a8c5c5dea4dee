"""How much faster a draft makes serving: its acceptance length, over what a step with it costs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_WORTHWHILE = 1.05  # a draft also takes memory from the cache, and timings scatter by about as much

StepCosts = Mapping[int, Mapping[int, float]]  # in steps without a draft: by streams, then by draft tokens

# Where no costs are known: each draft token adds a pass of the draft, and a token for the target to check.
# A twentieth of a step is a generous guess; the presets' reported costs are three times that or more.
_LEAST_COSTS: StepCosts = {1: {1: 1.05}}


def step_cost(known: Mapping[int, float], draft_tokens: int) -> float:
    """Interpolated linearly between the known costs, and extrapolated beyond. No draft token costs 1."""
    counts, costs = zip((0, 1.0), *sorted(known.items()), strict=True)
    slope = max((costs[-1] - costs[-2]) / (counts[-1] - counts[-2]), 0)
    return float(np.interp(draft_tokens, counts, costs)) + slope * max(draft_tokens - counts[-1], 0)


def advise(costs: StepCosts, figures: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By streams: the speed-up as measured, and the best number of draft tokens, if any number helps."""
    chosen = figures["draft_tokens"]
    by_count = figures.get("by_draft_tokens", {})
    lengths = {int(count): each["acceptance_length"] for count, each in by_count.items()}
    lengths[chosen] = figures["acceptance_length"]
    advice = {}
    for streams, known in sorted(costs.items()):
        gains = {count: length / step_cost(known, count) for count, length in sorted(lengths.items())}
        best = max(gains, key=gains.__getitem__)
        helps = gains[best] >= _WORTHWHILE
        advice[str(streams)] = {
            "step_cost": step_cost(known, chosen),
            "speedup": gains[chosen],
            "recommended_draft_tokens": best if helps else None,
            "recommended_speedup": gains[best] if helps else 1.0,
        }
    return advice


def speed_of(figures: Mapping[str, Any], given: StepCosts | None) -> dict[str, Any] | None:
    """`speed` of evaluation.json: by the served rates, or else by `hardware.step_costs`."""
    rates = figures.get("served", {}).get("by_streams", {})
    costs = {}
    for streams, rate in rates.items():
        drafted, plain = rate["tokens_per_second"], rate["tokens_per_second_without_draft"]
        costs[int(streams)] = {figures["draft_tokens"]: figures["acceptance_length"] * plain / drafted}
    advice = advise(costs or given or {}, figures)
    by_streams = {streams: rates.get(streams, {}) | row for streams, row in advice.items()}
    return {"estimate": not rates, "by_streams": by_streams} if advice else None


def can_speed_up(figures: Mapping[str, Any], given: StepCosts | None) -> bool:
    """Whether the draft can make serving faster, at any number of streams and of draft tokens."""
    speed = speed_of(figures, given or _LEAST_COSTS)
    return speed is not None and any(row["recommended_draft_tokens"] for row in speed["by_streams"].values())
