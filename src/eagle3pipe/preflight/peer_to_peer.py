"""Decides NCCL_P2P_DISABLE=auto: whether the cards write to each other directly, or through host memory."""

import logging
import os
from contextlib import suppress
from dataclasses import replace

import psutil

from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.children import Reply, gpu_setup, keep_output
from eagle3pipe.preflight.collectives import ENGINE, Collective, all_reduce, fault_of, groups
from eagle3pipe.preflight.taken_cards import with_less_free
from eagle3pipe.stage_names import STAGES
from eagle3pipe.store.peer_to_peer import OFF, ON, PeerChoice, deciding, is_open
from eagle3pipe.system.errors import Explained
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.units import show_bytes

log = logging.getLogger(__name__)

_SLOWER = 1.25  # peer-to-peer is turned off if it takes this many times as long as host memory


def take_given_choice(case: PreflightContext) -> None:
    """Stores the choice that the shell or a resident engine has already made, in place of a trial.

    It comes before all checks, since the choice is part of the fingerprint by which we know our engine.
    """
    with suppress(Explained):  # a check will say why
        if not (users := _users(case)):
            return
        folder = case.settings.run_dir
        if engines := case.holders([card for group in users for card in group.cards]):
            if PeerChoice.of(folder) is None and (env := _deciding_in(engines[0].pid)):
                PeerChoice(env, "The resident engine was started so.").save(folder)
        elif env := deciding(os.environ):
            PeerChoice(env, "Your shell set it so.").save(folder)


def choose(case: PreflightContext) -> dict[str, Reply]:
    """Tries both ways, if that is due and possible. Returns each group's reply for the chosen way."""
    users, folder = _users(case), case.settings.run_dir
    cards = [card for group in users for card in group.cards]
    if not users or with_less_free(case, cards) or case.holders(cards) or deciding(os.environ):
        return {}
    setup = fingerprint(
        [gpu_setup(case, {})]
        + [[each.title, each.torch and each.torch.version, [c.uuid for c in each.cards]] for each in users]
    )
    if (stored := PeerChoice.of(folder)) and stored.tried_on == setup and case.settings.redo != "preflight":
        return {}
    log.info("Preflight tries peer-to-peer between the GPUs; the run folder keeps the choice.")
    # Host memory comes second, so that it also shows whether the cards have got over a hang.
    direct, hosted = (_trial(case, users, env) for env in (ON, OFF))
    fault, hosted_fault = _fault(case, users, direct), _fault(case, users, hosted)
    if fault and hosted_fault:
        return hosted if not stored or stored.env == OFF else direct
    if fault:
        path = keep_output(case, "peer_to_peer", list(direct.values())[-1])
        choice = PeerChoice(OFF, f"With it, {fault}. The whole output is in {path}.", setup)
    elif hosted_fault:
        choice = PeerChoice(ON, f"Without it, {hosted_fault}.", setup)
    else:
        # Extraction takes most of a run's time, and decodes in batches.
        whose = users[0].whose
        on, off = (
            each[whose].answer["batch" if whose == ENGINE else "gradient"] for each in (direct, hosted)
        )
        reason = (
            f"Summing {show_bytes(on['bytes'])} takes {whose} {on['seconds'] * 1000:.2f} ms with it, and "
            f"{off['seconds'] * 1000:.2f} ms without."
        )
        choice = PeerChoice(OFF if on["seconds"] > _SLOWER * off["seconds"] else ON, reason, setup)
    choice.save(folder)
    return direct if choice.env == ON else hosted


def describe_choice(case: PreflightContext) -> str:
    if not _users(case):
        return ""
    if (choice := PeerChoice.of(case.settings.run_dir)) is None:
        return "Peer-to-peer is off until a trial has decided, which needs the GPUs free."
    variables = " ".join(f"{name}={value}" for name, value in choice.env.items())
    how = "is on" if choice.env == ON else "is off" if choice.env == OFF else f"follows {variables}"
    return f"Peer-to-peer {how}. {choice.reason}"


def _users(case: PreflightContext) -> list[Collective]:
    """The groups that will follow the choice, in this command or in a later one on the same folder."""
    settings = case.settings
    if not is_open(settings.hardware.env) or case.elsewhere:
        return []
    whole = replace(case, remaining=frozenset(STAGES))
    whole.machine = case.machine  # asking again would take seconds
    follows = {ENGINE: not deciding(settings.engine.env)}
    return [
        group
        for group in groups(whole)
        if follows.get(group.whose, settings.train.nnodes == 1)
        and group.backend == "nccl"
        and len(group.cards) == group.ranks
    ]


def _trial(case: PreflightContext, users: list[Collective], env: dict[str, str]) -> dict[str, Reply]:
    """An all-reduce in each group with these variables, up to the first group that fails."""
    replies = {}
    for group in users:
        rest = {name: value for name, value in group.env.items() if name not in deciding(group.env)}
        replies[group.whose] = reply = all_reduce(case, replace(group, env=rest | env))
        if reply.status:
            break
    return replies


def _fault(case: PreflightContext, users: list[Collective], replies: dict[str, Reply]) -> str | None:
    for group, reply in zip(users, replies.values(), strict=False):
        if reply.status:
            return f"an {group.title} {fault_of(case, reply)}"
    return None


def _deciding_in(pid: int) -> dict[str, str]:
    with suppress(psutil.Error):
        return deciding(psutil.Process(pid).environ())
    return {}
