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


class _ByLength(dict[int, Any]):
    """Remembers what `make` gives for each length. A lookup in it is several times faster than in an `lru_cache`."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make

    def __missing__(self, length: int) -> Any:
        if len(self) > 8192:
            self.clear()
        return self.setdefault(length, self._make(length))


# A compiled `struct` packer converts a list several times faster than NumPy does.
_INTEGERS = _ByLength(lambda length: struct.Struct(f"{length}q").pack)
_FLOATS = _ByLength(lambda length: struct.Struct(f"{length}d").pack)


def scatter(values: Sequence[Any], form: type, place: Placement, out: np.ndarray) -> None:
    """Write sequences of single numbers into a grid that holds padding."""
    steps = out.ravel().data
    if form is np.ndarray:
        try:  # a memory view takes only one axis of its own dtype, and so checks as it copies
            for start, size, value in zip(place.starts(), place.sizes, values):
                steps[start : start + size] = value
            return
        except (ValueError, NotImplementedError):
            flat = _joined_arrays(values, out.dtype)
    elif form is list:
        if type(next(filter(None, values))[0]) not in (int, float, bool):  # `struct` takes a row of one for a number
            raise TypeError
        packers, packed = (_FLOATS, _FLOAT64) if out.dtype.kind == "f" else (_INTEGERS, _INT64)
        if out.dtype == packed:
            raw = steps.cast("B")
            for start, size, value in zip(place.starts(), place.sizes, values):
                raw[8 * start : 8 * (start + size)] = packers[size](*value)
            return
        flat = np.frombuffer(b"".join([packers[len(value)](*value) for value in values]), packed)
    else:
        joined = torch.cat(list(values))
        if joined.dtype is not _TORCH_DTYPES.get(out.dtype):  # else promotion has changed no value that matters
            _one_dtype(values)
        flat = joined.numpy()
    if flat.ndim != 1 or flat.dtype.kind not in "biuf":
        raise TypeError
    given, done = cast_exactly(flat, out.dtype).view(out.dtype).data, 0
    for start, size in zip(place.starts(), place.sizes):
        steps[start : start + size] = given[done : done + size]
        done += size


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


@functools.lru_cache(maxsize=16)
def _pad_views(form: type, step: tuple[int, ...], dtype: np.dtype, pad: float, bits: int) -> _ByLength:
    """Views of a block of padding. Slicing a tensor costs as much as copying a short sample."""
    array = np.full((1 << bits, *step), pad, dtype)
    block = array if form is np.ndarray else torch.from_numpy(array)
    return _ByLength(lambda length: block[:length])
