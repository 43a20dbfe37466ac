"""Any form of audio as a mono float32 waveform at the recipe's rate."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from varlen._util.extras import require
from varlen._util.limits import CLIP_BYTES
from varlen.errors import SampleError, brief
from varlen.io.audio.files import AudioFile
from varlen.io.guards import check_size, decoding, named
from varlen.io.paths import resolve
from varlen.io.source import Source, Steps

_FORMS = "a waveform, (waveform, rate), a datasets audio value or the path of an audio file"
_MOST_CHANNELS = 8
_MOST_FEATURES = 128
_MOST_RATIO = 1000  # soxr's time and memory grow with the ratio of rates, and no real pair comes near this


def open_clip(value: Any, *, root: Path | None, sample_rate: int, input_rate: int | None) -> Source:
    """The clip that `value` holds or names, at `sample_rate`. Only a file's header is read here.

    `input_rate` is the rate of a waveform that does not come with one; None means `sample_rate`.
    """
    clip, rate = _open(value, root, input_rate or sample_rate)
    return clip if rate == sample_rate else _Resampled(clip, rate, sample_rate)


def _open(value: Any, root: Path | None, default_rate: int) -> tuple[_Waveform | AudioFile, float]:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return _Waveform(value, bare=True), default_rate
    if isinstance(value, (list, tuple)):
        if len(value) == 2 and not _is_scalar(value[0]) and _is_scalar(value[1]):
            return _Waveform(value[0]), _rate(value[1])
        return _Waveform(value, bare=True), default_rate
    if isinstance(value, (str, os.PathLike, bytes, bytearray)):
        file = AudioFile(bytes(value) if isinstance(value, (bytes, bytearray)) else resolve(value, root))
        return file, file.rate
    if isinstance(value, Mapping):
        if value.get("array") is not None:
            rate = value.get("sampling_rate", value.get("sample_rate"))
            return _Waveform(value["array"]), default_rate if rate is None else _rate(rate)
        for key in ("bytes", "path"):
            if isinstance(value.get(key), (str, os.PathLike, bytes, bytearray)):
                return _open(value[key], root, default_rate)
    elif hasattr(value, "get_all_samples"):  # datasets 4 gives a decoder, whose header has no exact length
        with decoding("the audio decoder's clip", "audio"):
            samples = value.get_all_samples()
        return _Waveform(samples.data), _rate(samples.sample_rate)
    elif hasattr(value, "__array__") and not _is_scalar(value):
        return _Waveform(value, bare=True), default_rate
    raise SampleError(f"found {brief(value)}. Give {_FORMS}", "wrong_type")


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _rate(value: Any) -> float:
    rate = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(rate, bool) or not isinstance(rate, (int, float)) or not 0 < rate < 2**32:
        raise SampleError(f"the sample rate is {brief(value)}. Give a positive number of Hz", "wrong_type")
    return rate


class _Waveform(Source):
    """Samples in memory. Only those that are taken are scaled and mixed; mono float32 is not even copied."""

    name = "the waveform"

    def __init__(self, value: Any, bare: bool = False) -> None:
        samples = _numbers(value)
        self._samples = samples if samples.ndim == 1 else _channels_last(samples, bare)
        self.shape = self._samples.shape[:1]
        if samples.dtype.kind != "f" and samples.dtype.itemsize == 8:
            _check_wide_integers(samples)

    def take(self, steps: Steps) -> np.ndarray:
        samples = self._samples[steps]
        if samples.dtype != np.float32:
            samples = _as_float32(samples)
        if samples.ndim == 1:
            return samples
        with np.errstate(invalid="ignore", over="ignore"):
            return samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)


def _numbers(value: Any) -> np.ndarray:
    try:
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        elif isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
            value = [_numbers(channel) for channel in value]
        samples = np.asarray(value)
    except ValueError as error:
        raise SampleError(f"found channels or items of unequal length. Give {_FORMS}", "wrong_shape") from error
    except (TypeError, RuntimeError) as error:
        raise SampleError(f"the waveform is not a plain array ({error}). Give {_FORMS}", "wrong_type") from error
    if samples.dtype.kind not in "iuf":
        raise SampleError(f"found {brief(value)}, which is not made of real numbers. Give {_FORMS}", "wrong_type")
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
            f"mfcc, or (waveform, rate) if these really are {channels} channels",
            "wrong_shape",
        )
    return samples.T if samples.shape[0] == channels else samples


def _check_wide_integers(samples: np.ndarray) -> None:
    """Refuse narrow PCM held in 64 bits, as a list's integers are: scaled by that dtype, it is silence."""
    if samples.any() and samples.min() > -(2**32) and samples.max() < 2**32:
        raise SampleError(
            "the waveform holds Python or 64-bit integers, which do not tell the PCM's scale. "
            "Give it the dtype it was recorded in, as in np.asarray(waveform, np.int16), or floats within ±1",
            "wrong_type",
        )


def _as_float32(samples: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise", invalid="ignore"):
            floats = samples.astype(np.float32)
    except FloatingPointError:
        raise SampleError("the waveform has values past float32. Scale it to ±1", "lossy_cast") from None
    if samples.dtype.kind != "f":
        floats *= 2.0 ** (1 - 8 * samples.dtype.itemsize)
    if samples.dtype.kind == "u":
        floats -= 1
    return floats


class _Resampled(Source):
    """A clip at another rate, sample for sample as `librosa.load` gives it. Taking any part reads it all."""

    def __init__(self, clip: _Waveform | AudioFile, rate: float, new_rate: int) -> None:
        self._clip, self._rates = clip, (rate, new_rate)
        ratio = new_rate / rate
        if not 1 / _MOST_RATIO <= ratio <= _MOST_RATIO:
            raise SampleError(
                f"{named(clip.name)} is at {rate:,} Hz, too far from {new_rate:,} Hz to resample. "
                "Check its rate and the recipe's sample_rate",
                "too_large",
            )
        self.shape = (math.ceil(len(clip) * ratio),)
        check_size(CLIP_BYTES, f"{named(clip.name)}, resampled to {new_rate:,} Hz,", 4 * len(self))

    def take(self, steps: Steps) -> np.ndarray:
        soxr = require("soxr", "audio", "Resampling")
        samples = soxr.resample(np.ascontiguousarray(self._clip.read()), *self._rates, quality="HQ")
        if len(samples) < len(self):  # soxr rounds the length, and librosa rounds it up
            samples = np.concatenate([samples, np.zeros(len(self) - len(samples), np.float32)])
        return samples[: len(self)][steps]
