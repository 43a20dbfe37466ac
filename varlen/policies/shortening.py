"""One long sample's kept steps: set aside what must survive, and let the policy pick from the rest."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from varlen.errors import Rejection, VarlenError, brief
from varlen.io.source import Steps
from varlen.layout.columns import Marks
from varlen.policies.base import Choice, Cut, Policy
from varlen.recipe.schema import Length

_Stretch = range | np.ndarray


class Shortener:
    """Brings samples down to `limit` steps.

    Stretches stay ranges unless steps are protected or picked singly, so the cost follows the
    steps that are kept and not the sample's length.
    """

    def __init__(self, options: Length, policy: Policy, limit: int, train: bool, eos_if_complete: bool) -> None:
        self._options = options
        self._policy = policy
        self._limit = limit
        self._train = train
        self._drops_tail = eos_if_complete and options.cuts

    def steps(self, length: int, marks: Marks, key: Callable[[], int], listen: bool) -> Steps:
        """The kept steps. Raises `Rejection`, or what the policy raises. Energy is read only with `listen`."""
        options = self._options
        if self._drops_tail:
            length = end = length - marks.tail
        else:
            end = length - marks.tail
        if length <= self._limit:
            return slice(0, length)

        def pick(free: _Stretch, keep: int) -> _Stretch:
            if keep >= len(free) or (keep == 0 and options.cuts):
                return free[:keep]
            loudness = marks.energy if listen else None
            energy = (lambda: loudness()[_as_steps(free)]) if loudness else None
            choice = self._policy.choose(Cut(len(free), keep, options.anchor, self._train, key, energy))
            return self._chosen(free, keep, choice)

        start, stop = marks.head + options.keep_first, end - options.keep_last
        room = self._limit - start - (length - stop)
        if room < len(marks.seam or ()):
            raise Rejection("its special tokens and kept ends alone do not fit. Raise length.max", "too_long")
        if marks.seam is not None:
            first, second = range(start, marks.seam.start), range(marks.seam.stop, stop)
            shares = _longer_first(len(first), len(second), room - len(marks.seam))
            middle = [pick(first, shares[0]), marks.seam, pick(second, shares[1])]
        elif marks.protected is not None:
            fixed = start + np.flatnonzero(marks.protected[start:stop])
            if len(fixed) > room:
                raise Rejection(f"{len(fixed)} steps are protected, and only {room} fit", "too_many_protected")
            picked = pick(start + np.flatnonzero(~marks.protected[start:stop]), room - len(fixed))
            middle = [np.union1d(fixed, picked)]
        else:
            middle = [pick(_without_spare(range(start, stop), marks.spare, length - self._limit), room)]
        return _joined([range(start), *middle, range(stop, length)])

    def _chosen(self, free: _Stretch, keep: int, choice: Choice) -> _Stretch:
        if choice is None:
            raise Rejection(f"the policy {self._policy.name} rejects it", "too_long")
        if isinstance(choice, slice):
            picked, valid = free[choice], (choice.step or 1) > 0
        else:
            at = np.asarray(choice)
            valid = at.ndim == 1 and (at.dtype.kind in "iu" or at.size == 0)
            if valid:
                at = at.astype(np.int64)
                valid = bool((np.diff(at, prepend=-1, append=len(free)) > 0).all())
            picked = free[:0] if not valid else free.start + at if isinstance(free, range) else free[at]
        if not valid or len(picked) > keep:
            raise VarlenError(
                f"the policy {self._policy.name} returned {brief(choice)}; expected a slice or rising indices "
                f"that pick at most {keep} of {len(free)} steps, or None"
            )
        return picked


def _longer_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many steps two texts keep when the longer loses one at a time. The longer gets an odd one."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _without_spare(free: range, spare: range | None, excess: int) -> _Stretch:
    """`free` without up to `excess` steps from the start of `spare`."""
    gone = range(max(spare.start, free.start), min(spare.stop, free.stop))[:excess] if spare else None
    if not gone:
        return free
    return np.concatenate([np.arange(free.start, gone.start), np.arange(gone.stop, free.stop)])


def _as_steps(stretch: _Stretch) -> Steps:
    if isinstance(stretch, np.ndarray):
        return stretch
    return slice(stretch.start, stretch.stop) if stretch.step == 1 else np.array(stretch, dtype=np.int64)


def _joined(stretches: list[_Stretch]) -> Steps:
    """Stretches in rising order as steps: a slice if they touch."""
    stretches = [stretch for stretch in stretches if len(stretch)]
    if not stretches:
        return slice(0, 0)
    first, last = int(stretches[0][0]), int(stretches[-1][-1])
    if last - first + 1 == sum(map(len, stretches)):
        return slice(first, last + 1)
    return np.concatenate(
        [np.arange(each.start, each.stop, each.step) if isinstance(each, range) else each for each in stretches]
    )
