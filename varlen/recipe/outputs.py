"""Which keys a batch will have."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from varlen.errors import RecipeError
from varlen.recipe.options import FrozenMap
from varlen.recipe.registry import KINDS
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Recipe


def settle(recipe: Recipe, written: dict[str, Any]) -> Recipe:
    """Give each field its `extras`, and refuse keys that collide."""
    owners = {name: f"the field {name}" for name in recipe.fields}
    fields = {}
    for name, field in recipe.fields.items():
        rules = Rules(f"fields.{name}", written[name])
        choose = _huggingface if field.outputs == "huggingface" else _named
        extras = choose(field, recipe.batching.pack, rules) if KINDS[field.kind].sequence else []
        if field.optional:
            extras.append((f"{name}_present", "present"))
        for key, extra in extras:
            if key in owners:
                raise RecipeError(
                    f"{rules.where}.outputs: the key {key!r}, for its {extra}, collides with {owners[key]}. "
                    "Rename a field, or give the extra another key under outputs"
                )
            owners[key] = f"the {extra} of {name}"
        given = {extra for _, extra in extras}
        rules.only_if("attention" in given, ["attention"], "unless outputs names a key for attention")
        keys = ["decoder_start", "decoder_pad"]
        rules.only_if("decoder_inputs" in given, keys, "unless outputs names a key for decoder_inputs")
        fields[name] = replace(field, extras=FrozenMap(extras))
    return replace(recipe, fields=FrozenMap(fields))


def _named(field: Field, pack: int | str | None, rules: Rules) -> list[tuple[str, str]]:
    keys: dict[str, Any] = {}
    if field.follows is None:
        keys.update(mask=f"{field.name}_mask", lengths=f"{field.name}_lengths")
    if field.targets:
        keys["targets"] = "labels"
    keys.update(field.outputs or {})  # type: ignore[arg-type]
    if field.generate:
        keys.pop("targets", None)
    accepts = KINDS[field.kind].accepts
    needs = {
        "targets": (field.targets, "the field's targets, as in targets: {objective: causal}"),
        "token_types": (field.pair, "a pair"),
        "cu_seqlens": (pack == "flat", "batching.pack: flat"),
        "max_seqlen": (pack == "flat", "batching.pack: flat"),
        "pixel_mask": ("crop_or_pad" in accepts, "an image field"),
        "decoder_inputs": (
            field.decoder_start is not None and pack is None,
            "a sequence_label that has a decoder_start and is not packed",
        ),
    }
    for extra, key in keys.items():
        rules.need(key != "", f"outputs.{extra}", "expected a key's name, or null")
        if key and extra in needs:
            rules.need(needs[extra][0], f"outputs.{extra}", f"it needs {needs[extra][1]}")
    return [(key, extra) for extra, key in keys.items() if key]


def _huggingface(field: Field, pack: int | str | None, rules: Rules) -> list[tuple[str, str]]:
    accepts = KINDS[field.kind].accepts
    rules.need("tokenizer" in accepts, "outputs", "it is for text and sequence_label fields; name the keys")
    rules.need(field.out_axis in (1, -1), "out_axis", "transformers models take [batch, time]")
    if "targets" not in accepts or field.follows is not None:
        return []
    extras = []
    if field.targets:
        message = "transformers models shift the labels themselves, and would learn two steps ahead. Remove it"
        rules.need(not field.targets.shift, "targets.shift", message)
        extras.append(("labels", "targets"))
    if pack is None:
        extras.insert(0, ("attention_mask", "int_mask"))
        if field.pair:
            extras.append(("token_type_ids", "own_token_types"))
        if field.pad.side == "left" and not field.generate:
            extras.append(("position_ids", "positions"))
        return extras
    causal = not field.pair and not (field.targets and field.targets.objective == "masked")
    rules.need(causal, "outputs", "it keeps packed samples apart in causal models only. Name the attention output")
    extras += [("position_ids", "positions"), ("use_cache", "use_cache")]
    if pack == "flat":
        extras += [(f"cu_seq_lens_{side}", "cu_seqlens") for side in "qk"]
        extras += [(f"max_length_{side}", "max_seqlen") for side in "qk"]
    return extras
