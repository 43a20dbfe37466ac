"""A column of like containers, copied in a few calls that also check it.

These are shortcuts for `ArrayWriter`. Each raises one of `UNFIT` for whatever it is not sure of, and
the writer then goes sample by sample, which either succeeds or names the fault.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from varlen._util.arrays import cast_exactly
from varlen.layout.place import Placement

UNFIT = (TypeError, ValueError, RuntimeError, ArithmeticError, struct.error)

_DTYPE = attrgetter("dtype")
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int64", "float32", "float64")}


class _Packers(dict[int, Callable[..., bytes]]):
    """A compiled `struct` packer for each length. It converts a list several times faster than NumPy does."""

    def __init__(self, code: str) -> None:
        self._code = code

    def __missing__(self, length: int) -> Callable[..., bytes]:
        if len(self) > 8192:
            self.clear()
        self[length] = pack = struct.Struct(f"{length}{self._code}").pack
        return pack


_INTEGERS, _FLOATS = _Packers("q"), _Packers("d")


def scatter(values: Sequence[Any], form: type, place: Placement, out: np.ndarray) -> None:
    """Write sequences of single numbers into a grid that holds padding."""
    if form is list:
        if type(next(filter(None, values))[0]) not in (int, float, bool):  # `struct` takes a row of one for a number
            raise TypeError
        packers, packed = (_FLOATS, _FLOAT64) if out.dtype.kind == "f" else (_INTEGERS, _INT64)
        if out.dtype == packed:
            raw = out.data.cast("B")
            for start, size, value in zip(place.starts(), place.sizes, values):
                raw[8 * start : 8 * (start + size)] = packers[size](*value)
            return
        flat = np.frombuffer(b"".join([packers[len(value)](*value) for value in values]), packed)
    elif form is np.ndarray:
        try:  # a memory view takes only one axis of its own dtype, and so checks as it copies
            steps = out.ravel().data
            for start, size, value in zip(place.starts(), place.sizes, values):
                steps[start : start + size] = value
            return
        except (ValueError, NotImplementedError):
            flat = _joined_arrays(values, out.dtype)
    else:
        joined = torch.cat(list(values))
        if joined.dtype is not _TORCH_DTYPES.get(out.dtype):  # else promotion has changed no value that matters
            _one_dtype(values)
        flat = joined.numpy()
    if flat.ndim != 1 or flat.dtype.kind not in "biuf":
        raise TypeError
    out.ravel()[place.mask.ravel()] = cast_exactly(flat, out.dtype)


def _joined_arrays(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    try:
        return np.concatenate(arrays, dtype=dtype, casting="safe")
    except TypeError:
        return np.concatenate(arrays, dtype=arrays[0].dtype, casting="equiv")


def interleave(values: Sequence[Any], form: type, place: Placement, out: np.ndarray, pad: float) -> None:
    """Fill `out` in one concatenation of the samples with views of one block of padding."""
    steps = out.reshape(-1, *out.shape[2:])
    views = _pad_views(form, out.shape[2:], out.dtype, pad, place.width.bit_length())
    pieces: list[Any] = [None] * (2 * len(values))
    pieces[place.left :: 2] = values
    pieces[not place.left :: 2] = map(views.__getitem__, place.gaps())
    if form is np.ndarray:
        with np.errstate(over="raise"):
            np.concatenate(pieces, out=steps, casting="same_kind" if out.dtype.kind == "f" else "safe")
        return
    target = torch.from_numpy(steps)
    given = _one_dtype(values)
    # float16 is the one dtype to which torch promotes values that it cannot hold.
    widens = out.dtype != np.float16 and torch.promote_types(given, target.dtype) is target.dtype
    if given is not target.dtype and not widens:
        raise TypeError
    torch.cat(pieces, out=target)


def _one_dtype(tensors: Sequence[torch.Tensor]) -> torch.dtype:
    [dtype] = set(map(_DTYPE, tensors))
    return dtype


class _PadViews(dict[int, Any]):
    """Views of a block of padding, by length. Slicing a tensor costs as much as copying a short sample."""

    def __init__(self, block: Any) -> None:
        self._block = block

    def __missing__(self, length: int) -> Any:
        if len(self) > 4096:
            self.clear()
        self[length] = view = self._block[:length]
        return view


@functools.lru_cache(maxsize=16)
def _pad_views(form: type, step: tuple[int, ...], dtype: np.dtype, pad: float, bits: int) -> _PadViews:
    block = np.full((1 << bits, *step), pad, dtype)
    return _PadViews(block if form is np.ndarray else torch.from_numpy(block))
