"""The recipe keys that stacks, pictures and line images share, those of stacks, and what they may say together."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from varlen.errors import SampleError
from varlen.io.images.stack import Stack
from varlen.io.images.views import in_range, standardized, windowed
from varlen.kinds.classes import IGNORED_ID, ClassOptions
from varlen.layout.planes import nearest_bucket
from varlen.recipe.clock import Clock
from varlen.recipe.field_rules import length_in_steps
from varlen.recipe.keys import Input, Key
from varlen.recipe.options import option
from varlen.recipe.rules import Rules, fits
from varlen.recipe.schema import Field, KindOptions, Recipe

_ANY_DEPTH = 2**31 - 1
_MOST_OBLONG = 4  # the longer side over the shorter, among the buckets of an area
_AXIS_CODES = ("RL", "AP", "SI")


@dataclass(frozen=True)
class Size:
    """Loading turns `area` into `buckets`."""

    max_pixels: int | None = option("Shrink a picture that has more pixels, keeping its proportions.", None, least=1)
    multiple_of: int = option("Make the height and the width multiples of this.", 1, least=1)
    buckets: tuple[tuple[int, ...], ...] | None = option("The sizes [H, W] to scale and crop to.", None, least=1)
    area: int | None = option("Make buckets of up to this many pixels, from 1:4 to 4:1.", None, least=1)

    def resolved(self, rules: Rules) -> Size:
        given = [key for key in ("max_pixels", "buckets", "area") if getattr(self, key) is not None]
        rules.need(len(given) < 2, "size", "set only one of max_pixels, buckets and area")
        if self.buckets is not None:
            pairs = self.buckets and all(len(each) == 2 for each in self.buckets)
            rules.need(pairs, "size.buckets", "expected a list of [height, width], as in [[512, 512], [448, 576]]")
            rules.only_if(False, ["size.multiple_of"], "beside buckets, which give the sizes")
            return self
        unit = self.multiple_of
        has_room = (self.max_pixels or self.area or math.inf) >= unit**2
        rules.need(has_room, "size.multiple_of", f"a square of that side has more pixels than size.{''.join(given)}")
        if self.area is None:
            return self
        rules.need(rules.value("size.multiple_of"), "size.multiple_of", "area needs it, as in multiple_of: 64")
        tall = [(self.area // width // unit * unit, width) for width in range(unit, math.isqrt(self.area) + 1, unit)]
        tall = [(height, width) for height, width in tall if height <= _MOST_OBLONG * width]
        return replace(self, buckets=tuple(sorted({*tall, *(each[::-1] for each in tall)})))

    def of(self, height: int, width: int) -> tuple[int, int]:
        """What a picture of this size is scaled to."""
        if self.buckets:
            rows, columns = nearest_bucket(self.buckets, height, width)
            scale = max(rows / height, columns / width)
            return max(round(height * scale), rows), max(round(width * scale), columns)
        most, unit = self.max_pixels or height * width, self.multiple_of
        scale = min(math.sqrt(most / (height * width)), 1)
        # No side vanishes, and none grows: one that is under `multiple_of` is padded in the batch.
        rows, columns = (int(side * scale + 1e-9) // unit * unit or min(side, unit) for side in (height, width))
        longest = max(most // max(min(rows, columns), unit) // unit * unit, unit) if self.max_pixels else math.inf
        return int(min(rows, longest)), int(min(columns, longest))


@dataclass(frozen=True)
class Plane:
    policy: Literal["crop", "window", "split"] = option("Keep the centre, a random window, or all in tiles.", "crop")
    overlap: int = option("With split, the rows and columns that neighbouring tiles share.", 0)
    multiple_of: int = option("Round the batch's height and width up to a multiple of this.", 1, least=1)


@dataclass(frozen=True)
class Foreground:
    of: str = option("The follower whose values above zero are the foreground.")
    share: float = option("The share of samples whose window is centred on a foreground voxel.", 1.0, most=1)


@dataclass(frozen=True)
class Normalize:
    mean: float | tuple[float, ...] = option(
        "What is subtracted, for all channels or for each.", 0.0, least=-1e30, most=1e30
    )
    std: float | tuple[float, ...] = option("What is then divided by, for all channels or for each.", 1.0, most=1e30)

    def lazily(self, stack: Stack, augments: bool, white: float = 1) -> Stack:
        """The stack normalized as it is read, unless that has to wait because the field `augments`."""
        channels = stack.channels
        for count in {np.size(self.mean), np.size(self.std)} - {1, channels}:
            cause = f"found the shape {stack.shape}, with {channels} channels, and normalize has numbers for {count}"
            raise SampleError(f"{cause}. Give it one for each channel, or one for all", "wrong_shape")
        return stack if augments else stack.map(partial(self.apply, white=white))

    def apply(self, values: np.ndarray, white: float = 1) -> np.ndarray:
        """`values`, whose channels come second, normalized as if they had been divided by `white` first."""
        result = values.astype(np.float64 if values.dtype == np.float64 else np.float32)
        # A whole row of each number, laid out as the values are, spares NumPy a loop over only three channels.
        row = np.empty_like(result[:1, :, :1] if result.ndim == 4 else result[:1])
        for operation, numbers in ((np.subtract, self.mean), (np.divide, self.std)):
            row[...] = np.reshape(numbers, (-1, *[1] * (values.ndim - 2))) * white
            operation(result, row, out=result)
        return result


@dataclass(frozen=True, kw_only=True)
class PixelOptions(KindOptions):
    """What all three kinds share."""

    intensity: tuple[float, ...] | Literal["full_range", "standardize", "stored"] | None = option(
        "Scale [low, high], or black to white, to 0..1; or standardize each channel; or keep the stored numbers.",
        None,
        least=-math.inf,
        most=math.inf,
    )
    channels: int | None = option("The number of channels. With 1, a value without any gets that axis.", None, least=1)
    channels_last: bool | None = option("Arrays and .npy files have their channels last.", None)
    normalize: Normalize | None = option("Subtract a mean and divide by a deviation, after augment.", None)

    def sample_inputs(self, field: Field) -> tuple[Input, ...]:
        return (Input(field.sole_key, paths=True),)

    def check_values(self, field: Field, rules: Rules) -> None:
        is_float = "float" in str(field.dtype)
        message = f"it gives fractions, which {field.dtype} cannot hold. Remove it, or set dtype: float32"
        as_bytes = self.intensity == "full_range" and field.dtype == "uint8"
        rules.need(is_float or as_bytes or self.intensity in (None, "stored"), "intensity", message)
        if isinstance(self.intensity, tuple):
            rising = len(self.intensity) == 2 and -math.inf < self.intensity[0] < self.intensity[1] < math.inf
            rules.need(rising, "intensity", "expected two finite numbers, [low, high], with low under high")
        if normalize := self.normalize:
            rules.need(is_float, "normalize", message)
            rules.need(np.all(normalize.std), "normalize.std", "expected numbers above 0")
            channels = self.channels or max(np.size(normalize.mean), np.size(normalize.std))
            for key, values in vars(normalize).items():
                message = f"expected one number, or one for each of {channels} channels"
                rules.need(np.size(values) in (1, channels), f"normalize.{key}", message)

    def with_intensity(self, stack: Stack, field: Field) -> Stack:
        dtype = np.dtype(np.float64 if field.dtype == "float64" else np.float32)
        if self.intensity == "full_range":
            return in_range(stack, np.dtype(np.uint8) if field.dtype == "uint8" else dtype)
        if isinstance(self.intensity, tuple):
            return windowed(stack, self.intensity[0], self.intensity[1], dtype)
        return standardized(stack, dtype) if self.intensity == "standardize" else stack


@dataclass(frozen=True, kw_only=True)
class PlaneOptions(PixelOptions, ClassOptions):
    """What stacks and pictures share: their heights and widths vary, and a mask may follow them."""

    classes: tuple[str | int, ...] | None = option(  # type: ignore[assignment]
        "A mask's classes in the order of their ids: names, or the numbers that stand for them in the data.", None
    )
    size: Size | None = option("How heights and widths are scaled.", None)
    crop_or_pad: tuple[int, ...] | None = option("The height and width of every sample.", None, least=1)
    plane: Plane = option("How heights and widths are cut and rounded.", Plane())
    foreground: Foreground | None = option("Draw windows around a follower's foreground.", None)

    inherited: ClassVar[tuple[str, ...]] = ("size", "crop_or_pad", "plane")  # what a follower takes from its leader

    @property
    def buckets(self) -> tuple[tuple[int, ...], ...]:
        return (self.size and self.size.buckets) or ()

    @staticmethod
    def is_mask(field: Field) -> bool:
        """Whether its numbers are labels: a palette then gives its indices, and scaling takes the nearest pixel."""
        return bool(getattr(field.options, "classes", None)) or field.dtype in ("bool", "int32", "int64")

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        options = replace(self, size=self.size and self.size.resolved(rules))
        if self.classes:
            options = replace(options, classes=tuple(map(str, self.classes)))
            dtype = field.dtype if rules.value("dtype") else "int64"
            ignorable = field.pad.value is None and "int" in str(dtype) and fits(IGNORED_ID, str(dtype))
            field = replace(field, dtype=dtype, pad=replace(field.pad, value=IGNORED_ID) if ignorable else field.pad)
        rules.only_if(not self.classes, ["intensity", "normalize"], "beside classes, whose ids are not intensities")
        options._check(field, rules)
        return replace(field, options=options)

    def _check(self, field: Field, rules: Rules) -> None:
        self.check_values(field, rules)
        self.check_classes(rules)
        size = self.crop_or_pad
        rules.need(size is None or len(size) == 2, "crop_or_pad", "expected two sizes, [height, width]")
        rules.only_if(not self.buckets, ["crop_or_pad"], "beside buckets, which give the sizes to crop to")
        rules.only_if(size or self.buckets, ["plane.policy"], "without crop_or_pad or buckets, so nothing is cropped")
        rules.only_if(
            not (size or self.buckets), ["plane.multiple_of"], "beside crop_or_pad or buckets, which fix the size"
        )
        rules.only_if(self.plane.policy == "split", ["plane.overlap"], "without plane.policy: split")
        if self.foreground:
            drawn = "window" in (field.length.chosen, self.plane.policy)
            message = "it places a random window, and there is none. Set plane.policy or length.policy to window"
            rules.need(drawn, "foreground", message)
            pinned = ["length.keep_first", "length.keep_last", "length.protect"]
            rules.only_if(False, pinned, "beside foreground, whose window is one stretch of slices")

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        """A follower takes its geometry from its leader."""
        planar = {name: each.options for name, each in recipe.fields.items() if isinstance(each.options, PlaneOptions)}
        if self.foreground:
            masks = [name for name in planar if recipe.fields[name].follows == field.name]
            message = f"expected a mask that follows {field.name}: {', '.join(masks) or 'there is none'}"
            rules.need(self.foreground.of in masks, "foreground.of", message)
        if (leader := planar.get(field.follows or "")) is None:
            rules.only_if(field.follows is None, ["plane.policy"], "in a follower, which draws nothing of its own")
            return self._tiled(field, rules) if self.plane.policy == "split" else field
        same_kind = isinstance(leader, type(self)) or isinstance(self, type(leader))
        rules.need(same_kind, "kind", f"it follows {field.follows}, so give it the kind of that field")
        for key in self.inherited:
            message = f"a follower takes its size, its crop and its axes from {field.follows}. Remove it"
            rules.need(rules.value(key) is None or getattr(self, key) == getattr(leader, key), key, message)
        taken = {key: getattr(leader, key) for key in self.inherited if key not in ("plane", "orient")}
        return replace(field, options=replace(self, **taken))

    def _tiled(self, field: Field, rules: Rules) -> Field:
        """Tiles are pieces, so the field splits. Without `length.max`, each tile has all the slices."""
        rules.need(self.crop_or_pad, "plane.policy", "it needs crop_or_pad, which gives a tile's height and width")
        side, length = min(self.crop_or_pad or ()), field.length
        rules.need(self.plane.overlap < side, "plane.overlap", f"it must be less than a tile's shorter side, {side}")
        rules.need(not field.alternatives, "plane.policy", "tiles cannot go with each. Remove one of the two")
        rules.only_if(False, ["length.keep_first"], "beside tiles")
        message = "tiles cover every slice. Set this key to split, or remove length"
        rules.need(length.splits or rules.value("length.max") is None, "length.policy", message)
        return replace(field, length=replace(length, policy="split", max=length.max or _ANY_DEPTH))

    def own_outputs(self, field: Field, pack: int | str | None) -> dict[str, str | None]:
        outputs: dict[str, str | None] = dict.fromkeys(("pixel_mask", "sizes", "original_sizes", "offsets"))
        if self.buckets and field.follows is None:
            outputs |= {extra: f"{field.name}_{extra}" for extra in ("original_sizes", "offsets")}
        return outputs


@dataclass(frozen=True, kw_only=True)
class StackOptions(PlaneOptions):
    orient: str | None = option("Flip and transpose each scan to these NIfTI axis codes, such as RAS.", None)
    fps: float | None = option("Take this many frames of a video in each second.", None, least=0.001, most=10**4)
    offset: Key | None = option("The sample's key of the second at which its part of a video starts.", None)
    duration: Key | None = option("The sample's key of that part's length, in seconds.", None)

    inherited = (*PlaneOptions.inherited, "orient", "fps", "offset", "duration")

    def sample_inputs(self, field: Field) -> tuple[Input, ...]:
        times = [Input(key, optional=True, positional=False) for key in (self.offset, self.duration) if key is not None]
        if not isinstance(field.key, tuple):
            return (*super().sample_inputs(field), *times)
        return (*(Input(key, remedy="remove it from the list of channels", paths=True) for key in field.key), *times)

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        rules.need(field.key != (), "key", "the list is empty. Name a key for each channel")
        if self.orient is not None:
            once = len(self.orient) == 3 and all(sum(map(self.orient.count, pair)) == 1 for pair in _AXIS_CODES)
            rules.need(once, "orient", "expected three capitals in any order: R or L, A or P, and S or I")
        if self.fps:
            rate, hop = (1000 * each for each in Fraction(self.fps).limit_denominator(1001).as_integer_ratio())
            field = length_in_steps(field, Clock(rate, hop, hop - 1), rules)
        return super().resolve_field(field, rules)
