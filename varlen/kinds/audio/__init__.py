"""Frames, waveforms and audio files."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from varlen._util.augment import augmented
from varlen._util.draws import RowKeys, mix
from varlen.errors import RecipeError, SampleError, brief
from varlen.features.audio.extractors import Extractor
from varlen.features.audio.spectral import SpectralFrames
from varlen.io.audio.clips import Clip, Stretches, open_recording, unwrapped
from varlen.io.audio.recordings import Recording
from varlen.io.audio.segments import Segment, channel_numbers
from varlen.io.source import Source
from varlen.kinds.audio.options import AudioOptions, ChannelKey
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import UNMARKED, Drawn, SoundMarks
from varlen.recipe.schema import Field

_RANK, _DTYPE = attrgetter("ndim"), attrgetter("dtype")
_MOST_CHANNELS = 8
_MOST_FEATURES = 128  # of the usual frames
_WIDEST_FRAME = 4096  # no model's frames have more features
Featurizer = Extractor | SpectralFrames


@register_kind("audio")
class Audio(Kind):
    """A value is a clip, or in a field without features, frames that were computed elsewhere."""

    Options = AudioOptions
    options: AudioOptions
    ranks = (1, 2)
    audible = True

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        options = self.options
        self._featurizer: Featurizer | None = options.extractor
        if spectral := options.mfcc or options.mel:
            self._featurizer = SpectralFrames(spectral, options.sample_rate, f"fields.{field.name}.{options.features}")
        self.processor = options.extractor and options.extractor.original
        self.step = self._featurizer.step_shape if self._featurizer else (0,)
        self._speeds = (setup.train and options.speed) or (1.0,)
        self._slowest, self._augment_waveform = min(self._speeds), setup.augment_waveform
        self.varies = len(self._speeds) > 1 or self._augment_waveform is not None
        if field.fixed_width and setup.transform:
            raise RecipeError(
                f"transforms.{field.name}: its extractor pads the features itself, which a transform would undo. "
                f'Use augment={{"{field.name}": f}}, or "{field.name}.waveform" for the clip'
            )
        self._has_several = len(field.inputs) > 1
        self._reads_energy = field.length.anchor == "energy"
        self._stacks_channels = options.channel == "all" or isinstance(field.key, tuple)
        if self._stacks_channels:
            channels = len(field.key) if isinstance(field.key, tuple) else 0
            self.ranks = (2, 3)  # type: ignore[misc]
            self.step = (channels, *(self.step if self._featurizer else ()))
        # What the recipe asks that frames could not give.
        asked = {
            options.features: options.features,
            "segments": options.segmented,
            "speeds": options.speed,
            "a limit in seconds": field.timed,
            "channels": self._stacks_channels or options.channel != "mean",
            "an augment of the waveform": self.varies,
        }
        self._needs_clip = next((what for what, wanted in asked.items() if wanted), None)
        self._expects_clips = bool(self._needs_clip or options.states_rate)

    def read_column(self, values: Sequence[Any], types: set[type]) -> Column:
        plain = not (self._needs_clip or self._reads_energy) and types <= {np.ndarray, torch.Tensor}
        if plain and self._are_ready(values):
            return super().read_column(values, types)
        faults: Faults = {}
        read = try_each(self._read_one, values, faults, Drawn([], UNMARKED))
        marks = [each.marks for each in read] if self._reads_energy or self.varies else None
        return Column([each.value for each in read], [len(each.value) for each in read], marks, faults)

    def _are_ready(self, arrays: Sequence[Any]) -> bool:
        """Whether these need no `Clip`: all are frames, or all are float32 waveforms at the field's rate."""
        ranks = set(map(_RANK, arrays))
        if ranks == {1} and not (self.options.input_rate or self.options.file or self.field.axis):
            # Measuring judges an array's values and not a clip's, so a waveform that may be at fault stays a clip.
            takes_any = self.field.dtype in ("float32", "float64") and not self.field.finite
            return takes_any and set(map(_DTYPE, arrays)) <= {np.dtype(np.float32), torch.float32}
        return ranks == {2} and not self._expects_clips and self._is_frames(arrays[0].shape)

    def _is_frames(self, shape: tuple[int, ...]) -> bool:
        """A bare array of two axes is frames, unless it has the shape of a few channels.

        That takes less of a difference between the axes in a field that expects clips, and none in one with features.
        """
        if len(shape) != 2 or (self.field.shape and not self._stacks_channels):
            return len(shape) > 1
        if not self._expects_clips:
            return shape[0] > 2 or shape[1] <= _WIDEST_FRAME
        if self._featurizer and min(shape) <= 2:
            return False
        return min(shape) > _MOST_CHANNELS or max(shape) <= _MOST_FEATURES

    def _read_one(self, value: Any) -> Drawn:
        """`value` has an item for each of the field's inputs, if there are several."""
        options, values = self.options, list(value) if self._has_several else [value]
        channel = values.pop() if isinstance(options.channel, ChannelKey) else options.channel
        duration = None if options.duration is None else values.pop()
        segment = Segment.parse(None if options.offset is None else values.pop(), duration)
        channels = None if isinstance(options.channel, str) else channel_numbers(channel)
        clips = []
        for each in map(unwrapped, values):
            if isinstance(each, np.ndarray) and self._is_frames(each.shape):
                return self._read_frames(each)
            clips.append(Clip(partial(self._open, each), options.sample_rate, segment, channels, self._slowest))
        if options.channel == "all":
            clips = [replace(clips[0], channels=(number,)) for number in range(clips[0].opened().channels)]
        longest = self._steps(clips)
        if not self.varies:
            return longest
        shortest = self._steps([clip.played(max(self._speeds)) for clip in clips]) if len(self._speeds) > 1 else longest
        return Drawn(longest.value, SoundMarks(vary=partial(self._vary, clips), shortest=len(shortest.value)))

    def recording(self, value: object) -> Recording | None:
        """The whole recording that one of the field's values holds or names, or None for frames."""
        value = unwrapped(value)
        return None if isinstance(value, np.ndarray) and self._is_frames(value.shape) else self._open(value)

    def _open(self, value: object) -> Recording:
        options = self.options
        if options.file:
            if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
                cause = f"found {brief(value)}, but file: {options.file} expects a name or a number"
                raise SampleError(f"{cause}. Remove file to give paths or waveforms", "wrong_type")
            value = options.file.replace("{}", str(value))
        return open_recording(value, self.root, options.input_rate or options.sample_rate)

    def _read_frames(self, value: np.ndarray) -> Drawn:
        if self._needs_clip:
            raise SampleError(
                f"the shape {value.shape} looks like frames, and a field with {self._needs_clip} needs a clip. "
                f"Give a file or (waveform, rate), or give frames to a field without {self._needs_clip}",
                "wrong_shape",
            )
        frames = self._transformed(self._axis_first(value))
        return Drawn(frames, SoundMarks(energy=partial(_step_power, frames)) if self._reads_energy else UNMARKED)

    def _vary(self, clips: list[Clip], keys: RowKeys, row: int) -> Drawn:
        speed, change = self._speeds[mix(keys.one(row), 0) % len(self._speeds)], None
        if self._augment_waveform:
            key, name = keys.for_augment(row), f"{self.field.name}.waveform"
            change = partial(augmented, self._augment_waveform, dtype=np.dtype(np.float32), key=key, name=name)
        return self._steps([clip.played(speed, change) for clip in clips])

    def _steps(self, clips: list[Clip]) -> Drawn:
        """The value that has a channel for each of `clips`."""
        featurizer = self._featurizer
        channels = [featurizer.steps(clip) for clip in clips] if featurizer else clips
        if self._stacks_channels and len(set(map(len, clips))) > 1:
            lengths = " and ".join(f"{len(clip):,}" for clip in clips)
            cause = f"its clips have {lengths} samples, and channels must be equally long"
            raise SampleError(f"{cause}. Pad or trim them to one length", "wrong_shape")
        steps = self._transformed(_stacked(channels) if self._stacks_channels else channels[0])
        if not self._reads_energy:
            return Drawn(steps, UNMARKED)
        energy = partial(_power_under, clips, featurizer, len(steps)) if featurizer else partial(_step_power, steps)
        return Drawn(steps, SoundMarks(energy=energy))


def _stacked(channels: Sequence[Source]) -> Source:
    """Waveforms or frames of one length, as the channels of one value: `[T, C]` or `[T, C, F]`."""
    shape = (len(channels[0]), len(channels), *channels[0].shape[1:])
    return Stretches(shape, lambda start, stop: np.stack([each.take(slice(start, stop)) for each in channels], axis=1))


def _step_power(steps: np.ndarray | Source) -> np.ndarray:
    with np.errstate(over="ignore"):  # fill names a value that large
        power = np.square(steps.read() if isinstance(steps, Source) else steps, dtype=np.float64)
    return power.reshape(len(power), -1).sum(axis=1)


def _power_under(clips: list[Clip], featurizer: Featurizer, count: int) -> np.ndarray:
    """The waveform's power under each of `count` frames, whose own squares would be largest in silence."""
    power, clock = _step_power(_stacked(clips)), featurizer.clock
    # Frames are centred a hop apart, unless a transform has stretched them.
    hop = clock.hop if abs(clock.count(len(power)) - count) <= 1 else len(power) / count
    edges = np.clip((np.arange(count + 1) - 0.5) * hop + featurizer.first_centre, 0, len(power)).astype(np.int64)
    return np.diff(np.concatenate([[0.0], np.cumsum(power)])[edges])
