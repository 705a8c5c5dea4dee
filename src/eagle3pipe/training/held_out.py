"""Acceptance length during training, by the fast step."""

import numpy as np

from eagle3pipe.drafts.acceptance import before_loop, depths_of, drafts_in
from eagle3pipe.drafts.step.batch import Batch
from eagle3pipe.samples import supervised_spans
from eagle3pipe.training.start import Trainee

_MEASUREMENTS = 10  # in a training, the one at its end included


def is_measured_before(start: float, stop: float) -> bool:
    """Whether to measure before the step that takes the training from share `start` to `stop`.

    Only shares decide, so neither a resume nor train.checkpoint_every changes which weights may be exported.
    """
    return start > 0 and int(start * _MEASUREMENTS) < min(int(stop * _MEASUREMENTS), _MEASUREMENTS - 1)


def accepted_runs(trainee: Trainee, batch: Batch) -> list[int]:
    """The accepted tokens of each draft that a server would make in this batch's answers, loops left out."""
    proposals = np.array(trainee.blueprint.token_ids)[trainee.learner.propose(batch).numpy()]
    runs, start = [], 0
    for length, ending in zip(batch.lengths, batch.endings, strict=True):
        here = slice(start, start := start + length)
        # With the two tokens that a batch leaves out, so that row i of it is token i + 1.
        tokens = np.r_[0, batch.input_ids[here].numpy(), ending]
        for first, stop in supervised_spans(np.r_[False, batch.loss_mask[here].numpy(), ending >= 0]):
            answer = tokens[first:stop]
            depths = depths_of(answer, proposals[here][first - 1 :])[: before_loop(answer) - 1]
            runs += [accepted for _, accepted in drafts_in(depths, proposals.shape[1])]
    return runs
