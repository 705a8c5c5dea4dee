"""Weights & Biases, fed from metrics.jsonl by a process of its own.

The ranks never touch W&B, so no outage can stall them. A line's number in the file is its step in
W&B, which lets one run go on across resumes and catch up on whatever it missed.
"""

import logging
import netrc
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from eagle3pipe.settings.train import WandbSettings
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.metrics import append_metrics, metrics_path, parse_line
from eagle3pipe.store.training import Job, load_job
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.system.processes import Child, Mark, released

log = logging.getLogger(__name__)

CLOSING_SECONDS = 30  # how long the pipeline waits for the last lines to be sent
_QUIET = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_DISABLE_GIT": "true"}


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def wandb_mode(wandb: WandbSettings) -> str:
    """Only wandb.mode=online uploads. A login or WANDB_MODE may be meant for other work."""
    if wandb.mode == "auto":
        return "disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline"
    if wandb.mode == "online" and not _logged_in():
        log.warning("W&B is to be online, but you are not logged in (`wandb login`); it stays offline.")
        return "offline"
    return wandb.mode


@contextmanager
def following_metrics(folder: Path, job: Job) -> Iterator[None]:
    """Send the folder's metrics to W&B as they are written, until the block is left."""
    mode = wandb_mode(job.wandb)
    if mode == "disabled":
        yield
        return
    log_path = folder / "wandb.log"
    mark = Mark("tracking", str(folder.resolve()))
    mark.end(2)
    with log_path.open("ab") as log_file:
        env = {**os.environ, **_QUIET, "WANDB_MODE": mode}
        follower = Child([sys.executable, "-m", __name__, mark.value], mark, env, log_file, "is told")
    patience = 3  # after an interrupt or a failure, the next attempt sends what is left
    try:
        yield
        patience = CLOSING_SECONDS
    finally:
        try:
            follower.release()
            follower.ended_within(patience)
        finally:
            follower.end(2)
        if follower.returncode != 0:
            log.warning(
                "W&B did not get all metrics (see %s). They are in %s.", log_path, metrics_path(folder)
            )


def log_evaluation(folder: Path, evaluation: dict[str, Any]) -> None:
    """Add the evaluation's figures to the training's metrics and its W&B run. Never raises."""
    try:
        append_metrics(folder, "evaluation", read_position(folder).step, **evaluation)
        with following_metrics(folder, load_job(folder)):
            pass
    except Exception as error:
        log.warning("The evaluation was not logged to W&B: %s", error)


def _flat(name: str, value: Any) -> dict[str, float]:
    """The numbers in a value, each under a name of its own. Lists count from 1, as draft positions do."""
    if isinstance(value, list):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        numbers: dict[str, float] = {}
        for key, item in value.items():
            numbers |= _flat(f"{name}/{key}", item)
        return numbers
    return {name: float(value)} if isinstance(value, int | float) else {}


def _open_run(folder: Path, run_id: str, online: bool) -> Any:
    import wandb

    job = load_job(folder)
    run = wandb.init(
        project=job.wandb.project,
        entity=job.wandb.entity,
        id=run_id,
        name=job.name,
        dir=folder,
        config=job.settings,
        resume="allow" if online else None,
        allow_val_change=True,
        settings=wandb.Settings(
            console="off", save_code=False, x_disable_meta=True, x_save_requirements=False
        ),
    )
    run.define_metric("*", step_metric="step")
    return run


def _follow(folder: Path, closed: threading.Event) -> None:
    online = os.environ["WANDB_MODE"] == "online"
    record_path = folder / "wandb.json"
    record = read_if_whole(record_path)
    if record is None:
        record = {"id": secrets.token_hex(8), "offline_lines": 0}
        write_json(record_path, record)
    while True:
        try:
            run = _open_run(folder, record["id"], online)
            break
        except Exception:
            log.exception("W&B cannot be reached.")
            if not online or closed.wait(60):
                raise
    # Just after a resume `run.step` may still read 0. W&B then drops the steps that it already has.
    known = run.step if online else record["offline_lines"]
    metrics_path(folder).touch()
    number = 0
    last_look = False
    with metrics_path(folder).open("rb") as file:
        while not last_look:
            last_look = closed.wait(1)
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written
                    file.seek(-len(line), os.SEEK_CUR)
                    break
                values = parse_line(line) if number >= known else None
                if values and values["kind"] != "start":
                    step = values.pop("step")
                    run.log({"step": step, **_flat(values["kind"], values)}, step=number, commit=True)
                number += 1
    run.finish()
    if not online:
        write_json(record_path, {**record, "offline_lines": number})


def _main(folder: Path) -> None:
    closed = threading.Event()

    def await_close() -> None:
        released(None)
        closed.set()
        signal.alarm(2 * CLOSING_SECONDS)  # in an outage W&B retries for ever, and the pipeline may be dead

    threading.Thread(target=await_close, daemon=True).start()
    _follow(folder, closed)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
