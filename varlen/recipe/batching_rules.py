"""What `batching` may say, and what packing asks of the fields."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from varlen.errors import nearest
from varlen.recipe.batching import Batching
from varlen.recipe.clock import PENDING
from varlen.recipe.field_rules import sequence_field
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field, Length, Pad, Recipe

_BY_DOCUMENT = ("token_types", "offsets", "word_ids", "segments", "seq_idx", "cu_seqlens", "max_seqlen")


def resolve_batching(recipe: Recipe, rules: Rules, of_fields: Mapping[str, Rules]) -> Recipe:
    """Check `batching`, turn `by` into the names of leading fields, and give every budget as `max_tokens`."""
    batching, by = recipe.batching, _counted_fields(recipe, rules)
    _refuse_idle_keys(batching, by, rules)
    _check_counts(batching, by, rules)
    _check_names(recipe, rules)
    budget = batching.max_pixels or batching.max_tokens  # the planner then counts pixels
    if batching.max_seconds is not None:
        budget = _steps_in(batching.max_seconds, by, rules)
        recipe = recipe._with_field(replace(by[0], timed=True))
    pack, mix = batching.pack, batching.mix
    if pack is not None:
        rules.need(len(by) == 1, "by", "packing takes one field, with its followers")
        fits = pack == "flat" or not budget or budget >= pack
        rules.need(fits, "max_tokens", f"it is less than one packed row. Set it to {pack} or more")
        for field in recipe.fields.values():
            _check_packed(field, by[0].name, batching, of_fields[field.name])
    if batching.concat:
        rules.need(by[0].traits.tokenized, "packing", f"it joins tokens, and {by[0].name} is a {by[0].kind} field")
    if batching.concat and by[0].length.splits:
        recipe = recipe._with_field(_without_split(by[0], batching, of_fields[by[0].name]))
    if batching.static_shapes:
        advice = "it fills each batch up to the budget. Set batching.batch_size or max_tokens"
        rules.need(batching.batch_size or budget, "static_shapes", advice)
        advice = "a number limits the samples of a packed batch. Without pack, set it to true"
        rules.need(batching.static_shapes is True or pack, "static_shapes", advice)
        pack = budget if pack == "flat" else pack  # a flat row of one shape is a single packed row
    if mix:
        mix = replace(mix, unit=mix.unit or ("tokens" if by and mix.by is None else "samples"))
    names, distinct = tuple(field.name for field in by), tuple(dict.fromkeys(_listed(batching.distinct)))
    return replace(
        recipe, batching=replace(batching, by=names, max_tokens=budget, pack=pack, mix=mix, distinct=distinct)
    )


def _listed(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _counted_fields(recipe: Recipe, rules: Rules) -> list[Field]:
    """The leading fields whose lengths count: by default the first, and without pack those with alternatives."""
    fields, names = recipe.fields, _listed(recipe.batching.by)
    rules.need(names or rules.value("by") is None, "by", "expected a field's name, or a list of them")
    sequences = [field for field in fields.values() if field.traits.sequence]
    named = [sequence_field(fields, name, "batching.by") for name in names] or sequences[:1]
    by = [fields[field.follows or field.name] for field in named]
    if not names and recipe.batching.pack is None:
        by += [field for field in sequences if field.alternatives and not field.follows and field not in by]
    advice = "it counts one field's lengths twice. List each field once, without its followers"
    rules.need(len({field.name for field in by}) == len(by), "by", advice)
    return by


def _refuse_idle_keys(batching: Batching, by: list[Field], rules: Rules) -> None:
    has_costs = batching.max_tokens or batching.max_seconds or batching.pack or batching.global_batch
    flat, drawn = batching.pack == "flat", "which draws samples at random and then pads them as little as it can"
    for are_idle, keys, why in (
        (batching.max_pixels, ["max_tokens", "max_seconds", "pack", "quadratic", "buckets"], "beside max_pixels"),
        (batching.max_seconds is not None, ["max_tokens"], "beside max_seconds, which sets it"),
        (not by, ["max_tokens", "max_padding", "buckets", "pack", "quadratic"], "in a recipe with no sequence field"),
        (not has_costs, ["quadratic"], "without max_tokens, pack or global_batch"),
        (batching.global_batch, ["max_padding", "buckets"], f"with global_batch, {drawn}"),
        (batching.buckets is not None, ["max_padding"], "beside buckets"),
        (batching.buckets is None, ["bucket_shares"], "without buckets"),
        (batching.mix, ["bucket_shares"], "beside mix, which decides what an epoch holds"),
        (batching.pack, ["buckets", "max_padding"], "with pack, which fills rows as well as it can"),
        (batching.pack and batching.batch_unit != "rows", ["batch_unit"], "with pack, where batch_size counts rows"),
        (flat, ["batch_size"], "with pack: flat, which max_tokens bounds"),
        (flat and batching.static_shapes, ["quadratic"], "with static_shapes and pack: flat, whose rows are all alike"),
        (not batching.concat and not batching.isolate, ["isolate"], "without packing: concat"),
        (batching.concat, ["group_by", "distinct", "quadratic"], "with packing: concat, whose rows are all alike"),
        (batching.concat and batching.evaluate != "in_order", ["evaluate"], "with packing: concat"),
    ):
        rules.only_if(not are_idle, keys, why)


def _check_counts(batching: Batching, by: list[Field], rules: Rules) -> None:
    """Budgets, shares and buckets must be whole, and count something that the fields have."""
    advice = f"it counts image fields and pictures without patches, and batching.by is {[field.name for field in by]}"
    has_pixels = by and all(field.traits.spatial_axes for field in by)
    rules.need(has_pixels or not batching.max_pixels, "max_pixels", f"{advice}. Name such a field, or use max_tokens")
    advice = "a picture without patches has no tokens. Use max_pixels, or set batching.by to a sequence field"
    rules.need(not (batching.max_tokens and all(field.traits.one_step for field in by)), "max_tokens", advice)
    rules.need(isinstance(batching.pack, int) or not batching.concat, "packing", "it needs a width, as in pack: 2048")
    if size := batching.global_batch:
        advice = "expected either samples or tokens, as in global_batch: {samples: 256}"
        rules.need((size.samples is None) != (size.tokens is None), "global_batch", advice)
        rules.need(by or not size.tokens, "global_batch.tokens", "the recipe has no sequence field. Use samples")
    if mix := batching.mix:
        rules.need(by or mix.unit != "tokens", "mix.unit", "the recipe has no sequence field. Set it to samples")
        has_share = isinstance(mix.shares, str) or any(mix.shares.values())
        rules.need(has_share, "mix.shares", "expected equal, or at least one share above 0")
    if (buckets := batching.buckets) is not None:
        rising = isinstance(buckets, int) or all(low < high for low, high in pairwise(buckets))
        rules.need(buckets and rising, "buckets", "expected a count of at least 1, or rising boundaries")
    if buckets and (shares := batching.bucket_shares) is not None:
        count = buckets if isinstance(buckets, int) else len(buckets) + 1
        last = "" if isinstance(buckets, int) else f", of which the last is for samples longer than {buckets[-1]}"
        rules.need(len(shares) == count, "bucket_shares", f"expected a share for each of {count} buckets{last}")
        rules.need(any(shares), "bucket_shares", "no sample would be drawn. Set at least one share above 0")


def _steps_in(seconds: float, by: list[Field], rules: Rules) -> int:
    clock = by[0].clock if len(by) == 1 else None
    rules.need(clock, "max_seconds", "batching.by must name one audio field that reads clips. Or use max_tokens")
    steps = max(clock.steps_in(seconds), int(seconds * clock.per_second)) if clock and clock != PENDING else 2**62
    rules.need(steps, "max_seconds", "that is less than one step. Raise it")
    return steps


def _check_names(recipe: Recipe, rules: Rules) -> None:
    """The keys that name fields."""
    batching, fields, distinct = recipe.batching, recipe.fields, _listed(recipe.batching.distinct)
    singles = [name for name, field in fields.items() if not (field.traits.sequence or field.alternatives)]
    counted = ["samples", *(name for name, field in fields.items() if field.dtype)]
    for key, name, allowed, what in (
        ("group_by", batching.group_by, singles, "a label or meta field without each"),
        ("mix.by", batching.mix and batching.mix.by, singles, "a label or meta field without each"),
        ("loss_terms", batching.loss_terms, counted, "samples, or a field"),
        *(("distinct", name, list(fields), "a field (add a column as one with kind: meta)") for name in distinct),
    ):
        if name is not None and name not in allowed:
            rules.need(False, key, f"expected {what}; the recipe has {allowed or 'none'}.{nearest(name, allowed)}")
    clash = "group_by gives that field one value in each batch. Remove it from one of the two keys"
    rules.need(batching.group_by not in distinct, "distinct", clash)


def _check_packed(field: Field, packed: str, batching: Batching, rules: Rules) -> None:
    cause = f"batching.pack packs {packed} and its followers, and can hold no other sequence field"
    belongs = not field.traits.sequence or packed in (field.name, field.follows)
    rules.need(belongs, "", f"{cause}. Set follows: {packed} in this field, or remove the field or pack")
    cause = "cannot go with batching.pack, which sets the width and fills rows from the left. Remove one of the two"
    for key in ("side", "to", "mode", "multiple_of") if field.name == packed else ("mode",):
        rules.need(getattr(field.pad, key) == getattr(Pad(), key), f"pad.{key}", cause)
    if field.name == packed and field.alternatives:
        cause = "with each, a sample has several rows, which rows of one width could not keep together"
        rules.need(batching.pack == "flat", "", f"{cause}. Set batching.pack: flat, or remove pack")
    if batching.concat:
        cause = "batching.packing: concat can cut only a follower with a value for each token. Use packing: whole"
        rules.need(not field.follows or (field.traits.sequence and not field.follows_by_rate), "", cause)
        cause = "batching.packing: concat would cut through pictures. Use packing: whole"
        rules.need(not (field.option("chat") and field.option("processor")), "", cause)
    if not batching.isolate:
        joined = "with batching.isolate: false a row is one sequence of many documents, so it cannot have"
        cause = f"{joined} a value for each sample, or an optional one. Remove the field, or isolate"
        rules.need(field.traits.sequence and not field.optional, "", cause)
        cause = f"{joined} values for learned tokens only, as a document's first has none. Remove it, or isolate"
        rules.need(not field.follow_only, "follow_only", cause)
        for extra in _BY_DOCUMENT:
            rules.need(not field.named_outputs.get(extra), "", f"{joined} the output {extra}. Remove it, or isolate")


def _without_split(field: Field, batching: Batching, rules: Rules) -> Field:
    """`concat` takes the place of a split at the row's width."""
    rules.need(
        field.length.max == batching.pack and field.length.overlap <= 1 and not field.length.keep_first,
        "length",
        "batching.packing: concat cuts documents where a row ends, so it cannot also split them with a max, "
        "overlap or keep_first of their own. Remove length, or use packing: whole",
    )
    return replace(field, length=Length(min=field.length.min))
