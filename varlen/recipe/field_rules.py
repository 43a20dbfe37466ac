"""What a field's options may say together, and the defaults that depend on other options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from varlen.errors import RecipeError
from varlen.recipe.clock import PENDING, Clock, Seconds
from varlen.recipe.keys import Each
from varlen.recipe.parsing import refuse
from varlen.recipe.registry import POLICIES
from varlen.recipe.rules import Rules, fits
from varlen.recipe.schema import Field, Recipe

_MOST_STEPS = 2**31 - 1


def resolve_fields(recipe: Recipe, of_fields: Mapping[str, Rules], processors: Mapping[str, object] | None) -> Recipe:
    """Check every field, and fill in its name, key, dtype and what it takes from its leader.

    `processors` are those given by field. While it is None, no processor is loaded either.
    """
    if not recipe.fields:
        raise RecipeError("fields: is empty; name at least one, as in fields: {text: {kind: text}}")
    for name, rules in of_fields.items():
        recipe = recipe._with_field(_alone(name, recipe.fields[name], rules, processors))
    for name, rules in of_fields.items():
        field = _with_leader(recipe.fields[name], recipe.fields, rules)
        keys = ["follow_only", "follow_rate", "follow_tolerance"]
        rules.only_if(field.follows, keys, "in a field that follows no other")
        field = field.options.resolve_in_recipe(field, recipe, rules)
        if field.follows and field.follows_by_rate:
            _check_rate(field, recipe.fields[field.follows], recipe.batching.pack, rules)
        recipe = recipe._with_field(field)
    splitting = [name for name, field in recipe.fields.items() if field.length.splits]
    for name in splitting[1:]:
        cause = f"one field of a recipe may split, and {splitting[0]} does"
        of_fields[name].need(False, "length.policy", f"{cause}. Set follows: {splitting[0]}, or policy: crop")
    return recipe


def sequence_field(fields: Mapping[str, Field], name: str, where: str) -> Field:
    """The sequence field that a key refers to."""
    names = [each for each, field in fields.items() if field.traits.sequence]
    if name not in names:
        raise refuse(where, name, names or ["a sequence field, of which the recipe has none"])
    return fields[name]


def length_in_steps(field: Field, clock: Clock, rules: Rules) -> Field:
    """The field with its clock, and with each length that was written in seconds as a count of steps."""
    length = field.length
    timed = {key: value.seconds for key, value in vars(length).items() if isinstance(value, Seconds)}
    steps = dict.fromkeys(timed, 0)
    for key, seconds in timed.items() if clock != PENDING else ():
        # A limit admits a clip of just that duration. The other keys measure a stretch within a clip.
        steps[key] = clock.steps_in(seconds) if key in ("min", "max") else round(seconds * clock.per_second)
        least = 1 if key == "max" else 0
        cause = f"that is {steps[key]:,} steps; allowed: {least} to {_MOST_STEPS:,}"
        rules.need(least <= steps[key] <= _MOST_STEPS, f"length.{key}", cause)
    if clock == PENDING and ("max" in timed or length.max is None):
        steps["max"] = _MOST_STEPS
    return replace(field, clock=clock, timed=bool(timed), length=replace(length, **steps))  # type: ignore[arg-type]


def _alone(name: str, field: Field, rules: Rules, processors: Mapping[str, object] | None) -> Field:
    kind = field.traits
    key = name if rules.value("key") is None else field.key
    field = replace(field, name=name, key=key, dtype=field.dtype or kind.dtype)  # type: ignore[arg-type]
    if field.length.chosen not in POLICIES:
        raise refuse(f"{rules.where}.length.policy", field.length.chosen, POLICIES)
    listed = any(isinstance(each.key, tuple) for each in field.inputs)
    rules.need(not listed, "key", f"a {field.kind} field takes one key. For a row for each, write {{each: [...]}}")
    if processors is not None:
        field = field.options.bind_processor(field, processors.get(name), rules)
    field = field.options.resolve_field(field, rules)
    for key, value in vars(field.length).items():
        cause = "seconds need an audio field that reads clips, or a video with fps. Give a number of steps"
        rules.need(not isinstance(value, Seconds), f"length.{key}", cause)
    if field.dtype and field.pad.value is not None:
        rules.need(fits(field.pad.value, field.dtype), "pad.value", f"it does not fit the dtype {field.dtype}")
    elif field.dtype and kind.sequence:
        message = f"it cannot hold the default pad value {kind.pad}. Choose another dtype, or set pad.value"
        rules.need(fits(kind.pad, field.dtype), "dtype", message)
    rules.warn_if(field.finite and "float" not in str(field.dtype), "finite", f"in {field.dtype}, which has no NaN")
    if field.shape is not None:
        steps = " or ".join(str(rank - 1) for rank in kind.ranks)
        rules.need(len(field.shape) + 1 in kind.ranks, "shape", f"one step of {field.kind} has {steps} sizes")
    for key, axis, axes in (("axis", field.axis, 0), ("out_axis", field.out_axis, 1)):
        axes += max(kind.ranks)
        rules.need(-axes <= axis < axes, key, f"allowed for a {field.kind} field: {-axes} to {axes - 1}")
    _check_length(field, rules)
    _check_pad(field, rules)
    _check_alternatives(field, rules)
    return _with_context_overlap(field, rules)


def _check_length(field: Field, rules: Rules) -> None:
    length, policy = field.length, field.length.chosen
    if length.source == "task":
        message = "with source: task (the default) nothing is cut or dropped. Set length.source: noise or outlier"
        rules.need(policy == "pad" or length.splits, "length.policy", message)
    else:
        message = f"source: {length.source} needs a policy that shortens or rejects. For pad, set source: task"
        rules.need(policy != "pad", "length.policy", message)
    rules.need(length.max or policy == "pad", "length.max", f"is missing; the policy {policy} needs it")
    rules.only_if(POLICIES[policy].anchored, ["length.anchor"], f"with the policy {policy}, only with crop")
    rules.only_if(length.splits, ["length.overlap"], f"with the policy {policy}, only with split")
    keys = ["length.keep_first", "length.keep_last", "length.protect", "length.cut_first"]
    rules.only_if(length.cuts, keys, f"with the policy {policy}, which cuts nothing")
    rules.only_if(not length.splits, keys[1:], "with the policy split, which keeps every step")
    audible = length.anchor != "energy" or field.traits.audible
    rules.need(audible, "length.anchor", "energy is for audio. Allowed here: center, head, tail")
    if length.max:
        rules.need(length.min <= length.max, "length.min", f"it is more than length.max, {length.max}")
        message = f"keep_first and keep_last together are more than length.max, {length.max}"
        key = "length.keep_first" if length.keep_first else "length.keep_last"
        rules.need(length.keep_first + length.keep_last <= length.max, key, message)


def _check_alternatives(field: Field, rules: Rules) -> None:
    found = [each.key for each in field.inputs if isinstance(each.key, Each)]
    if not found:
        return
    first, forms, counts = found[0], set(map(_rows, found)), {each.sample for each in found} - {None}
    rules.need(len(forms) == 1, "", "its keys with each give different numbers of rows. Write them in one form")
    rules.need(len(counts) < 2, "", "its keys with each differ in sample. Write it once")
    rules.need(first.each != (), "", "each has an empty list. Name the keys of the alternatives")
    rules.need(first.counted or not counts, "", "sample draws from a key that holds a list. Remove it")
    rules.need(not field.length.splits, "", "each cannot go with the policy split. Choose one that cuts or rejects")
    rules.need(
        field.length.protect is None, "", "each cannot go with length.protect, which marks one value. Remove one"
    )


def _check_pad(field: Field, rules: Rules) -> None:
    to, most = field.pad.to, field.length.max
    has_value = rules.value("pad.value") is not None
    rules.warn_if(field.pad.mode == "repeat" and has_value, "pad.value", "beside pad.mode: repeat")
    if to != "longest" and field.follows is None:
        rules.need(most, "pad.to", "it needs length.max, which is missing")
        covers = to == "max" or max(to, default=0) >= (most or 0)  # type: ignore[operator]
        rules.need(covers, "pad.to", f"no width covers length.max; add {most} to the list")
        rules.warn_if(to == "max" and field.pad.multiple_of > 1, "pad.multiple_of", "beside pad.to: max")


def _with_leader(field: Field, fields: Mapping[str, Field], rules: Rules) -> Field:
    """A follower, with what it takes from its leader. A label with `each` follows the field whose rows it is for."""
    if field.alternatives and not (field.traits.sequence or field.follows):
        names = [
            name for name, each in fields.items() if each.traits.sequence and each.alternatives and not each.follows
        ]
        rules.need(names, "key", "each gives a value for each row of a sequence field with each, and there is none")
        rules.need(len(names) == 1, "follows", f"is missing. Name the field whose rows it is for: {', '.join(names)}")
        field = replace(field, follows=names[0])
    if field.follows is None:
        return field
    leader = sequence_field(fields, field.follows, f"{rules.where}.follows")
    rules.need(leader.follows is None, "follows", "that field follows too. Name the one that leads")
    own = ["length", "pad.side", "pad.to", "pad.multiple_of"]
    rules.only_if(False, own, f"in a follower, which takes its steps, side and width from {leader.name}")
    ours, theirs = field.alternatives, leader.alternatives
    # A list that the sample holds is checked against the leader's rows when it is read.
    agrees = _rows(ours) == _rows(theirs) or (ours and theirs and ours.counted)
    message = f"it gives {_rows(ours)}, and {leader.name}, which it follows, gives {_rows(theirs)}"
    rules.need(agrees, "key", f"{message}. Write {{each: ...}} in the same form in both")
    message = f"a follower gives the alternatives that {leader.name} draws. Remove sample"
    rules.need(field.sampled in (None, leader.sampled), "key", message)
    if field.follow_only:
        objective = getattr(leader.option("targets"), "objective", None)
        rules.need(leader.traits.tokenized, "follow_only", f"{leader.name} has no tokens to learn. Remove it")
        rules.need(objective != "masked", "follow_only", "masked targets are drawn anew in each epoch. Remove it")
    # Labels stay padded, so that a loss counts each once.
    inherits_mode = not field.traits.holds_labels and rules.value("pad") is None
    mode = leader.pad.mode if inherits_mode else field.pad.mode
    return replace(field, pad=replace(leader.pad, value=field.pad.value, mode=mode))


def _check_rate(field: Field, leader: Field, pack: object, rules: Rules) -> None:
    """Refuse a `follow_rate` at which the follower could not stay under its leader."""
    rate, length = field.ratio, leader.length
    whole = rate > 0 and 1 in rate.as_integer_ratio() and abs(rate - field.follow_rate) < 0.005 * rate
    rules.need(whole, "follow_rate", "expected a whole number, or one over a whole number, such as 256 or 0.25")
    cause = f"{leader.name} has tokens, and a follower has one value for each token or word. Remove it"
    rules.need(not leader.traits.tokenized, "follow_rate" if rate != 1 else "follow_tolerance", cause)
    if (span := rate.denominator) == 1:
        return
    shared = f"{span} steps of {leader.name} share one of this field"
    cause = f"{shared}, so the two would drift apart when they repeat. Set pad.mode: constant here"
    rules.need(field.pad.mode == "constant", "follow_rate", cause)
    cause = f"{shared}, so a sample must start at the left edge of its row. Pad on the right, and do not pack"
    rules.need(pack is None and leader.pad.side == "right", "follow_rate", cause)
    if length.splits and leader.clock != PENDING:
        cause = (
            f"{shared}, so pieces must start at multiples of {span}. Make its length.max less its overlap, "
            f"now {(length.max or 0) - length.overlap}, a multiple of {span}, and keep_first too"
        )
        even = ((length.max or 0) - length.overlap) % span == length.keep_first % span == 0
        rules.need(even, "follow_rate", cause)


def _rows(alternatives: Each | None) -> str:
    if alternatives is None:
        return "one row"
    return f"{len(alternatives.each)} rows" if isinstance(alternatives.each, tuple) else "a list of rows"


def _with_context_overlap(field: Field, rules: Rules) -> Field:
    """No token predicts a piece's first. So unless a BOS opens every piece, it repeats the last of the one before."""
    targets, length = field.option("targets"), field.length
    opened = length.keep_first or rules.value("bos") not in (None, False) or rules.value("pair")
    is_free = rules.value("length.overlap") is None and (length.max or 0) > 2
    if length.splits and targets and targets.objective == "causal" and is_free and not opened:
        return replace(field, length=replace(length, overlap=1))
    return field
