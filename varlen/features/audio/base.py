"""What an audio field needs from whatever makes its features."""

from __future__ import annotations

from abc import ABC, abstractmethod

from varlen.io.audio.base import Clip
from varlen.io.source import Source
from varlen.recipe.clock import Clock


class Featurizer(ABC):
    """Turns a clip into steps. A clip is always computed alone, so its steps cannot depend on the batch."""

    step_shape: tuple[int, ...]  # `(features,)` for frames, `()` for a waveform
    clock: Clock
    first_centre: float = 0  # the sample on which the first step is centred

    @abstractmethod
    def steps(self, clip: Clip) -> Source:
        """The clip's steps. Nothing is decoded until they are taken."""
