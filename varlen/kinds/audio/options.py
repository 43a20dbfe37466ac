"""The keys of an audio field, and what they mean together."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from varlen.errors import RecipeError
from varlen.features.audio.extractors import Extractor, build_extractor
from varlen.features.audio.options import Mel, MfccOptions
from varlen.features.audio.spectrogram import framing_of
from varlen.features.processors import load_processor
from varlen.recipe.clock import PENDING, Clock
from varlen.recipe.field_rules import length_in_steps
from varlen.recipe.keys import Input, Key
from varlen.recipe.options import derived, option
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, KindOptions, Recipe

# The keys that say where a clip is, which a follower of the same clip takes from its leader.
_CLIP_KEYS = ("file", "offset", "duration")


@dataclass(frozen=True)
class ChannelKey:
    key: Key = option("The sample's key of its channel's number, or of a list of channels to average.")


@dataclass(frozen=True, kw_only=True)
class AudioOptions(KindOptions):
    sample_rate: int = option("The rate to which clips are resampled.", 16000, least=1, most=10**7)
    input_rate: int | None = option("A bare waveform's rate; sample_rate by default.", None, least=1)
    file: str | None = option("Literal text around the value, which goes where {} stands, to make a path.", None)
    offset: Key | None = option("The sample's key of its segment's start, in seconds.", None)
    duration: Key | None = option("The sample's key of its segment's length, in seconds.", None)
    channel: Literal["mean", "all"] | int | ChannelKey = option("Which channels of a clip are heard.", "mean")
    speed: tuple[float, ...] | None = option("Speeds, of which training draws one.", None, least=0.25, most=4)
    mfcc: MfccOptions | None = option("Turn clips into MFCC frames.", None)
    mel: Mel | None = option("Turn clips into log-mel frames.", None)
    processor: str | None = option("The Hugging Face name or folder of a model whose extractor is used.", None)

    extractor: Extractor | None = derived(None)  # of the processor, once a collator is built
    states_rate: bool = derived(False)  # whether the recipe writes a rate, and so expects clips
    shaped_by_processor = True

    @property
    def features(self) -> str | None:
        """The key that turns clips into features, if there is one."""
        given = {"mfcc": self.mfcc, "mel": self.mel, "processor": self.processor or self.extractor}
        return next((key for key, value in given.items() if value), None)

    @property
    def segmented(self) -> bool:
        return self.offset is not None or self.duration is not None

    def sample_inputs(self, field: Field) -> tuple[Input, ...]:
        clips = field.key if isinstance(field.key, tuple) else [field.key]
        details = (self.offset, self.duration, self.channel.key if isinstance(self.channel, ChannelKey) else None)
        return (
            *map(Input, clips),
            *(Input(key, optional=True, positional=False) for key in details if key is not None),
        )

    def _clock(self, field: Field) -> Clock | None:
        if mel := self.mfcc.mel if self.mfcc else self.mel:
            return framing_of(mel, self.sample_rate).clock(self.sample_rate)
        if self.features or (field.has_preset and not field.shape):  # which may get its processor beside the recipe
            return self.extractor.clock if self.extractor else PENDING
        return None if field.shape else Clock(self.sample_rate)

    def bind_processor(self, field: Field, given: object, rules: Rules) -> Field:
        """The field with its extractor, and with the rate, limit and layout that the extractor's model needs."""
        where = f"{rules.where}.processor"
        if self.processor:
            given = given or load_processor(self.processor, where, "AutoFeatureExtractor")
        elif given is None or self.features or field.follows or field.shape or not _is_for_audio(given):
            cause = "that is for text, and for audio with features. Name the model as processor, or pass processor="
            rules.need(self._clock(field) != PENDING, "outputs", cause)
            return field
        extractor = build_extractor(given, where)
        rate, fixed = extractor.clock.rate, extractor.fixed_steps
        cause = f"{extractor.name} takes {rate} Hz. Leave it out, and give a bare waveform's rate as input_rate"
        rules.need(rules.value("sample_rate") in (None, rate), "sample_rate", cause)
        field = replace(field, options=replace(self, extractor=extractor, sample_rate=rate))
        if fixed and field.length.max is None:
            field = replace(field, length=replace(field.length, max=fixed))
        if not field.has_preset:
            return field
        if fixed and rules.value("out_axis") is None:
            field = replace(field, out_axis=-1)
        if fixed:
            cause = f"{extractor.name} fixes the width, which a follower takes from its leader. Let this field lead"
            rules.need(field.follows is None, "follows", cause)
            own = {"value": None, "multiple_of": None, "to": "max", "side": "right", "mode": "constant"}
            others = [f"pad.{key}" for key, value in own.items() if rules.value(f"pad.{key}") != value]
            cause = f"with outputs: huggingface, where {extractor.name} pads to {fixed} steps itself"
            rules.only_if(False, others, cause)
            return replace(field, pad=replace(field.pad, to="max"), fixed_width=fixed)
        if field.pad.value is None and extractor.padding:
            field = replace(field, pad=replace(field.pad, value=extractor.padding))
        return field

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        if clock := self._clock(field):
            field = length_in_steps(field, clock, rules)
        if self.extractor and (fixed := self.extractor.fixed_steps):
            seconds = float(fixed / self.extractor.clock.per_second)
            cause = f"{self.extractor.name} would cut off all past {fixed} steps, or {seconds:g}s. Lower it"
            rules.need((field.length.max or 0) <= fixed, "length.max", cause)
        if features := self.features:
            others = [key for key in ("mfcc", "mel", "processor") if key != features]
            rules.only_if(False, others, f"beside {features}, since a field has one kind of features")
            rules.only_if(False, ["shape"], f"beside {features}, which tells the size of a frame")
            rules.warn_if(field.axis, "axis", f"beside {features}, which is made from waveforms")
        if mfcc := self.mfcc:
            rules.need(mfcc.n_mfcc <= mfcc.n_mels, "mfcc.n_mfcc", "it cannot be more than mfcc.n_mels")
        rules.need(self.processor != "", "processor", "expected a Hugging Face name or a folder")
        rules.need(self.file is None or self.file.count("{}") == 1, "file", "expected {} once, as in wavs/{}.wav")
        rules.need(self.speed != (), "speed", "expected at least one speed, as in [0.9, 1.0, 1.1]")
        rules.only_if(field.follows is None, ["speed"], f"in a follower, which takes the speed of {field.follows}")
        cause = "the number of pieces would change from epoch to epoch. Use policy: window, or leave speed out"
        rules.need(not (self.speed and field.length.splits), "speed", cause)
        cause = "length.protect marks steps, which would move. Leave one of the two out"
        rules.need(not self.speed or field.length.protect is None, "speed", cause)
        listed = isinstance(field.key, tuple)
        rules.need(field.key != (), "key", "expected a key, or a list with the key of each channel")
        cause = "each clip in a list of keys is one channel. Choose a number or mean, or name one key"
        rules.need(not (listed and self.channel == "all"), "channel", cause)
        cause = "a model's extractor takes one channel. Choose one with channel, or use mel or waveforms"
        is_mono = not listed and self.channel != "all"
        rules.need(is_mono or features != "processor", "key" if listed else "channel", cause)
        states_rate = bool(rules.value("sample_rate") or self.input_rate)
        return replace(field, options=replace(self, states_rate=states_rate))

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        for other in recipe.fields.values():
            if other.follows == field.name and not isinstance(other.options, AudioOptions):
                cause = f"its follower {other.name} cannot be played at another speed. Leave speed out"
                rules.need(not self.speed, "speed", cause)
        leader = recipe.fields.get(field.follows or "")
        if leader and isinstance(leader.options, AudioOptions):
            return _follow_clip(field, self, leader, leader.options, rules)
        return field

    def huggingface_outputs(self, field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]:
        rules.need(pack is None, "outputs", "speech models take no packed rows. Remove batching.pack")
        takes_mask = not self.extractor or self.extractor.takes_mask
        return {"attention_mask": "int_mask"} if takes_mask and not field.follows else {}


def _is_for_audio(processor: object) -> bool:
    return hasattr(getattr(processor, "feature_extractor", processor), "sampling_rate")


def _follow_clip(field: Field, own: AudioOptions, leader: Field, led: AudioOptions, rules: Rules) -> Field:
    """A follower of another audio field takes its speed. Where both are clips, their clocks tell `follow_rate`."""
    same_key = field.key == leader.key
    inherited = {key: getattr(led, key) for key in _CLIP_KEYS if same_key and getattr(own, key) is None}
    if same_key and rules.value("channel") is None:
        inherited["channel"] = led.channel
    # Two fields without features have a rate to agree on only if theirs differ, and the recipe gives no follow_rate.
    unequal = (own.sample_rate, own.input_rate) != (led.sample_rate, led.input_rate) and not rules.value("follow_rate")
    same_clip = same_key and (own.features or led.features or unequal)
    if same_clip and not own.features and rules.value("sample_rate") is None:
        inherited["sample_rate"] = led.sample_rate
    # Two fields of MFCC each take a bare waveform at their own rate.
    if same_clip and own.input_rate is None and not (own.mfcc and led.mfcc):
        inherited["input_rate"] = led.input_rate or led.sample_rate
    own = replace(own, speed=led.speed, **inherited)
    clock, led_clock = own._clock(field), leader.clock
    field = replace(field, options=own, clock=clock)
    both_clips = same_clip or (own.features and led.features)
    if not (both_clips and clock and led_clock) or PENDING in (clock, led_clock) or rules.value("follow_rate"):
        return field
    rate = clock.per_second / led_clock.per_second
    if 1 not in rate.as_integer_ratio():
        raise RecipeError(
            f"{rules.where}.follows: it has {float(clock.per_second):g} steps a second, and {leader.name} has "
            f"{float(led_clock.per_second):g}. Choose hop_length and sample_rate so that one is a multiple of the other"
        )
    if field.follow_tolerance is None and clock != led_clock:
        # Windows that must lie within the clip leave its last hops without a step.
        uncovered = max(-(clock.extra // clock.hop), -(led_clock.extra // led_clock.hop), 0)
        field = replace(field, follow_tolerance=2 + uncovered)
    return replace(field, follow_rate=float(rate))
