"""How to start the extraction server of either backend."""

import shlex
import sys
import tempfile
from pathlib import Path

from eagle3pipe.engine.launch import Launch, given_environment
from eagle3pipe.engine.vllm import extraction_launch
from eagle3pipe.settings import Settings
from eagle3pipe.store.peer_to_peer import with_peer_choice
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.processes import home
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import weights_folder


def launch_for(settings: Settings, target: Target) -> Launch:
    """Each engine gets a hand-over folder of its own, which goes when it stops."""
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir()
    base = Path(settings.engine.handover_dir or memory).expanduser().absolute()
    draft = _launch(settings, target, base)
    name = fingerprint([str(home()), target.identity, draft.command, draft.env])
    return _launch(settings, target, base / f"eagle3pipe-{name}")


def replica_command(settings: Settings, target: Target) -> str:
    """The shell line that starts a server for `engine.urls`."""
    if settings.engine.handover_dir is None:
        raise Refusal(
            "A replica hands its states over through files.",
            "Set engine.handover_dir to a folder that it and this machine see at the same path; on one "
            "machine, a folder in /dev/shm.",
        )
    handover = Path(settings.engine.handover_dir).expanduser().absolute()
    untried = with_peer_choice(settings.hardware.env | settings.engine.env, None)  # it runs elsewhere
    hardware = settings.hardware.model_copy(update={"env": untried})
    launch = _launch(settings.model_copy(update={"hardware": hardware}), target, handover)
    env = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    return " ".join([*env, shlex.join([*launch.command, "--host", "127.0.0.1", "--port", "8000"])])


def _launch(settings: Settings, target: Target, handover: Path) -> Launch:
    build = extraction_launch if settings.engine.backend == "vllm" else _embedded_launch
    return build(settings, target, handover)


def _embedded_launch(settings: Settings, target: Target, handover: Path) -> Launch:
    command = [sys.executable, "-m", "eagle3pipe.engine.embedded.server", str(weights_folder(target))]
    command += ["--layer-ids", *map(str, target.captured(settings.model).layer_ids)]
    command += ["--handover", str(handover)]
    if settings.model.trust_remote_code:
        command.append("--trust-remote-code")
    return Launch(command, given_environment(settings), handover)
