"""What a field's options may say together, and the defaults that depend on other options."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from varlen.errors import RecipeError
from varlen.recipe import text_rules
from varlen.recipe.options import FrozenMap
from varlen.recipe.parsing import options, refuse
from varlen.recipe.registry import KINDS, POLICIES
from varlen.recipe.rules import Rules, fits
from varlen.recipe.schema import Field, Recipe


def settle(recipe: Recipe, written: dict[str, Any]) -> Recipe:
    """Check every field, and fill in its name, key, dtype and what it takes from its leader."""
    if not recipe.fields:
        raise RecipeError("fields: is empty; name at least one, as in fields: {text: {kind: text}}")
    rules = {name: Rules(f"fields.{name}", written[name]) for name in recipe.fields}
    fields = {name: _alone(name, field, rules[name]) for name, field in recipe.fields.items()}
    for name, field in fields.items():
        if field.follows is not None:
            fields[name] = _follow(field, fields, rules[name])
        if field.ctc:
            _check_ctc(field, fields, rules[name])
    return replace(recipe, fields=FrozenMap(fields))


def sequence_field(fields: Any, name: str, where: str) -> Field:
    """The sequence field that a key refers to."""
    names = [each for each, field in fields.items() if KINDS[field.kind].sequence]
    if name not in names:
        raise refuse(where, name, names or ["a sequence field, of which the recipe has none"])
    return fields[name]


def _alone(name: str, field: Field, rules: Rules) -> Field:
    if field.kind not in KINDS:
        raise refuse(f"{rules.where}.kind", field.kind, KINDS)
    kind = KINDS[field.kind]
    for key in options(Field):
        if key not in kind.accepts and rules.value(key) is not None:
            takers = [other for other, cls in KINDS.items() if key in cls.accepts]
            rules.need(False, key, f"a {field.kind} field has no {key}. It is for: {', '.join(takers)}")
    field = replace(
        field, name=name, key=name if rules.value("key") is None else field.key, dtype=field.dtype or kind.dtype
    )

    if field.dtype and field.pad.value is not None:
        rules.need(fits(field.pad.value, field.dtype), "pad.value", f"it does not fit the dtype {field.dtype}")
    elif field.dtype and kind.sequence:
        message = f"it cannot hold the default pad value {kind.pad}. Choose another dtype, or set pad.value"
        rules.need(fits(kind.pad, field.dtype), "dtype", message)
    if field.classes is not None:
        distinct = field.classes and len(set(field.classes)) == len(field.classes)
        rules.need(distinct, "classes", "expected at least one name, and each name once")
        rules.only_if(False, ["tokenizer", "vocab_size"], "beside classes")
    if field.crop_or_pad is not None:
        rules.need(len(field.crop_or_pad) == 2, "crop_or_pad", "expected two sizes, [height, width]")
    if field.shape is not None:
        steps = " or ".join(str(rank - 1) for rank in kind.ranks)
        rules.need(len(field.shape) + 1 in kind.ranks, "shape", f"one step of {field.kind} has {steps} sizes")
    for key, axis, axes in (("axis", field.axis, 0), ("out_axis", field.out_axis, 1)):
        axes += max(kind.ranks)
        rules.need(-axes <= axis < axes, key, f"allowed for a {field.kind} field: {-axes} to {axes - 1}")
    if field.mfcc:
        rules.need(field.mfcc.n_mfcc <= field.mfcc.n_mels, "mfcc.n_mfcc", "it cannot be more than mfcc.n_mels")
        rules.only_if(False, ["shape"], "beside mfcc, which tells the size of a frame")
    _check_length(field, rules)
    _check_pad(field, rules)
    return text_rules.settle(field, rules)


def _check_length(field: Field, rules: Rules) -> None:
    length, policy = field.length, field.length.chosen
    if policy not in POLICIES:
        raise refuse(f"{rules.where}.length.policy", policy, POLICIES)
    if length.source == "task":
        message = "with source: task (the default) nothing is cut or dropped. Say source: noise or outlier"
        rules.need(policy == "pad", "length.policy", message)
    else:
        message = f"source: {length.source} needs a policy that shortens or rejects. For pad, say source: task"
        rules.need(policy != "pad", "length.policy", message)
        rules.need(length.max, "length.max", f"is missing; the policy {policy} needs it")
    rules.only_if(policy == "crop", ["length.anchor"], f"with the policy {policy}, only with crop")
    keys = ["length.keep_first", "length.keep_last", "length.protect", "length.cut_first"]
    rules.only_if(length.cuts, keys, f"with the policy {policy}, which cuts nothing")
    audible = length.anchor != "energy" or "length.anchor: energy" in KINDS[field.kind].accepts
    rules.need(audible, "length.anchor", "energy is for audio. Allowed here: center, head, tail")
    if length.max:
        rules.need(length.min <= length.max, "length.min", f"it is more than length.max, {length.max}")
        message = f"keep_first and keep_last together are more than length.max, {length.max}"
        key = "length.keep_first" if length.keep_first else "length.keep_last"
        rules.need(length.keep_first + length.keep_last <= length.max, key, message)


def _check_pad(field: Field, rules: Rules) -> None:
    to, most = field.pad.to, field.length.max
    if to != "longest" and field.follows is None:
        rules.need(most, "pad.to", "it needs length.max, which is missing")
        covers = to == "max" or max(to, default=0) >= (most or 0)  # type: ignore[operator]
        rules.need(covers, "pad.to", f"no width covers length.max; add {most} to the list")


def _follow(field: Field, fields: dict[str, Field], rules: Rules) -> Field:
    leader = sequence_field(fields, str(field.follows), f"{rules.where}.follows")
    rules.need(leader.follows is None, "follows", "that field follows too; name one that leads")
    own = ["length", "pad.side", "pad.to", "pad.multiple_of", "bos", "eos", "ctc"]
    own += ["pair", "parts", "chat", "generate", "targets"]
    rules.only_if(False, own, f"in a follower, which takes its steps, side and width from {leader.name}")
    field = replace(field, pad=replace(leader.pad, value=field.pad.value))
    if all("crop_or_pad" in KINDS[each.kind].accepts for each in (field, leader)):
        same = field.crop_or_pad in (None, leader.crop_or_pad)
        rules.need(same, "crop_or_pad", f"a follower takes its plane from {leader.name}. Remove it")
        field = replace(field, crop_or_pad=leader.crop_or_pad)
    return field


def _check_ctc(field: Field, fields: dict[str, Field], rules: Rules) -> None:
    frames = sequence_field(fields, field.ctc.input if field.ctc else "", f"{rules.where}.ctc.input")
    frames = fields.get(frames.follows or "", frames)
    rules.need(frames.name != field.name, "ctc.input", "expected the field of frames, not the labels' own")
    for cut in (frames, field):
        if cut.length.cuts:
            raise RecipeError(
                f"fields.{cut.name}.length: the policy {cut.length.chosen} would cut {cut.name}, and the CTC "
                f"transcript {field.name} would no longer match {frames.name}. "
                "Use source: task, or source: outlier to reject long samples"
            )
