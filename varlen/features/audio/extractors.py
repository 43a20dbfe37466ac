"""A speech model's own feature extractor, from `transformers`.

The extractor sees only the samples under the steps that are kept, as it would if the user cut the clip first.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from typing import TYPE_CHECKING

import numpy as np
import torch

from varlen.errors import RecipeError, SampleError
from varlen.features.audio.spectrogram import Framing, MelSpectrogram
from varlen.io.audio.clips import Clip, zero_extended
from varlen.io.source import PaddedSource, Steps
from varlen.recipe.clock import Clock

if TYPE_CHECKING:
    from transformers import SequenceFeatureExtractor


class Extractor(ABC):
    """What a feature extractor computes, and how its model wants a batch."""

    clock: Clock
    step_shape: tuple[int, ...] = ()  # `(features,)` for frames
    first_centre = 0  # the sample on which the first step is centred
    fixed_steps: int | None = None  # Whisper's: it pads and cuts every clip to this, and its model takes `[B, F, T]`
    overhang = 0  # samples past its own hop that the last step needs

    def __init__(self, extractor: SequenceFeatureExtractor) -> None:
        self.name = type(extractor).__name__
        self.sample_rate: int = extractor.sampling_rate
        self.takes_mask = bool(extractor.return_attention_mask)
        self.padding = float(extractor.padding_value)
        self.original = extractor

    def __repr__(self) -> str:
        """What a clip's length depends on, and so what the digest of a recipe holds."""
        return f"{self.name}{(*self.clock, self.step_shape, self.fixed_steps)}"

    def steps(self, clip: Clip) -> ExtractedSteps:
        return ExtractedSteps(self, clip)

    @abstractmethod
    def extract(self, samples: np.ndarray) -> np.ndarray:
        """The steps of a waveform that is not empty: `count` of them, or `fixed_steps` with their padding."""


class ExtractedSteps(PaddedSource):
    """A clip as an extractor gives it."""

    def __init__(self, extractor: Extractor, clip: Clip) -> None:
        self._extractor, self._clip = extractor, clip
        self.shape = (extractor.clock.count(len(clip)), *extractor.step_shape)

    def take(self, steps: Steps) -> np.ndarray:
        count = len(range(len(self))[steps] if isinstance(steps, slice) else steps)
        return self.take_padded(steps)[:count] if count else np.zeros((0, *self.shape[1:]), np.float32)

    def take_padded(self, steps: Steps) -> np.ndarray:
        """These steps, and after them whatever padding the extractor adds itself."""
        hop, overhang, size = self._extractor.clock.hop, self._extractor.overhang, len(self._clip)
        if isinstance(steps, slice):
            start, stop, _ = steps.indices(len(self))
            end = size if stop == len(self) else min(stop * hop + overhang, size)
            return self._extractor.extract(self._clip.take(slice(min(start * hop, end), end)))
        places = np.append(steps[:, None] * hop + np.arange(hop), (steps[-1] + 1) * hop + np.arange(overhang))
        return self._extractor.extract(self._clip.take(places[places < size]))


class _Whisper(Extractor):
    """Frames past the clip's end see only zeros, so they all hold the floor and need no transform."""

    fixed_steps: int

    def __init__(self, extractor: SequenceFeatureExtractor) -> None:
        super().__init__(extractor)
        self.takes_mask = True  # `generate` and SpecAugment read it, though the extractor gives it only when asked
        hop, self.step_shape = extractor.hop_length, (extractor.feature_size,)
        self.clock = Clock(self.sample_rate, hop, hop - 1)
        self.fixed_steps, self._samples = extractor.nb_max_frames, extractor.n_samples
        framing = Framing(extractor.n_fft, hop, extractor.n_fft // 2, extractor.n_fft // 2, "reflect")
        window = torch.hann_window(extractor.n_fft, dtype=torch.float32, device="cpu").numpy()
        self._spectrogram = MelSpectrogram(framing, window, extractor.mel_filters, "torchaudio")

    @np.errstate(all="ignore")  # NaN in gives NaN out
    def extract(self, samples: np.ndarray) -> np.ndarray:
        n_fft, width = self._spectrogram.framing.length, max(self.fixed_steps, self.clock.count(len(samples)))
        sounding = min(self.clock.count(len(samples) + n_fft // 2 + 1), width)
        padded = zero_extended(samples, min(sounding * self.clock.hop + n_fft, max(self._samples, len(samples))))
        levels = self._spectrogram.log_power(padded, 0, sounding)
        levels *= np.float32(1 / (4 * math.log(10)))
        levels += 1
        silence = math.log10(self._spectrogram.least_power) / 4 + 1
        floor = np.maximum(levels.max() - 2, np.float32(silence))
        frames = np.empty((*self.step_shape, width), np.float32)  # in the model's order, for a plain copy
        frames[:, :sounding], frames[:, sounding:] = np.maximum(levels, floor, out=levels).T, floor
        return frames.T


class _Wav2Vec2(Extractor):
    """The waveform itself, with zero mean and unit variance if the model was trained so."""

    def __init__(self, extractor: SequenceFeatureExtractor) -> None:
        super().__init__(extractor)
        self.clock, self._normalizes = Clock(self.sample_rate), extractor.do_normalize

    @np.errstate(all="ignore")
    def extract(self, samples: np.ndarray) -> np.ndarray:
        return (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7)) if self._normalizes else samples


class _AnyExtractor(Extractor):
    """Calls the extractor on each clip. Trial clips tell how its steps follow from a clip's length."""

    def __init__(self, extractor: SequenceFeatureExtractor) -> None:
        super().__init__(extractor)
        self.input_name: str = extractor.model_input_names[0]
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, 40 * self.sample_rate).astype(np.float32)
        second = self.sample_rate
        short = self._call(noise[:second])
        self.step_shape = short.shape[1:]
        steps = len(short) + 1
        edge = self._first_length_with(steps, noise)
        hop = self._first_length_with(steps + 1, noise) - edge
        self.clock, self.overhang = Clock(self.sample_rate, hop, steps * hop - edge), max(edge - steps * hop, 0)
        for size in (second // 3, 2 * second + 77, len(noise)):
            if len(self._call(noise[:size])) != self.clock.count(size):
                raise ValueError("its steps do not grow evenly with the clip")
        batch = extractor([noise[:second], noise[: 2 * second]], sampling_rate=self.sample_rate, padding=True)
        row = np.asarray(batch[self.input_name][0])
        self.padding = float(row[-1].flat[0])
        if not np.allclose(row[: len(short)], short, atol=1e-4) or np.ptp(row[len(short) + 1 :]):
            raise ValueError("a clip's features depend on the rest of its batch")

    def _first_length_with(self, steps: int, noise: np.ndarray) -> int:
        lengths = range(self.sample_rate, 2 * self.sample_rate)
        at = bisect_left(lengths, steps, key=lambda size: len(self._call(noise[:size])))
        if at in (0, len(lengths)):
            raise ValueError("it gives every clip the same size")
        return lengths[at]

    def _call(self, samples: np.ndarray) -> np.ndarray:
        result = self.original([samples], sampling_rate=self.sample_rate, return_attention_mask=True)
        if others := set(result) - {self.input_name, "attention_mask"}:
            raise ValueError(f"it also gives {', '.join(sorted(others))}")
        steps = np.asarray(result[self.input_name][0], np.float32)
        return steps[: int(np.asarray(result["attention_mask"][0]).sum())] if "attention_mask" in result else steps

    def extract(self, samples: np.ndarray) -> np.ndarray:
        steps = self._call(samples)
        if len(steps) < self.clock.count(len(samples)):
            raise SampleError(
                f"{self.name} made {len(steps)} steps of {len(samples):,} samples, where "
                f"{self.clock.count(len(samples))} were expected. Set length.min and length.max to what it takes",
                "wrong_shape",
            )
        return steps


def build_extractor(processor: object, where: str) -> Extractor:
    """The featurizer for a `transformers` processor or feature extractor. `where` is the recipe's key."""
    extractor = getattr(processor, "feature_extractor", processor)
    name = type(extractor).__name__
    if not hasattr(extractor, "sampling_rate"):
        raise RecipeError(f"{where}: {name} has no feature extractor for audio. Name a speech model")
    if getattr(extractor, "dither", 0):
        raise RecipeError(
            f"{where}: {name} adds random noise (dither), so a run could not be repeated. "
            "Load it with dither=0 and pass it as processor=, and add noise with augment="
        )
    # By exact class, since a subclass may compute something else.
    if name == "WhisperFeatureExtractor" and not getattr(extractor, "padding_value", 0):
        return _Whisper(extractor)
    if name == "Wav2Vec2FeatureExtractor":
        return _Wav2Vec2(extractor)
    try:
        return _AnyExtractor(extractor)
    except Exception as error:  # an extractor may raise anything at a call that it does not expect
        raise RecipeError(
            f"{where}: varlen cannot batch what {name} gives ({error}). "
            "Leave processor out, and call the extractor on the field's waveforms"
        ) from error
