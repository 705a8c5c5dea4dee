"""Acceptance length, by replaying vLLM's greedy decode loop on stored answers.

Accuracy averaged over all tokens oversells a draft: a server skips the easy stretches that it has
accepted, and starts each draft just where the last one failed.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from eagle3pipe.drafts.stored import Draft, read_layer_ids
from eagle3pipe.errors import Refusal
from eagle3pipe.progress import Progress, track
from eagle3pipe.samples import supervised_spans
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.target.facts import Target

_EXAMPLES = 6
_RESAMPLES = 2000
_INTERVAL = (0.025, 0.975)


@dataclass(frozen=True)
class Replayed:
    """One request to a server."""

    sample_id: str
    prompt_ids: list[int]
    answer_ids: list[int]
    runs: list[int]  # accepted tokens of each draft

    @property
    def accepted(self) -> list[bool]:
        """For each token, whether it came from the draft."""
        marks = [False] + [mark for run in self.runs for mark in [True] * run + [False]]
        return marks[: len(self.answer_ids)]


def accepted_runs(answer: list[int], proposals: list[list[int]]) -> list[int]:
    """The decode loop. `proposals[i]` is the draft that follows `answer[i]`.

    The first token comes from the prefill, undrafted. After that each draft yields its accepted
    tokens and one of the target's own, and a draft is made as long as a token is still to come.
    """
    runs, newest = [], 0
    while newest < len(answer) - 1:
        draft = proposals[newest]
        truth = answer[newest + 1 : newest + 1 + len(draft)]
        run = next((n for n, token in enumerate(truth) if token != draft[n]), len(truth))
        runs.append(run)
        newest += run + 1
    return runs


def replay_sequence(draft: Draft, sequence: Sequence, draft_tokens: int) -> list[Replayed]:
    """Each supervised stretch is one answer, whose prompt is all that comes before it."""
    import torch

    if not (spans := supervised_spans(sequence.loss_mask)):
        return []
    ids, after = sequence.input_ids.tolist(), [index for start, stop in spans for index in range(start, stop)]
    states = sequence.states_tensor()[:, :-1].flatten(1)
    proposed = draft.propose(states, torch.tensor(ids), torch.tensor(after), draft_tokens)
    proposals = dict(zip(after, proposed.tolist(), strict=True))
    answers = []
    for start, stop in spans:
        runs = accepted_runs(ids[start:stop], [proposals[index] for index in range(start, stop)])
        answers.append(Replayed(sequence.sample_id, ids[:start], ids[start:stop], runs))
    return answers


def summarise(answers: Iterable[Replayed], draft_tokens: int) -> dict[str, Any]:
    by_sample: dict[str, list[int]] = {}
    examples: list[dict[str, Any]] = []
    tokens = 0
    for answer in answers:
        by_sample.setdefault(answer.sample_id, []).extend(answer.runs)
        tokens += len(answer.answer_ids)
        if len(examples) < _EXAMPLES:
            shown = {"prompt_ids": answer.prompt_ids, "answer_ids": answer.answer_ids}
            examples.append({**shown, "accepted": answer.accepted})
    runs = np.array([run for sample in by_sample.values() for run in sample])
    if not len(runs):
        raise Refusal(
            "No evaluation prompt has an answer of two tokens or more, so there is nothing to draft.",
            "Give other prompts in evaluate.path, or raise data.max_length.",
        )
    shares = _resampled_shares([sample for sample in by_sample.values() if sample], draft_tokens)
    return {
        "acceptance_length": 1 + float(runs.mean()),
        "acceptance_by_position": [float((runs > position).mean()) for position in range(draft_tokens)],
        "confidence_interval": np.quantile(1 + shares.sum(axis=1), _INTERVAL).tolist(),
        "confidence_interval_by_position": np.quantile(shares, _INTERVAL, axis=0).T.tolist(),
        "samples": len(by_sample),
        "tokens": tokens,
        "drafts": len(runs),
        "accepted": int(runs.sum()),
        "draft_tokens": draft_tokens,
        "examples": examples,
    }


def _resampled_shares(samples: list[list[int]], draft_tokens: int) -> npt.NDArray[np.float64]:
    """Acceptance by position, [resamples, positions]. Draws whole samples, whose drafts are alike."""
    # [samples, 1 + positions]: the drafts with at least 0, 1, ... accepted tokens
    counts = np.array([(np.c_[runs] >= np.arange(draft_tokens + 1)).sum(axis=0) for runs in samples])
    generator = np.random.default_rng(0)
    sums = np.array([generator.choice(counts, len(counts)).sum(axis=0) for _ in range(_RESAMPLES)])
    return sums[:, 1:] / sums[:, :1]


def evaluate_draft(
    folder: Path, target: Target, store: ShardStore, sample_ids: list[str], draft_tokens: int
) -> dict[str, Any]:
    """The content of evaluation.json. On a GPU it works in a child, which takes its memory with it."""
    import torch

    with track("evaluate", len(sample_ids), "samples") as progress:
        if not torch.cuda.is_available():
            return _evaluate(folder, target, store, sample_ids, draft_tokens, progress.update)
        return evaluate_in_child(progress, folder, target, store, sample_ids, draft_tokens)


def evaluate_in_child(progress: Progress, *arguments: Any) -> dict[str, Any]:
    """Its progress comes back as it works, or a long evaluation would be taken for a stall."""
    context = multiprocessing.get_context("spawn")
    done = context.RawValue("q")
    with ProcessPoolExecutor(1, context, _share, (done,)) as child:
        evaluation = child.submit(_evaluate, *arguments, _count)  # type: ignore[call-arg]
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


def _evaluate(
    folder: Path,
    target: Target,
    store: ShardStore,
    sample_ids: list[str],
    draft_tokens: int,
    on_progress: Callable[[int], None],
) -> dict[str, Any]:
    draft, layout = Draft.load(folder), store.layout
    _place(draft.model)
    found = read_layer_ids(draft.config, target), draft.head.shape[1]
    if found != (layout.draft_layers, layout.hidden_size):
        raise Refusal(
            f"{folder} reads layers {found[0]} of width {found[1]}, and {store.folder} holds layers "
            f"{layout.draft_layers} of width {layout.hidden_size}.",
            "Run with redo=export.",
        )

    def answers() -> Iterable[Replayed]:
        done = set()
        for sequence in store.sequences(sample_ids):
            yield from replay_sequence(draft, sequence, draft_tokens)
            done.add(sequence.sample_id)
            on_progress(len(done))

    return summarise(answers(), draft_tokens)


def _place(model: Any) -> None:
    """On a GPU with room for it. If an engine fills them all, on the CPU."""
    import torch

    needed = sum(parameter.nbytes for parameter in model.parameters()) + 8 * 2**30
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if torch.cuda.mem_get_info(index)[0] > needed:
            model.to(torch.device("cuda", index))
            return
    model.float()
