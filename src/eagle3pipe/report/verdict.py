"""Which draft to serve, why, and how much faster that is, in sentences."""

from collections.abc import Mapping
from typing import Any

from eagle3pipe.evaluation.figures import FEWEST_PROMPTS, Figures
from eagle3pipe.evaluation.speed import can_speed_up, speed_of
from eagle3pipe.pipeline.verdicts import Verdict
from eagle3pipe.report.ranking import RankedDraft, Ranking
from eagle3pipe.system.units import counted

FROM_STEP_COSTS = "from hardware.step_costs (the presets' are for Kimi on eight SM120 cards)"


def verdict(ranking: Ranking, standing: Ranking | None = None) -> str:
    """`standing` is the ranking that `export` goes by, if it is another."""
    if ranking.verdict is None:
        return "No draft has been measured here."
    best = ranking.ranked[0]
    stays = _stays(ranking, standing)
    slow = too_slow(best, ranking)
    said = [f"Serve no draft: even the best {slow}."] if slow and not stays else []
    said += [*_fruitless(ranking), _comparison(ranking, ranking.verdict, serve=not (slow or stays))]
    return " ".join([*stays, *said, *served_doubts(best), *_also_ran(ranking, ranking.verdict)])


def _stays(ranking: Ranking, standing: Ranking | None) -> list[str]:
    if standing is None or standing.verdict is None or standing.ranked[0].name == ranking.ranked[0].name:
        return []
    title = standing.title(standing.ranked[0])
    return [f"The verdict of {standing.verdict.date} stands, so {title} stays the draft to serve and export."]


def too_slow(draft: RankedDraft, ranking: Ranking) -> str | None:
    """The rest of a sentence about a draft that would not make serving faster."""
    score = draft.score
    if score is None or can_speed_up(score.figures, ranking.step_costs):
        return None
    how = ""
    if speed := speed_of(score.figures, ranking.step_costs):
        how = ", by the estimate" if speed["estimate"] else ", as measured in vLLM"
    length = score.acceptance_length
    return f"has an acceptance length of {length:.3f}, too low to pay for its own drafting time{how}"


def _also_ran(ranking: Ranking, found: Verdict) -> list[str]:
    """Where the last command's draft stands, if the comparison leaves it out."""
    return [
        f"The last command measured {ranking.title(each)}, which ranks {place} of {len(ranking.ranked)}."
        for place, each in enumerate(ranking.ranked[1:], 2)
        if ranking.latest and each.name == ranking.latest.draft and each.name != found.rival
    ]


def _fruitless(ranking: Ranking) -> list[str]:
    """Said of a fine-tune that is no better than its start."""
    order = [draft.name for draft in ranking.ranked]
    tuned = ranking.latest and ranking.latest.draft
    if ranking.start not in order or tuned not in order[order.index(ranking.start) :]:
        return []
    stays = ", so that one stays the best" if order[0] == ranking.start else ""
    return [f"No checkpoint of this fine-tune beats the draft that it started from{stays}."]


def served_doubts(draft: RankedDraft) -> list[str]:
    served = draft.score and draft.score.figures.get("served")
    if not served or served["agrees"]:
        return []
    return [
        "But the check in vLLM did not confirm this figure: served, its acceptance length was "
        f"{served['acceptance_length']:.3f}."
    ]


def _comparison(ranking: Ranking, found: Verdict, serve: bool) -> str:
    best, lead = ranking.title(ranking.ranked[0]), found.lead
    choice = f"Serve {best}" if serve else f"The best of this comparison is {best}"
    if found.rival is None or lead is None:
        return f"{choice}, the only ranked draft. To compare it with another, set evaluate.baseline."
    rival = ranking.title(ranking.named(found.rival))
    why = ", which led on the prompts that choose" if lead["difference"] < 0 else ""
    default = f" The serve command and `export` use the first of the two{why}." if serve else ""
    figures = f"acceptance length {found.lengths[found.best]:.3f} against {found.lengths[found.rival]:.3f}"
    if lead["samples"] < FEWEST_PROMPTS:
        return (
            f"There are too few prompts to compare {best} with {rival}: {figures}, on "
            f"{counted(lead['samples'], 'prompt')}. Give more in evaluate.path.{default}"
        )
    low, high = lead["difference_interval"]
    figures += f", a difference of {lead['difference']:+.3f} (95%: {low:+.3f} to {high:+.3f})"
    if not found.is_decisive:
        return (
            f"These {lead['samples']:,} prompts cannot tell {best} from {rival}: {figures}. "
            f"{'Serve either, or measure' if serve else 'Measure'} on more prompts.{default}"
        )
    return f"{choice}. On the same {lead['samples']:,} prompts, it beats {rival}: {figures}."


def caveats(draft: RankedDraft) -> list[str]:
    said = []
    if draft.is_flattered:
        said.append(
            "The exported weights were chosen on these same prompts, which flatters the figure a little. "
            "For an unbiased one, set evaluate.path to new prompts; nothing is trained again."
        )
    looping = draft.score.figures.get("looping", {}) if draft.score else {}
    if looping.get("answers"):
        said.append(
            f"{looping['answers']:,} of the answers got stuck in a loop. Their {looping['tokens']:,} "
            f"repeated tokens, with an acceptance length of {looping['acceptance_length']:.2f}, are left "
            "out of every figure."
        )
    return said


def describe_measurement(figures: Figures) -> str:
    sampling = f"temperature {figures['temperature']:g}" if figures["temperature"] else "greedy"
    tokens = counted(figures["draft_tokens"], "draft token")
    return f"{counted(figures['samples'], 'prompt')}, {sampling}, {tokens}"


def describe_speed(speed: Mapping[str, Any], draft_tokens: int) -> list[str]:
    """A heading, and a line for each number of streams."""
    how = f"An estimate {FROM_STEP_COSTS}" if speed["estimate"] else "Measured in vLLM"
    lines = [f"{how}, with {counted(draft_tokens, 'draft token')} against no draft:"]
    for streams, row in speed["by_streams"].items():
        line = f"{counted(int(streams), 'request')} at once: {row['speedup']:.2f} times as fast"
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
    count = row["recommended_draft_tokens"]
    if count is None:
        return "use no draft"
    advice = f"use {counted(count, 'draft token')}"
    if count != draft_tokens:
        advice += f", for an estimated {row['recommended_speedup']:.2f} times"
    return advice
