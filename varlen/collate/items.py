"""From what measuring found to the planner's items."""

from __future__ import annotations

import numpy as np

from varlen.collate.measuring import PLANE_BASE, Measured, extra_keys, has_buckets
from varlen.collate.pipeline import Pipeline
from varlen.collate.terms import LossTerms
from varlen.errors import VarlenError
from varlen.recipe.schema import Recipe
from varlen.sampling.items import Items


def items_of(pipeline: Pipeline, measured: Measured) -> Items:
    """An item for each sample, or where a field splits, for each piece."""
    batching, count = pipeline.recipe.batching, len(measured.reasons)
    samples = None if measured.pieces is None else np.repeat(np.arange(count), measured.pieces)

    def by_item(array: np.ndarray) -> np.ndarray:
        return array if samples is None else array[samples]

    def lengths_of(name: str) -> np.ndarray:
        if measured.piece_lengths is not None and pipeline.group_of[name] is pipeline.splitting:
            return measured.piece_lengths
        return by_item(measured.lengths[name])

    reasons = by_item(measured.reasons)
    ones = np.ones(len(reasons), dtype=np.int32)
    steps, widths, rows = [], [], []
    for name in batching.by:
        steps.append(own := lengths_of(name))
        longest = by_item(measured.longest[name]) if name in measured.rows else own
        widths.append(own if batching.pack is not None else pipeline.widths(name, longest))
        rows.append(by_item(measured.rows[name]) if name in measured.rows else ones)

    extra = {}
    for attribute, name in extra_keys(pipeline.recipe).items():
        if name in measured.extra:
            extra[attribute] = measured.extra[name]
        elif attribute == "terms":
            terms = LossTerms(pipeline.recipe)
            if source := next((field for field in (terms.field, *batching.by) if field in measured.lengths), None):
                extra["terms"] = terms.from_lengths(lengths_of(source))
        elif key := _needed_for(pipeline.recipe, attribute):
            raise VarlenError(
                f"{key} needs more of each sample than its length, which the given lengths do not hold. "
                "Pass the result of varlen.measure with this recipe as lengths"
            )

    planes = {name: extra.pop(f"plane.{name}") for name in pipeline.fields if f"plane.{name}" in extra}
    for name in planes:
        if has_buckets(pipeline.recipe.fields[name]):  # a bucket is a group, as the values of `group_by` are
            extra["labels"] = extra.get("labels", 0) * np.uint64(PLANE_BASE**2 + 1) + planes[name].astype(np.uint64)
    if not planes.keys().isdisjoint(batching.by) and batching.pack is None:
        without = np.full(len(reasons), PLANE_BASE + 1)
        extra["planes"] = np.array([np.divmod(planes.get(name, without), PLANE_BASE) for name in batching.by])

    def stacked(arrays: list[np.ndarray]) -> np.ndarray:
        return np.stack(arrays or [ones], dtype=np.int32)

    several_rows = stacked(rows) if any(each is not ones for each in rows) else None
    spare = next((pictures.spare() for name in batching.by if (pictures := pipeline.fields[name].pictures)), None)
    return Items(stacked(steps), stacked(widths), reasons, several_rows, samples, spare=spare, **extra)  # type: ignore[arg-type]


def _needed_for(recipe: Recipe, attribute: str) -> str | None:
    """The recipe's key that cannot do without this attribute of `extra_keys`, if there is one."""
    if (name := attribute.removeprefix("plane.")) == attribute:
        return {"squares": None, "labels": "batching.group_by"}.get(attribute, "batching.distinct")
    if has_buckets(recipe.fields[name]):
        return f"fields.{name}.size"
    return "batching.max_pixels" if recipe.batching.max_pixels else None
