"""What it takes to start an engine."""

from dataclasses import dataclass, field
from pathlib import Path

SERVED_NAME = "target"


@dataclass(frozen=True)
class Launch:
    """A server's command, less what differs from start to start.

    The starter appends `--host` and `--port`, and passes the key in `VLLM_API_KEY`.
    """

    command: list[str]
    env: dict[str, str] = field(default_factory=dict)  # on top of ours
    handover: Path | None = None  # where the server writes states, if it does
