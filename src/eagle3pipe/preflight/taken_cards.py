"""GPUs that other processes hold. With `engine.answer_urls`, that is most likely the user's server."""

from eagle3pipe.engine.vllm_args import read_number
from eagle3pipe.preflight.cards import Gpu
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.system.errors import GpusTaken

_DEFAULT_SHARE = 0.9  # of each card's memory, that vLLM takes
_CROWDED = 0.5  # for any other work, a card with less than this share free counts as taken

PUT_OFF = "It is put off until the GPUs are free. The answers are written without them."


def vllm_share(case: PreflightContext) -> float:
    return read_number(case.option("--gpu-memory-utilization"), _DEFAULT_SHARE)


def with_less_free(case: PreflightContext, cards: list[Gpu], share: float = _CROWDED) -> list[Gpu]:
    """The cards on which other processes than our engines leave less than this share of the memory."""
    short = (
        card for card in cards if card.memory and card.free is not None and card.free < share * card.memory
    )
    return [card for card in short if not case.holders([card])]


def _taken_cards(case: PreflightContext) -> list[Gpu]:
    """The cards that the remaining stages need and other processes hold."""
    share = vllm_share(case) if case.needs_vllm else _CROWDED
    taken = with_less_free(case, case.engine_cards, share) + with_less_free(case, case.train_cards)
    return list(dict.fromkeys(taken))


def waits_for_cards(case: PreflightContext) -> bool:
    """Whether the user's server still holds the GPUs, so that checks which run on them are put off."""
    if not (case.settings.engine.answer_urls and (taken := _taken_cards(case))):
        return False
    return case.answers_due or (case.needs_vllm and not set(taken).isdisjoint(case.engine_cards))


def require_free_cards(case: PreflightContext) -> None:
    if taken := _taken_cards(case):
        listed = f"GPU{'s' * (len(taken) > 1)} {', '.join(card.index for card in taken)}"
        raise GpusTaken(
            f"The answers are complete. The run now needs {listed}, which other processes hold.",
            "Stop your server, and repeat the command.",
        )
