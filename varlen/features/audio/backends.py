"""The window, filter bank and framing that librosa, torchaudio, Kaldi and HiFi-GAN each use."""

from __future__ import annotations

import warnings
from types import ModuleType

import numpy as np
import torch

from varlen._util.extras import require
from varlen.errors import MissingExtraError
from varlen.features.audio.options import Mel
from varlen.features.audio.spectrogram import Framing, MelSpectrogram
from varlen.recipe.rules import Rules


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
