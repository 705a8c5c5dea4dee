"""The training loop that every rank runs: rounds, steps, validation and checkpoints."""

import logging
import math
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from eagle3pipe.drafts.eagle3.batch import Batch, accepted_runs
from eagle3pipe.store.checkpoints import (
    Cursor,
    best_weights,
    discard_best_weights,
    new_best_weights,
    new_checkpoint,
    verified_checkpoint,
)
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.metrics import append_metrics, mark_start, metrics_path
from eagle3pipe.store.rounds import Round, read_round
from eagle3pipe.store.shard_file import DamagedShard
from eagle3pipe.store.shards import Location, ShardStore
from eagle3pipe.store.training import Ending, Job
from eagle3pipe.system.errors import StageFailure
from eagle3pipe.system.files import sync
from eagle3pipe.system.units import counted
from eagle3pipe.system.watchdog import Pace
from eagle3pipe.training.group import Group, peak_memory
from eagle3pipe.training.loader import Loaded, Loader
from eagle3pipe.training.packing import (
    Step,
    learning_rate,
    micro_batches,
    pack,
    plan_steps,
    row_tokens,
    share_of,
)
from eagle3pipe.training.start import TrainState, first_state, resumed_state
from eagle3pipe.training.step import StepResult

log = logging.getLogger(__name__)

_MEASUREMENTS = 10  # of the acceptance length in a training, the one at its end included

# Called with the steps done, an estimate of all steps, and a note.
OnStep = Callable[[int, int, str], None]
# Called when the ranks begin anything but a step, for whoever watches for a stall.
OnPhase = Callable[[str, Pace], None]


class _Pause(Exception):
    """Raised on all ranks at the same point, between steps."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


@dataclass(frozen=True)
class _LocatedRound:
    """A round, and where its samples and the held-out ones lie."""

    round: Round[SampleIds]
    located: dict[str, list[Location]]
    held_out: list[Location]


def _is_measured_before(start: float, stop: float) -> bool:
    """Whether to measure before the step that takes the training from share `start` to `stop`.

    Only shares decide, so neither a resume nor train.checkpoint_every changes which weights may be exported.
    """
    return start > 0 and int(start * _MEASUREMENTS) < min(int(stop * _MEASUREMENTS), _MEASUREMENTS - 1)


class TrainingLoop:
    """Goes on from the newest checkpoint. Once `stop` is set on any rank, all checkpoint and return."""

    state: TrainState  # once the first round is there

    def __init__(
        self,
        folder: Path,
        job: Job,
        ranks: Group,
        stop: threading.Event,
        on_step: OnStep,
        on_phase: OnPhase = lambda *_: None,
    ) -> None:
        self.folder = folder
        self.job = job
        self.settings = job.train
        self.ranks = ranks
        self.stop = stop
        self.on_step = on_step
        self.on_phase = on_phase
        self.store = ShardStore.open(job.shards)
        self.validation_store = ShardStore.open(job.validation_shards)
        self.resumed = ranks.on_first(lambda: verified_checkpoint(folder))
        self.cursor = self.resumed.cursor if self.resumed else Cursor()
        self.saved = self.cursor
        self.last_step_finite = True

    def run(self) -> Ending:
        if self.cursor.finished:
            return "finished"
        try:
            self.ranks.on_first(lambda: mark_start(self.folder, self.cursor.step))
            work = self._await_round()
            self.state = self._start(work)
            while True:
                self._train_round(work)
                finished = work.round.last or self.cursor.step == self.settings.max_steps
                self._validate(work, candidate=finished, last=finished)
                self.cursor = replace(
                    self.cursor, round=work.round.index + 1, round_step=0, fixed_rows=False, finished=finished
                )
                self._save()
                if finished:
                    return "finished"
                work = self._await_round()
        except _Pause as pause:
            if self.cursor != self.saved and self.last_step_finite:
                self._save()
            return pause.ending

    def _start(self, work: _LocatedRound) -> TrainState:
        if self.resumed is not None:
            log.info("Resuming from step %d.", self.cursor.step)
            return resumed_state(self.folder / self.resumed.path.name, self.job, self.ranks)
        try:
            return first_state(self.folder, self.job, self.store, work.located, self.ranks)
        except DamagedShard as damaged:
            raise self._invalidate(self.store, {damaged.path.stem: damaged.reason}) from None

    def _await_round(self) -> _LocatedRound:
        while True:
            if any(self.ranks.gather(self.stop.is_set())):
                raise _Pause("stopped")
            found = self.ranks.on_first(self._find_round)
            if isinstance(found, _LocatedRound):
                return found
            if found is not None or not self.job.wait_for_rounds:
                raise _Pause(found or "needs_round")
            self.on_phase("waiting for a round", "waiting")
            time.sleep(0.2)

    def _find_round(self) -> _LocatedRound | Ending | None:
        round_ = read_round(self.folder, self.cursor.round)
        if round_ is None:
            return None
        self.on_phase(f"starting round {round_.index + 1}", "slow")
        located = self.store.locate(round_.samples)
        if missing := set(round_.samples) - located.keys():
            raise StageFailure(
                f"Round {round_.index + 1} of {self.folder} has {counted(len(missing), 'sample')} "
                f"that no shard in {self.store.folder} holds.",
                "Repeat the command, which prefills them again.",
            )
        if any(at.shard.state != "ready" for sequences in located.values() for at in sequences):
            return "needs_round"  # damaged earlier, or retired before we went back to an older checkpoint
        held_out = self.validation_store.locate(self.job.validation_ids)
        sequences = [at for sample_id in sorted(held_out) for at in held_out[sample_id]]
        return _LocatedRound(round_, located, sequences)

    def _train_round(self, work: _LocatedRound) -> None:
        done = self.cursor.round_step
        limit = self.settings.max_steps
        end = None if limit is None else done + limit - self.cursor.step
        plan = plan_steps(work.round, work.located, self.settings, self.cursor.fixed_rows)
        steps, to_read = tee(islice(plan, done, end))
        loader = Loader(self.store, pinned=self.ranks.device.type == "cuda")
        shares = (share_of(step.rows, self.ranks.rank, self.ranks.count) for step in to_read)
        mine = (micro_batches(rows, self.settings.micro_batch_tokens) for rows in shares)
        checkpoint_due = False
        began = time.monotonic()
        with closing(loader.stream(mine)) as stream:
            for step, loaded in zip(steps, stream, strict=True):
                candidate = _is_measured_before(*self._progress(step))
                if (candidate or checkpoint_due) and self.last_step_finite:
                    self._validate(work, candidate)
                    if checkpoint_due:
                        self._save()
                    checkpoint_due = False
                    began = time.monotonic()
                sample_ids = self._sync(self.store, loaded.damage, loaded.sample_ids)
                self._step(step, loaded, sample_ids, began)
                if self.cursor.step % self.settings.checkpoint_every == 0:
                    checkpoint_due = True
                began = time.monotonic()

    def _sync(self, store: ShardStore, damage: dict[str, str], sample_ids: list[str]) -> list[str]:
        """Pause if any rank has a reason to; else return the samples that all have read."""
        stops, damages, read = zip(*self.ranks.gather((self.stop.is_set(), damage, sample_ids)), strict=True)
        if any(damages):
            raise self._invalidate(store, ChainMap(*damages))
        if any(stops):
            raise _Pause("stopped")
        return sorted(sample_id for ids in read for sample_id in ids)

    def _invalidate(self, store: ShardStore, damage: Mapping[str, str]) -> _Pause:
        if self.ranks.rank == 0:
            for name, reason in damage.items():
                log.warning("%s", DamagedShard(store.path(name), reason))
                store.invalidate(store.shard(name), reason)
        return _Pause("damaged")

    def _progress(self, step: Step) -> tuple[float, float]:
        """The share of the training that is done before and after this step."""
        done = self.cursor.step
        limit = self.settings.max_steps or math.inf
        return max(step.start, done / limit), max(step.stop, (done + 1) / limit)

    def _step(self, step: Step, loaded: Loaded, sample_ids: list[str], began: float) -> None:
        settings = self.settings
        before = self.cursor
        start, stop = self._progress(step)
        lr = learning_rate(settings, self.store.layout.hidden_size, (start + stop) / 2)
        result = self.state.train_step.step(loaded.batches, lr, loaded.upcoming)
        tokens = sum(map(row_tokens, step.rows))
        finite = math.isfinite(result.loss + result.grad_norm)
        self.last_step_finite = finite
        cursor = replace(
            before,
            step=before.step + 1,
            round_step=before.round_step + 1,
            tokens=before.tokens + tokens,
            skipped=before.skipped if finite else before.skipped + 1,
            skipped_in_a_row=0 if finite else before.skipped_in_a_row + 1,
        )
        self.cursor = cursor
        self._record(
            "train",
            result,
            epoch=step.epoch,
            round=cursor.round,
            lr=lr,
            grad_norm=result.grad_norm,
            skipped=result.skipped,
            tokens=cursor.tokens,
            tokens_per_second=tokens / (time.monotonic() - began),
            device=self.ranks.device.type,
            memory_bytes=peak_memory(self.ranks.device),
            sample_ids=sample_ids,
        )
        self.on_step(cursor.step, round(cursor.step / (stop or 1)), f"loss {result.loss:.3f}")
        if not finite:
            log.warning("Step %d is skipped: its loss or gradient is not finite.", cursor.step)
            if cursor.skipped_in_a_row > settings.max_skipped_steps:
                raise self._diverged(
                    f"{counted(cursor.skipped_in_a_row, 'step')} in a row had a non-finite loss or "
                    f"gradient, and train.max_skipped_steps is {settings.max_skipped_steps}"
                )

    def _validate(self, work: _LocatedRound, candidate: bool, last: bool = False) -> None:
        """Measure the held-out samples. A `candidate` for the export is kept if it is the best so far."""
        if not work.held_out:
            return
        self.on_phase("measuring the held-out loss", "slow")
        size = min(self.settings.batch_tokens, self.settings.micro_batch_tokens)
        rows = islice(pack(work.held_out, size), self.ranks.rank, None, self.ranks.count)
        loader = Loader(self.validation_store, pinned=self.ranks.device.type == "cuda")
        damage: dict[str, str] = {}
        runs: list[int] = []
        token_ids = np.array(self.state.spec.token_ids)

        def batches() -> Iterator[Batch]:
            with closing(loader.stream([row] for row in rows)) as stream:
                for loaded in stream:
                    damage.update(loaded.damage)
                    if self.stop.is_set():
                        return
                    for batch in loaded.batches:
                        if candidate:
                            proposals = token_ids[self.state.train_step.propose(batch).numpy()]
                            runs.extend(accepted_runs(batch, proposals))
                        yield batch

        result = self.state.train_step.measure(batches())
        self._sync(self.validation_store, damage, [])
        accepted = sum(self.ranks.gather(sum(runs)))
        drafts = sum(self.ranks.gather(len(runs)))
        score = {"acceptance_length": 1 + accepted / drafts} if drafts else {}
        self._record("validation", result, **score)
        if not math.isfinite(result.loss):
            raise self._diverged(f"The held-out loss at step {self.cursor.step} is not finite")
        if score:
            found = f"acceptance length {score['acceptance_length']:.3f}"
        else:
            found = "accuracy by position " + ", ".join(f"{each:.1%}" for each in result.accuracy_by_position)
        log.info("Step %d: held-out loss %.3f, %s.", self.cursor.step, result.loss, found)
        if score:
            self._keep_if_best(score | {"prompts": self.job.validation_prompts}, last)

    def _keep_if_best(self, score: dict[str, Any], last: bool) -> None:
        """Keep these weights unless better ones are kept. A score on other prompts never wins."""
        best = self.ranks.on_first(lambda: best_weights(self.folder))
        to_beat = best.score["acceptance_length"] if best and best.score["prompts"] == score["prompts"] else 0
        if to_beat > score["acceptance_length"]:
            return
        if last:  # the checkpoint that follows holds these weights
            self.ranks.on_first(lambda: discard_best_weights(self.folder))
        else:
            self._write(new_best_weights(self.folder, self.cursor, score), resumable=False)

    def _diverged(self, finding: str) -> StageFailure:
        intact = f" The checkpoint of step {self.saved.step} is intact." if self.saved.step else ""
        lr = self.settings.peak_lr(self.store.layout.hidden_size)
        return StageFailure(
            f"{finding}.{intact}", f"Lower train.lr from {lr:.2g}; the same shards are used again."
        )

    def _record(self, kind: str, result: StepResult, **more: Any) -> None:
        if self.ranks.rank == 0:
            by_position = {
                "loss_by_position": result.loss_by_position,
                "accuracy_by_position": result.accuracy_by_position,
            }
            append_metrics(self.folder, kind, self.cursor.step, loss=result.loss, **by_position, **more)

    def _save(self) -> None:
        self._write(new_checkpoint(self.folder, self.cursor, self.settings.keep_checkpoints))
        self.saved = self.cursor

    def _write(self, new_folder: AbstractContextManager[Path], resumable: bool = True) -> None:
        """Only rank 0 enters `new_folder`, and all ranks fill it."""
        self.on_phase("saving a checkpoint", "slow")
        try:
            with ExitStack() as stack:

                def begin() -> str:
                    sync(metrics_path(self.folder))
                    path = stack.enter_context(new_folder)
                    self.state.save_fixed(path)
                    return path.name

                folder = self.folder / self.ranks.on_first(begin)
                self.state.train_step.optimizer.save(folder, resumable)
        except (OSError, SafetensorError) as error:
            raise StageFailure(
                f"The checkpoint of step {self.cursor.step} could not be written in {self.folder} ({error}).",
                "Earlier ones are intact; free some space there and repeat the command.",
            ) from error
        self.ranks.gather(None)  # a rank that left now would have torchrun end the one still writing
