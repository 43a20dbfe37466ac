"""What `measure` finds, and the same from a bare array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from varlen.collate.pipeline import Pipeline
from varlen.errors import REASONS, VarlenError, brief, nearest
from varlen.loading import digests
from varlen.sampling.items import Items

LONGEST = 2**31 - 1


class Lengths:
    """Each sample's lengths, and whether it will be rejected.

    `lengths[field]` is an int32 array: the real steps that each sample will have in a batch, after
    the policy and with special tokens. It is 0 for a rejected sample. `len()` counts the samples.
    """

    def __init__(self, by_field: Mapping[str, np.ndarray], codes: np.ndarray, made_for: str) -> None:
        self._by_field = {name: lengths.astype(np.int32, copy=False) for name, lengths in by_field.items()}
        self._codes, self._made_for = codes, made_for

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, field: str) -> np.ndarray:
        if field not in self._by_field:
            raise VarlenError(
                f"{brief(field)} was not measured; the fields are {list(self.fields)}.{nearest(field, self.fields)}"
            )
        return self._by_field[field]

    def __repr__(self) -> str:
        return f"Lengths({len(self)} samples, fields={list(self.fields)}, rejected={self.reasons})"

    @property
    def fields(self) -> tuple[str, ...]:
        """The sequence fields that were measured."""
        return tuple(self._by_field)

    @property
    def rejected(self) -> np.ndarray:
        """True for each sample that the recipe rejects."""
        return self._codes > 0

    @property
    def reasons(self) -> dict[str, int]:
        """How many samples are rejected, for each reason."""
        return count_reasons(self._codes)


def count_reasons(codes: np.ndarray) -> dict[str, int]:
    counts = np.bincount(codes[codes > 0]).tolist()
    return {reason: count for reason, count in zip(REASONS, counts) if count}


def measured_by(pipeline: Pipeline, by_field: Mapping[str, np.ndarray], codes: np.ndarray) -> Lengths:
    return Lengths(by_field, codes, digests.version1.of_fields(pipeline.recipe))


def joined(pipeline: Pipeline, parts: Sequence[Any]) -> Lengths:
    """The results of one or more calls of `pipeline.measure`, end to end."""
    by_field = {name: np.concatenate([part.lengths[name] for part in parts]) for name in parts[0].lengths}
    return measured_by(pipeline, by_field, np.concatenate([part.reasons for part in parts]))


def promised(lengths: Lengths, indices: list[int]) -> dict[str, list[int]]:
    """The lengths that these samples were planned with, for the collator to hold them to."""
    return {name: lengths[name][indices].tolist() for name in lengths.fields}


def agree(first: Lengths, second: Lengths, indices: Sequence[int]) -> bool:
    """Whether `second` holds what `first` has at `indices`."""
    return (
        first.fields == second.fields
        and np.array_equal(first._codes[indices], second._codes)
        and all(np.array_equal(first[field][indices], second[field]) for field in first.fields)
    )


def planner_inputs(pipeline: Pipeline, lengths: Lengths) -> Items:
    """Lengths and widths of the `batching.by` fields, as `[fields, samples]`, and the reasons' codes."""
    batching = pipeline.recipe.batching
    if not batching.by:
        ones = np.ones((1, len(lengths)), dtype=np.int32)
        return Items(ones, ones, lengths._codes)
    steps = np.stack([lengths[name] for name in batching.by])
    if batching.pack is not None:
        return Items(steps, steps, lengths._codes)
    widths = np.stack([pipeline.widths(name, lengths[name]).astype(np.int32) for name in batching.by])
    return Items(steps, widths, lengths._codes)


def as_lengths(pipeline: Pipeline, given: Any) -> Lengths:
    """Check `measure`'s result against the recipe, or apply the recipe to a bare array of lengths."""
    if isinstance(given, Lengths):
        if given._made_for != digests.version1.of_fields(pipeline.recipe):
            raise VarlenError("these lengths were measured with other fields. Call measure with this recipe")
        if not pipeline.train and given.reasons.get("too_long") and not _rejects_by_name(pipeline):
            raise VarlenError(
                "these lengths leave out samples that are too long, which evaluation must not lose. "
                "Call measure with train=False"
            )
        return given
    by = pipeline.recipe.batching.by
    if len(by) != 1:
        raise VarlenError(
            f"one array cannot give the lengths of batching.by, which has {len(by)} fields. Pass measure's result"
        )
    measured = pipeline.measure_lengths(by[0], _checked(given))
    return measured_by(pipeline, measured.lengths, measured.reasons)


def _rejects_by_name(pipeline: Pipeline) -> bool:
    recipe = pipeline.recipe
    return recipe.on_error == "reject" or any(field.length.policy == "reject" for field in recipe.fields.values())


def _checked(given: Any) -> np.ndarray:
    expected = "expected measure's result, or one whole number of steps for each sample"
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        raise VarlenError(f"lengths is {brief(given)}; {expected}") from None
    if array.ndim != 1 or (array.dtype.kind not in "iuf" and array.size):
        raise VarlenError(f"lengths has shape {array.shape} and dtype {array.dtype}; {expected}")
    valid = (array >= 0) & (array <= np.int64(LONGEST))
    if array.dtype.kind == "f":
        valid &= array == np.floor(array)
    if not valid.all():
        index = int(valid.argmin())
        raise VarlenError(f"lengths[{index}] is {array[index]}; {expected}, from 0 to {LONGEST:,}")
    return array.astype(np.int64, copy=False)
