"""Stacks made from other stacks: joined as channels, scaled, or with other intensities."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from varlen.errors import SampleError
from varlen.io.guards import check_volume
from varlen.io.images.pictures import pillow
from varlen.io.images.stack import Stack
from varlen.io.source import Steps


def as_channels(stacks: Sequence[Stack], names: Sequence[str]) -> Stack:
    """Stacks on one grid as `[S, C, H, W]`, in the axes of the first. One with channels adds them all."""
    first, first_name = min(zip(stacks, names), key=lambda each: each[0].geometry is None)
    parts = []
    for stack, name in zip(stacks, names):
        try:
            stack = stack.aligned(first.geometry, first_name) if first.geometry else stack
        except SampleError as error:
            raise SampleError(f"{name}: {error.cause}", error.reason) from None
        if stack.size != first.size:
            raise SampleError(
                f"{name} has {stack.size} slices, rows and columns, and {first_name} has {first.size}. "
                "Channels share one grid: resample them onto it",
                "geometry",
            )
        parts.append(stack.with_channel_axis())
    return first.but(
        shape=(len(first), sum(part.channels for part in parts), *first.shape[-2:]),
        dtype=np.result_type(*(part.dtype for part in parts)),
        crop=lambda *box: np.concatenate([part.crop(*box) for part in parts], axis=1),
        held=tuple(each for part in parts for each in part.held),
    )


def scaled(stack: Stack, size: tuple[int, int], nearest: bool = False) -> Stack:
    """The stack at another height and width: by an antialiased bilinear filter, or by the `nearest` pixel's centre."""

    def crop(steps: Steps, rows: slice, columns: slice) -> np.ndarray:
        stored = stack.take(steps)
        if nearest or not stored.size:
            down, across = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, stored.shape[-2:]))
            return stored[..., down[rows, None], across[columns]]
        if stored.dtype == np.uint8:  # as the processors of transformers and torchvision do it
            # torch is quickest with the channels last. `torch.from_numpy` would warn of read-only memory.
            last = np.ascontiguousarray(np.moveaxis(stored, 1, -1) if stored.ndim == 4 else stored[..., None])
            planes = torch.from_numpy(np.require(last.reshape(-1), None, "W")).view(last.shape).permute(0, 3, 1, 2)
            result = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True).numpy()
        else:
            floats, bilinear = stored.reshape(-1, *stored.shape[-2:]).astype(np.float32), pillow().Resampling.BILINEAR
            result = np.stack([pillow().fromarray(plane).resize(size[::-1], bilinear) for plane in floats])
            result = result if stored.dtype.kind == "f" else np.rint(result).astype(stored.dtype)
        return result.reshape(*stored.shape[:-2], *size)[..., rows, columns]

    shape = (*stack.shape[:-2], *size)
    check_volume("the picture, once scaled", shape[1:], stack.dtype)
    return stack.but(shape=shape, crop=stack.crop if shape == stack.shape else crop, scaled_from=stack.shape[-2:])


def windowed(stack: Stack, low: float, high: float, dtype: np.dtype) -> Stack:
    """Values clipped to `low` and `high` and scaled to 0..1, computed in the float type `dtype`."""

    def scale(stored: np.ndarray) -> np.ndarray:
        values = np.subtract(stored, low, dtype=np.promote_types(stored.dtype, dtype))
        values /= high - low
        return values.clip(0, 1, out=values)

    return stack.map(scale, dtype=dtype, white=1)


def in_range(stack: Stack, dtype: np.dtype) -> Stack:
    """Black to white, whatever the stack's depth, as 0..1 in a float `dtype` or as 0..255 in uint8."""
    white, own = 1 if dtype.kind == "f" else 255, stack.white
    if stack.dtype == dtype == np.uint8 and own == white:
        return stack

    def scale(stored: np.ndarray) -> np.ndarray:
        spare = own / 2 if stored.dtype.kind == "f" else 0  # a sharpening filter overshoots
        may_overrun = stored.size and not (stored.dtype.kind == "u" and np.iinfo(stored.dtype).max == own)
        if may_overrun and (stored.min() < -spare or stored.max() > own + spare):
            raise SampleError(
                f"its {stored.dtype} values run from {stored.min():g} to {stored.max():g}; expected 0 for black to "
                f"{own} for white. Give it as uint8 or uint16, or set the field's intensity to [low, high] or stored",
                "out_of_range",
            )
        if dtype.kind == "f":
            return np.divide(stored, own, dtype=dtype)
        return np.rint(stored * np.float32(white / own)).clip(0, white).astype(dtype)

    return stack.map(scale, dtype=dtype, white=white)


def standardized(stack: Stack, dtype: np.dtype) -> Stack:
    """Each channel less its mean and over its standard deviation. Those are the whole stack's, so all of it is read."""
    moments: list[Any] = []  # kept for the stack's other slabs

    def crop(*box: Steps) -> np.ndarray:
        source = stack
        if not moments:
            source = Stack.of(whole := stack.read())
            if whole.dtype.kind == "f" and not np.isfinite(whole).all():
                message = "holds NaN or infinity, so intensity: standardize would make every value NaN"
                raise SampleError(f"{message}. Replace them in the file, as np.nan_to_num does", "not_finite")
            moments.extend(each(whole, (0, -2, -1), np.float64, keepdims=True) for each in (np.mean, np.std))
        mean, deviation = moments
        return ((source.crop(*box) - mean) / np.where(deviation, deviation, 1)).astype(dtype)

    return stack.but(dtype=dtype, crop=crop)


def rescaled(stored: np.ndarray, slope: float, intercept: float, dtype: Any = np.float64) -> np.ndarray:
    """Stored values as a header's slope and intercept define them, in `dtype` unless those change nothing."""
    if (slope, intercept) == (1, 0):
        return stored
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.multiply(stored, slope, dtype=dtype)
        return np.add(values, intercept, out=values)


def inverted(stored: np.ndarray, bits: int) -> np.ndarray:
    """Whole numbers of `bits` bits mirrored in their range, for a picture that stores white lowest. 0 keeps them."""
    if not bits:
        return stored
    return (2**bits - 1) - stored if stored.dtype.kind == "u" else ~stored
