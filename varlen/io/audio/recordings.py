"""Sound as it is stored, at its own rate and with all its channels, and the form of it that is in memory already."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from varlen._util.arrays import as_array, refuse_gaps
from varlen.errors import SampleError, brief

FORMS = "a waveform, (waveform, rate), a datasets audio value or the path of an audio file"
_MOST_CHANNELS = 8
_MOST_FEATURES = 128
_WIDEST_FRAME = 4096  # no model's frames have more features


class Recording(ABC):
    """A file or a waveform, of which only the header has been read."""

    name: Path | str  # for messages
    rate: float
    length: int
    channels = 1

    def __len__(self) -> int:
        return self.length

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """These samples as float32 `[T, channels]`, or `[T]` if there is one channel. It may be a read-only view."""

    def identity(self) -> Hashable | None:
        """A key that only recordings with the same samples share, or None if there is no cheap one."""
        return None


class Waveform(Recording):
    """Samples in memory. Only those that are read are scaled, and float32 is not even copied."""

    def __init__(self, value: object, rate: float, bare: bool = False) -> None:
        """`bare` says that the value came without a rate, so that it may be frames given by mistake."""
        self.name, self.rate = "the waveform", rate
        samples = _numbers(value)
        self._samples = samples if samples.ndim == 1 else _channels_last(samples, bare)
        self.length, self.channels = len(self._samples), math.prod(self._samples.shape[1:])
        is_wide = samples.dtype.kind != "f" and samples.dtype.itemsize == 8
        # Narrow PCM that is held in 64 bits, as a list's integers are, would be scaled to silence.
        if is_wide and samples.any() and samples.min() > -(2**32) and samples.max() < 2**32:
            raise SampleError(
                "the waveform holds Python or 64-bit integers, which do not tell the PCM's scale. "
                "Give it the dtype it was recorded in, as in np.asarray(waveform, np.int16), or floats within ±1",
                "wrong_type",
            )

    def read(self, start: int, stop: int) -> np.ndarray:
        samples = self._samples[start:stop]
        if samples.dtype == np.float32:
            return samples
        try:
            with np.errstate(over="raise", invalid="ignore"):
                floats = samples.astype(np.float32)
        except FloatingPointError:
            raise SampleError("the waveform has values past float32. Scale it to ±1", "lossy_cast") from None
        if samples.dtype.kind != "f":
            floats *= 2.0 ** (1 - 8 * samples.dtype.itemsize)
        return floats - 1 if samples.dtype.kind == "u" else floats


def _numbers(value: object) -> np.ndarray:
    refuse_gaps(value)
    try:
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        elif isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
            value = [_numbers(channel) for channel in value]
        samples = np.asarray(value)
    except ValueError as error:
        raise SampleError(f"found channels or items of unequal length. Give {FORMS}", "wrong_shape") from error
    except (TypeError, RuntimeError) as error:
        raise SampleError(f"the waveform is not a plain array ({error}). Give {FORMS}", "wrong_type") from error
    if samples.dtype.kind not in "iuf":
        raise SampleError(f"found {brief(value)}, which is not made of real numbers. Give {FORMS}", "wrong_type")
    return samples


def _channels_last(samples: np.ndarray, bare: bool) -> np.ndarray:
    """`samples` as [T, C]: the shorter axis holds the channels."""
    if samples.ndim != 2:
        raise SampleError(
            f"the waveform has shape {samples.shape}. Give [T], [channels, T] or [T, channels]", "wrong_shape"
        )
    channels, length = sorted(samples.shape)
    if channels == 0:
        return samples.reshape(0)
    if bare and (channels > _MOST_CHANNELS or (channels > 2 and length <= _MOST_FEATURES)):
        raise SampleError(
            f"shape {samples.shape} looks like frames, not like a waveform. Give frames to a field without "
            f"mfcc or mel, or (waveform, rate) if these really are {channels} channels",
            "wrong_shape",
        )
    return samples.T if samples.shape[0] == channels else samples


def is_frames(value: Any, expects_clips: bool) -> bool:
    """Whether a value is a bare array of frames, and not a clip.

    An array of two axes is frames, unless it has the shape of a few channels. That takes less of a difference
    between the axes in a field that `expects_clips`.
    """
    shape: tuple[int, ...] = value.shape if isinstance(value, np.ndarray | torch.Tensor) else ()
    if isinstance(value, list | tuple) and value and _is_row(value[0]) and _is_row(value[-1]):
        shape = (len(value), *as_array(value[0]).shape)
    if len(shape) != 2:
        return len(shape) > 2
    if expects_clips:
        return min(shape) > _MOST_CHANNELS or max(shape) <= _MOST_FEATURES
    return shape[0] > 2 or shape[1] <= _WIDEST_FRAME


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0
