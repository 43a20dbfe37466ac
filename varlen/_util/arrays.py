"""Values of any container as NumPy arrays, and casts that lose nothing."""

from __future__ import annotations

from functools import cache
from itertools import chain

import numpy as np
import torch

from varlen.errors import SampleError, brief

_WITHOUT_MASKS = frozenset({list, tuple, np.ndarray, torch.Tensor})
casts_safely = cache(np.can_cast)
_MOST_AXES = 8  # also ends the search in a list that holds itself


def as_array(value: object) -> np.ndarray:
    """The value as a numeric array, which may share its memory."""
    if isinstance(value, torch.Tensor):
        return _from_tensor(value)
    if type(value) is not np.ndarray:
        refuse_gaps(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_array(item) for item in value]
    try:
        array = np.asarray(value)
        if array.dtype == object and isinstance(value, np.ndarray):
            array = np.asarray(value := value.tolist())
    except (ValueError, TypeError, RuntimeError):
        raise SampleError(
            f"found {brief(value)}, whose steps differ in size; only the first axis of a list may vary",
            "wrong_shape",
        ) from None
    if array.dtype == np.float64 and isinstance(value, list | tuple) and np.abs(array).max(initial=0) >= 2**53:
        return _without_rounding(value, array)
    if array.dtype.kind in "biuf":
        return array
    if array.size == 0:
        return np.zeros(array.shape, dtype=np.uint8)
    if array.dtype == object and all(type(item) is int for item in array.flat):
        raise SampleError(f"found {brief(value)}, with an integer that no dtype holds", "lossy_cast")
    raise SampleError(
        f"found {brief(value)}; expected real numbers, in a list, an array or a tensor. "
        "Text needs a tokenizer, and names need classes",
        "wrong_type",
    )


def refuse_gaps(value: object) -> None:
    """Raise `SampleError` if the value, or an array in its nested lists, has masked or null entries."""
    level = [value]
    for _ in range(_MOST_AXES):
        if not _WITHOUT_MASKS.issuperset(map(type, level)) and any(map(_has_gaps, level)):
            raise SampleError(
                f"found {brief(value)}, in which some values are masked or null. "
                "Fill them in, or leave those steps out",
                "wrong_type",
            )
        lists = (each for each in level if isinstance(each, list | tuple))
        first = next(lists, None)
        if not first or isinstance(first[0], int | float | np.number):
            return
        level = [*first, *chain.from_iterable(lists)]


def _has_gaps(value: object) -> bool:
    """Whether a masked array, or one of Arrow or pandas, lacks values that NumPy would make up."""
    if isinstance(value, np.ma.MaskedArray):
        return bool(np.ma.is_masked(value))
    if type(getattr(getattr(value, "dtype", None), "na_value", None)).__name__ == "NAType":
        return bool(value.isna().any())  # type: ignore[attr-defined]
    nulls = getattr(value, "null_count", 0)
    return bool(nulls() if callable(nulls) else nulls)


def _without_rounding(given: list[object] | tuple[object, ...], floats: np.ndarray) -> np.ndarray:
    """NumPy makes floats of all numbers where one is a float, which rounds large integers. Whole ones stay exact."""
    items = np.array(given, dtype=object)
    if not (floats == np.floor(floats)).all() or np.abs(floats).max() > 2**63:
        return floats
    try:
        return np.array([int(item) for item in items.flat], dtype=np.int64).reshape(floats.shape)
    except OverflowError:
        return floats


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_complex() or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        raise SampleError(f"found a {tensor.dtype} tensor without plain real values; convert it", "wrong_type")
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    try:
        return tensor.numpy(force=True)
    except TypeError:  # bfloat16 and the float8 types, which float32 holds exactly
        return tensor.float().numpy(force=True)


def copy_exactly(target: np.ndarray, values: np.ndarray) -> None:
    """Copy `values` into `target`. A float dtype rounds; any other change of a value is an error."""
    if casts_safely(values.dtype, target.dtype):
        target[...] = values
        return
    overflows: list[object] = []
    with np.errstate(all="ignore", over="call", call=lambda *flag: overflows.append(flag)):
        target[...] = values
    if target.dtype.kind != "f":
        changed = target != values
    elif overflows:
        changed = np.isinf(target) & np.isfinite(values)
    else:
        return
    if changed.any():
        raise SampleError(
            f"the {values.dtype.name} value {values[changed][0]} would change in the dtype {target.dtype.name}. "
            "Give the field a dtype that holds it, or fix the sample",
            "lossy_cast",
        )


def cast_exactly(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` in `dtype`, by the rule of `copy_exactly`; they themselves if they have it already."""
    if values.dtype == dtype:
        return values
    cast = np.empty(values.shape, dtype)
    copy_exactly(cast, values)
    return cast


def storage_dtype(name: str | None) -> np.dtype:
    """The NumPy dtype in which a field is filled. NumPy has no bfloat16, which is made from float32 at the end."""
    return np.dtype("float32" if name == "bfloat16" else name or object)


def working_dtype(stored: np.dtype, name: str | None) -> np.dtype:
    """The dtype in which a transform gets its values: the field's, or a wider one where that would change them."""
    wanted = storage_dtype("float32" if name == "float16" else name)
    common = np.promote_types(stored, wanted)
    return (common if common.kind == wanted.kind else stored).newbyteorder("=")
