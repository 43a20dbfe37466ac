"""Spans of characters, and the tokens that they cover, found by looking at every token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from varlen.errors import SampleError
from varlen.recipe.schema import Field
from varlen.testing.tokens import Reading, class_ids


def answer_tokens(value: object, text: str, reading: Reading) -> np.ndarray:
    """The sample's own steps that the first answer covers; none if there is no answer."""
    covered = [tokens for tokens, _ in _covered(value, text, reading)]
    return covered[0] if covered else np.zeros(0, int)


def span_tags(field: Field, value: object, text: str, reading: Reading, pad: float) -> np.ndarray:
    """A tag for each of the sample's own steps."""
    classes = field.classes or ()
    tags = np.full(len(reading.steps), classes.index("O") if classes else 0)
    tags[: reading.separator_at or 0] = pad
    taken: set[int] = set()
    for tokens, label in _covered(value, text, reading):
        if taken & set(tokens):
            raise SampleError("two of its spans share a token")
        taken |= set(tokens)
        for at in tokens:
            first, last = at == tokens[0], at == tokens[-1]
            prefixes = "SUB" if first and last else "B" if first else "ELI" if last else "I"
            names = [name for prefix in prefixes if (name := f"{prefix}-{label}") in classes]
            tags[at] = class_ids(names[0] if f"B-{label}" in classes and names else label, field)
    return tags


def _covered(value: object, text: str, reading: Reading) -> list[tuple[np.ndarray, object]]:
    found = []
    for start, end, label in _spans(value):
        offsets = np.asarray(reading.offsets)
        tokens = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
        tokens = tokens[tokens >= (reading.separator_at or 0)]
        if not 0 <= start < end <= len(text) or not len(tokens):
            raise SampleError(f"its span from {start} to {end} covers no token of its text")
        found.append((np.arange(tokens[0], tokens[-1] + 1), label))
    return found


def _spans(value: Any) -> list[tuple[int, int, object]]:
    if isinstance(value, Mapping):
        start = value.get("start", value.get("answer_start"))
        if np.ndim(start):
            return [span for each in zip(*value.values()) for span in _spans(dict(zip(value, each)))]
        return [(start, value["end"] if "end" in value else start + len(value["text"]), value.get("label"))]
    if len(value) and isinstance(value[0], int | float | np.number):
        return [(int(value[0]), value[1], value[2] if len(value) > 2 else None)]
    return [span for each in value for span in _spans(each)]
