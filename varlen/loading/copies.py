"""Samples of data that refills its containers: noticing that, and copying them."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def own_copy(value: Any, is_sample: bool = True) -> object:
    """The value with containers and arrays of its own. Of other objects, only records and the sample are copied."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: item if type(item) in _IMMUTABLE else own_copy(item, False) for key, item in value.items()}
    if isinstance(value, list):
        return [own_copy(item, False) for item in value] if _is_nested(value) else list(value)
    if isinstance(value, np.ndarray):
        return value.copy() if _can_change(value) else value
    if isinstance(value, tuple):
        return getattr(kind, "_make", tuple)(own_copy(item, False) for item in value)
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        (own := copy.copy(value)).update({key: own_copy(item, False) for key, item in value.items()})
        return own
    is_plain_sample = is_sample and hasattr(value, "__dict__") and not hasattr(value, "__del__")
    if is_plain_sample or _is_record(value) or kind in (bytearray, array):
        with suppress(TypeError):  # such as a handle of an open file
            if (own := copy.copy(value)) is not value and hasattr(own, "__dict__"):
                vars(own).update((name, own_copy(item, False)) for name, item in vars(value).items())
            return own
    return value


def _is_record(value: object) -> bool:
    return is_dataclass(value) or type(value) is SimpleNamespace


def _is_nested(values: list[object]) -> bool:
    return bool(values) and type(values[0]) not in _IMMUTABLE


def _can_change(values: np.ndarray) -> bool:
    """An array that cannot be written to may be a large file, mapped into memory."""
    return values.flags.writeable and type(values) is not np.memmap


def is_refilled(samples: Sequence[object], indices: Sequence[int]) -> bool:
    """Whether the data set fills a dict, list or array again for each index, so that a sample looks like a later one.

    The first sample is compared with the second and the last. A value that is merely shared costs a needless copy.
    """
    given = [at for at, sample in enumerate(samples) if sample is not None]
    others = [at for at in {*given[1:2], *given[-1:]} if indices[at] != indices[given[0]]]
    return any(_share_memory(samples[given[0]], samples[at]) for at in others)


def _share_memory(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _can_change(first) and np.may_share_memory(first, second)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return -second.nbytes < second.data_ptr() - first.data_ptr() < first.nbytes
    if first is second and (isinstance(first, dict | list | bytearray | array) or _is_record(first)):
        return True
    return any(map(_share_memory, _members(first), _members(second)))


def _members(value: Any) -> Iterable[object]:
    if type(value) is not dict and _is_record(value):
        value = getattr(value, "__dict__", ())
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, tuple) or (isinstance(value, list) and _is_nested(value)) else ()
