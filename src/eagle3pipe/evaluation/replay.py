"""A draft's proposals after every token of the stored answers, held against what the target wrote."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

from eagle3pipe.drafts.acceptance import before_loop, depths_of
from eagle3pipe.drafts.layer_ids import read_layer_ids
from eagle3pipe.drafts.stored import Draft
from eagle3pipe.evaluation.figures import MOST_DRAFT_TOKENS, Replayed
from eagle3pipe.samples import supervised_spans
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.progress import Progress, track
from eagle3pipe.target.facts import Target


def replay_sequence(draft: Draft, sequence: Sequence, draft_tokens: int) -> list[Replayed]:
    """Each supervised stretch is one answer, whose prompt is all that comes before it."""
    import torch

    if not (spans := supervised_spans(sequence.loss_mask)):
        return []
    ids, after = sequence.input_ids, [index for start, stop in spans for index in range(start, stop)]
    states = sequence.states_tensor()[:, :-1].flatten(1)
    proposals = (
        draft.propose(states, torch.tensor(ids.tolist()), torch.tensor(after), draft_tokens).cpu().numpy()
    )
    answers = []
    for start, stop in spans:
        answer = ids[start:stop].tolist()
        depths = depths_of(answer, proposals[after.index(start) :])
        answers.append(Replayed(sequence.sample_id, start, depths, before_loop(answer), fingerprint(answer)))
    return answers


def replay_draft(
    load: Callable[[], Draft], target: Target, store: ShardStore, sample_ids: list[str], draft_tokens: int
) -> list[Replayed]:
    """For any number of draft tokens up to this one or 7. On a GPU it works in a child, which takes its
    memory with it."""
    import torch

    arguments = load, target, store, sample_ids, max(draft_tokens, MOST_DRAFT_TOKENS)
    with track("evaluate", len(sample_ids), "samples") as progress:
        if not torch.cuda.is_available():
            return _replay(*arguments, progress.update)
        return replay_in_child(progress, *arguments)


def replay_in_child(progress: Progress, *arguments: Any) -> list[Replayed]:
    """Its progress comes back as it works, or a long evaluation would be taken for a stall."""
    context = multiprocessing.get_context("spawn")
    done = context.RawValue("q")
    with ProcessPoolExecutor(1, context, _share, (done,)) as child:
        evaluation = child.submit(_replay, *arguments, _count)  # type: ignore[call-arg]
        while wait([evaluation], 0.5).not_done:
            if done.value > progress.done:
                progress.update(done.value)
    progress.update(done.value)
    return evaluation.result()


_done: Any  # in the child: the count that its parent sees


def _share(done: Any) -> None:
    global _done
    _done = done


def _count(samples: int) -> None:
    _done.value = samples


def _replay(
    load: Callable[[], Draft],
    target: Target,
    store: ShardStore,
    sample_ids: list[str],
    draft_tokens: int,
    on_progress: Callable[[int], None],
) -> list[Replayed]:
    draft, layout = load(), store.layout
    _place(draft.model)
    found = read_layer_ids(draft.config, target), draft.head.shape[1]
    if found != (layout.draft_layers, layout.hidden_size):
        raise Refusal(
            f"The draft reads layers {found[0]} of width {found[1]}, and {store.folder} holds layers "
            f"{layout.draft_layers} of width {layout.hidden_size}.",
            "Run with redo=export.",
        )
    answers, done = [], set()
    for sequence in store.sequences(sample_ids):
        answers += replay_sequence(draft, sequence, draft_tokens)
        done.add(sequence.sample_id)
        on_progress(len(done))
    return answers


def _place(model: Any) -> None:
    """On a GPU with room for it. If an engine fills them all, on the CPU."""
    import torch

    needed = sum(parameter.nbytes for parameter in model.parameters()) + 8 * 2**30
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if torch.cuda.mem_get_info(index)[0] > needed:
            model.to(torch.device("cuda", index))
            return
    model.float()
