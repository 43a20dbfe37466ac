"""The recipe's keys for audio features."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from varlen.recipe.options import option


@dataclass(frozen=True)
class MeanAndStd:
    mean: float | tuple[float, ...] = option("What is subtracted: one number, or one a feature.", 0.0, least=-math.inf)
    std: float | tuple[float, ...] = option("What the result is divided by, in the same form.", 1.0)


@dataclass(frozen=True)
class Mel:
    backend: Literal["librosa", "torchaudio", "kaldi", "hifigan"] = option("Whose frames are matched.", "librosa")
    n_mels: int = option("Mel filters, and so features in a frame.", 80, least=1, most=1024)
    n_fft: int | None = option("Samples in a window; 25 ms by default.", None, least=2, most=65536)
    win_length: int | None = option("Samples in a window that is padded to n_fft.", None, least=2, most=65536)
    hop_length: int | None = option("Samples between windows; 10 ms by default.", None, least=1)
    fmin: float | None = option("The lower edge of the filters, in Hz; 0 by default, and 20 for kaldi.", None)
    fmax: float | None = option("The upper edge of the filters, in Hz; half the rate by default.", None)
    top_db: float | Literal["backend"] | None = option(
        "The floor, in dB under the clip's loudest value, or null. By default 80 for librosa, else none.", "backend"
    )
    snip_edges: bool = option("For kaldi: only windows that lie within the clip. Lhotse's default is false.", True)
    normalize: bool | MeanAndStd = option("Zero mean and unit variance over the clip, or by given values.", False)

    @property
    def floor(self) -> float | None:
        """`top_db`, with the backend's own filled in."""
        if self.top_db == "backend":
            return 80.0 if self.backend == "librosa" else None
        return self.top_db

    def sizes(self, rate: int) -> tuple[int, int, int]:
        """`n_fft`, `win_length` and `hop_length`, with their defaults at this rate."""
        length = self.win_length or self.n_fft or max(int(rate * 0.025), 2)
        return self.n_fft or length, length, self.hop_length or max(rate // 100, 1)


@dataclass(frozen=True)
class MfccOptions:
    backend: Literal["librosa", "torchaudio"] = option("The library whose frames are matched.", "librosa")
    n_mfcc: int = option("Coefficients in a frame, before deltas.", 13, least=1, most=1024)
    n_fft: int = option("Samples in a window.", 400, least=2, most=65536)
    hop_length: int = option("Samples between windows.", 160, least=1)
    n_mels: int = option("Mel filters.", 40, least=1, most=1024)
    fmin: float = option("The lower edge of the filters, in Hz.", 0.0)
    fmax: float | None = option("The upper edge of the filters, in Hz; half the rate by default.", None)
    deltas: int = option("Orders of differences appended to each frame.", 0, most=2)
    top_db: float | None = option("The floor, in dB under the clip's loudest value; null for none.", 80.0)
    normalize: bool | MeanAndStd = option("Zero mean and unit variance over the clip, or by given values.", False)

    @property
    def mel(self) -> Mel:
        """The log-mel frames of which the coefficients are taken."""
        return Mel(**{key: value for key, value in vars(self).items() if key not in ("n_mfcc", "deltas")})
