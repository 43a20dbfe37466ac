"""Where outputs live. Every batch gets memory of its own; in a worker, large outputs start out shared."""

from __future__ import annotations

import math
import shutil
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.utils.data import get_worker_info

from varlen._util import limits
from varlen._util.internals import new_shared_storage
from varlen.errors import VarlenError

SHARE_FROM = 1 << 20
"""Bytes from which a tensor leaves a worker faster as shared memory than through the pipe."""

_FRESH_FROM = 32 << 20  # the C library always maps a block of this size afresh, so zeros cost nothing


def room_to_share(size: int) -> bool:
    """Whether shared memory has `size` bytes to spare. Writing past its end would kill the process."""
    try:
        return shutil.disk_usage("/dev/shm").free > 2 * size + (16 << 20)
    except OSError:  # a system that keeps shared memory elsewhere
        return True


class Allocator:
    """Allocates the outputs of one field, within the limit on a batch's bytes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._limit = limits.BATCH_BYTES.value
        self._small = min(self._limit, SHARE_FROM)  # neither refused nor shared

    def check(self, shape: tuple[int, ...], itemsize: int) -> int:
        size = math.prod(shape) * itemsize
        if size > self._limit:
            what = f"field {self._name!r}: an output of the shape {list(shape)}"
            raise VarlenError(f"{limits.BATCH_BYTES.refusal(what, size)}; else lower length.max or the batch size")
        return size

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, zeros: bool = False) -> tuple[np.ndarray, bool]:
        """A new array, and whether it holds zeros: it does if they are asked for, or cost nothing."""
        size = self.check(shape, dtype.itemsize)
        if size >= SHARE_FROM and get_worker_info() is not None and room_to_share(size):
            try:
                storage = new_shared_storage(size)
            except RuntimeError:  # another process took the room
                pass
            else:
                tensor = torch.empty(0, dtype=getattr(torch, dtype.name), device="cpu")
                return tensor.set_(storage).view(shape).numpy(), True
        return (np.zeros(shape, dtype), True) if zeros or size >= _FRESH_FROM else (np.empty(shape, dtype), False)

    def full(self, shape: tuple[int, ...], dtype: np.dtype, value: float) -> np.ndarray:
        if not value and math.prod(shape) * dtype.itemsize < self._small:
            return np.zeros(shape, dtype)
        array, _ = self.empty(shape, dtype, zeros=not value)
        if value:
            array.fill(value)
        return array


def to_tensor(array: np.ndarray) -> Tensor:
    """The tensor over a whole array; for one in shared memory, the tensor that knows it is."""
    base: Any = array.base
    return base if type(base) is Tensor else from_numpy(array)
