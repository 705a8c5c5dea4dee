"""`peer_to_peer.json`: what NCCL_P2P_DISABLE=auto stands for in this run folder.

An engine is found by its environment, so the choice must outlast the preflight that made it.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from eagle3pipe.system.files import read_if_whole, write_json

DISABLE = "NCCL_P2P_DISABLE"
LEVEL = "NCCL_P2P_LEVEL"
ON = {DISABLE: "0", LEVEL: "SYS"}  # by itself, NCCL leaves out GPUs that are not on one PCIe switch
OFF = {DISABLE: "1"}  # through host memory, which works everywhere
CHOICE_FILE = "peer_to_peer.json"


@dataclass(frozen=True)
class PeerChoice:
    env: dict[str, str]
    reason: str  # a sentence for the user
    tried_on: str | None = None  # a fingerprint of the machine and its software, if a trial decided

    @staticmethod
    def of(run_dir: Path) -> "PeerChoice | None":
        stored = read_if_whole(run_dir / CHOICE_FILE)
        return PeerChoice(**stored) if stored else None

    def save(self, run_dir: Path) -> None:
        write_json(run_dir / CHOICE_FILE, asdict(self))


def peer_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that say whether GPUs write to each other directly."""
    return {name: env[name] for name in (DISABLE, LEVEL) if name in env}


def is_auto(given: Mapping[str, str]) -> bool:
    return peer_variables(given) == {DISABLE: "auto"}


def with_peer_choice(given: Mapping[str, str], run_dir: Path | None) -> dict[str, str]:
    """The environment with `auto` replaced by the stored choice.

    Peer-to-peer is off until there is one, and also without a `run_dir`, which stands for another machine.
    """
    env = {name: value for name, value in given.items() if (name, value) != (DISABLE, "auto")}
    if not is_auto(given):
        return env
    choice = PeerChoice.of(run_dir) if run_dir else None
    return env | (choice.env if choice else OFF)
