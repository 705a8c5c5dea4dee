"""The groups of ranks that a job has, and a timed all-reduce among one of them, in its environment."""

import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.engine.installed import engine_python
from eagle3pipe.preflight.builds import Torch, own_torch
from eagle3pipe.preflight.cards import Gpu
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.children import PROBES, Reply, run_probe
from eagle3pipe.system.children import LOOPBACK

_HUNG_SECONDS = 120
ENGINE, TRAINING = "vLLM", "training"


@dataclass(frozen=True)
class Collective:
    whose: str
    ranks: int
    python: str
    torch: Torch | None
    env: dict[str, str]
    cards: list[Gpu]

    @property
    def backend(self) -> str:
        return "nccl" if self.cards and self.torch and self.torch.cuda else "gloo"

    @property
    def title(self) -> str:
        return f"all-reduce among the {self.ranks} ranks of {self.whose} over {self.backend}"


def groups(case: PreflightContext) -> list[Collective]:
    """Those with more than one rank."""
    settings, found = case.settings, []
    if case.engine_width > 1:
        python, torch = engine_python(settings.engine), case.engine_torch
        found.append(Collective(ENGINE, case.engine_width, python, torch, case.engine_env, case.engine_cards))
    if case.will("train") and (ranks := settings.train.nproc) > 1:
        found.append(
            Collective(TRAINING, ranks, sys.executable, own_torch(), case.train_env, case.train_cards)
        )
    return found


def all_reduce(case: PreflightContext, group: Collective) -> Reply:
    """Its answer has `bytes` and `seconds` for a `token`, a `batch` and a `gradient`."""
    with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as scratch:
        arguments = [group.backend, str(group.ranks), str(Path(scratch, "meeting")), str(_patience(case))]
        environments = [LOOPBACK | group.env | {"RANK": str(rank)} for rank in range(group.ranks)]
        return run_probe(case, [group.python, str(PROBES / "all_reduce.py"), *arguments], *environments)


def fault_of(case: PreflightContext, reply: Reply) -> str:
    return f"hangs ({_patience(case)} s)" if reply.status == -signal.SIGALRM else f"fails: {reply.cause}"


def _patience(case: PreflightContext) -> int:
    return max(int(min(_HUNG_SECONDS, case.settings.preflight.probe_timeout / 2)), 1)
