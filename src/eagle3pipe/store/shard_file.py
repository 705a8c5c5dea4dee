"""One shard: a plain safetensors file, written and read one sequence at a time.

The states come first and the small tensors last, under a header of fixed size. So the writer
streams without knowing how many sequences will come, and holds none of them in memory.
"""

from __future__ import annotations

import errno
import json
import math
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import numpy.typing as npt
import xxhash

from eagle3pipe.samples import Tokens
from eagle3pipe.states import Dtype, Layout, States
from eagle3pipe.store.fp8_states import Scales, narrow, widen
from eagle3pipe.store.ids import ID_BYTES
from eagle3pipe.system.files import FORMAT, FP8_FORMAT, PARTIAL, check_format, sync

if TYPE_CHECKING:
    import torch

Count = TypeVar("Count", int, np.ndarray)

HEADER_BYTES = 4096
_WRITEBACK_BYTES = 32 * 2**20
_STORED_AS: dict[Dtype, str] = {"bfloat16": "BF16", "fp8": "F8_E4M3"}


class DamagedShard(Exception):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} is damaged: {self.reason}"


@dataclass(frozen=True)
class Sequence:
    """Tokens with their states. Most samples are one sequence; a conversation may be several.

    Row t of `states` is the target's state after reading token t. The last token has no row:
    nothing follows it to be predicted, and an engine does not compute it for a generated answer.
    """

    sample_id: str  # 32 hex digits
    input_ids: npt.NDArray[np.int32]  # [T]
    loss_mask: npt.NDArray[np.bool_]  # [T], true where the target wrote the token
    states: States  # [T - 1, layers, H]; with `scales`, FP8 codes instead
    scales: Scales | None = None  # only from `ShardReader.read_as_stored`

    def widened(self) -> Sequence:
        if self.scales is None:
            return self
        return replace(self, states=widen(self.states.view(np.uint8), self.scales), scales=None)

    def states_tensor(self) -> torch.Tensor:
        import torch

        return torch.from_numpy(self.states).view(torch.bfloat16)


def format_of(dtype: Dtype) -> int:
    return FP8_FORMAT if dtype == "fp8" else FORMAT


def _checksum(states: np.ndarray, scales: Scales | None) -> int:
    digest = xxhash.xxh3_64(states.data)
    if scales is not None:
        digest.update(scales.data)
    return digest.intdigest()


def shard_bytes(tokens: Count, sequences: Count, layout: Layout) -> Count:
    """The size of a shard that holds this much."""
    states = (tokens - sequences) * layout.bytes_per_token
    # A token has an id and a mask, and a sequence an offset, a checksum and an id. One more offset ends it.
    return HEADER_BYTES + states + tokens * (4 + 1) + sequences * (8 + 8 + ID_BYTES) + 8


class ShardWriter:
    """Appends sequences under a temporary name; `finish` makes the shard appear."""

    def __init__(self, path: Path, layout: Layout, metadata: Mapping[str, str]) -> None:
        self.path = path
        self.dtype = layout.dtype
        self.sample_ids: list[str] = []
        self.lengths: list[int] = []
        self._layout = layout
        self._metadata = metadata
        self._input_ids: list[npt.NDArray[np.int32]] = []
        self._masks: list[npt.NDArray[np.bool_]] = []
        self._scales: list[Scales] = []
        self._checksums: list[int] = []
        self._partial = path.with_name(path.name + PARTIAL)
        self._file = self._partial.open("wb")
        self._written = self._written_back = self._file.seek(HEADER_BYTES)

    def add(self, sequence: Sequence) -> None:
        """Its states are in bfloat16, or as a shard of this dtype has stored them."""
        length = len(sequence.input_ids)
        if sequence.states.shape != (length - 1, *self._layout.shape):
            raise ValueError(f"{length} tokens came with states of shape {sequence.states.shape}")
        states: np.ndarray = np.ascontiguousarray(sequence.states)
        scales = sequence.scales
        if self.dtype == "fp8" and scales is None:
            states, scales = narrow(states)
        if scales is not None:
            self._scales.append(scales)
        self._file.write(states.data)
        self._checksums.append(_checksum(states, scales))
        self._input_ids.append(sequence.input_ids)
        self._masks.append(sequence.loss_mask)
        self.sample_ids.append(sequence.sample_id)
        self.lengths.append(length)
        self._written += states.nbytes

    def write_back(self) -> None:
        """Start the disk on what was added, so that `finish` has little to wait for.

        It may wait for a busy disk, so it can be called from another thread than `add`.
        """
        unsent = self._written - self._written_back
        if unsent >= _WRITEBACK_BYTES:
            os.posix_fadvise(self._file.fileno(), self._written_back, unsent, os.POSIX_FADV_DONTNEED)
            self._written_back += unsent

    def finish(self) -> str:
        """Returns the checksum of everything but the states, whose own checksums it covers."""
        ids = np.frombuffer(bytes.fromhex("".join(self.sample_ids)), np.uint8).reshape(-1, ID_BYTES)
        small: dict[str, tuple[str, np.ndarray]] = {
            "offsets": ("I64", np.cumsum([0, *self.lengths], dtype=np.int64)),
            "checksums": ("U64", np.array(self._checksums, np.uint64)),
            "input_ids": ("I32", np.concatenate(self._input_ids).astype(np.int32)),
            **({"scales": ("BF16", np.concatenate(self._scales))} if self._scales else {}),
            "loss_mask": ("BOOL", np.concatenate(self._masks).astype(np.bool_)),
            "sample_ids": ("U8", ids),
        }
        at = self._file.tell() - HEADER_BYTES
        shape = [sum(self.lengths) - len(self.lengths), *self._layout.shape]
        header: dict[str, object] = {
            "__metadata__": {
                "format": "pt",
                "eagle3pipe_format": str(format_of(self.dtype)),
                **self._metadata,
            },
            "hidden_states": {"dtype": _STORED_AS[self.dtype], "shape": shape, "data_offsets": [0, at]},
        }
        for name, (dtype, array) in small.items():
            header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [at, at + array.nbytes]}
            at += array.nbytes
        head = struct.pack("<Q", HEADER_BYTES - 8) + json.dumps(header).encode().ljust(HEADER_BYTES - 8)
        if len(head) != HEADER_BYTES:
            raise ValueError(f"shard metadata does not fit in {HEADER_BYTES} bytes")
        tail = b"".join(array.tobytes() for _, array in small.values())
        self._file.write(tail)
        self._file.seek(0)
        self._file.write(head)
        self._file.close()
        sync(self._partial)
        self._partial.replace(self.path)
        return xxhash.xxh3_64_hexdigest(head + tail)

    def abandon(self) -> None:
        with suppress(OSError):  # a full disk also fails the flush of a file that is about to go
            self._file.close()
        self._partial.unlink(missing_ok=True)


class ShardReader:
    """Random access to a shard's sequences. Whatever it returns has passed its checksum.

    It keeps no file open and may be shared by threads.
    """

    def __init__(self, path: Path, checksum: str | None, size: int) -> None:
        """`checksum` comes from the shard's record. Without it, the header and token ids are not checked."""
        self.path = path
        try:
            with self._open() as file:
                found = os.fstat(file.fileno()).st_size
                if found != size:
                    raise DamagedShard(path, f"it has {found} bytes instead of {size}")
                head = file.read(HEADER_BYTES)
                header = json.loads(head[8:])
                states_end = header["hidden_states"]["data_offsets"][1]
                file.seek(HEADER_BYTES + states_end)
                tail = file.read()
        except (ValueError, KeyError, IndexError, TypeError):
            raise DamagedShard(path, "its header is unreadable") from None
        self.checksum = xxhash.xxh3_64_hexdigest(head + tail)
        if checksum not in (None, self.checksum):
            raise DamagedShard(path, "its header or token ids fail their checksum")
        check_format(int(header["__metadata__"]["eagle3pipe_format"]), path, FP8_FORMAT)

        def small(name: str, dtype: npt.DTypeLike) -> np.ndarray:
            start, stop = header[name]["data_offsets"]
            return np.frombuffer(tail[start - states_end : stop - states_end], dtype)

        self._token_shape: list[int] = header["hidden_states"]["shape"][1:]
        self.offsets = small("offsets", np.int64)  # [sequences + 1], into the next two
        self.input_ids = small("input_ids", np.int32)
        self.loss_mask = small("loss_mask", np.bool_)
        self._checksums = small("checksums", np.uint64)
        self._ids = small("sample_ids", np.uint8).reshape(-1, ID_BYTES)
        self.dtype = {name: dtype for dtype, name in _STORED_AS.items()}[header["hidden_states"]["dtype"]]
        self._scales = None
        if self.dtype == "fp8":
            self._scales = small("scales", np.uint16).reshape(-1, self._token_shape[0])

    def __len__(self) -> int:
        return len(self._checksums)

    def tokens(self) -> dict[str, list[Tokens]]:
        """Each sample's sequences, without their states."""
        found: dict[str, list[Tokens]] = {}
        for sample_id, (start, stop) in zip(self.sample_ids, pairwise(self.offsets), strict=True):
            mask = self.loss_mask[start:stop].astype(int)
            found.setdefault(sample_id, []).append(Tokens(self.input_ids[start:stop].tolist(), mask.tolist()))
        return found

    @property
    def sample_ids(self) -> list[str]:
        return [each.tobytes().hex() for each in self._ids]

    @property
    def lengths(self) -> list[int]:
        return list(np.diff(self.offsets).tolist())

    def read(self, index: int) -> Sequence:
        """A sequence with its states in bfloat16, however they are stored."""
        return self.read_as_stored(index).widened()

    def read_as_stored(self, index: int, into: np.ndarray | None = None) -> Sequence:
        """`into` is a buffer for the states, of at least their size."""
        start, stop = (int(offset) for offset in self.offsets[index : index + 2])
        shape = (stop - start - 1, *self._token_shape)
        scales = None if self._scales is None else self._scales[start - index : stop - index - 1]
        states: States = np.ndarray(shape, np.uint16 if scales is None else np.uint8, into)
        with self._open() as file:
            file.seek(HEADER_BYTES + (start - index) * math.prod(self._token_shape) * states.itemsize)
            file.readinto(states.data)
        if _checksum(states, scales) != int(self._checksums[index]):
            raise DamagedShard(self.path, f"the states of sequence {index} fail their checksum")
        tokens, mask = self.input_ids[start:stop].copy(), self.loss_mask[start:stop].copy()
        return Sequence(self._ids[index].tobytes().hex(), tokens, mask, states, scales)

    @contextmanager
    def _open(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as file:
                yield file
        except FileNotFoundError:
            raise DamagedShard(self.path, "it is missing") from None
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise DamagedShard(self.path, "the disk cannot read it") from None
