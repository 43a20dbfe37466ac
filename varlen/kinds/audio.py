"""Frames, waveforms and audio files."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen.features.mfcc import Mfcc
from varlen.io.audio.clips import open_clip
from varlen.io.source import Source
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.layout.columns import Column, Faults, Marks, each
from varlen.recipe.schema import Field

_RANK = attrgetter("ndim")


@register_kind("audio")
class Audio(Kind):
    """Without `mfcc`, a bare value of two axes is frames. Everything else is a clip."""

    accepts = Kind.accepts | {"sample_rate", "input_rate", "mfcc", "length.anchor: energy"}
    ranks = (1, 2)

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._mfcc = field.mfcc and Mfcc(field.mfcc, field.sample_rate, f"fields.{field.name}.mfcc")
        self.step = (self._mfcc.features if self._mfcc else 0,)
        self._listens = field.length.anchor == "energy"

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        plain = not self._mfcc and not self._listens and types <= {np.ndarray, Tensor}
        if plain and set(map(_RANK, values)) == {2}:
            return super().read_column(values, types)
        faults: Faults = {}
        opened = each(self._open, values, faults, np.zeros(0))
        arrays = each(self._features, opened, faults, [])
        marks = None
        if self._listens:
            marks = [Marks(energy=partial(self._energy, *pair)) for pair in zip(opened, arrays)]
        return Column(arrays, list(map(len, arrays)), marks, faults)

    def _open(self, value: Any) -> np.ndarray | Source:
        if not self._mfcc and _is_frames(value):
            return self._axis_first(value)
        rate = self.field.sample_rate
        return open_clip(value, root=self.root, sample_rate=rate, input_rate=self.field.input_rate or rate)

    def _features(self, opened: Any) -> Any:
        return self._transformed(self._mfcc.frames(opened) if self._mfcc else opened)

    def _energy(self, opened: Any, steps: Any) -> np.ndarray:
        """Each step's power. That of MFCC frames comes from the waveform: their own squares are largest in silence."""
        signal = opened if self.field.mfcc else steps
        with np.errstate(over="ignore"):  # fill names a value that large
            power = np.square(signal.read() if isinstance(signal, Source) else signal, dtype=np.float64)
        if not self.field.mfcc:
            return power.reshape(len(power), -1).sum(axis=1)
        # Frames are centred a hop apart, unless a transform has stretched them.
        natural = abs(len(power) // self.field.mfcc.hop_length + 1 - len(steps)) <= 1
        hop = self.field.mfcc.hop_length if natural else len(power) / len(steps)
        edges = np.clip((np.arange(len(steps) + 1) - 0.5) * hop, 0, len(power)).astype(np.int64)
        return np.diff(np.concatenate([[0.0], np.cumsum(power)])[edges])


def _is_frames(value: Any) -> bool:
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim > 1
    if not isinstance(value, list | tuple) or not value:
        return False
    is_row = [isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0 for item in (value[0], value[-1])]
    return all(is_row) and as_array(value[0]).ndim > 0
