"""The digests that varlen 0.1 wrote into states, caches and measured lengths. They must never change."""

from __future__ import annotations

from varlen.collate.pipeline import Pipeline
from varlen.loading.digests.hashing import chosen_keys, of_json
from varlen.loading.digests.objects import behavior_of
from varlen.recipe.schema import Recipe


def of_fields(recipe: Recipe) -> str:
    return of_json({name: chosen_keys(field, ("pad", "outputs")) for name, field in recipe.fields.items()})


def of_batches(recipe: Recipe, train: bool) -> str:
    fields = {name: chosen_keys(field) for name, field in recipe.fields.items()}
    return of_json([fields, chosen_keys(recipe.batching), recipe.seed, train])


def of_lengths(pipeline: Pipeline) -> str:
    recipe = pipeline.recipe
    fields = {name: field for name, field in recipe.to_dict()["fields"].items() if field}
    for name, tokenizer in pipeline.tokenizers.items():
        fields[name]["tokenizer"] = behavior_of(tokenizer)
    for name, transform in pipeline.transforms.items():
        fields[name]["transform"] = getattr(transform, "__qualname__", type(transform).__qualname__)
    return of_json([list(fields), fields, recipe.on_error, recipe.batching.pack, pipeline.train])
