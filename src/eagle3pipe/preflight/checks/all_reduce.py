"""A timed all-reduce among as many ranks as the engine and the training will have, in their environments.

It also decides NCCL_P2P_DISABLE=auto: whether the GPUs write to each other directly, or through host memory.
"""

import logging
import os
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from eagle3pipe.engine.installed import engine_python
from eagle3pipe.preflight.cache import gpu_setup, remembered, stamp
from eagle3pipe.preflight.checks.gpus import busy_gpus
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding, worst
from eagle3pipe.preflight.hardware import Gpu, TorchBuild, own_torch
from eagle3pipe.preflight.probing import PROBES, Reply, failure_with_log, keep_output, locate, run_probe
from eagle3pipe.stage_names import STAGES
from eagle3pipe.store.peer_to_peer import CHOICE_FILE, DISABLE, OFF, ON, PeerChoice, is_auto, peer_variables
from eagle3pipe.system.errors import Explained
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.processes import LOOPBACK
from eagle3pipe.system.units import show_bytes

log = logging.getLogger(__name__)

_HUNG_SECONDS = 120
_ENGINE = "vLLM"


@dataclass(frozen=True)
class RankGroup:
    owner: str
    ranks: int
    python: str
    torch: TorchBuild | None
    env: dict[str, str]
    gpus: list[Gpu]

    @property
    def backend(self) -> str:
        return "nccl" if self.gpus and self.torch and self.torch.cuda else "gloo"

    @property
    def title(self) -> str:
        return f"all-reduce among the {self.ranks} ranks of {self.owner} over {self.backend}"


def rank_groups(context: PreflightContext) -> list[RankGroup]:
    """The engine's and the training's, if they have more than one rank."""
    groups = []
    if context.engine_ranks > 1:
        python = engine_python(context.settings.engine)
        ranks, gpus = context.engine_ranks, context.engine_gpus
        groups.append(RankGroup(_ENGINE, ranks, python, context.engine_torch, context.engine_env, gpus))
    if context.will("train") and context.settings.train.nproc > 1:
        ranks, gpus = context.settings.train.nproc, context.train_gpus
        groups.append(RankGroup("training", ranks, sys.executable, own_torch(), context.train_env, gpus))
    return groups


def check_all_reduce(context: PreflightContext) -> Finding:
    context.require_the_machine()
    run_dir = context.settings.run_dir
    choice = _try_peer_to_peer(context)
    if choice:
        choice.save(run_dir)
    findings = []
    for group in rank_groups(context):
        try:
            findings.append(_check_group(context, group))
        except CannotRun as reason:
            findings.append(Finding("skip", str(reason)))
    found = worst(findings)
    if choice and choice.env == OFF and found.status == "fail":  # so peer-to-peer was not to blame
        (run_dir / CHOICE_FILE).unlink()
        return found
    return replace(found, message=f"{found.message} {_describe_choice(context)}".strip())


def _check_group(context: PreflightContext, group: RankGroup) -> Finding:
    if group.torch is None:
        raise CannotRun(f"The interpreter of {group.owner} has no torch.")

    def probe() -> Finding:
        if context.residents_on(group.gpus):
            raise CannotRun("Our resident engine fills the GPUs.")
        reply, fault = _all_reduce(context, group)
        if fault:
            return failure_with_log(context, "all_reduce", reply.output, f"An {fault}.", _fix(group))
        size, seconds = reply.answer["gradient"]["bytes"], reply.answer["gradient"]["seconds"]
        rate = 2 * (group.ranks - 1) / group.ranks * size / seconds  # what each link of the ring carries
        took = f"{seconds * 1000:.0f} ms for {show_bytes(size)}"
        return Finding("pass", f"An {group.title} takes {took}, a bus bandwidth of {show_bytes(rate)}/s.")

    installed = locate(context, group.python, group.env)["installed"]
    trial = stamp(context.settings.run_dir.glob(CHOICE_FILE))  # one that hung may have left the GPUs stuck
    inputs = [group.title, group.python, installed, gpu_setup(context, group.env), trial]
    return remembered("all_reduce", inputs, probe)


def _all_reduce(context: PreflightContext, group: RankGroup) -> tuple[Reply, str | None]:
    """The reply of probes/all_reduce.py, and what went wrong, if anything did."""
    seconds = max(int(min(_HUNG_SECONDS, context.settings.preflight.probe_timeout / 2)), 1)
    environments = [LOOPBACK | group.env | {"RANK": str(rank)} for rank in range(group.ranks)]
    with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as scratch:
        arguments = [group.backend, str(group.ranks), f"{scratch}/meeting", str(seconds)]
        reply = run_probe(context, [group.python, str(PROBES / "all_reduce.py"), *arguments], *environments)
    if reply.status == -signal.SIGALRM:
        return reply, f"{group.title} hangs ({seconds} s)"
    return reply, f"{group.title} fails: {reply.cause}" if reply.status else None


def _fix(group: RankGroup) -> str:
    if group.backend == "gloo":
        return "Check GLOO_SOCKET_IFNAME and the loopback interface."
    if group.env.get(DISABLE) != "1":
        return (
            f"On PCIe with IOMMU or ACS on, add hardware.env.{DISABLE}=1 and give vLLM "
            "--disable-custom-all-reduce."
        )
    return "Run it again with NCCL_DEBUG=WARN for the cause. In Docker, add --ipc=host."


def adopt_peer_to_peer_choice(context: PreflightContext) -> None:
    """Stores the choice that the shell or a resident engine has already made, in place of a trial.

    It comes before all checks, since the choice is part of the fingerprint by which we know our engine.
    """
    run_dir = context.settings.run_dir
    with suppress(Explained, psutil.Error):  # a check will say why; or the engine has just ended
        gpus = [gpu for group in _groups_on_auto(context) for gpu in group.gpus]
        if not gpus:
            return
        if engines := context.residents_on(gpus):
            env = peer_variables(psutil.Process(engines[0].pid).environ())
            if env and PeerChoice.of(run_dir) is None:
                PeerChoice(env, "The resident engine was started so.").save(run_dir)
        elif env := peer_variables(os.environ):
            PeerChoice(env, "Your shell set it so.").save(run_dir)


def _try_peer_to_peer(context: PreflightContext) -> PeerChoice | None:
    """The choice that a trial of the direct way leads to. None if no trial is due, or none is possible."""
    groups = _groups_on_auto(context)
    gpus = [gpu for group in groups for gpu in group.gpus]
    if not groups or busy_gpus(context, gpus) or context.residents_on(gpus) or peer_variables(os.environ):
        return None
    parts = [
        [each.title, each.torch and each.torch.version, [gpu.uuid for gpu in each.gpus]] for each in groups
    ]
    setup = fingerprint([gpu_setup(context, {}), *parts])
    stored = PeerChoice.of(context.settings.run_dir)
    if stored and stored.tried_on == setup and context.settings.redo != "preflight":
        return None
    log.info("Preflight tries peer-to-peer between the GPUs; the run folder keeps the choice.")
    for group in groups:
        reply, fault = _all_reduce(context, replace(group, env=group.env | ON))
        if fault:
            path = keep_output(context, "peer_to_peer", reply.output)
            return PeerChoice(OFF, f"With it, an {fault}. The whole output is in {path}.", setup)
    return PeerChoice(ON, "It worked in a trial.", setup)


def _describe_choice(context: PreflightContext) -> str:
    if not _groups_on_auto(context):
        return ""
    choice = PeerChoice.of(context.settings.run_dir)
    if choice is None:
        return "Peer-to-peer is off until a trial has decided, which needs the GPUs free."
    if choice.env in (ON, OFF):
        return f"Peer-to-peer is {'on' if choice.env == ON else 'off'}. {choice.reason}"
    variables = " ".join(f"{name}={value}" for name, value in choice.env.items())
    return f"Peer-to-peer follows {variables}. {choice.reason}"


def _groups_on_auto(context: PreflightContext) -> list[RankGroup]:
    """The groups that will follow the choice, in this command or in a later one on the same folder."""
    settings = context.settings
    if not is_auto(settings.hardware.env) or context.is_for_another_machine:
        return []
    whole_run = replace(context, remaining=frozenset(STAGES))
    whole_run.machine = context.machine  # asking again would take seconds
    follows = {_ENGINE: not peer_variables(settings.engine.env), "training": settings.train.nnodes == 1}
    return [
        group
        for group in rank_groups(whole_run)
        if follows[group.owner] and group.backend == "nccl" and len(group.gpus) == group.ranks
    ]
