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
    if backend == "torchaudio":  # the slope over five frames with the ends repeated, and then the slope of that
        parts, places = [frames], np.arange(-2, len(frames) + 2)
        for _ in range(orders):
            parts.append(_derivatives(parts[-1].take(places, axis=0, mode="clip"), 5, 1)[:, 0])
        return np.concatenate(parts, axis=1)
    width = min(9, len(frames))  # librosa's fit is over nine frames, and the ends take the nearest fit
    fitted, out = _derivatives(frames, width, orders), np.empty((len(frames), 1 + orders, frames.shape[1]), np.float32)
    start, stop = width // 2, width // 2 + len(fitted)
    out[:, 0], out[:start, 1:], out[start:stop, 1:], out[stop:, 1:] = frames, fitted[0], fitted, fitted[-1]
    return out.reshape(len(frames), -1)


def _derivatives(frames: np.ndarray, width: int, orders: int) -> np.ndarray:
    """Those of a polynomial fitted to each run of `width` contiguous frames, as `[runs, orders, features]`."""
    count, size = len(frames) - width + 1, frames.shape[1]
    shifted = np.ndarray((width, count * size), frames.dtype, frames, strides=frames.strides)
    return np.einsum("ow,wx->ox", _fit_weights(width, orders), shifted).reshape(orders, count, size).swapaxes(0, 1)


@cache
def _fit_weights(width: int, orders: int) -> np.ndarray:
    """A row for each order. Where there are too few frames for a derivative, it is 0."""
    fit = partial(require("scipy.signal", "audio", "mfcc.deltas").savgol_coeffs, width, use="dot")
    return np.array([fit(n, deriv=n) if n < width else [0] * width for n in range(1, orders + 1)], np.float32)
