"""What preparation hands to extraction."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Turn = tuple[list[int], list[int]]  # a prompt, which holds all earlier turns, and its answer


@dataclass(frozen=True)
class Tokens:
    """One sequence as the server sees it."""

    input_ids: list[int]
    loss_mask: list[int]  # 1 where the target wrote the token, or would have


@dataclass(frozen=True)
class Sample:
    # 32 hex digits, from the content alone (tokens, mask, `generate`, `conversation`): a sample keeps
    # its id, and so its shard, when rows are added or moved.
    id: str
    source: str
    row: int
    held_out: bool
    input_ids: list[int]  # the whole text; with `generate`, the first prompt only
    loss_mask: list[int]
    generate: bool  # the target is still to write the answers
    conversation: str | None = None  # JSON for rendering later prompts, if `generate` and there are any


class CannotGoOn(Exception):
    """A conversation has further turns, but the chat template turns down what the target wrote."""


def supervised_spans(loss_mask: npt.ArrayLike) -> list[list[int]]:
    """The start and stop of each answer. The first token is in none, since it has no prompt."""
    mask = np.concatenate([[False, False], np.asarray(loss_mask, bool)[1:], [False]])
    return list(np.flatnonzero(mask[1:] != mask[:-1]).reshape(-1, 2).tolist())


def turns_of(tokens: Tokens) -> list[Turn]:
    ids = tokens.input_ids
    return [(ids[:start], ids[start:stop]) for start, stop in supervised_spans(tokens.loss_mask)]
