"""GPUs that other processes hold. With `engine.answer_urls`, that is most likely the user's server."""

from eagle3pipe.engine.vllm_args import read_number
from eagle3pipe.errors import CardsTaken
from eagle3pipe.preflight.cards import Card
from eagle3pipe.preflight.case import Case

_DEFAULT_SHARE = 0.9  # of each card, that vLLM takes

PUT_OFF = "It is put off until the GPUs are free. The answers are written without them."


def vllm_share(case: Case) -> float:
    return read_number(case.option("--gpu-memory-utilization"), _DEFAULT_SHARE)


def with_less_free(case: Case, cards: list[Card], share: float) -> list[Card]:
    """Without those that an engine of ours holds."""
    short = (
        card for card in cards if card.memory and card.free is not None and card.free < share * card.memory
    )
    return [card for card in short if not case.holders([card])]


def taken_cards(case: Case) -> list[Card]:
    """Of those that the remaining stages need."""
    for_the_engine = with_less_free(case, case.engine_cards, vllm_share(case) if case.needs_vllm else 0.5)
    return list(dict.fromkeys(for_the_engine + with_less_free(case, case.train_cards, 0.5)))


def waits_for_cards(case: Case) -> bool:
    """Whether nothing may be tried on them yet. Also on a repeat for which the server is not stopped."""
    if not (case.settings.engine.answer_urls and (taken := taken_cards(case))):
        return False
    return case.answers_due or (case.needs_vllm and not set(taken).isdisjoint(case.engine_cards))


def require_free_cards(case: Case) -> None:
    if taken := taken_cards(case):
        listed = f"GPU{'s' * (len(taken) > 1)} {', '.join(card.index for card in taken)}"
        raise CardsTaken(
            f"The answers are complete. The run now needs {listed}, which other processes hold.",
            "Stop your server, and repeat the command.",
        )
