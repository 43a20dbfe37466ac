"""One long sample's kept steps: set aside what must survive, and let the policy pick from the rest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

from varlen.errors import Rejection, VarlenError, brief
from varlen.io.source import Steps
from varlen.layout.marks import UNMARKED, Marks, TextMarks, of_sound, of_text, step_numbers
from varlen.policies.base import Cut
from varlen.recipe.registry import Policy
from varlen.recipe.schema import Length

_Stretch = range | np.ndarray


class StepPicker:
    """Picks the steps of one sample that stay, `limit` at most.

    Stretches stay ranges unless steps are protected or picked singly, so the cost follows the
    steps that are kept and not the sample's length.
    """

    def __init__(self, options: Length, policy: Policy, limit: int, train: bool, tail_if_complete: bool) -> None:
        self._options = options
        self._policy = policy
        self._limit = limit
        self._train = train
        self._drops_tail = tail_if_complete and options.cuts
        self._keeps_ends = bool(options.keep_first or options.keep_last)

    def steps(self, length: int, marks: Marks, key: Callable[[], int], read_energy: bool) -> Steps:
        """The kept steps. Raises `Rejection`, or what the policy raises. Energy is read only with `read_energy`."""
        options = self._options
        if marks is UNMARKED and not self._keeps_ends:  # every step is free to go
            picked = self.pick(range(length), self._limit, key, None)
            is_stretch = type(picked) is range and picked.step == 1 and picked
            return slice(picked[0], picked[-1] + 1) if is_stretch else _joined([picked])
        end = length - marks.tail
        if self._drops_tail:
            length = end
        if length <= self._limit:
            return slice(0, length)

        pick = partial(self.pick, key=key, loudness=of_sound(marks).energy if read_energy else None)
        start, stop = marks.head + options.keep_first, end - max(options.keep_last, of_text(marks).keep_last)
        room = self._limit - start - (length - stop)
        if room < len(marks.separator or ()):
            raise Rejection(
                "its special tokens and the steps that are always kept do not fit. Raise length.max", "too_long"
            )
        if marks.separator is not None:
            first, second = range(start, marks.separator.start), range(marks.separator.stop, stop)
            shares = _longer_first(len(first), len(second), room - len(marks.separator))
            middle = [pick(first, shares[0]), marks.separator, pick(second, shares[1])]
        elif marks.protected is not None:
            fixed = start + np.flatnonzero(marks.protected[start:stop])
            if len(fixed) > room:
                raise Rejection(
                    f"{len(fixed)} steps are protected, and only {room} fit. Raise length.max", "too_many_protected"
                )
            picked = pick(start + np.flatnonzero(~marks.protected[start:stop]), room - len(fixed))
            middle = [np.union1d(fixed, picked)]
        else:
            free = _without_cut_first(range(start, stop), of_text(marks), length - self._limit, self._limit)
            middle = [pick(free, room)]
        return _joined([range(start), *middle, range(stop, length)])

    def steps_like(
        self, kept: np.ndarray, longest: TextMarks, length: int, marks: TextMarks, key: Callable[[], int]
    ) -> Steps:
        """The kept steps of an alternative, given those that its sample's `longest` has `kept`.

        The steps that they share are kept alike. Of its own it keeps as many as the longest does, or all.
        """
        model, own = cast(range, longest.alternative), cast(range, marks.alternative)
        before, after = kept[kept < model.start], kept[kept >= model.stop] - (len(model) - len(own))
        shared = length - len(own) - (marks.tail if self._drops_tail else 0)
        if length <= self._limit and len(before) + len(after) == shared:
            return slice(0, length)
        inside = kept[len(before) : len(kept) - len(after)] - model.start
        room = min(len(own), self._limit - len(before) - len(after))
        if len(inside) and inside[-1] - inside[0] >= len(inside):  # not one stretch, so the policy picks again
            return _joined([before, self.pick(own, room, key, None), after])
        start = own.start + min(int(inside[0]) if len(inside) else 0, len(own) - room)
        return _joined([before, range(start, start + room), after])

    def pick(
        self, free: _Stretch, keep: int, key: Callable[[], int], loudness: Callable[[], np.ndarray] | None
    ) -> _Stretch:
        """The `keep` steps, at most, that the policy chooses among those that are `free` to go."""
        if keep >= len(free) or (keep == 0 and self._options.cuts) or self._policy.choose is None:
            return free[:keep]
        energy = (lambda: loudness()[_joined([free])]) if loudness else None
        choice = self._policy.choose(Cut(len(free), keep, self._options.anchor, self._train, key, energy))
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


def without_broken_attachments(steps: Steps, marks: TextMarks) -> Steps:
    """`steps` without what is left of each attachment that has lost some of its own."""
    kept = step_numbers(steps, 0)
    for own, _ in marks.attachments or ():
        first, stop = kept.searchsorted([own.start, own.stop])
        if stop - first < len(own):
            kept = np.delete(kept, slice(first, stop))
    return _joined([kept])


def _without_cut_first(free: range, marks: TextMarks, excess: int, limit: int) -> _Stretch:
    """`free` without `excess` steps, where there are so many, from the start of `marks.cut_first`.

    An answer without its prompt is no longer the task. So the prompt keeps half of the `limit` before alternatives,
    and before an answer that would not fit even without it.
    """
    if not marks.cut_first:
        return free
    gone = range(max(marks.cut_first.start, free.start), min(marks.cut_first.stop, free.stop))
    if marks.exchanges is not None:
        enough = marks.exchanges[marks.exchanges >= gone.start + excess]
        excess = int(enough[0]) - gone.start if len(enough) else len(gone)
    elif (answer := marks.alternative or (marks.answer if excess > len(gone) else None)) and answer.start >= gone.stop:
        excess = min(excess, max(answer.start - limit // 2, 0))
    gone = gone[:excess]
    if not gone:
        return free
    return np.concatenate([np.arange(free.start, gone.start), np.arange(gone.stop, free.stop)])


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
