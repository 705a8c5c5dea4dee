"""A timed all-reduce among as many ranks as the engine and the training will have, in their environments."""

import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.children import LOOPBACK
from eagle3pipe.engine.installed import engine_python
from eagle3pipe.preflight.builds import Torch, own_torch
from eagle3pipe.preflight.cards import Card
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import CannotRun, Finding, worst
from eagle3pipe.preflight.children import PROBES, failed, gpu_setup, remembered, run_probe
from eagle3pipe.units import show_bytes

_HUNG_SECONDS = 120


@dataclass(frozen=True)
class Collective:
    whose: str
    ranks: int
    python: str
    torch: Torch | None
    env: dict[str, str]
    cards: list[Card]


def groups(case: Case) -> list[Collective]:
    """Those with more than one rank."""
    settings, found = case.settings, []
    if case.engine_width > 1:
        python, torch = engine_python(settings.engine), case.engine_torch
        found.append(Collective("vLLM", case.engine_width, python, torch, case.engine_env, case.engine_cards))
    if case.will("train") and settings.train.nproc > 1:
        found.append(
            Collective(
                "training",
                settings.train.nproc,
                sys.executable,
                own_torch(),
                case.train_env,
                case.train_cards,
            )
        )
    return found


def check_all_reduce(case: Case) -> Finding:
    case.require_the_machine()
    findings = []
    for group in groups(case):
        try:
            findings.append(_try(case, group))
        except CannotRun as reason:
            findings.append(Finding("skip", str(reason)))
    return worst(
        [finding for finding in findings if finding.status != "pass"], " ".join(f.message for f in findings)
    )


def _try(case: Case, group: Collective) -> Finding:
    if group.torch is None:
        raise CannotRun(f"The interpreter of {group.whose} has no torch.")
    backend = "nccl" if group.cards and group.torch.cuda else "gloo"
    what = f"An all-reduce among the {group.ranks} ranks of {group.whose} over {backend}"

    def probe() -> Finding:
        if case.holders(group.cards):
            raise CannotRun("Our resident engine fills the GPUs.")
        patience = max(int(min(_HUNG_SECONDS, case.settings.preflight.probe_timeout / 2)), 1)
        with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as scratch:
            arguments = [backend, str(group.ranks), str(Path(scratch, "meeting")), str(patience)]
            environments = [LOOPBACK | group.env | {"RANK": str(rank)} for rank in range(group.ranks)]
            reply = run_probe(case, [group.python, str(PROBES / "all_reduce.py"), *arguments], *environments)
        if reply.status:
            how = f"hangs ({patience} s)" if reply.status == -signal.SIGALRM else f"fails: {reply.cause}"
            return failed(case, "all_reduce", reply, f"{what} {how}.", _fix(backend, group.env))
        size, seconds = reply.answer["bytes"], reply.answer["seconds"]
        return Finding("pass", f"{what} takes {seconds * 1000:.0f} ms for {show_bytes(size)}.")

    inputs = [what, group.python, group.torch.version, gpu_setup(case, group.env)]
    return remembered("all_reduce", inputs, probe)


def _fix(backend: str, env: dict[str, str]) -> str:
    if backend == "gloo":
        return "Check GLOO_SOCKET_IFNAME and the loopback interface."
    if env.get("NCCL_P2P_DISABLE") != "1":
        return (
            "On PCIe with IOMMU or ACS on, add +hardware.env.NCCL_P2P_DISABLE=1 and give vLLM "
            "--disable-custom-all-reduce."
        )
    return "Run it again with NCCL_DEBUG=WARN for the cause. In Docker, add --ipc=host."
