"""A further training node: `python -m eagle3pipe.training.node FOLDER NUMBER`.

It runs its ranks whenever the pipeline on the first node runs its own, through every round and retry,
and exits when the training is finished.
"""

import argparse
import logging
import signal
import sys
import time
from pathlib import Path

from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.training import load_job
from eagle3pipe.system.errors import Damaged, Refusal, StageFailure
from eagle3pipe.system.files import read_json
from eagle3pipe.training.launch import ATTEMPT_FILE, running_node

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


def _attempt(folder: Path) -> str | None:
    try:
        return str(read_json(folder / ATTEMPT_FILE)["attempt"])
    except (OSError, Damaged):
        return None


def serve(folder: Path, node: int) -> None:
    if not (folder / "job.json").exists():
        raise Refusal(f"{folder} holds no training.", "Give the folder that the pipeline's log names.")
    nodes = load_job(folder).train.nnodes
    if not 0 < node < nodes:
        raise Refusal(
            f"train.nnodes={nodes} has no further node {node}.",
            f"Give a number below {nodes}; the pipeline itself is node 0.",
        )
    done = None
    while not read_position(folder).finished:
        attempt = _attempt(folder)
        if attempt in (None, done):
            time.sleep(0.5)
            continue
        try:
            with running_node(folder, load_job(folder), node) as trainer:
                while trainer.wait(0.5) is None and _attempt(folder) == attempt:
                    pass
            done = attempt
        except StageFailure as failure:
            log.warning("%s See %s. This node waits for the next attempt.", failure, failure.log)
            time.sleep(_RETRY_SECONDS)
    log.info("The training is finished.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the training's folder, as this node sees it")
    parser.add_argument("number", type=int, help="this node's number, from 1")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        serve(arguments.folder.resolve(), arguments.number)
    except Refusal as refusal:
        log.error("%s", refusal)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
