"""The logarithm of mel-filtered power for any stretch of a clip, as librosa, torchaudio, Kaldi or HiFi-GAN gives it."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np
import torch

from varlen._util.extras import require
from varlen.errors import MissingExtraError
from varlen.features.audio.options import Mel
from varlen.io.source import Source
from varlen.recipe.clock import Clock
from varlen.recipe.rules import Rules

_BLOCK = 1 << 16  # samples transformed at once, so that windows and spectra stay in the CPU's cache
_READ = 1 << 21  # samples decoded at once
_BAND = 20  # mel filters that share one matrix product
_ONE_THREAD = 1 << 18  # multiplications in a matrix product, up to which OpenBLAS keeps to one thread
_LEAST_POWER = {"kaldi": float(np.finfo(np.float32).eps), "hifigan": 1e-5}


class Framing(NamedTuple):
    """Where a clip's windows lie: window `i` has `length` samples, from sample `i * hop - lead`."""

    length: int
    hop: int
    lead: int  # samples of padding before the clip
    trail: int  # and after it, which decides how many windows fit
    edges: Literal["constant", "reflect", "symmetric"] = "constant"  # what that padding is, in `np.pad`'s words

    def clock(self, rate: int) -> Clock:
        return Clock(rate, self.hop, self.lead + self.trail - self.length + self.hop)

    def windows(self, clip: Source | np.ndarray, start: int, stop: int) -> np.ndarray:
        """Windows `start` to `stop`, as overlapping rows of a new array."""
        first, last, size = start * self.hop - self.lead, (stop - 1) * self.hop - self.lead + self.length, len(clip)
        before, after = max(-first, 0), max(last - size, 0)
        # A reflection needs the samples next to the edge, even if no window covers them.
        low, high = max(min(first, size - after - 1), 0), min(max(last, before + 1), size)
        inner = clip[low:high] if isinstance(clip, np.ndarray) else clip.take(slice(low, high))
        if self.edges == "symmetric" and max(before, after) > size:
            padded = np.pad(inner, (before, after), "symmetric")
        elif self.edges == "constant" or (self.edges == "reflect" and size <= self.lead):
            padded = np.concatenate([np.zeros(before, np.float32), inner, np.zeros(after, np.float32)])
        else:  # as `np.pad`, whose own time is a large part of a short clip's
            skip = int(self.edges == "reflect")
            padded = np.concatenate([inner[skip : skip + before][::-1], inner, inner[::-1][skip : skip + after]])
        covered = padded[first + before - low :]
        return np.ndarray((stop - start, self.length), np.float32, covered, strides=(4 * self.hop, 4))


class MelSpectrogram:
    """A library gives the window and the filter bank, and is then not needed.

    A block of frames costs one FFT and a few small matrix products, which skip most of the bank's zeros.
    """

    def __init__(self, framing: Framing, window: np.ndarray, bank: np.ndarray, backend: str) -> None:
        """`window` is centred in the framing's length, and its dtype is the FFT's. `bank` is `[bins, n_mels]`."""
        self.framing, self.n_mels, self._backend = framing, bank.shape[1], backend
        self.least_power = _LEAST_POWER.get(backend, 1e-10)
        self._n_fft, spare = 2 * (len(bank) - 1) if backend == "kaldi" else framing.length, framing.length - len(window)
        self._window = np.pad(window, (spare // 2, spare - spare // 2))
        self._bands = []  # each has a few neighbouring filters, the only bins that they weigh, and their weights
        for filters in (slice(at, at + _BAND) for at in range(0, self.n_mels, _BAND)):
            used = np.flatnonzero(bank[:, filters].any(axis=1)).tolist() or [0]
            bins = slice(used[0], used[-1] + 1)
            self._bands.append((filters, bins, np.ascontiguousarray(bank[bins, filters], window.dtype)))

    def log_power(self, clip: Source | np.ndarray, start: int, stop: int) -> np.ndarray:
        """The natural logarithm of frames `start` to `stop`, as float32 `[frames, n_mels]`."""
        power = np.empty((stop - start, self.n_mels), self._window.dtype)
        per_read, per_block = max(_READ // self.framing.hop, 1), max(_BLOCK // self._n_fft, 1)
        for first in range(start, stop, per_read):
            out = power[first - start : first - start + per_read]
            windows = self.framing.windows(clip, first, first + len(out))
            for at in range(0, len(out), per_block):
                spectrum = self._spectrum(windows[at : at + per_block])
                for filters, bins, weights in self._bands:
                    matmul_on_one_thread(spectrum[:, bins], weights, out[at : at + per_block, filters])
        np.log(np.maximum(power, self.least_power, out=power), out=power)
        return power.astype(np.float32, copy=False)

    def _spectrum(self, windows: np.ndarray) -> np.ndarray:
        """What the filters weigh: each window's power, or for a vocoder its magnitudes."""
        rows = self._emphasized(windows) if self._backend == "kaldi" else np.einsum("fw,w->fw", windows, self._window)
        if self._backend == "librosa":
            import scipy.fft

            transformed = scipy.fft.rfft(rows)  # faster than torch's where the size is no power of two
        else:  # far under the loudest bin an FFT's rounding shows, so only torch's matches torchaudio
            transformed = torch.fft.rfft(torch.from_numpy(rows)).numpy()
        parts = transformed.view(rows.dtype).ravel()  # real, imaginary, real, ...
        np.square(parts, out=parts)
        power = (parts[::2] + parts[1::2]).reshape(len(rows), -1)
        return np.sqrt(power + np.float32(1e-9)) if self._backend == "hifigan" else power

    def _emphasized(self, windows: np.ndarray) -> np.ndarray:
        """Kaldi's steps in Kaldi's order: in float32, any other order moves the quietest bins by 0.003."""
        tensor, length = torch.from_numpy(windows), windows.shape[1]
        means = tensor.sum(1, keepdim=True)
        means.numpy()[...] /= length
        centred = tensor - means
        flat = centred.numpy().ravel()
        flat[1:] -= np.float32(0.97) * flat[:-1]  # wrong only at a window's start, whose weight is 0
        rows = np.zeros((len(windows), self._n_fft), np.float32)
        torch.mul(centred, torch.from_numpy(self._window), out=torch.from_numpy(rows[:, :length]))
        return rows


def matmul_on_one_thread(rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`rows @ weights`, in parts so small that BLAS starts no threads, which would fight a loader's other workers."""
    count = max(_ONE_THREAD // weights.size, 1)
    for at in range(0, len(rows), count):
        np.matmul(rows[at : at + count], weights, out=out[at : at + count])
    return out


def framing_of(mel: Mel, rate: int) -> Framing:
    """Where the backend lays its windows. This needs none of the libraries."""
    n_fft, length, hop = mel.sizes(rate)
    if mel.backend == "hifigan":
        return Framing(n_fft, hop, (n_fft - hop) // 2, (n_fft - hop) // 2, "reflect")
    if mel.backend != "kaldi":  # window `i` is centred on sample `i * hop`
        return Framing(n_fft, hop, n_fft // 2, n_fft // 2, "reflect" if mel.backend == "torchaudio" else "constant")
    if mel.snip_edges:
        return Framing(length, hop, 0, 0)
    lead = length // 2 - hop // 2  # a window is centred on each hop, of which there are (n + hop // 2) // hop
    return Framing(length, hop, lead, length - lead - hop + hop // 2, "symmetric")


def build_spectrogram(mel: Mel, rate: int, rules: Rules) -> MelSpectrogram:
    """The backend's spectrogram. `rules` are those of the field's `mel` or `mfcc`."""
    backend, (n_fft, length, hop) = mel.backend, mel.sizes(rate)
    fmin = (20.0 if backend == "kaldi" else 0.0) if mel.fmin is None else mel.fmin
    fmax = rate / 2 if mel.fmax is None else mel.fmax
    cause = f"{fmax:g} Hz is past {rate / 2:g} Hz, half the sample rate, so some mel filters would be empty"
    rules.need(fmax <= rate / 2, "fmax", f"{cause}. Lower fmax, or raise sample_rate")
    rules.need(fmin < fmax, "fmin", f"{fmin:g} Hz must be under the upper edge, {fmax:g} Hz")
    rules.need(length <= n_fft, "win_length", f"{length} samples do not fit in n_fft, {n_fft}")
    if backend == "hifigan":
        rules.need(hop <= n_fft, "hop_length", f"with backend: hifigan it must be at most n_fft, {n_fft}")
    if backend == "kaldi":
        padded = 1 << (length - 1).bit_length()
        rules.need(mel.n_mels >= 4, "n_mels", f"Kaldi needs at least 4 filters, and found {mel.n_mels}")
        cause = f"Kaldi pads a window of {length} samples to {padded}, not to {n_fft}. Leave n_fft out"
        rules.need(n_fft in (length, padded), "n_fft", cause)
        n_fft = padded
    else:
        rules.need(mel.snip_edges, "snip_edges", "only backend: kaldi has it. Leave it out, or use that backend")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of empty filters, which are an error below
        bank = _filter_bank(backend, rate, n_fft, mel.n_mels, fmin, fmax)
    empty = int((~(bank.max(axis=0) > 0)).sum())
    cause = f"{empty} of the {mel.n_mels} mel filters are empty, being narrower than the FFT's bins"
    rules.need(not empty, "n_mels", f"{cause} of {rate / n_fft:g} Hz. Lower n_mels, or raise n_fft")
    return MelSpectrogram(framing_of(mel, rate), _window(mel, length), bank, backend)


def _filter_bank(backend: str, rate: int, n_fft: int, n_mels: int, fmin: float, fmax: float) -> np.ndarray:
    """The library's own filters, as `[bins, n_mels]`."""
    if backend in ("librosa", "hifigan"):
        filters = require("librosa.filters", "audio", f"backend: {backend}")
        return filters.mel(sr=rate, n_fft=n_fft, n_mels=n_mels, fmin=fmin, fmax=fmax).T
    torchaudio = _import_torchaudio(backend)
    if backend == "torchaudio":
        return torchaudio.functional.melscale_fbanks(n_fft // 2 + 1, fmin, fmax, n_mels, rate).float().numpy(force=True)
    bank, _ = torchaudio.compliance.kaldi.get_mel_banks(n_mels, n_fft, rate, fmin, fmax, 100.0, -500.0, 1.0)
    return np.pad(bank.float().numpy(force=True).T, ((0, 1), (0, 0)))  # Kaldi leaves out the Nyquist bin


def _window(mel: Mel, length: int) -> np.ndarray:
    if mel.backend == "librosa":
        # librosa's FFT is in float64. float32 follows it down to the usual floor, but not far under it.
        deep = mel.floor is None or mel.floor > 80
        return np.hanning(length + 1)[:-1].astype(np.float64 if deep else np.float32)
    window = torch.hann_window(length, periodic=mel.backend != "kaldi")
    return (window.pow(0.85) if mel.backend == "kaldi" else window).float().numpy(force=True)


def _import_torchaudio(backend: str) -> ModuleType:
    try:
        import torchaudio
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise MissingExtraError(
            f"backend: {backend} needs torchaudio, which does not load beside torch {torch.__version__} "
            f"({error}). Install the audio extra, varlen[audio], with both from one index: "
            "pip install --force-reinstall torch torchaudio. Or use backend: librosa"
        ) from error
    return torchaudio
