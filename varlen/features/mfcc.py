"""MFCC frames that equal librosa's or torchaudio's, for a fraction of the calls."""

from __future__ import annotations

import math
import warnings
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from varlen._util.extras import require
from varlen._util.limits import CLIP_BYTES
from varlen.errors import MissingExtraError, RecipeError
from varlen.features.audio.options import MfccOptions
from varlen.io.guards import check_size
from varlen.io.source import Source, Steps

_DECIBELS = 10 / math.log(10)  # in one unit of a power's natural logarithm
_LEAST_POWER = 1e-10  # both libraries' floor
_BLOCK = 1 << 17  # samples transformed at once, so that windows and spectra stay in the CPU's cache
_FLAT = 1e-3  # a coefficient that varies less than this over a clip holds only rounding error


class Mfcc:
    """One field's transform: the library gives the window, filter bank and DCT, and is then not needed.

    A clip costs one FFT and two matrix products, and is always computed alone, so its frames cannot depend on
    the batch. The products are torch's, which a DataLoader worker keeps to one thread, unlike NumPy's.
    """

    def __init__(self, options: MfccOptions, sample_rate: int, where: str) -> None:
        _check_options(options, sample_rate, where)
        self.options = options
        self.features = options.n_mfcc * (1 + options.deltas)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of empty filters, which are an error below
            matrices = _librosa_matrices if options.backend == "librosa" else _torchaudio_matrices
            window, bank, dct = matrices(options, sample_rate)
        empty = int((~(bank.max(axis=0) > 0)).sum())
        if empty:
            raise RecipeError(
                f"{where}.n_mels: {empty} of the {options.n_mels} mel filters are empty, being narrower than "
                f"the FFT's bins of {sample_rate / options.n_fft:g} Hz. Lower n_mels, or raise n_fft"
            )
        self._arrays = (window, bank.astype(window.dtype), (dct * _DECIBELS).astype(np.float32))

    def frames(self, clip: Source) -> Source:
        """The clip's [T, features] frames. Nothing is decoded until they are taken."""
        options = self.options
        count = 1 + (len(clip) - options.n_fft % 2) // options.hop_length if len(clip) else 0
        check_size(CLIP_BYTES, f"a clip of {count:,} MFCC frames", 4 * count * max(self.features, options.n_mels))
        return _Frames(self, clip, count)

    def compute(self, waveform: np.ndarray) -> np.ndarray:
        """The frames of a mono waveform that is not empty. NaN in it gives NaN frames."""
        options = self.options
        with np.errstate(all="ignore"):
            power = self._mel_power(waveform)
            levels = power.numpy()
            np.log(np.maximum(levels, _LEAST_POWER, out=levels), out=levels)
            if options.top_db is not None:
                np.maximum(levels, float(levels.max()) - options.top_db / _DECIBELS, out=levels)
            dct = self._tensors[2]
            # Given `out`, a product keeps its precision under autocast.
            frames = torch.mm(power.float(), dct, out=dct.new_empty(0)).numpy()
            if options.deltas:
                deltas = _fitted_deltas if options.backend == "librosa" else _repeated_deltas
                frames = deltas(frames, options.deltas)
            return _normalized(frames) if options.normalize else frames

    def _mel_power(self, waveform: np.ndarray) -> torch.Tensor:
        options, (window, bank, _) = self.options, self._tensors
        padded = _centred(waveform, options.n_fft // 2, reflect=options.backend == "torchaudio")
        windows = torch.from_numpy(padded).unfold(0, options.n_fft, options.hop_length)
        count, block = windows.shape[0], _BLOCK // options.n_fft
        power = bank.new_empty((count, options.n_mels))
        for some, out in zip(windows.split(block), power.split(block)) if count > block else [(windows, power)]:
            parts = torch.fft.rfft(some * window).numpy().view(self._arrays[0].dtype).ravel()  # real, imaginary, ...
            np.square(parts, out=parts)
            torch.mm(torch.from_numpy((parts[::2] + parts[1::2]).reshape(out.shape[0], -1)), bank, out=out)
        return power

    @cached_property
    def _tensors(self) -> tuple[torch.Tensor, ...]:
        # Copies, because torch aligns its own memory alike in every process, and rounding follows alignment.
        return tuple(torch.from_numpy(np.ascontiguousarray(array)).clone() for array in self._arrays)

    def __getstate__(self) -> dict[str, Any]:
        """Tensors stay behind: each would cost a spawned worker shared memory and a descriptor."""
        return {name: value for name, value in vars(self).items() if name != "_tensors"}


class _Frames(Source):
    """Any frame depends on the whole clip, through the floor under its loudest value."""

    def __init__(self, mfcc: Mfcc, clip: Source, count: int) -> None:
        self._mfcc, self._clip = mfcc, clip
        self.shape = (count, mfcc.features)

    def take(self, steps: Steps) -> np.ndarray:
        if not len(self):
            return np.zeros(self.shape, np.float32)
        return self._mfcc.compute(self._clip.read())[steps]


def _check_options(options: MfccOptions, sample_rate: int, where: str) -> None:
    nyquist = sample_rate / 2
    fmax = nyquist if options.fmax is None else options.fmax
    if fmax > nyquist:
        raise RecipeError(
            f"{where}.fmax: {fmax:g} Hz is past {nyquist:g} Hz, half the sample rate, so some mel filters "
            "would be empty. Lower fmax, or raise sample_rate"
        )
    if options.fmin >= fmax:
        raise RecipeError(f"{where}.fmin: {options.fmin:g} Hz must be under the upper edge, {fmax:g} Hz")
    if options.n_mfcc > options.n_mels:
        raise RecipeError(
            f"{where}.n_mfcc: {options.n_mels} mel filters cannot give {options.n_mfcc} coefficients. "
            "Lower n_mfcc, or raise n_mels"
        )


def _librosa_matrices(options: MfccOptions, rate: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The window [n_fft], the filter bank [bins, n_mels] and the DCT [n_mels, n_mfcc]."""
    filters = require("librosa.filters", "audio", "MFCC")
    bank = filters.mel(sr=rate, n_fft=options.n_fft, n_mels=options.n_mels, fmin=options.fmin, fmax=options.fmax)
    dct = require("scipy.fft", "audio", "MFCC").dct(np.eye(options.n_mels), norm="ortho")
    # librosa's FFT is in float64. float32 follows it down to the usual floor, but not far under it.
    deep = options.top_db is None or options.top_db > 80
    window = filters.get_window("hann", options.n_fft).astype(np.float64 if deep else np.float32)
    return window, bank.T, dct[:, : options.n_mfcc]


def _torchaudio_matrices(options: MfccOptions, rate: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    try:
        import torchaudio
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise MissingExtraError(
            f"backend: torchaudio needs torchaudio, which does not load beside torch {torch.__version__} "
            f"({error}). Install the audio extra, varlen[audio], with both from one index: "
            "pip install --force-reinstall torch torchaudio. Or use backend: librosa"
        ) from error
    sizes = {"n_fft": options.n_fft, "n_mels": options.n_mels, "f_min": options.fmin, "f_max": options.fmax}
    mfcc = torchaudio.transforms.MFCC(rate, options.n_mfcc, melkwargs=sizes)
    mel = mfcc.MelSpectrogram
    window, bank, dct = (
        tensor.float().numpy(force=True) for tensor in (mel.spectrogram.window, mel.mel_scale.fb, mfcc.dct_mat)
    )
    return window, bank, dct


def _centred(waveform: np.ndarray, half: int, reflect: bool) -> np.ndarray:
    """The waveform with half a window at each end: its reflection if asked and long enough, else zeros."""
    padded = np.empty(len(waveform) + 2 * half, np.float32)
    padded[half:-half] = waveform
    if reflect and len(waveform) > half:
        padded[:half], padded[-half:] = waveform[half:0:-1], waveform[-2 : -half - 2 : -1]
    else:
        padded[:half] = padded[-half:] = 0
    return padded


@cache
def _derivatives(width: int, orders: int) -> np.ndarray:
    """Row k weighs `width` frames to give the derivative of order k + 1 of the polynomial fitted to them."""
    weights = np.zeros((orders, width), np.float32)
    for order in range(1, min(orders + 1, width)):
        fit = np.linalg.pinv(np.vander(np.arange(width) - (width - 1) / 2, order + 1))
        weights[order - 1] = math.factorial(order) * fit[0]
    return weights


def _slide(weights: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Each row of `weights` over each window of contiguous `frames`, as [windows, rows, coefficients]."""
    rows, width = weights.shape
    count, size = len(frames) - width + 1, frames.shape[1]
    shifted = np.ndarray((width, count * size), frames.dtype, frames.data, strides=frames.strides)
    return np.einsum("rw,wx->rx", weights, shifted).reshape(rows, count, size).swapaxes(0, 1)


def _fitted_deltas(frames: np.ndarray, orders: int) -> np.ndarray:
    """librosa's: a fit over nine frames, or over all of a shorter clip. The ends take the nearest fit."""
    count, width = len(frames), min(9, len(frames))
    fitted = _slide(_derivatives(width, orders), frames)
    start, stop = width // 2, width // 2 + len(fitted)
    out = np.empty((count, 1 + orders, frames.shape[1]), np.float32)
    out[:, 0] = frames
    out[:start, 1:], out[start:stop, 1:], out[stop:, 1:] = fitted[0], fitted, fitted[-1]
    return out.reshape(count, -1)


def _repeated_deltas(frames: np.ndarray, orders: int) -> np.ndarray:
    """torchaudio's: the slope over five frames with the ends repeated, and then the slope of that."""
    parts = [frames]
    for _ in range(orders):
        first, last = parts[-1][:1], parts[-1][-1:]
        parts.append(_slide(_derivatives(5, 1), np.concatenate([first, first, parts[-1], last, last]))[:, 0])
    return np.concatenate(parts, axis=1)


def _normalized(frames: np.ndarray) -> np.ndarray:
    frames -= frames.mean(axis=0, dtype=np.float64).astype(np.float32)
    deviation = np.sqrt(np.square(frames).mean(axis=0, dtype=np.float64)).astype(np.float32)
    frames /= np.where(deviation < _FLAT, np.float32(np.inf), deviation)
    return frames
