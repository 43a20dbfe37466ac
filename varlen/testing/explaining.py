"""Where a draw decides which steps are kept: find the draw that explains what the batch holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from varlen.testing.cutting import AllowedCut, Choice

Agrees = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""For places in a sample's row and as many of its steps: could each step be what stands at its place?"""

_MOST_TIES = 64  # runs that agree in every step differ at most in whether EOS is learned


def explanations(plan: AllowedCut, agrees: Agrees) -> Iterator[np.ndarray]:
    """The kept steps that the plan allows and the batch does not rule out; if there are none, the closest."""
    if any(choice.starts is None for choice in plan.choices):
        yield _any_steps(plan, agrees)
        return
    before, starts = 0, []
    for choice in plan.choices:
        starts.append(_agreeing(choice, before + np.searchsorted(plan.sure, choice.free), agrees))
        before += choice.keep
    for chosen in product(*starts):
        yield plan.taking(chosen)


def _agreeing(choice: Choice, places: np.ndarray, agrees: Agrees) -> list[int]:
    """The starts whose run agrees, else the closest one tried. `places` is each step's, if it opened the run.

    Try a start. Where it disagrees, ask that one offset of all the others at once, which leaves few.
    """
    starts, offsets = np.asarray(choice.starts), np.arange(choice.keep)
    tried: dict[int, int] = {}
    agreeing: list[int] = []
    while len(starts) and len(agreeing) < _MOST_TIES:
        start, starts = starts[0], starts[1:]
        misses = np.flatnonzero(~agrees(places[start + offsets] + offsets, choice.free[start + offsets]))
        tried[start] = len(misses)
        if not len(misses):
            agreeing.append(start)
        else:
            offset = misses[len(misses) // 2]
            starts = starts[agrees(places[starts + offset] + offset, choice.free[starts + offset])]
    return agreeing or [min(tried, key=tried.__getitem__)]


def _any_steps(plan: AllowedCut, agrees: Agrees) -> np.ndarray:
    """Rising steps that include the sure ones, by dynamic programming in O(steps × kept)."""
    steps = np.sort(np.concatenate([plan.sure, *(choice.free for choice in plan.choices)]))
    sure, order = np.isin(steps, plan.sure), np.arange(len(steps))
    last_sure = np.maximum.accumulate(np.where(sure, order, -1))
    # A step can come after any step from the last sure one before it onwards.
    earliest = np.concatenate([[-1], last_sure[:-1]])
    latest, trail = np.full(len(steps), -1), []
    for place in range(plan.total):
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
