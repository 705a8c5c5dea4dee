"""Which draft to serve, why, and how much faster that is, in sentences."""

from collections.abc import Mapping
from typing import Any

from eagle3pipe.evaluation.figures import FEWEST_PROMPTS, Figures
from eagle3pipe.pipeline.ranking import Contender, Ranking, Score, lead_of

FROM_STEP_COSTS = "from hardware.step_costs (the presets' are for Kimi on eight SM120 cards)"


def verdict(ranking: Ranking) -> str:
    if not ranking.ranked:
        return "No draft has been measured here."
    doubts = served_doubts(ranking.ranked[0])
    return " ".join([*_fruitless(ranking), _comparison(ranking), *doubts, *_also_ran(ranking)])


def _also_ran(ranking: Ranking) -> list[str]:
    """Said of the last command's draft, if the comparison leaves it out."""
    return [
        f"The last command's, {ranking.title(each)}, is in place {place} of {len(ranking.ranked)}."
        for place, each in enumerate(ranking.ranked[1:], 2)
        if ranking.latest and each.name == ranking.latest.about["draft"] and each is not _rival(ranking)
    ]


def _rival(ranking: Ranking) -> Contender:
    others = ranking.ranked[1:]
    return next((each for each in others if each.name == ranking.baseline), others[0])


def _fruitless(ranking: Ranking) -> list[str]:
    """Said of a fine-tune that is no better than its start."""
    order, tuned = [each.name for each in ranking.ranked], ranking.latest and ranking.latest.about["draft"]
    if ranking.start not in order or tuned not in order[order.index(ranking.start) :]:
        return []
    stays = ", so that one stays the best" * (order[0] == ranking.start)
    return [f"No checkpoint of this fine-tune beats the draft that it started from{stays}."]


def served_doubts(contender: Contender) -> list[str]:
    served = contender.score and contender.score.figures.get("served")
    if not served or served["agrees"]:
        return []
    return [
        "But vLLM has not been shown to draft as the replay does: served, its acceptance length was "
        f"{served['acceptance_length']:.3f}."
    ]


def _comparison(ranking: Ranking) -> str:
    """The best draft against the baseline, and against the next best."""
    best, *others = ranking.ranked
    ours, title = _score(best), ranking.title(best)
    if not others:
        return (
            f"Serve {title}, the only draft measured on these prompts. To learn whether it beats "
            "another, set evaluate.baseline."
        )
    rival = _rival(ranking)
    theirs, lead = _score(rival), lead_of(ours, _score(rival))
    found = f"acceptance length {ours.length:.3f} against {theirs.length:.3f}"
    if lead["samples"] < FEWEST_PROMPTS:
        return (
            f"There are too few prompts to compare {title} with {ranking.title(rival)}: {found}, on "
            f"{lead['samples']}. Give more in evaluate.path. The serve command and `export` take the first."
        )
    low, high = lead["difference_interval"]
    found += f", a difference of {lead['difference']:+.3f} (95%: {low:+.3f} to {high:+.3f})"
    if low <= 0:
        return (
            f"These {lead['samples']:,} prompts cannot tell {title} from {ranking.title(rival)}: {found}. "
            "Serve either, or measure on more prompts. The serve command and `export` take the first."
        )
    said = f"Serve {title}. It beats {ranking.title(rival)} on the same {lead['samples']:,} prompts: {found}."
    if rival is not others[0] and lead_of(ours, _score(others[0]))["difference_interval"][0] <= 0:
        said += f" The prompts cannot tell it from {ranking.title(others[0])}."
    return said


def _score(contender: Contender) -> Score:
    assert contender.score is not None
    return contender.score


def caveats(contender: Contender) -> list[str]:
    said = []
    if contender.is_flattered:
        said.append(
            "The exported weights were chosen on these same prompts, which flatters the figure a little. "
            "For one that is free of that, set evaluate.path to new prompts; nothing is trained again."
        )
    looping = _score(contender).figures.get("looping", {})
    if looping.get("answers"):
        said.append(
            f"{looping['answers']:,} of the answers got stuck in a loop. Their {looping['tokens']:,} "
            f"repeated tokens, with an acceptance length of {looping['acceptance_length']:.2f}, are left "
            "out of every figure."
        )
    return said


def describe_measurement(figures: Figures) -> str:
    sampling = f"temperature {figures['temperature']:g}" if figures["temperature"] else "greedy"
    return f"{figures['samples']:,} prompts, {sampling}, {figures['draft_tokens']} draft tokens"


def describe_speed(speed: Mapping[str, Any], draft_tokens: int) -> list[str]:
    """A heading, and a line for each number of streams."""
    how = f"An estimate {FROM_STEP_COSTS}" if speed["estimate"] else "Measured in vLLM"
    lines = [f"{how}, with {draft_tokens} draft tokens against no draft:"]
    for streams, row in speed["by_streams"].items():
        line = f"{streams} stream{'s' * (streams != '1')}: {row['speedup']:.2f} times as fast"
        if "tokens_per_second" in row:
            rates = row["tokens_per_second"], row["tokens_per_second_without_draft"]
            line += " ({:,.1f} against {:,.1f} tokens/s)".format(*rates)
        lines.append(f"{line}; {describe_advice(row, draft_tokens)}")
    return lines


def describe_rates(served: Mapping[str, Any]) -> str:
    return (
        "{tokens_per_second:,.1f} tokens/s against {tokens_per_second_without_draft:,.1f} without a draft; "
        "in batches {batched_tokens_per_second:,.1f} against {batched_tokens_per_second_without_draft:,.1f}"
    ).format_map(served)


def describe_advice(row: Mapping[str, Any], draft_tokens: int) -> str:
    if (count := row["recommended_draft_tokens"]) is None:
        return "use no draft"
    estimate = f", for an estimated {row['recommended_speedup']:.2f}" * (count != draft_tokens)
    return f"use {count} draft token{'s' * (count > 1)}{estimate}"
