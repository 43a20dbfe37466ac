"""Single pictures: padded or in buckets, as a sequence of patches, or as one of columns, such as a line of text."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from varlen.errors import RecipeError, SampleError
from varlen.features.processors import load_processor
from varlen.io.images.geometry import NO_TURN
from varlen.io.images.photos import open_photo
from varlen.io.images.stack import Stack
from varlen.io.images.views import scaled
from varlen.io.images.volumes import Opener
from varlen.io.source import Source, Steps
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.kinds.image.options import Normalize, PixelOptions, PlaneOptions
from varlen.kinds.image.stacks import Pixels, Planar, Value
from varlen.recipe.clock import PENDING
from varlen.recipe.options import derived, option
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Recipe

_BILINEAR = 2  # Pillow's number for it
_SIGLIP_PATCHES = 256  # the processor's own default, which its users override when they call it
_OF_SEQUENCES = ["length", "pad.side", "pad.to", "pad.multiple_of", "pad.mode", "attention", "follow_rate"]
_Function = Callable[[np.ndarray], np.ndarray]


@dataclass(eq=False)
class _Sequence(Source):
    """A picture as a sequence of this `shape`, which `arrange` makes of its pixels."""

    picture: Stack
    shape: tuple[int, ...]
    arrange: _Function
    grid: tuple[int, int] = (0, 0)  # the number of rows and columns of patches
    scaled_from: tuple[int, ...] | None = None

    @property
    def held(self) -> tuple[list[np.ndarray], ...]:
        return self.picture.held

    def take(self, steps: Steps) -> np.ndarray:
        return self.arrange(self.picture.read()[0])[steps]


@dataclass(frozen=True, kw_only=True)
class LineOptions(PixelOptions):
    height: int | None = option("Scale each picture to this height, keeping its proportions.", None, least=1)

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        rules.need(self.channels in (None, 1, 3), "channels", "expected 1 for grey or 3 for colour")
        replace(self, channels=self.channels or 1).check_values(field, rules)
        return field if rules.value("out_axis") is not None else replace(field, out_axis=-1)


@register_kind("line_image")
class LineImage(Pixels):
    """A picture's columns are its steps, each `[channels, height]`. By default they come last: `[B, C, H, W]`.

    >>> import varlen
    >>> varlen.build_collator({"fields": {"x": {"kind": "line_image", "height": 8}}})([np.ones((16, 60))])["x"].shape
    torch.Size([1, 1, 8, 30])
    """

    Options = LineOptions
    options: LineOptions
    ranks = (3,)
    common_keys = Kind.common_keys - {"axis", "shape"}

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self.step = (self.options.channels or 1, self.options.height or 0)
        self._opener = Opener(self.root, bool(self.options.channels_last))

    def _column_value(self, value: object) -> Any:
        picture = open_photo(value, self._opener, self.step[0], fractions=True)
        (height, width), wanted = picture.shape[-2:], self.options.height
        if wanted and wanted != height:
            picture = scaled(picture, (wanted, max(round(width * wanted / height), min(width, 1))))
        picture = self.options.with_intensity(picture, self.field)
        if "float" not in str(self.field.dtype):
            picture = picture.map(np.rint)
        columns = self._transformed(_columns(picture))
        if self.options.normalize is None or len(columns.shape) != 3:
            return columns
        if self._transform:
            picture = Stack.of(np.moveaxis(columns, 0, -1)[None])
        return _columns(self.options.normalize.lazily(picture, bool(self.augment)))


def _columns(picture: Stack) -> _Sequence:
    return _Sequence(picture, (picture.shape[-1], *picture.shape[1:-1]), lambda pixels: np.moveaxis(pixels, -1, 0))


@dataclass(frozen=True, kw_only=True)
class PictureOptions(PlaneOptions):
    patches: int | None = option("Cut the picture into a sequence of square patches of this side.", None, least=1)
    processor: str | None = option("The Hugging Face name or folder of a SigLIP 2 NaFlex model.", None)

    most_patches: int | None = derived(None)  # the leader's length.max
    enlarges: bool = derived(False)  # a small picture is scaled up to that many, as the processor does
    is_sequence: bool = derived(False)  # it has patches, or will have those of a processor that is not loaded yet
    mask_key: str = derived("pixel_mask")
    shaped_by_processor = True
    inherited = (*PlaneOptions.inherited, "patches", "processor", "most_patches", "enlarges", "is_sequence")

    def bind_processor(self, field: Field, given: object, rules: Rules) -> Field:
        """The field with the patches, the limit and the normalization of a NaFlex processor."""
        where = f"{rules.where}.processor"
        if given is None and self.processor:
            given = load_processor(self.processor, where, "AutoImageProcessor")
        found = getattr(given, "image_processor", given)
        if field.follows or not hasattr(found, "image_mean"):
            message = "length.max counts patches. Set this key, or pass a SigLIP 2 processor as processor="
            rules.need(self.patches or field.follows or not (field.length.max or self.processor), "patches", message)
            return field
        keys = vars(type(found)) | vars(found)
        if "max_num_patches" not in keys or not keys["do_resize"] or int(keys["resample"]) != _BILINEAR:
            raise RecipeError(
                f"{where}: a picture field follows only SigLIP 2's NaFlex processor, with bilinear resizing, and got "
                f"a {type(found).__name__}. Leave the processor out, and set size and normalize as the model needs them"
            )
        scale = 255 * keys["rescale_factor"] if keys["do_rescale"] else 255
        moments = (keys["image_mean"], keys["image_std"]) if keys["do_normalize"] else (0, 1)
        normalize = Normalize(*(tuple((np.broadcast_to(each, 3) / scale).tolist()) for each in moments))
        own, most = self.normalize or normalize, field.length.max or keys["max_num_patches"]
        for key, agrees, theirs in (
            ("patches", self.patches in (None, keys["patch_size"]), keys["patch_size"]),
            ("length.max", keys["max_num_patches"] in (most, _SIGLIP_PATCHES), keys["max_num_patches"]),
            ("normalize", np.allclose(own.mean, normalize.mean) and np.allclose(own.std, normalize.std), moments),
            ("intensity", self.intensity in (None, "full_range"), "full_range"),
            ("channels", self.channels in (None, 3), 3),
        ):
            rules.need(agrees, key, f"the processor has {theirs}. Remove this key, or make the two agree")
        options = replace(self, patches=keys["patch_size"], normalize=normalize, enlarges=True)
        pad = replace(field.pad, to="max") if field.has_preset and rules.value("pad") is None else field.pad
        return replace(field, options=options, length=replace(field.length, max=most), pad=pad)

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        is_sequence = bool(self.patches or self.processor or (field.has_preset and field.length.max))
        options = replace(self, most_patches=field.length.max, is_sequence=is_sequence)
        if not self.is_mask(field):
            scales = "float" in str(field.dtype) or field.dtype == "uint8"
            intensity = self.intensity or ("full_range" if scales else None)
            options = replace(options, intensity=intensity, channels=self.channels or 3)
        if is_sequence:
            geometry = ["size", "crop_or_pad", "plane", "foreground"]
            rules.only_if(False, geometry, "beside patches, for which a picture is scaled to fit length.max")
            cuts = [f"length.{key}" for key in vars(field.length) if key not in ("max", "min", "source")]
            rules.only_if(False, cuts, "in a picture, which is scaled to fit length.max and never cut")
            if self.patches is None and field.follows is None:
                length = replace(field.length, max=field.length.max or _SIGLIP_PATCHES)
                field = replace(field, clock=PENDING, length=length)
        elif field.follows is None:
            rules.only_if(False, _OF_SEQUENCES, "in a picture without patches, which is no sequence")
            field = replace(field, length=replace(field.length, max=1), pad=replace(field.pad, to="max"))
        return PlaneOptions.resolve_field(options, replace(field, options=options), rules)

    def resolve_in_recipe(self, field: Field, recipe: Recipe, rules: Rules) -> Field:
        pictures = [each for each in recipe.fields.values() if isinstance(each.options, PictureOptions)]
        names = [each.name for each in pictures]
        message = "a picture can follow only another picture. Remove follows"
        rules.need(field.follows is None or field.follows in names, "follows", message)
        field = super().resolve_in_recipe(field, recipe, rules)
        if self.is_sequence or field.follows:
            return field
        for other in recipe.fields.values():
            if other.follows == field.name and other.name not in names:
                raise RecipeError(
                    f"fields.{other.name}.follows: {field.name} is a picture without patches, which only another "
                    "picture can follow. Set kind: picture, or remove follows"
                )
        message = "batching.pack joins sequences, and a picture is one only as patches. Set it, as in patches: 16"
        rules.need(recipe.batching.pack is None, "patches", message)
        is_alone = sum(each.follows is None for each in pictures) == 1
        return field if is_alone else replace(field, options=replace(self, mask_key=f"{field.name}_pixel_mask"))

    def own_outputs(self, field: Field, pack: int | str | None) -> dict[str, str | None]:
        leads = field.follows is None
        if self.is_sequence:
            return {"grid": f"{field.name}_grid" if leads else None}
        outputs = super().own_outputs(field, pack) | {"mask": None, "lengths": None}
        if leads and not self.buckets:
            outputs |= {"pixel_mask": self.mask_key, "sizes": f"{field.name}_sizes"}
        return outputs

    def huggingface_outputs(self, field: Field, pack: int | str | None, rules: Rules) -> dict[str, str]:
        if field.follows or not self.is_sequence:
            return {} if field.follows or self.buckets or self.crop_or_pad else {"pixel_mask": "pixel_mask"}
        rules.need(pack is None, "outputs", "SigLIP 2 takes no packed rows. Remove this key, or batching.pack")
        rules.need(field.pad.side == "right", "pad.side", "SigLIP 2 takes its padding on the right. Remove it")
        return {"pixel_attention_mask": "int32_mask", "spatial_shapes": "grid"}


@register_kind("picture")
class Picture(Planar):
    """A picture is a stack of one slice, whose axis the user never sees: not in the batch, a transform or `augment`.

    >>> import varlen
    >>> batch = varlen.build_collator({"fields": {"x": {"kind": "picture"}}})([np.ones((5, 9)), np.ones((8, 6))])
    >>> batch["x"].shape, batch["x_sizes"].tolist()
    (torch.Size([2, 3, 8, 9]), [[5, 9], [8, 6]])
    """

    Options = PictureOptions
    options: PictureOptions
    one_step = True
    samples_per_read = 16
    stream_buffer = 512
    common_keys = Kind.common_keys - {"axis", "out_axis", "shape"}

    @classmethod
    def for_options(cls, options: PictureOptions) -> type[Kind]:
        return Patches if options.is_sequence and cls is Picture else cls

    def augmented(self, value: np.ndarray | Source, augment: _Function) -> np.ndarray:
        return super().augmented(value, lambda stack: augment(stack[0])[None])

    def _opened(self, value: Any) -> Value:
        picture = open_photo(value, self._opener, None if self._is_mask else self.options.channels)
        if not picture.shape[-1]:
            raise SampleError(f"found the shape {picture.shape[1:]}; expected a picture with pixels", "wrong_shape")
        return picture.but(from_file=NO_TURN)  # predictions go back to the picture as a viewer shows it

    def _transformed(self, value: Any) -> np.ndarray:
        return super()._transformed(value.read()[0])[None]


class Patches(Picture):
    """A picture as `[patches, P * P * C]`, row by row, with each patch's pixels row by row and their channels last."""

    ranks = (2,)
    spatial_axes = 0
    one_step = False

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._side = self.options.patches or 1
        self.step = (self._side**2 * (self.options.channels or 1),)

    def augmented(self, value: Any, augment: _Function) -> np.ndarray:
        return value.arrange(super().augmented(value.picture, augment)[0])

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = _patch_grid(height, width, self._side, self.options.most_patches, self.options.enlarges)
        return rows * self._side, columns * self._side

    def _finished(self, value: Value) -> _Sequence:
        picture, side = super()._finished(value), self._side
        rows, columns = picture.shape[-2] // side, picture.shape[-1] // side
        shape = (rows * columns, side * side * picture.channels)

        def cut(pixels: np.ndarray) -> np.ndarray:
            last = np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 else pixels
            return last.reshape(rows, side, columns, -1).swapaxes(1, 2).reshape(shape)

        return _Sequence(picture, shape, cut, (rows, columns), picture.scaled_from)


def _patch_grid(height: int, width: int, patch: int, most: int | None, enlarge: bool) -> tuple[int, int]:
    """The rows and columns of patches that cover a picture, scaled down to `most` patches or, to `enlarge` it, up.

    The bounds of the search are those of SigLIP 2's processor, on which its result depends.
    """

    def grid(scale: float) -> tuple[int, int]:
        return math.ceil(height * scale / patch), math.ceil(width * scale / patch)

    if most is None or (not enlarge and math.prod(grid(1)) <= most):
        return grid(1)
    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(grid(middle)) <= most else (low, middle)
    return grid(low)
