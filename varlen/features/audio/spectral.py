"""Log-mel and MFCC frames that equal a library's, for a fraction of its calls."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import numpy as np

from varlen._util.extras import require
from varlen._util.limits import CLIP_BYTES
from varlen.features.audio.options import MeanAndStd, Mel, MfccOptions
from varlen.features.audio.spectrogram import build_spectrogram, matmul_on_one_thread
from varlen.io.audio.clips import Clip, Stretches
from varlen.io.guards import check_size
from varlen.recipe.rules import Rules

_DECIBELS = 10 / math.log(10)  # in one unit of a power's natural logarithm
_FLAT = 1e-3  # a feature that varies less than this over a clip holds only rounding error
_LONG = 6000  # frames, past which a clip's statistics are remembered, so that its next window need not read it all
_MOST_REMEMBERED = 4096
_DELTA_REACH = 8  # no delta depends on a frame that is further away than this

Statistics = dict[str, Any]
"""All that a frame needs to know about the rest of its clip: the `floor` of its log power, its `mean` and its `std`."""


class SpectralFrames:
    """Log-mel frames, or their DCT with its deltas. A clip is computed alone, so they cannot depend on the batch."""

    def __init__(self, options: Mel | MfccOptions, rate: int, where: str) -> None:
        """`where` is the recipe's key, for messages."""
        self._mel, rules = options.mel if isinstance(options, MfccOptions) else options, Rules(where, {})
        self._spectrogram = build_spectrogram(self._mel, rate, rules)
        width, self._deltas, self._dct = options.n_mels, 0, None
        if isinstance(options, MfccOptions):
            width, self._deltas = options.n_mfcc * (1 + options.deltas), options.deltas
            dct = require("scipy.fft", "audio", "MFCC").dct(np.eye(options.n_mels), norm="ortho")
            self._dct = (dct[:, : options.n_mfcc] * _DECIBELS).astype(np.float32)
        framing = self._spectrogram.framing
        self.step_shape, self.clock, self._top_db = (width,), framing.clock(rate), self._mel.floor
        self.first_centre = framing.length // 2 - framing.lead  # the sample on which the first frame is centred
        self._given: Statistics = {}
        self._remembered: dict[Hashable, Statistics] = {}
        if isinstance(options.normalize, MeanAndStd):
            for name in ("mean", "std"):
                self._given[name] = values = np.array(getattr(options.normalize, name), np.float32)
                cause = f"found {values.size} numbers for {width} features. Give one number, or {width}"
                rules.need(values.shape in ((), (width,)), f"normalize.{name}", cause)
            cause = "a deviation of 0 cannot be divided by. Give 1 for a feature that never varies"
            rules.need(self._given["std"].all(), "normalize.std", cause)

    def steps(self, clip: Clip) -> Stretches:
        """The clip's frames. Nothing is decoded until they are taken."""
        count, what = self.clock.count(len(clip)), "log-mel" if self._dct is None else "MFCC"
        if (size := 4 * count * max(*self.step_shape, self._mel.n_mels)) > CLIP_BYTES.value:
            check_size(CLIP_BYTES, f"a clip of {count:,} {what} frames", size)
        return Stretches((count, *self.step_shape), partial(self._frames, clip, count))

    def _frames(self, clip: Clip, count: int, start: int, stop: int) -> np.ndarray:
        """Frames `start` to `stop`, equal to those of the whole clip. As little is decoded as the options allow."""
        statistics = dict(self._given)
        if self._mel.normalize is True or self._top_db is not None:
            key = clip.identity() if count > _LONG and stop - start < count else None
            if key is None:
                return self._compute(clip, 0, count, statistics)[start:stop]
            if key not in self._remembered:
                if len(self._remembered) >= _MOST_REMEMBERED:
                    del self._remembered[next(iter(self._remembered))]
                self._compute(clip, 0, count, statistics)
            statistics = self._remembered.setdefault(key, statistics)
        context = _DELTA_REACH if self._deltas else 0
        first, last = max(start - context, 0), min(stop + context, count)
        return self._compute(clip, first, last, statistics)[start - first : stop - first]

    @np.errstate(all="ignore")  # NaN in gives NaN out
    def _compute(self, clip: Clip, start: int, stop: int, statistics: Statistics) -> np.ndarray:
        """The frames under these `statistics`. Those that it lacks are taken from these very frames, and added."""
        frames = self._spectrogram.log_power(clip, start, stop)
        if self._top_db is not None:
            floor = statistics.setdefault("floor", float(frames.max()) - self._top_db / _DECIBELS)
            np.maximum(frames, floor, out=frames)
        if self._dct is not None:
            frames = matmul_on_one_thread(frames, self._dct, np.empty((len(frames), self._dct.shape[1]), np.float32))
        elif self._mel.backend in ("librosa", "torchaudio"):  # Kaldi and HiFi-GAN keep the natural logarithm
            frames *= np.float32(_DECIBELS)
        if self._deltas:
            frames = _with_deltas(frames, self._deltas, self._mel.backend)
        if self._mel.normalize:
            if "mean" not in statistics:
                mean = frames.mean(axis=0, dtype=np.float64).astype(np.float32)
                std = np.sqrt(np.square(frames - mean).mean(axis=0, dtype=np.float64)).astype(np.float32)
                statistics.update(mean=mean, std=np.where(std < _FLAT, np.float32(np.inf), std))
            frames -= statistics["mean"]
            frames /= statistics["std"]
        return frames


def _with_deltas(frames: np.ndarray, orders: int, backend: str) -> np.ndarray:
    """The frames, each with the differences between its neighbours appended."""
    parts, count = [frames], len(frames)
    for order in range(1, orders + 1):
        if backend == "torchaudio":  # the slope over five frames with the ends repeated, and then the slope of that
            parts.append(_slide(_derivative(5, 1), parts[-1].take(np.arange(-2, count + 2), axis=0, mode="clip")))
        else:  # a fit over nine frames, or over all of a shorter clip. The ends take the nearest fit
            width = min(9, count)
            fitted = _slide(_derivative(width, order), frames)
            parts.append(fitted.take(np.arange(count) - width // 2, axis=0, mode="clip"))
    return np.concatenate(parts, axis=1)


def _slide(weights: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """The weighted sum over each window of `len(weights)` contiguous frames."""
    count, size = len(frames) - len(weights) + 1, frames.shape[1]
    shifted = np.ndarray((len(weights), count * size), frames.dtype, frames, strides=frames.strides)
    return np.einsum("w,wx->x", weights, shifted).reshape(count, size)


@cache
def _derivative(width: int, order: int) -> np.ndarray:
    """The weights of `width` frames that give this derivative of the polynomial fitted to them."""
    savgol_coeffs = require("scipy.signal", "audio", "mfcc.deltas").savgol_coeffs
    return np.array(savgol_coeffs(width, order, deriv=order, use="dot") if order < width else [0] * width, np.float32)
