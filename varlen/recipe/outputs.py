"""Which keys a batch will have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from varlen.recipe.options import FrozenMap
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Recipe

# The extras that only some fields can give, and what each needs. A kind lists those that it can.
_NEEDS = {
    "targets": "the field's targets, as in targets: {objective: causal}",
    "shift_labels": "causal targets, as in targets: {objective: causal}",
    "learned": "a text field",
    "token_types": "a pair",
    "offsets": "a text field that is no chat, or an image or picture field",
    "word_ids": "a text field that takes lists of words, and so has no pair, parts or chat",
    "cu_seqlens": "batching.pack",
    "max_seqlen": "batching.pack",
    "seq_idx": "batching.pack",
    "pixel_mask": "an image field, or a picture field without patches",
    "sizes": "an image field, or a picture field without patches",
    "original_sizes": "an image field, or a picture field without patches",
    "grid": "a picture field with patches",
    "decoder_inputs": "a sequence_label that has a decoder_start and is not packed",
}
_PACKED = {"cu_seqlens", "max_seqlen", "seq_idx"}
# A preset's own forms of two extras, by the names under which a recipe can leave them out.
_PUBLIC_NAMES = {"int_mask": "mask", "int32_mask": "mask", "own_token_types": "token_types"}


def resolve_outputs(recipe: Recipe, of_fields: Mapping[str, Rules]) -> Recipe:
    """Give each field its `extras`, and refuse keys that collide."""
    owners, batching = {name: f"the field {name}" for name in recipe.fields}, recipe.batching
    for name, field in recipe.fields.items():
        rules, targets = of_fields[name], field.option("targets")
        # Rows whose documents are not kept apart have the outputs of padded samples.
        extras = _extras(field, batching.pack if batching.isolate else None, rules) if field.traits.sequence else []
        if not batching.isolate and targets and targets.objective == "causal":
            extras = [each for each in extras if each[1] != "int_mask"]  # no token sees the padding behind it
        if field.optional:
            extras.append((f"{name}_present", "present"))
        if field.alternatives and field.alternatives.counted and field.follows is None:
            extras.append((f"{name}_counts", "counts"))
        for key, extra in extras:
            cause = f"the key {key!r}, for its {extra}, collides with {owners.get(key)}"
            rules.need(key not in owners, "outputs", f"{cause}. Rename a field, or give the extra another key here")
            owners[key] = f"the {extra} of {name}"
        rules.only_if("attention" in dict(extras).values(), ["attention"], "unless outputs names a key for attention")
        recipe = recipe._with_field(replace(field, extras=FrozenMap(extras)))
    labels = recipe.fields.get("labels")
    if labels and labels.follows and batching.pack and recipe.fields[labels.follows].has_preset:
        of_fields["labels"].need(
            labels.option("classes") or not labels.traits.sequence,  # tags are never shifted
            "",
            "a transformers language model shifts labels itself, so in a packed row each sample's last token would "
            f"learn to predict the next sample's first. Remove this field, and give {labels.follows} "
            f"targets: {{given: {labels.key}}}. If the labels are tags, list their classes",
        )
    return recipe


def _extras(field: Field, pack: int | str | None, rules: Rules) -> list[tuple[str, str]]:
    """Each output key with the extra that it holds."""
    named, own = field.named_outputs, field.options.own_outputs(field, pack)
    rules.need(field.has_preset or not rules.value("outputs.preset"), "outputs.preset", "allowed: huggingface")
    for extra, key in named.items():
        rules.need(key != "", f"outputs.{extra}", "expected a key's name, or null")
        if key and extra in _NEEDS:
            rules.need(extra in own or (pack and extra in _PACKED), f"outputs.{extra}", f"it needs {_NEEDS[extra]}")
    if not field.has_preset:
        usual = {} if field.follows else {"mask": f"{field.name}_mask", "lengths": f"{field.name}_lengths"}
        # `Batch.astuple` gives them in this order: those that are on by default, and then as the recipe names them.
        defaults = {extra: key for extra, key in (usual | own).items() if key}
        return [(key, extra) for extra, key in (defaults | named).items() if key]
    preset = field.options.huggingface_outputs(field, pack, rules).items()
    kept = [(key, extra) for key, extra in preset if named.get(_PUBLIC_NAMES.get(extra, extra), True)]
    return kept + [(key, extra) for extra, key in named.items() if key and (key, extra) not in kept]
