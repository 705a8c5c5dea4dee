"""Sample ids by the million: 16 bytes each, where Python's strings would take 90."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, overload

import numpy as np
import numpy.typing as npt
import xxhash

ID_BYTES = 16
_KEY = np.dtype(f"S{ID_BYTES}")
_AT_ONCE = 2**16

Places = npt.NDArray[np.integer[Any]]  # of samples, among a split's ids
Mask = npt.NDArray[np.bool_]


class SampleIds:
    """Like a list of ids. It can also be indexed with an array, and can find many ids at once."""

    def __init__(self, keys: npt.NDArray[np.bytes_]) -> None:
        self.keys = keys

    @staticmethod
    def of(ids: Iterable[str]) -> SampleIds:
        return ids if isinstance(ids, SampleIds) else SampleIds.of_bytes(bytes.fromhex("".join(ids)))

    @staticmethod
    def of_bytes(joined: bytes | bytearray) -> SampleIds:
        return SampleIds(np.frombuffer(joined, _KEY))

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self.keys[start : start + _AT_ONCE].tobytes().hex(" ", ID_BYTES).split()

    @overload
    def __getitem__(self, which: int) -> str: ...
    @overload
    def __getitem__(self, which: slice | np.ndarray) -> SampleIds: ...
    def __getitem__(self, which: int | slice | np.ndarray) -> str | SampleIds:
        return self.keys[[which]].tobytes().hex() if isinstance(which, int) else SampleIds(self.keys[which])

    def places(self, ids: Iterable[str]) -> Places:
        """Where each of them is in this list, or -1."""
        wanted = SampleIds.of(ids).keys
        if not len(self) or not len(wanted):
            return np.full(len(wanted), -1, np.int32)
        found = np.searchsorted(self.keys, wanted, sorter=self._order).clip(max=len(self) - 1)
        if self._order is not None:
            found = self._order[found]
        return np.where(self.keys[found] == wanted, found, -1).astype(np.int32)

    def among(self, ids: Iterable[str]) -> Mask:
        """For each id in this list, whether it is one of those."""
        places = self.places(ids)
        mask = np.zeros(len(self), np.bool_)
        mask[places[places >= 0]] = True
        return mask

    def as_json(self) -> Iterator[str]:
        """The list as compact JSON, in pieces."""
        yield "["
        for start in range(0, len(self), _AT_ONCE):
            listed = self.keys[start : start + _AT_ONCE].tobytes().hex(",", ID_BYTES).replace(",", '","')
            is_last = start + _AT_ONCE >= len(self)
            yield f'"{listed}"' if is_last else f'"{listed}",'
        yield "]"

    @cached_property
    def fingerprint(self) -> str:
        """The same as `files.fingerprint` of the list of ids."""
        digest = xxhash.xxh3_64()
        for piece in self.as_json():
            digest.update(piece.encode())
        return digest.hexdigest()

    @cached_property
    def _order(self) -> Places | None:
        """The places in the order of their ids. None if the list is sorted already."""
        return None if (self.keys[:-1] <= self.keys[1:]).all() else np.argsort(self.keys)
