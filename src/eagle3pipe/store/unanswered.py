"""Which samples still wait for a plain server to write their answers."""

from eagle3pipe.store.answers import Answers
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.ledger import READY
from eagle3pipe.store.split import Split


def with_own_answers(splits: list[Split]) -> list[Split]:
    """One split for each file of answers, the evaluation prompts first.

    Splits that differ only in their layers share a file.
    """
    first: dict[object, Split] = {}
    for split in sorted(splits, key=lambda each: not each.held_out):
        first.setdefault(split.answers.path, split)
    return list(first.values())


def answer_files(splits: list[Split]) -> list[tuple[Split, Answers]]:
    """Every file that the splits may take answers from, each with a split of the same sampling."""
    own = with_own_answers(splits)
    return [(split, answers) for split in own for answers in (split.answers, *split.other_limits.values())]


def unanswered(split: Split) -> SampleIds:
    """The samples that lack an answer. Some of them may have one under another data.max_length."""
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
