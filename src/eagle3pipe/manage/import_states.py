"""`eagle3pipe import`: take in the `hs_N.safetensors` files that speculators extracted."""

import logging
from pathlib import Path

from eagle3pipe.engine.handover import BadStates, read_states
from eagle3pipe.extraction.packer import Packer, Work, as_sequence
from eagle3pipe.pipeline.run import Run
from eagle3pipe.samples import Tokens
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import size_of
from eagle3pipe.system.progress import track
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)

_SHOWN = 10
_FIRST_FILES = 50  # if all of these are wrong, so is the pair of folders


def import_hidden_states(run: Run, states: Path) -> tuple[int, int]:
    """Returns how many training samples are now in shards, and how many are not. The files are only read.

    The files do not say which layers they hold. When the engine answers the evaluation prompts, the
    canary holds its states against these, and stops the run if they differ.
    """
    if not any(states.glob("hs_*.safetensors")):
        raise Refusal(
            f"{states} holds no hs_N.safetensors files.", "Give the folder that speculators wrote them to."
        )
    run.run_stage("prepare")
    run.artifacts.require_both_splits()
    run.note_artifacts("extract")
    run.record.save()
    split, shards = run.artifacts.training_split, run.settings.shards
    split.check_shards()
    new = split.ids[split.index.ledger().unrecorded(split.usable())]
    room = float("inf")
    if shards.disk_budget is not None:
        room = shards.disk_budget / 2 - size_of(split.store.folder.parent)
    packer = Packer(Work(split, [], new, room), shards.max_tokens)
    taken, problems = 0, []
    try:
        with track("import", len(new), "samples") as progress:
            for sample in map(split.samples.get, new):
                progress.advance()
                path = states / f"hs_{sample.row - 1}.safetensors"
                if not path.exists():
                    continue
                try:
                    found = read_states(path, sample.input_ids[:-1], split.store.layout, prefix=True)
                except BadStates as error:
                    problems.append(f"{path}: {error}")
                    if not taken and len(problems) == _FIRST_FILES:
                        break
                    continue
                sequence = as_sequence(sample.id, Tokens(sample.input_ids, sample.loss_mask), found)
                if not packer.add([sequence]):
                    log.warning("Half of shards.disk_budget is used; the engine will prefill the rest.")
                    break
                taken += 1
        packer.seal()
    finally:
        packer.abandon()
    if problems and not taken and len(new) == len(split.ids):
        raise Refusal(
            f"None of the files could be used. {problems[0]}.",
            "They must be of this dataset and this model, with four layers: the three for the draft, and "
            "the last.",
        )
    for problem in problems[:_SHOWN]:
        log.warning("Left out %s.", problem)
    if len(problems) > _SHOWN:
        log.warning("Left out %s.", counted(len(problems) - _SHOWN, "more file"))
    unused = len(list(states.glob("hs_*.safetensors"))) - len(split.samples)
    if unused > 0:
        log.warning(
            "%s to no sample. Such rows were rejected, duplicates, or beyond data.max_samples.",
            counted(unused, "file belongs", "files belong"),
        )
    return len(split.ids) - len(new) + taken, len(new) - taken
