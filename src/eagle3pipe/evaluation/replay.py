"""A draft's proposals after every token of the stored answers, held against what the target wrote.

On a GPU this runs in a child process, which frees the GPU when it ends.
"""

import multiprocessing
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from eagle3pipe.drafts.acceptance import before_loop, depths_of
from eagle3pipe.drafts.eagle3.draft import Draft
from eagle3pipe.drafts.eagle3.layer_ids import read_layer_ids
from eagle3pipe.evaluation.figures import MOST_DRAFT_TOKENS, Replayed
from eagle3pipe.samples import supervised_spans
from eagle3pipe.settings import Settings
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.processes import Child, Mark, on_devices
from eagle3pipe.system.progress import Progress, track
from eagle3pipe.system.watchdog import USUAL_SECONDS, Watch, raising
from eagle3pipe.target.facts import Target

_WORKING_BYTES = 8 * 2**30  # of GPU memory, besides the draft's weights


def replay_devices(settings: Settings) -> list[int] | None:
    """The GPUs that train.devices and engine.devices name, training's first. None if neither is set."""
    train, engine = settings.train.devices, settings.engine.devices
    if train is None and engine is None:
        return None
    return list(dict.fromkeys((train or []) + (engine or [])))


def replay_draft(
    load: Callable[[], Draft],
    target: Target,
    store: ShardStore,
    sample_ids: list[str],
    draft_tokens: int,
    devices: list[int] | None = None,
) -> list[Replayed]:
    """Replay the samples' answers, on one of `devices` if there are GPUs.

    The result serves any number of draft tokens up to this one or 7.
    """
    import torch

    arguments = load, target, store, sample_ids, max(draft_tokens, MOST_DRAFT_TOKENS)
    with track("evaluate", len(sample_ids), "samples") as progress:
        if torch.cuda.is_available():
            return _replay_in_child(arguments, devices, progress)
        return _replay(*arguments, progress.update)


def replay_sequence(draft: Draft, sequence: Sequence, draft_tokens: int) -> list[Replayed]:
    """Each supervised stretch is one answer, whose prompt is all that comes before it."""
    import torch

    spans = supervised_spans(sequence.loss_mask)
    if not spans:
        return []
    ids = sequence.input_ids.tolist()
    after = [index for start, stop in spans for index in range(start, stop)]
    states = sequence.states_tensor()[:, :-1].flatten(1)
    proposals = (
        draft.model.propose(states, torch.tensor(ids), torch.tensor(after), draft_tokens).cpu().numpy()
    )
    answers = []
    for start, stop in spans:
        answer = ids[start:stop]
        depths = depths_of(answer, proposals[after.index(start) :])
        answers.append(Replayed(sequence.sample_id, start, depths, before_loop(answer), fingerprint(answer)))
    return answers


def _replay(
    load: Callable[[], Draft],
    target: Target,
    store: ShardStore,
    sample_ids: list[str],
    draft_tokens: int,
    on_progress: Callable[[int], None],
) -> list[Replayed]:
    draft = load()
    _place(draft.model)
    layers = read_layer_ids(draft.config, target)
    width = draft.head.shape[1]
    if layers != store.layout.draft_layers or width != store.layout.hidden_size:
        raise Refusal(
            f"The draft reads layers {layers} of width {width}, and {store.folder} holds layers "
            f"{store.layout.draft_layers} of width {store.layout.hidden_size}.",
            "Run with redo=export.",
        )
    answers = []
    done = set()
    for sequence in store.sequences(sample_ids):
        answers += replay_sequence(draft, sequence, draft_tokens)
        done.add(sequence.sample_id)
        on_progress(len(done))
    return answers


def _place(model: Any) -> None:
    """Move the model to a GPU with room for it. If an engine fills them all, it stays on the CPU."""
    import torch

    needed = sum(parameter.nbytes for parameter in model.parameters()) + _WORKING_BYTES
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if torch.cuda.mem_get_info(index)[0] > needed:
            model.to(torch.device("cuda", index))
            return
    model.float()


def _replay_in_child(
    arguments: tuple[Any, ...], devices: list[int] | None, progress: Progress
) -> list[Replayed]:
    """The child sends the number of samples done as it works, and last its result or its error."""
    mark = Mark("replay")
    watch = Watch(
        "The replay", "loading the draft", "slow", USUAL_SECONDS, mark.processes, partial(mark.end, 0)
    )
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        child = Child(
            command, mark, os.environ | on_devices(devices), None, "dies", pass_fds=[theirs.fileno()]
        )
    try:
        with ours, raising(watch):
            ours.send_bytes(pickle.dumps(arguments))  # torch makes `send` share tensors, which fails here
            message = ours.recv()
            while isinstance(message, int):
                watch.moved(f"replaying sample {message + 1}")
                progress.update(message)
                message = ours.recv()
    except (EOFError, ConnectionError) as error:
        child.ended_within(5)
        raise StageFailure(f"The replay's process ended with status {child.returncode}.") from error
    finally:
        child.end()
    if isinstance(message, Exception):
        raise message
    return message


def _serve(parent: Connection) -> None:
    try:
        arguments = parent.recv()
        parent.send(_replay(*arguments, on_progress=parent.send))  # type: ignore[misc]
    except Exception as error:
        error.add_note(traceback.format_exc())  # pickling drops the traceback
        parent.send(error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
