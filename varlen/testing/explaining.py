"""Where a draw decides which steps are kept: find the draw that explains what the batch holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from varlen.testing.cutting import Plan

Agrees = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""For places in a sample's row and as many of its steps: could each step be what stands at its place?"""

_MOST_PROBES = 64


def explanations(plan: Plan, agrees: Agrees) -> Iterator[np.ndarray]:
    """The kept steps that the plan allows and the batch does not rule out; if there are none, the closest."""
    if any(choice.starts is None for choice in plan.choices):
        yield _any_steps(plan, agrees)
        return
    before, starts = 0, []
    for free, count, allowed in plan.choices:
        places = before + np.searchsorted(plan.sure, free)
        starts.append(_surviving(np.asarray(allowed), free, places, count, agrees))
        before += count
    for chosen in product(*starts):
        yield plan.taking(chosen)


def _surviving(starts: np.ndarray, free: np.ndarray, places: np.ndarray, count: int, agrees: Agrees) -> np.ndarray:
    """Probe all starts at once, at offsets spread over the run. On real data the first probes leave one."""
    for offset in range(0, count, -(-count // _MOST_PROBES)):
        if len(starts) == 1:
            break
        fits = agrees(places[starts + offset] + offset, free[starts + offset])
        starts = starts[fits] if fits.any() else starts
    return starts


def _any_steps(plan: Plan, agrees: Agrees) -> np.ndarray:
    """Rising steps that include the sure ones, by dynamic programming in O(steps × kept)."""
    steps = np.sort(np.concatenate([plan.sure, *(choice.free for choice in plan.choices)]))
    sure, order = np.isin(steps, plan.sure), np.arange(len(steps))
    last_sure = np.maximum.accumulate(np.where(sure, order, -1))
    # A step can come after any step from the last sure one before it onwards.
    earliest = np.concatenate([[-1], last_sure[:-1]])
    latest, trail = np.full(len(steps), -1), []
    for place in range(plan.count):
        linked = (latest >= earliest) & ((latest >= 0) | (place == 0))
        reached = np.where(linked & agrees(np.full(len(steps), place), steps), order, -1)
        trail.append(latest)
        latest = np.concatenate([[-1], np.maximum.accumulate(reached)[:-1]])
    at = reached.max() if trail else -1
    if at < max(last_sure[-1], 0):
        return plan.taking([0, 0])
    path = []
    for previous in reversed(trail):
        path.append(at)
        at = previous[at]
    return steps[path[::-1]]
