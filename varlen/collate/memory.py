"""Where outputs live, and how they leave a worker.

Every batch gets memory of its own. torch sends each tensor as a shared-memory segment, which costs about half a
millisecond and holds a file descriptor for as long as the tensor lives. Here small tensors travel through the pipe as
plain bytes. Large ones start out shared, and give their descriptor back when the process runs short of them.
"""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.utils.data import get_worker_info

from varlen._util import limits
from varlen._util.internals import new_shared_storage
from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.layout.contents import Contents

SHARE_FROM = 1 << 20
"""Bytes from which a tensor leaves a worker faster as shared memory than through the pipe."""

_FRESH_FROM = 32 << 20  # the C library always maps a block of this size afresh, so zeros cost nothing
_NARROW_FROM = 2048
_NARROW = [(code, np.iinfo(code).min, np.iinfo(code).max) for code in "hHi"]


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

    def check(self, shape: tuple[int, ...], size: int) -> None:
        if size > self._limit:
            what = f"field {self._name!r}: an output of the shape {list(shape)}"
            raise VarlenError(f"{limits.BATCH_BYTES.refusal(what, size)}; else lower length.max or the batch size")

    def new(self, shape: tuple[int, ...], dtype: np.dtype, value: float | None = None) -> np.ndarray:
        """An array that holds `value`. Without one it holds anything, or zeros where `starts_as_zeros` says so."""
        size = math.prod(shape) * dtype.itemsize
        if size < self._small or (array := self._shared(shape, dtype, size)) is None:
            array = np.zeros(shape, dtype) if value == 0 or size >= _FRESH_FROM else np.empty(shape, dtype)
        if value:
            array.fill(value)
        return array

    def _shared(self, shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray | None:
        """Zeros in shared memory. None outside a worker, and where there is no room."""
        self.check(shape, size)
        if get_worker_info() is None or not room_to_share(size):
            return None
        try:
            storage = new_shared_storage(size)
        except RuntimeError:  # another process took the room
            return None
        return torch.empty(0, dtype=getattr(torch, dtype.name), device="cpu").set_(storage).view(shape).numpy()


def starts_as_zeros(array: np.ndarray) -> bool:
    return array.nbytes >= _FRESH_FROM or type(array.base) is Tensor


def to_tensor(array: np.ndarray) -> Tensor:
    """The tensor over a whole array; for one in shared memory, the tensor that knows it is."""
    base: Any = array.base
    return base if type(base) is Tensor else from_numpy(array)


def _is_plain(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu and value.layout is torch.strided and not value.requires_grad


def _narrowed(array: np.ndarray) -> tuple[bytes, str]:
    """The bytes and their dtype. Ids seldom need 64 bits, and a worker waits whenever the pipe is full."""
    if array.dtype == np.int64 and array.size >= _NARROW_FROM:
        low, high = array.min(), array.max()
        code = next((code for code, least, most in _NARROW if least <= low and high <= most), array.dtype.char)
        array = array.astype(code, copy=False)
    return array.tobytes(), array.dtype.char


def _reduce(batch: Batch) -> tuple[Callable[..., object], tuple[object, ...]]:
    values = dict(batch)
    piped = {}
    for key, value in batch.items():
        if not _is_plain(value) or value.is_nested or value.is_shared():
            continue
        if value.nbytes < SHARE_FROM or not room_to_share(value.nbytes):
            bfloat16 = value.dtype is torch.bfloat16
            array = (value.view(torch.int16) if bfloat16 else value).numpy(force=True)
            piped[key] = (*_narrowed(array), array.dtype.char, array.shape, bfloat16)
            values[key] = None
    return _rebuild, (values, piped, batch._contents, batch._weight)


def _rebuild(values: dict[str, Any], piped: dict[str, Any], contents: Contents | None, weight: float) -> Batch:
    batch = Batch(values, contents, weight)
    shared = [key for key, value in values.items() if _is_plain(value)]
    if shared and _short_of_descriptors():
        batch.update((key, values[key].clone()) for key in shared)
    for key, (data, sent, code, shape, bfloat16) in piped.items():
        tensor = torch.from_numpy(np.ndarray(shape, sent, data).astype(code))
        batch[key] = tensor.view(torch.bfloat16) if bfloat16 else tensor
    return batch


def _short_of_descriptors() -> bool:
    """Descriptors are handed out lowest first, so a new one's number tells how many are open."""
    if sys.platform == "win32":  # where shared memory takes no descriptor
        return False
    probes = [os.open(os.devnull, os.O_RDONLY) for _ in range(8)]  # past the holes that closed ones left
    for probe in probes:
        os.close(probe)
    return probes[-1] > os.sysconf("SC_OPEN_MAX") // 2 > 0


ForkingPickler.register(Batch, _reduce)
