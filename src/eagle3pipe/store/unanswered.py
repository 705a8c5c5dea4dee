"""Which samples still wait for a plain server to write their answers."""

from eagle3pipe.store.answers import Answers
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.ledger import READY
from eagle3pipe.store.split import Split


def with_own_answers(splits: list[Split]) -> list[Split]:
    """The evaluation prompts first. Splits that differ only in their layers share their answers."""
    first: dict[object, Split] = {}
    for split in sorted(splits, key=lambda each: not each.held_out):
        first.setdefault(split.answers.path, split)
    return list(first.values())


def answer_files(splits: list[Split]) -> list[tuple[Split, Answers]]:
    """All that they may take answers from, each with a split that samples as it was sampled."""
    own = with_own_answers(splits)
    return [(split, answers) for split in own for answers in (split.answers, *split.other_limits.values())]


def unanswered(split: Split) -> SampleIds:
    """Some may have an answer under another data.max_length."""
    ledger, ids, answers = split.index.ledger(), split.ids, split.answers
    waiting = split.usable() & ~ledger.held_by(ledger.where(READY))
    if waiting.any():
        waiting &= ~ids.among(answers.ids()) & ~ids.among(answers.left_to_the_engine())
    return ids[waiting & split.generated if waiting.any() else waiting]


def lack_answers(splits: list[Split]) -> bool:
    return any(
        split.known_tokens(split.samples.get(each)) is None
        for split in with_own_answers(splits)
        for each in unanswered(split)
    )
