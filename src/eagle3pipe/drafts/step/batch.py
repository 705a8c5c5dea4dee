"""A packed batch, the rows of it that reach a loss, and its way to the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from eagle3pipe.store.fp8_states import widen_tensor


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


@dataclass(frozen=True)
class Rows:
    """The R tokens whose drafts are scored. All others only give keys and values.

    At draft position k, the row at token t is fed token t + k and scored against the target at t + k, if
    that is supervised and in the same document. Every token between the two is then a row as well, so what
    row r needs is found at row r + k: a slice. Where that slice crosses a gap, the row is scored no more.
    """

    at: Tensor  # [R] the row's token, ascending
    padded: Tensor  # [R + steps - 1] `at`, long enough for every slice
    scored: Tensor  # [steps, R] bool
    start: Tensor  # [R] first token of the row's document: it attends from `start` to `at`
    first_reader: Tensor  # [T] first row that attends to the token
    end_reader: Tensor  # [T] one past the last such row
    positions: Tensor  # [T] in the document, from 1

    def within(self, window: int | None, position: int) -> "Rows":
        """The rows with their attention limited to `window`, at a draft position that uses up some of it."""
        if window is None:
            return self
        reach = window - position  # tokens up to the row's own
        assert reach > 0, "every row must see a token of the context"
        beyond = torch.arange(reach, reach + len(self.positions), device=self.at.device)
        return replace(
            self,
            start=torch.maximum(self.start, self.at - (reach - 1)),
            end_reader=torch.minimum(self.end_reader, torch.searchsorted(self.at, beyond)),
        )


def find_rows(batch: Batch, steps: int) -> Rows:
    """Runs on the CPU, so that no shape has to wait for the device."""
    mask, lengths = batch.loss_mask.numpy().astype(bool), np.array(batch.lengths, dtype=np.int64)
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
        if (scales := self._scales) is not None:
            self.states = widen_tensor(self.states, scales[:, :-1])
            self.last_states, self._scales = widen_tensor(self.last_states, scales[:, -1:]), None
