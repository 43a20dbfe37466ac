"""Comparing outputs, with messages that name the field, the sample and the key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from varlen.errors import brief
from varlen.recipe.schema import Field
from varlen.testing.trial import Trial


def fail(field: Field, key: str, what: str, place: str = "") -> NoReturn:
    raise AssertionError(", ".join(filter(None, [f"field {field.name!r}", place, f"key {key!r}: {what}"])))


def as_tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(array.astype(np.float64 if dtype.is_floating_point else np.int64)).to(dtype)


def differences(field: Field, key: str, found: Tensor, expected: Tensor) -> Tensor:
    """Where two tensors of one shape differ. Only values that are computed from a clip or a picture may round."""
    if key != field.name or not found.is_floating_point():
        return (found != expected) & ((found == found) | (expected == expected))
    if field.option("features"):
        tolerance = 2e-3  # a stretch of a clip rounds otherwise than the whole does
    elif field.clock and (field.length.cuts or field.follows):
        tolerance = 1e-4  # a stretch is resampled from its surroundings alone
    else:
        tolerance = 1e-5 if any(field.option(name) for name in ("intensity", "normalize")) else 0
    relative = max(torch.finfo(found.dtype).eps, 1e-5) if tolerance else 0
    return ~torch.isclose(found.double(), expected.double(), rtol=relative, atol=tolerance, equal_nan=True)


def expect(field: Field, key: str, found: Tensor, expected: Tensor, place: str, law: str) -> None:
    """Fail unless one sample's part of an output is `expected`, which `law` explains."""
    if found.shape != expected.shape:
        fail(field, key, f"found the shape {tuple(found.shape)}, expected {tuple(expected.shape)}. {law}", place)
    if not found.equal(expected) and (wrong := differences(field, key, found, expected)).any():
        fail(field, key, f"{_first_difference(found, expected, wrong)}. {law}", place)


def _first_difference(found: Tensor, expected: Tensor, wrong: Tensor) -> str:
    index = wrong.nonzero()[0].tolist()
    values = f"found {found[tuple(index)].item()} at {index}, expected {expected[tuple(index)].item()}"
    return f"{values}; {int(wrong.sum())} of {wrong.numel()} values differ"


def field_of(trial: Trial, key: str) -> Field:
    """The field that gives the output `key`."""
    members = trial.pipeline.fields.values()
    gives = (each for each in members if key in (each.name, *each.field.extras, *getattr(each.kind, "model_keys", ())))
    return next(gives, next(iter(members))).field


def holds(trial: Trial) -> str:
    dropped = [f"sample {fault.position} is dropped ({fault.cause})" for fault in trial.faults]
    return "; ".join([f"It should hold the samples {trial.batch.kept}", *dropped])


def compare_forms(batch: Mapping[str, Any], trial: Trial) -> None:
    """Fail unless `batch` has the trial's keys, with values of the same types, dtypes and shapes."""
    for key, expected in trial.batch.items():
        field = field_of(trial, key)
        if key not in batch:
            fail(field, key, "the batch lacks it")
        found = batch[key]
        if not isinstance(found, type(expected)):
            fail(field, key, f"found {brief(found)}, expected a {type(expected).__name__.lower()}")
        if isinstance(expected, Tensor) and found.dtype != expected.dtype:
            fail(field, key, f"found the dtype {found.dtype}, expected {expected.dtype}")
        if isinstance(expected, Tensor | list) and _shape(found) != _shape(expected):
            fail(field, key, f"found the shape {_shape(found)}, expected {_shape(expected)}. {holds(trial)}")
    for key in batch:
        if key not in trial.batch:
            raise AssertionError(f"key {key!r}: the recipe has no such output, only {', '.join(trial.batch)}")


def _shape(value: Tensor | list[object]) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list) else tuple(value.shape)


def compare_values(batch: Mapping[str, Any], trial: Trial) -> None:
    """Fail unless `batch`, which has passed `compare_forms`, has the trial's values."""
    for key, expected in trial.batch.items():
        field, found = field_of(trial, key), batch[key]
        if isinstance(expected, list):
            for position, item, value in zip(trial.batch.kept, found, expected):
                if not _alike(item, value):
                    fail(field, key, f"found {brief(item)}, expected {brief(value)}", f"sample {position}")
        elif not isinstance(expected, Tensor):
            if found != expected:
                fail(field, key, f"found {found}, expected {expected}")
        elif not found.equal(expected) and (wrong := differences(field, key, found, expected)).any():
            hint = f". A follower takes the steps of {field.follows!r}" if field.follows else ""
            place = _place(trial, field, key, wrong.nonzero()[0].tolist())
            fail(field, key, _first_difference(found, expected, wrong) + hint, place)


def _place(trial: Trial, field: Field, key: str, index: list[int]) -> str:
    """The sample that an index into the output `key` belongs to."""
    group = trial.pipeline.group_of[field.name]
    by_sample = field.extras.get(key) in ("present", "counts")
    positions = trial.batch.kept if by_sample else trial.positions(group)
    if by_sample or field.name not in trial.contents.fields:
        return f"sample {positions[index[0]]}" if index[0] < len(positions) else "a filler row"
    place, step = trial.contents.fields[field.name].place, None
    if key in trial.contents.axes and not trial.contents.fields[field.name].one_step:
        step = index.pop(trial.contents.axes[key].axis)
    elif len(trial.batch[key]) != place.rows:
        return ""
    in_row = [
        (each, start, size)
        for each, (row, start), size in zip(positions, place.slots(), place.sizes)
        if row == index[0]
    ]
    for position, start, size in in_row:
        if step is None or start <= step < start + size:
            return f"sample {position}"
    return f"the padding in the row of sample {in_row[-1][0]}" if in_row else "a filler row"


def _alike(first: Any, second: Any) -> bool:
    """Whether two meta values are equal, though one may be a copy that a worker made."""
    if first is second:
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_alike(first[key], second[key]) for key in first)
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor | np.ndarray):
        return _alike(first.tolist(), second.tolist())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_alike, first, second))
    if hasattr(first, "__dict__") and not isinstance(first, str | bytes | int | float):
        return _alike(vars(first), vars(second))
    return bool(first == second or (first != first and second != second))
