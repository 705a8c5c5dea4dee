"""A timed all-reduce among as many ranks as the engine and the training will have, in their environments."""

from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding, worst
from eagle3pipe.preflight.children import Reply, failed, gpu_setup, remembered
from eagle3pipe.preflight.collectives import Collective, all_reduce, fault_of, groups
from eagle3pipe.preflight.peer_to_peer import choose, describe_choice
from eagle3pipe.store.peer_to_peer import DISABLE
from eagle3pipe.system.units import show_bytes


def check_all_reduce(case: PreflightContext) -> Finding:
    case.require_the_machine()
    replies, findings = choose(case), []
    for group in groups(case):
        try:
            findings.append(_try(case, group, replies.get(group.whose)))
        except CannotRun as reason:
            findings.append(Finding("skip", str(reason)))
    found = worst(findings)
    return Finding(found.status, f"{found.message} {describe_choice(case)}".strip(), found.fix)


def _try(case: PreflightContext, group: Collective, known: Reply | None) -> Finding:
    """`known` is the group's reply in the peer-to-peer trial, which need not be repeated."""
    if group.torch is None:
        raise CannotRun(f"The interpreter of {group.whose} has no torch.")

    def probe() -> Finding:
        if case.holders(group.cards):
            raise CannotRun("Our resident engine fills the GPUs.")
        reply = known or all_reduce(case, group)
        if reply.status:
            message = f"An {group.title} {fault_of(case, reply)}."
            return failed(case, "all_reduce", reply, message, _fix(group))
        size, seconds = reply.answer["gradient"]["bytes"], reply.answer["gradient"]["seconds"]
        rate = 2 * (group.ranks - 1) / group.ranks * size / seconds  # what each link of the ring carries
        return Finding(
            "pass",
            f"An {group.title} takes {seconds * 1000:.0f} ms for {show_bytes(size)}, a bus bandwidth of "
            f"{show_bytes(rate)}/s.",
        )

    if known and known.status:  # an earlier pass no longer counts
        return probe()
    inputs = [group.title, group.python, group.torch.version, gpu_setup(case, group.env)]
    return remembered("all_reduce", inputs, probe)


def _fix(group: Collective) -> str:
    if group.backend == "gloo":
        return "Check GLOO_SOCKET_IFNAME and the loopback interface."
    if group.env.get(DISABLE) != "1":
        return (
            f"On PCIe with IOMMU or ACS on, add hardware.env.{DISABLE}=1 and give vLLM "
            "--disable-custom-all-reduce."
        )
    return "Run it again with NCCL_DEBUG=WARN for the cause. In Docker, add --ipc=host."
