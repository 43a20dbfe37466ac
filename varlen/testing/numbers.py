"""Values as exact arrays, and what a dtype may do to them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from varlen.errors import SampleError, brief
from varlen.recipe.schema import Field
from varlen.testing.contract import has_features, is_line, is_text

_PIXEL_TOLERANCE = 1e-5
_FEATURE_TOLERANCE = 2e-3  # a stretch of a clip rounds otherwise than the whole does


def to_array(value: Any) -> np.ndarray:
    """A fresh, native array of the numbers in a list, an array or a tensor."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        value = [to_array(item) for item in value]
    try:
        array = np.array(value)
    except ValueError:
        raise SampleError("its items have unequal lengths") from None
    if array.dtype.kind not in "biuf":
        raise SampleError(f"{brief(value)} is not made of real numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def is_float(dtype: str | None) -> bool:
    return "float" in str(dtype)


def whole_range(dtype: str | None) -> tuple[int, int]:
    """The least and the greatest whole number of a dtype. For a float, up to where it holds them all."""
    if is_float(dtype):
        most = int(2 / torch.finfo(getattr(torch, str(dtype))).eps)
        return -most, most
    return (0, 1) if dtype == "bool" else (int(np.iinfo(str(dtype)).min), int(np.iinfo(str(dtype)).max))


def rounded(array: np.ndarray, dtype: str | None) -> np.ndarray:
    """`array` as a float dtype holds it."""
    if dtype == "bfloat16":
        return torch.tensor(array.astype(np.float64)).bfloat16().float().numpy()
    with np.errstate(over="ignore"):
        return array.astype(str(dtype))


def flaw(field: Field, array: np.ndarray) -> str | None:
    """Why the field must refuse these numbers, if it must."""
    if not array.size:
        return None
    finite = np.isfinite(array)
    if field.finite and not finite.all():
        return "it has NaN or infinity"
    if is_float(field.dtype):
        fits = (np.isfinite(rounded(array, field.dtype)) == finite).all()
    else:
        low, high = whole_range(field.dtype)
        whole = array.dtype.kind != "f" or (finite.all() and (array == np.floor(array)).all())
        fits = whole and low <= int(array.min()) and int(array.max()) <= high
    if not fits:
        return f"{field.dtype} would change one of its values"
    count = len(field.classes) if field.classes else field.vocab_size
    ids = array if is_text(field) else array[array != -100]
    if field.traits.spatial_axes:
        ids = ids[ids != field.pad.value]
    if count and ids.size and not (ids.min().item() >= 0 and ids.max().item() < count):
        return f"it has an id outside 0 to {count - 1}"
    return None


def filled(shape: tuple[int, ...], value: float, field: Field) -> np.ndarray:
    """An array of `value`, wide enough to hold the field's numbers before they are rounded."""
    return np.full(shape, value, np.float64 if is_float(field.dtype) else np.int64)


def same(found: np.ndarray, expected: np.ndarray, field: Field) -> np.ndarray:
    """Where `found` is `expected` in the field's dtype. Half floats may be rounded by way of float32."""
    if not is_float(field.dtype):
        return np.asarray(found == expected)
    nearest = rounded(expected, field.dtype)
    equal = np.asarray(found == nearest)
    if equal.all():
        return equal
    equal = equal | (np.isnan(found) & np.isnan(nearest))
    if field.dtype != "float64":
        equal |= found == rounded(rounded(expected, "float32"), field.dtype)
    if field.intensity is not None or is_line(field):  # computed in float32
        step = max(torch.finfo(getattr(torch, str(field.dtype))).eps, _PIXEL_TOLERANCE)
        equal |= np.isclose(
            found,
            expected,
            rtol=step,
            atol=_PIXEL_TOLERANCE * np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=1),
        )
    if field.clock and (field.length.cuts or field.follows):  # a stretch is resampled from its surroundings alone
        equal |= np.isclose(found, expected, rtol=torch.finfo(getattr(torch, str(field.dtype))).eps, atol=1e-4)
    if has_features(field):
        step = torch.finfo(getattr(torch, str(field.dtype))).eps
        equal |= np.isclose(found, expected, rtol=step, atol=_FEATURE_TOLERANCE)
    return equal
