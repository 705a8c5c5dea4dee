"""A batch of sequences as EAGLE-3 trains on them, the rows of it that reach a loss, and its way to a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eagle3pipe.drafts.acceptance import before_loop, depths_of, drafts_in
from eagle3pipe.drafts.eagle3.shape import UNTRAINED_TOKENS
from eagle3pipe.drafts.ops.plain import Rows
from eagle3pipe.samples import supervised_spans
from eagle3pipe.states import Layout
from eagle3pipe.store.fp8_states import widen_tensor
from eagle3pipe.store.shard_file import Sequence


@dataclass(frozen=True)
class Batch:
    """One packed row on the CPU (pinned for a GPU), without padding.

    Documents are already shifted: state t stands beside token, last state and mask t + 1.
    """

    states: Tensor  # [T, 3H] bf16
    last_states: Tensor  # [T, H] bf16, before the norm
    input_ids: Tensor  # [T] int64
    loss_mask: Tensor  # [T] bool
    lengths: list[int]  # of the documents
    endings: tuple[int, ...] = ()  # for each, the token after its last if that is supervised, else -1
    scales: Tensor | None = None  # [T, 4] bf16, the last for `last_states`. With them, all states are FP8


def collate(sequences: Iterable[Sequence], total: int, layout: Layout, fp8: bool, pinned: bool) -> Batch:
    """Shift sequences of `total` training positions into a batch. With `fp8`, all are FP8 and stay so.

    Each is copied before the next is asked for, so they may share one buffer.
    """

    def empty(dtype: torch.dtype, *size: int) -> Tensor:
        return torch.empty(total, *size, dtype=dtype, pin_memory=pinned)

    layers, width = layout.shape
    bits = torch.uint8 if fp8 else torch.uint16
    states = empty(bits, layers - 1, width)
    last_states = empty(bits, width)
    scales = empty(torch.uint16, layers) if fp8 else None
    input_ids = empty(torch.int64)
    loss_mask = empty(torch.bool)
    lengths, endings = [], []
    start = 0
    for sequence in sequences:
        length = len(sequence.input_ids) - UNTRAINED_TOKENS
        if length <= 0:
            continue
        here = slice(start, start + length)
        if scales is not None and sequence.scales is not None:
            scales.numpy()[here, :-1] = sequence.scales[:-1, :-1]
            scales.numpy()[here, -1] = sequence.scales[1:, -1]
        else:
            sequence = sequence.widened()
        states.numpy()[here] = sequence.states[:-1, :-1]
        last_states.numpy()[here] = sequence.states[1:, -1]
        input_ids.numpy()[here] = sequence.input_ids[1:-1]
        loss_mask.numpy()[here] = sequence.loss_mask[1:-1]
        lengths.append(length)
        endings.append(int(sequence.input_ids[-1]) if sequence.loss_mask[-1] else -1)
        start += length
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    states, last_states = states.view(dtype).flatten(1), last_states.view(dtype)
    scales = None if scales is None else scales.view(torch.bfloat16)
    return Batch(states, last_states, input_ids, loss_mask, lengths, tuple(endings), scales)


def accepted_runs(batch: Batch, proposals: np.ndarray) -> list[int]:
    """The accepted tokens of each draft that a server would make in the batch's answers, loops left out.

    `proposals` is [T, steps]: the token ids that are drafted after each token of the batch.
    """
    runs = []
    start = 0
    for length, ending in zip(batch.lengths, batch.endings, strict=True):
        here = slice(start, start + length)
        start += length
        # With the two tokens that a batch leaves out, so that row i of it is token i + 1.
        tokens = np.r_[0, batch.input_ids[here].numpy(), ending]
        mask = np.r_[False, batch.loss_mask[here].numpy(), ending >= 0]
        for first, stop in supervised_spans(mask):
            answer = tokens[first:stop]
            depths = depths_of(answer, proposals[here][first - 1 :])[: before_loop(answer) - 1]
            runs += [accepted for _, accepted in drafts_in(depths, proposals.shape[1])]
    return runs


def find_rows(batch: Batch, steps: int) -> Rows:
    """Runs on the CPU, so that no shape has to wait for the device."""
    mask = batch.loss_mask.numpy().astype(bool)
    lengths = np.array(batch.lengths, dtype=np.int64)
    tokens = np.arange(len(mask))
    end = np.repeat(lengths.cumsum(), lengths)
    start = end - np.repeat(lengths, lengths)
    ahead = tokens + np.arange(steps)[:, None]
    scored = np.pad(mask, (0, steps))[ahead] & (ahead < end)
    at = np.flatnonzero(scored.any(0))
    return Rows(
        at=torch.from_numpy(at),
        padded=torch.from_numpy(np.pad(at, (0, steps - 1))),
        scored=torch.from_numpy(np.ascontiguousarray(scored[:, at])),
        start=torch.from_numpy(start[at]),
        first_reader=torch.from_numpy(at.searchsorted(tokens)),
        end_reader=torch.from_numpy(at.searchsorted(end)),
        positions=torch.from_numpy(tokens - start + 1),
    )


class Upload:
    """A batch and its rows on the device. With a stream, the copy overlaps the work already queued."""

    def __init__(self, batch: Batch, steps: int, device: torch.device, stream: torch.cuda.Stream | None):
        def send(tensor: Tensor) -> Tensor:
            if stream is None:
                return tensor
            with torch.cuda.stream(stream):
                # A copy from pageable memory could hold up the CPU until the stream is empty.
                sent = tensor.pin_memory().to(device, non_blocking=True)
            sent.record_stream(torch.cuda.current_stream(device))
            return sent

        rows = find_rows(batch, steps)
        self.batch = batch
        self.rows = Rows(**{name: send(tensor) for name, tensor in vars(rows).items()})
        self.input_ids = send(batch.input_ids)
        self.states = send(batch.states)
        self.last_states = send(batch.last_states)
        self._scales = None if batch.scales is None else send(batch.scales)
        self._arrived = None if stream is None else stream.record_event()

    def wait(self) -> None:
        """Make the device, not the CPU, wait for the copy. From then on the states are bf16."""
        if self._arrived is not None:
            self._arrived.wait()
        if self._scales is not None:
            self.states = widen_tensor(self.states, self._scales[:, :-1])
            self.last_states = widen_tensor(self.last_states, self._scales[:, -1:])
            self._scales = None
