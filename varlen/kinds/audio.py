"""Frames, waveforms and audio files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen.features.mfcc import Mfcc, MfccOptions
from varlen.io.audio.clips import open_clip
from varlen.io.source import Source
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import Marks
from varlen.recipe.options import option
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field

_RANK = attrgetter("ndim")


@register_kind("audio")
class Audio(Kind):
    """Without `mfcc`, a bare value of two axes is frames. Everything else is a clip."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Kind.Options):
        sample_rate: int = option("The rate to which clips are resampled.", 16000, least=1, most=10**7)
        input_rate: int | None = option("A bare waveform's rate; sample_rate by default.", None, least=1)
        mfcc: MfccOptions | None = option("Turn clips into MFCC frames.", None)

    options: Options
    ranks = (1, 2)
    audible = True

    @classmethod
    def settle(cls, field: Field, rules: Rules) -> Field:
        if mfcc := field.options.mfcc:
            rules.need(mfcc.n_mfcc <= mfcc.n_mels, "mfcc.n_mfcc", "it cannot be more than mfcc.n_mels")
            rules.only_if(False, ["shape"], "beside mfcc, which tells the size of a frame")
            rules.warn_if(field.axis, "axis", "beside mfcc, which is made from waveforms")
        return field

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._mfcc = field.mfcc and Mfcc(field.mfcc, field.sample_rate, f"fields.{field.name}.mfcc")
        self.step = (self._mfcc.features if self._mfcc else 0,)
        self._listens = field.length.anchor == "energy"

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        plain = not self._mfcc and not self._listens and types <= {np.ndarray, Tensor}
        if plain and set(map(_RANK, values)) == {2}:
            return super().read_column(values, types)
        faults: Faults = {}
        opened = try_each(self._open_clip, values, faults, np.zeros(0))
        arrays = try_each(self._features, opened, faults, [])
        marks = None
        if self._listens:
            marks = [Marks(energy=partial(self._energy, *pair)) for pair in zip(opened, arrays)]
        return Column(arrays, list(map(len, arrays)), marks, faults)

    def _open_clip(self, value: Any) -> np.ndarray | Source:
        if not self._mfcc and _is_frames(value):
            return self._axis_first(value)
        rate = self.options.sample_rate
        return open_clip(value, root=self.root, sample_rate=rate, input_rate=self.options.input_rate or rate)

    def _features(self, opened: Any) -> Any:
        return self._transformed(self._mfcc.frames(opened) if self._mfcc else opened)

    def _energy(self, opened: Any, steps: Any) -> np.ndarray:
        """Each step's power. That of MFCC frames comes from the waveform: their own squares are largest in silence."""
        signal = opened if self.options.mfcc else steps
        with np.errstate(over="ignore"):  # fill names a value that large
            power = np.square(signal.read() if isinstance(signal, Source) else signal, dtype=np.float64)
        if not self.options.mfcc:
            return power.reshape(len(power), -1).sum(axis=1)
        # Frames are centred a hop apart, unless a transform has stretched them.
        natural = abs(len(power) // self.options.mfcc.hop_length + 1 - len(steps)) <= 1
        hop = self.options.mfcc.hop_length if natural else len(power) / len(steps)
        edges = np.clip((np.arange(len(steps) + 1) - 0.5) * hop, 0, len(power)).astype(np.int64)
        return np.diff(np.concatenate([[0.0], np.cumsum(power)])[edges])


def _is_frames(value: Any) -> bool:
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim > 1
    if not isinstance(value, list | tuple) or not value:
        return False
    is_row = [isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0 for item in (value[0], value[-1])]
    return all(is_row) and as_array(value[0]).ndim > 0
