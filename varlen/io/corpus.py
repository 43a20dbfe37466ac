"""A long run of tokens as a data set for next-token training."""

from __future__ import annotations

import mmap
import numbers
import operator
import os
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from varlen._util.arrays import as_array
from varlen.errors import SampleError, VarlenError, brief

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_Tokens = TypeVar("_Tokens", bound="Sequence[object] | np.ndarray | torch.Tensor")


class TokenWindows(Dataset):
    """Every full window of `block_size` tokens that starts at a multiple of `stride`.

    An item is `(x, y, index)`: two int64 tensors, `y` one token ahead of `x`, and the item's own index.

        tokens   5 6 7 8 9      block_size 3
        item 0   x = 5 6 7      y = 6 7 8
        item 1   x = 6 7 8      y = 7 8 9

    `tokens` is a list, array, tensor or memory map of ids. A memory map is never read whole, and a spawned
    worker maps the same file again, so memory stays constant.
    """

    def __init__(self, tokens: ArrayLike, block_size: int, stride: int = 1) -> None:
        self.block_size = _positive("block_size", block_size)
        self.stride = _positive("stride", stride)
        self._tokens = _ids(tokens)

    def __len__(self) -> int:
        return max(0, (len(self._tokens) - self.block_size - 1) // self.stride + 1)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        index, count = operator.index(index), len(self)
        if not -count <= index < count:
            raise IndexError(f"there is no window {index} among {count}")
        index %= count
        start = index * self.stride
        ids = self._tokens[start : start + self.block_size + 1]
        return torch.from_numpy(ids[:-1].astype(np.int64)), torch.from_numpy(ids[1:].astype(np.int64)), index

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_tokens": _MappedView.of(self._tokens) or self._tokens}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if isinstance(place := state["_tokens"], _MappedView):
            self._tokens = place.open()


def split_tail(tokens: _Tokens, ratio: float = 0.1) -> tuple[_Tokens, _Tokens]:
    """The training part, and the last `ratio` of the tokens, rounded up, for validation.

    Both are slices, so an array or a memory map is not copied. Text splits the same way.

    >>> split_tail([1, 2, 3, 4, 5], 0.4)
    ([1, 2, 3], [4, 5])
    """
    if isinstance(ratio, bool) or not isinstance(ratio, numbers.Real) or not 0 <= float(ratio) <= 1:
        raise VarlenError(f"ratio is {brief(ratio)}. Give the validation part's share, from 0 to 1")
    cut = int(len(tokens) * (1 - Fraction(str(ratio))))  # as floats, 10 * (1 - 0.9) is under 1
    return tokens[:cut], tokens[cut:]  # type: ignore[return-value]


def _positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise VarlenError(f"{name} is {brief(value)}. Give a whole number of tokens, 1 or more")
    return int(value)


def _ids(tokens: ArrayLike) -> np.ndarray:
    remedy = "Give one flat list, array or memory map of integer ids"
    if isinstance(tokens, (str, os.PathLike)):
        raise VarlenError(f"tokens is text or a path. {remedy}: tokenize text, or open ids with np.memmap")
    try:
        ids = np.frombuffer(tokens, np.uint8) if isinstance(tokens, bytes) else as_array(tokens)
    except SampleError as error:
        raise VarlenError(f"tokens cannot be read as an array ({error}). {remedy}") from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise VarlenError(f"tokens has shape {ids.shape} and dtype {ids.dtype}. {remedy}")
    return ids


class _MappedView(NamedTuple):
    """Where in a file a view of a memory map lies. NumPy would pickle its contents instead."""

    path: str
    offset: int
    dtype: np.dtype
    length: int
    stride: int

    @classmethod
    def of(cls, ids: np.ndarray) -> _MappedView | None:
        """None unless the file holds these very ids, which a copy-on-write map's need not."""
        whole = ids
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)) or whole.mode == "c":
            return None
        if not ids.size or not whole.filename or not os.path.isfile(whole.filename):
            return None
        # A slice of a memory map keeps the whole map's `offset`, so its own comes from the addresses.
        offset = whole.offset + ids.ctypes.data - whole.ctypes.data
        return cls(os.fspath(whole.filename), offset, ids.dtype, len(ids), ids.strides[0])

    def open(self) -> np.ndarray:
        try:
            file = np.memmap(self.path, np.uint8, "r")
            return np.ndarray((self.length,), self.dtype, file, self.offset, (self.stride,))
        except (OSError, TypeError, ValueError) as error:
            raise VarlenError(
                f"the tokens in {self.path!r} cannot be mapped again ({error}). "
                "Leave the file as it is while the data set is in use"
            ) from error
