"""Augmented fields. No search finds a generator, so the batch's own record of its draws is checked and replayed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from varlen._util.augment import Augment
from varlen.batch import Batch, layout_of
from varlen.errors import VarlenError
from varlen.recipe.schema import Field
from varlen.testing.cutting import AllowedCut
from varlen.testing.explaining import explanations
from varlen.testing.numbers import to_array


class Draw(NamedTuple):
    """What a batch says of one row of a field group: its kept steps, its generator's seed and its plane's corner."""

    steps: np.ndarray
    key: int
    corner: tuple[int, ...] | None


def recorded_draws(batch: Mapping[str, object], leader: Field, augmented: list[Field]) -> list[Draw]:
    if not isinstance(batch, Batch):
        raise VarlenError("with augment, check_batch needs the collator's own Batch, which records the draws")
    keys = [layout_of(batch, field.name).augment_keys for field in augmented]
    if keys[0] is None or any(each != keys[0] for each in keys):
        raise AssertionError(f"field {leader.name!r}: it and its followers were not augmented with equal generators")
    layout = layout_of(batch, leader.name)
    kept = [np.arange(length)[layout.cuts.get(at, slice(None))] for at, length in enumerate(layout.lengths)]
    boxes = layout.boxes if leader.plane.policy == "window" else None
    corners = [(box.source[1].start, box.source[2].start) for box in boxes] if boxes else [None] * len(keys[0])
    return list(map(Draw, kept, keys[0], corners))


def allows(plan: AllowedCut, steps: np.ndarray) -> bool:
    """Whether the policy may have kept these steps."""
    if not plan.choices or len(steps) != plan.total:
        return np.array_equal(plan.sure, steps)
    return any(np.array_equal(kept, steps) for kept in explanations(plan, lambda at, own: steps[at] == own))


def replayed(function: Augment, field: Field, kept: np.ndarray, key: int) -> np.ndarray:
    dtype = "float32" if field.dtype == "bfloat16" else field.dtype
    return to_array(function(kept.astype(str(dtype)), np.random.default_rng(key)))
