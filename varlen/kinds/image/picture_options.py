"""The recipe keys of line images and pictures, and those that SigLIP 2's processor decides."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from varlen.errors import RecipeError
from varlen.features.processors import load_processor
from varlen.kinds.image.options import Normalize, PixelOptions, PlaneOptions
from varlen.recipe.clock import PENDING
from varlen.recipe.options import derived, option
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Recipe

_BILINEAR = 2  # Pillow's number for it
_SIGLIP_PATCHES = 256  # the processor's own default, which its users override when they call it
_OF_SEQUENCES = ["length", "pad.side", "pad.to", "pad.multiple_of", "pad.mode", "attention", "follow_rate"]


@dataclass(frozen=True, kw_only=True)
class LineOptions(PixelOptions):
    height: int | None = option("Scale each picture to this height, keeping its proportions.", None, least=1)

    def resolve_field(self, field: Field, rules: Rules) -> Field:
        rules.need(self.channels in (None, 1, 3), "channels", "expected 1 for grey or 3 for colour")
        replace(self, channels=self.channels or 1).check_values(field, rules)
        return field if rules.value("out_axis") is not None else replace(field, out_axis=-1)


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
