"""How a batch leaves a worker.

torch sends each tensor as a shared-memory segment of its own, which costs about half a millisecond and
holds a file descriptor for as long as the tensor lives. Here small tensors travel through the pipe as
plain bytes, and large ones give their descriptor back when the process runs short of them.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varlen.batch import Batch
from varlen.collate.memory import SHARE_FROM, room_to_share
from varlen.layout.contents import Contents

try:
    import resource
except ImportError:  # Windows, where shared memory takes no descriptor
    resource = None  # type: ignore[assignment]

_NARROW_FROM = 2048
_NARROW = [(code, np.iinfo(code).min, np.iinfo(code).max) for code in "hHi"]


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
    if resource is None:
        return False
    probes = [os.open(os.devnull, os.O_RDONLY) for _ in range(8)]  # past the holes that closed ones left
    for probe in probes:
        os.close(probe)
    return probes[-1] > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 > 0


ForkingPickler.register(Batch, _reduce)
