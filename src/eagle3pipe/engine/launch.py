"""What it takes to start an engine."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from eagle3pipe.settings import Settings
from eagle3pipe.store.peer_to_peer import with_peer_choice
from eagle3pipe.system.children import on_devices

SERVED_NAME = "target"
GENERATED_TOKENS = "vllm:generation_tokens_total"  # a counter in /metrics, of either backend


@dataclass(frozen=True)
class Launch:
    """A server's command, less what differs from start to start.

    The starter appends `--host` and `--port`, and passes the key in `VLLM_API_KEY`.
    """

    command: list[str]
    env: dict[str, str] = field(default_factory=dict)  # on top of ours
    handover: Path | None = None  # where the server writes states, if it does


def given_environment(settings: Settings) -> dict[str, str]:
    """What the settings put into the environment of either backend."""
    env = with_peer_choice(settings.hardware.env | settings.engine.env, settings.run_dir)
    return env | on_devices(settings.engine.devices)


def pasted_command(settings: Settings, program: str, model: str, options: dict[str, list[str]]) -> str:
    """For a shell, an option on each line. Of the environment it has only NCCL's, which holds no secret."""
    env = given_environment(settings)
    nccl = [f"{name}={shlex.quote(value)}" for name, value in env.items() if name.startswith("NCCL_")]
    lines = [" ".join([*nccl, program, shlex.quote(model)])]
    return " \\\n  ".join(lines + [shlex.join([name, *values]) for name, values in options.items()])
