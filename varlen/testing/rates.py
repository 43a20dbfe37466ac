"""A follower at another rate than its leader's is checked as a field of its own, whose steps its leader's decide."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from varlen.errors import SampleError
from varlen.recipe.schema import Field
from varlen.testing.cutting import AllowedCut
from varlen.testing.grid import Grid
from varlen.testing.numbers import filled


def fitted(field: Field, steps: np.ndarray, leader_steps: int, pad: float) -> np.ndarray:
    """The follower's steps, cut or padded to as many as its leader asks for."""
    wanted = math.ceil(leader_steps * field.ratio)
    tolerance = (2 if field.follow_tolerance is None else field.follow_tolerance) * field.ratio.numerator
    if abs(len(steps) - wanted) > tolerance or (wanted and not len(steps)):
        raise SampleError(f"it has {len(steps)} values, and {field.follows!r} asks for {wanted}")
    if len(steps) >= wanted:
        return steps[:wanted]
    return np.concatenate([steps, filled((wanted - len(steps), *steps.shape[1:]), pad, field)])


def steps_under(field: Field, kept: np.ndarray) -> np.ndarray:
    """The follower's steps under its leader's `kept` ones."""
    times, span = field.ratio.as_integer_ratio()
    return np.array([step // span * times + more for step in kept[::span] for more in range(times)], np.int64)


def grid_under(field: Field, grid: Grid) -> Grid:
    slots = [(row, math.ceil(start * field.ratio), math.ceil(size * field.ratio)) for row, start, size in grid.slots]
    return replace(grid, width=math.ceil(grid.width * field.ratio), slots=slots)


def snapped(plan: AllowedCut, leader: Field, followers: list[Field]) -> AllowedCut:
    """Under a slower follower, a kept run starts where one of that follower's steps does."""
    stride = math.lcm(*(field.ratio.denominator for field in followers))
    if stride == 1 or not plan.cut or leader.length.keep_last or leader.length.protect is not None:
        return plan
    if plan.choices and not len(plan.sure):
        [choice] = plan.choices
        starts = None if choice.starts is None else np.unique(choice.starts // stride * stride)
        return plan._replace(choices=[choice._replace(starts=starts)])
    is_run = len(plan.sure) and not plan.choices and plan.sure[-1] - plan.sure[0] < len(plan.sure)
    return plan._replace(sure=plan.sure - plan.sure[0] % stride) if is_run else plan
