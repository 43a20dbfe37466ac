"""What one value is, judged by its shape."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from varlen.recipe.keys import Key

Form = Literal[
    "empty",  # "" or []
    "int",
    "float",
    "string",
    "strings",  # words, class names or whole texts
    "ints",
    "floats",
    "frames",  # [T, ...] numbers
    "audio",
    "image",
    "clips",  # a list of audio files
    "images",  # a list of pictures that are not the slices of one stack
    "unreadable",  # the path of a file that no reader opens
    "chat",  # a list of messages
    "message",
    "answers",  # texts, each with the character at which it starts
    "spans",  # a start, an end and a label for each
    "record",  # a mapping, whose values are surveyed under their paths
    "records",
    "other",
]


class Shape(NamedTuple):
    form: Form
    sizes: tuple[int, ...] = ()  # the length first; empty where the value has none, or it is not known
    seconds: float = 0.0  # of a recording


def named_values(sample: object) -> Iterable[tuple[Key | None, object]]:
    """A sample's keys and values. A bare value has the key None."""
    if isinstance(sample, Mapping):
        return sample.items()
    if isinstance(sample, tuple):
        return zip(getattr(sample, "_fields", range(len(sample))), sample)
    if dataclasses.is_dataclass(sample):
        return [(field.name, getattr(sample, field.name)) for field in dataclasses.fields(sample)]
    if hasattr(sample, "__dict__") and not isinstance(sample, torch.Tensor | np.ndarray):
        return [(key, value) for key, value in vars(sample).items() if not key.startswith("_")]
    return [] if sample is None else [(None, sample)]


def plain(value: object) -> object:
    """A scalar or an array of strings or objects as Python's own types."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 0):
        return value.tolist()
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf" else value


def shape_of(value: object) -> Shape:
    """The shape of a `plain` value. Whether a string names a file is not asked here."""
    if isinstance(value, str):
        return Shape("string" if value else "empty", (len(value),))
    if isinstance(value, int):
        return Shape("int")
    if isinstance(value, float):
        return Shape("int" if value % 1 == 0 and abs(value) < 2**53 else "float")
    if isinstance(value, np.ndarray | torch.Tensor):
        floats = value.is_floating_point() if isinstance(value, torch.Tensor) else value.dtype.kind == "f"
        return array_shape(tuple(value.shape), floats)
    if isinstance(value, list | tuple):
        return _list_shape(value) if value else Shape("empty", (0,))
    if isinstance(value, Mapping):
        if _is_message(value):
            return Shape("message", (1,))
        if "array" in value and {"sampling_rate", "sample_rate", "path"} & value.keys():
            return Shape("audio")
        return Shape("answers" if _is_answer(value) else "record")
    if hasattr(value, "getbands"):  # a PIL image
        return Shape("image", (1, len(value.getbands()), *value.size[::-1]))  # type: ignore[attr-defined]
    return Shape("audio" if hasattr(value, "get_all_samples") else "other")


def array_shape(sizes: tuple[int, ...], floats: bool) -> Shape:
    return Shape(
        "image" if len(sizes) in (3, 4) else "frames" if len(sizes) > 1 else "floats" if floats else "ints", sizes
    )


def _list_shape(value: Sequence[object]) -> Shape:
    types, first, sizes = set(map(type, value)), value[0], (len(value),)
    if types <= {int, bool}:
        return Shape("ints", sizes)
    if types <= {int, float}:
        return Shape("floats", sizes)
    if types == {str}:
        return Shape("strings", sizes)
    if isinstance(first, Mapping):
        if _is_message(first) or all(map(_is_answer, value)):
            return Shape("chat" if _is_message(first) else "answers", sizes)
        return Shape("spans" if all(map(_is_span, value)) else "records", sizes)
    if all(map(_is_span, value)):
        return Shape("spans", sizes)
    if hasattr(first, "getbands"):
        return Shape("images", sizes)
    if len(value) == 2 and hasattr(first, "__len__") and type(value[1]) is int and value[1] >= 1000:
        return Shape("audio")  # a waveform and its rate
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        if (numbers := np.asarray(value)).dtype.kind in "biuf":
            return array_shape(numbers.shape, numbers.dtype.kind == "f")
    return Shape("other")


def _is_message(value: Mapping[object, object]) -> bool:
    return ("role" in value and bool({"content", "tool_calls"} & value.keys())) or {"from", "value"} <= value.keys()


def _is_answer(value: object) -> bool:
    return isinstance(value, Mapping) and "answer_start" in value and "text" in value


def _is_span(value: object) -> bool:
    if isinstance(value, Mapping):
        return {"start", "end", "label"} <= value.keys() and type(value["start"]) is int
    return isinstance(value, list | tuple) and list(map(type, value)) == [int, int, str]


def first_role(value: object) -> str:
    """The role of a message, or of a chat's first message."""
    message = value[0] if isinstance(value, list | tuple) and value else value
    return str(message.get("role", message.get("from"))).lower() if isinstance(message, Mapping) else ""


def without_arrays(value: object, depth: int = 6) -> object:
    """A mapping, or a list of them, with None for each array of numbers inside it, which may be a whole recording."""
    if isinstance(value, Mapping) and depth:
        return {key: without_arrays(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping) and depth:
        return [without_arrays(item, depth - 1) for item in value]
    value = plain(value)
    return None if isinstance(value, np.ndarray | torch.Tensor) else value


def strings_in(value: object, depth: int = 6) -> Iterator[str]:
    """Every string in a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | Mapping) and depth:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item, depth - 1)
