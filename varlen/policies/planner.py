"""A whole column's plan. Only samples that are too long get one of their own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from varlen._util.draws import Draws
from varlen.errors import REASONS, RecipeError, Rejection, SampleError
from varlen.io.source import Steps
from varlen.layout.columns import UNMARKED, Column, Faults, Marks, Plan
from varlen.policies.base import policy_for
from varlen.policies.shortening import Shortener
from varlen.recipe.schema import Field


def count(steps: Steps) -> int:
    return steps.stop - steps.start if isinstance(steps, slice) else len(steps)


class Planner:
    """Plans a leading field, whose strings get the special tokens of `frame`, for packed rows of `row` steps."""

    def __init__(self, field: Field, frame: Marks, row: int | None, train: bool) -> None:
        length = field.length
        self._name = field.name
        self._length = length
        self._targets = field.targets
        self._row = row
        self._specials = -frame.content(0)
        # Shifted inputs are one step shorter than the ids that they are made from.
        self.shift = int(bool(field.targets and field.targets.shift))
        self._limit = length.max + self.shift if length.max else None
        self._policy = policy_for(length, train)
        self._draws = train and self._policy.random
        self._shortener = Shortener(length, self._policy, self._limit or 0, train, field.eos == "if_complete")
        fixed = self._specials + length.keep_first + length.keep_last
        if self._limit and fixed > self._limit + (field.eos == "if_complete"):
            raise RecipeError(
                f"fields.{field.name}.length.max: found {length.max}, but special tokens and kept ends alone "
                f"take {fixed} steps. Raise it"
            )

    def plan(self, column: Column, draws: Draws, positions: Sequence[int], listen: bool = True) -> Plan:
        """`positions` are the samples' places in the list given. Without `listen`, no clip's energy is read."""
        plan = Plan(column.lengths, {}, {})
        if self._length.min:
            self._reject_short(column, plan.faults)
        if self._limit and max(plan.lengths, default=0) > self._limit:
            self._shorten(column, plan, draws, positions, listen)
        if self._targets:
            self._plan_targets(column, plan)
        if self.shift:
            plan.lengths = [max(length - 1, 0) for length in plan.lengths]
        if self._row and max(plan.lengths, default=0) > self._row:
            for at, length in enumerate(plan.lengths):
                if length > self._row:
                    plan.faults.setdefault(at, self._wider_than_row(length))
        return plan

    def plan_lengths(self, raw: np.ndarray, draws: Draws) -> tuple[np.ndarray, np.ndarray, Faults]:
        """Lengths, reasons and one fault of each error, from bare lengths before policy and special tokens.

        Each distinct length is planned once, as a sample of which nothing else is known.
        """
        if raw.max(initial=0) <= 4 * len(raw):  # counting is linear, where sorting is not
            seen = np.bincount(raw) > 0
            distinct, inverse = np.flatnonzero(seen), (np.cumsum(seen, dtype=np.int32) - 1)[raw]
        else:
            distinct, inverse = np.unique(raw, return_inverse=True)
        marks = [Marks(head=self._specials)] * len(distinct)
        plan = self.plan(Column([], (distinct + self._specials).tolist(), marks), draws, [0] * len(distinct))
        lengths, reasons = np.array(plan.lengths, dtype=np.int64), np.zeros(len(distinct), dtype=np.uint8)
        for at, fault in plan.faults.items():
            lengths[at], reasons[at] = 0, REASONS.index(fault.reason)
        errors = [at for at, fault in plan.faults.items() if not isinstance(fault, Rejection)]
        first = np.flatnonzero(np.isin(inverse, errors))[:1].tolist() if errors else []
        return lengths[inverse], reasons[inverse], {at: plan.faults[int(inverse[at])] for at in first}

    def _reject_short(self, column: Column, faults: Faults) -> None:
        least = self._length.min
        for at, length in enumerate(column.lengths):
            content = column.marks[at].content(length) if column.marks else length
            if content < least and at not in column.absent:
                faults[at] = Rejection(f"has {content} steps, fewer than length.min, {least}", "too_short")

    def _shorten(self, column: Column, plan: Plan, draws: Draws, positions: Sequence[int], listen: bool) -> None:
        limit = self._limit or 0
        plan.lengths = lengths = list(plan.lengths)
        for at in [at for at, length in enumerate(lengths) if length > limit]:
            marks = column.marks[at] if column.marks else UNMARKED
            key = partial(draws.key, self._name, positions[at])
            try:
                plan.cuts[at] = steps = self._shortener.steps(lengths[at], marks, key, listen)
                lengths[at] = count(steps)
            except SampleError as fault:
                found = f"has {lengths[at] - self.shift} steps, more than length.max, {self._length.max}"
                plan.faults[at] = type(fault)(f"{found}: {fault.cause}", fault.reason)

    def _plan_targets(self, column: Column, plan: Plan) -> None:
        """Find the kept steps that may be targets, and the samples that have none."""
        if (targets := self._targets) is None:
            return
        # No step predicts a sample's first.
        first = int(targets.objective == "causal")
        if column.marks and any(marks.learned is not None for marks in column.marks):
            plan.learned = [
                _learned(marks, length, plan.cuts.get(at))
                for at, (marks, length) in enumerate(zip(column.marks, column.lengths))
            ]
            idle = [at for at, learned in enumerate(plan.learned) if not learned[first:].any()]
            if self._draws:  # no rejection may depend on a draw: judge those by the whole sample
                idle = [at for at in idle if not _learned(column.marks[at], column.lengths[at], None)[first:].any()]
        else:
            idle = [at for at, length in enumerate(plan.lengths) if length <= first]
        error = {"reject": Rejection, "raise": SampleError}.get(targets.if_none)
        for at in idle if error else ():
            if error and at not in column.absent and at not in plan.faults:
                why = "the cut left no token to learn" if at in plan.cuts else "it has no token to learn"
                plan.faults[at] = error(
                    f"{why}. Give it an answer, raise length.max, set length.cut_first, or change targets.if_none",
                    "no_targets",
                )

    def _wider_than_row(self, length: int) -> SampleError:
        return SampleError(
            f"has {length} steps, and a packed row holds {self._row}. Raise batching.pack, or give the field "
            f"length: {{source: outlier, max: {self._row}}} to reject it, with policy: crop to cut it",
            "too_long",
        )


def _learned(marks: Marks, length: int, steps: Steps | None) -> np.ndarray:
    learned = np.ones(length, dtype=bool) if marks.learned is None else marks.learned
    if steps is None:
        return learned
    kept = np.arange(steps.start, steps.stop) if isinstance(steps, slice) else steps
    if marks.answer is not None and not ((kept >= marks.answer.start) & (kept < marks.answer.stop)).any():
        return learned[kept] & (kept < length - marks.tail)
    return learned[kept]


def reject_unaligned(field: Field, labels: Column, frames: Plan) -> Faults:
    """Reject each sample with too few frames for CTC: one for each label, and a blank between equal ones."""
    subsampling = field.ctc.subsampling if field.ctc else 1
    faults: Faults = {}
    for at, (length, marks) in enumerate(zip(labels.lengths, labels.marks or ())):
        steps, needed = frames.lengths[at] // subsampling, length + marks.repeats
        if steps < needed:
            cause = f"CTC needs {needed} steps for its {length} labels, and the input gives {steps}"
            faults[at] = Rejection(f"{cause}. Check the transcript, or subsample less", "ctc")
    return faults
