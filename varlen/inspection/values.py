"""The type of one value, judged by its shape."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

ValueType = Literal[
    "empty",  # "" or []
    "int",
    "float",
    "string",
    "strings",  # words, class names or whole texts
    "ints",
    "floats",
    "frames",  # [T, ...] numbers
    "audio",
    "picture",
    "stack",  # a scan
    "video",
    "clips",  # a list of audio files
    "images",  # a list of pictures or scans that are not the slices of one stack
    "unreadable",  # the path of a file that no reader opens
    "chat",  # a list of messages
    "message",
    "pairs",  # a question and its answer, for each turn
    "answers",  # texts, each with the character at which it starts
    "spans",  # a start, an end and a label for each
    "record",  # a mapping, whose values are columns under their paths
    "records",
    "other",
]


class Shape(NamedTuple):
    type: ValueType
    sizes: tuple[int, ...] = ()  # the length first; empty where the value has none, or it is not known
    seconds: float = 0.0  # of a recording
    channels: int = 1

    @property
    def extent(self) -> object:
        """What two values that run beside each other share: a duration, a grid in any axes, or a length."""
        if self.type in ("stack", "picture"):
            return sorted(self.sizes[-3:])
        return round(self.seconds, 2) if self.seconds else self.sizes[:1] or object()


def plain(value: Any) -> Any:
    """A NumPy or torch scalar, or an array of strings or objects, in Python's own types."""
    is_scalar = getattr(value, "ndim", None) == 0
    return value.tolist() if is_scalar or (isinstance(value, np.ndarray) and value.dtype.kind not in "biuf") else value


def shape_of(value: Any) -> Shape:
    """The shape of a `plain` value. Whether a string names a file is not asked here.

    >>> shape_of([{"role": "user", "content": "Hi"}]).type, shape_of([[0.5, 1.0]] * 3).sizes
    ('chat', (3, 2))
    """
    if isinstance(value, str):
        return Shape("string" if value else "empty", (len(value),))
    if isinstance(value, int | float):
        return Shape("int" if value % 1 == 0 and abs(value) < 2**53 else "float")
    if isinstance(value, np.ndarray | torch.Tensor):
        return array_shape(tuple(value.shape), "float" in str(value.dtype))
    if isinstance(value, list | tuple):
        return _list_shape(value) if value else Shape("empty", (0,))
    if isinstance(value, Mapping):
        if "array" in value and {"sampling_rate", "sample_rate", "path"} & value.keys():
            return Shape("audio")
        return Shape("message" if _is_message(value) else "answers" if _is_answer(value) else "record")
    if hasattr(value, "getbands"):  # a PIL image
        return Shape("picture", (1, len(value.getbands()), *value.size[::-1]))
    return Shape("audio" if hasattr(value, "get_all_samples") else "other")


def array_shape(sizes: tuple[int, ...], floats: bool) -> Shape:
    if len(sizes) > 1:
        return Shape("stack" if len(sizes) in (3, 4) else "frames", sizes)
    return Shape("floats" if floats else "ints", sizes)


def _list_shape(value: Sequence[Any]) -> Shape:
    types, first, sizes = set(map(type, value)), value[0], (len(value),)
    if types <= {int, bool, float}:
        return Shape("floats" if float in types else "ints", sizes)
    if types == {str}:
        return Shape("strings", sizes)
    if all(map(_is_span, value)):
        return Shape("spans", sizes)
    if isinstance(first, Mapping):
        return Shape("chat" if _is_message(first) else "answers" if _is_answer(first) else "records", sizes)
    if hasattr(first, "getbands"):
        return Shape("images", sizes)
    if isinstance(first, list | tuple) and list(map(type, first)) == [str, str]:
        return Shape("pairs", sizes)
    if len(value) == 2 and hasattr(first, "__len__") and type(value[1]) is int and value[1] >= 1000:
        return Shape("audio")  # a waveform and its rate
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        if (numbers := np.asarray(value)).dtype.kind in "biuf":
            return array_shape(numbers.shape, numbers.dtype.kind == "f")
    return Shape("other")


def _is_message(value: Mapping[object, object]) -> bool:
    spellings = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}, {"human", "assistant"})
    return any(keys <= value.keys() for keys in spellings)


def _is_answer(value: Mapping[object, object]) -> bool:
    return "answer_start" in value and "text" in value


def _is_span(value: object) -> bool:
    if isinstance(value, Mapping):
        return {"start", "end", "label"} <= value.keys() and type(value["start"]) is int
    return isinstance(value, list | tuple) and list(map(type, value)) == [int, int, str]
