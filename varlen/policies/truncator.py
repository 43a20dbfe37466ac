"""A whole column's truncation. Only the values that are too long cost any work."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from varlen._util.draws import RowKeys
from varlen.errors import RecipeError, Rejection, SampleError
from varlen.io.source import Steps
from varlen.layout.columns import Column
from varlen.layout.marks import Marks, TextMarks, count_steps, of_sound, of_text, step_numbers
from varlen.layout.truncation import Split, Tiling, Truncation
from varlen.policies.base import policy_for
from varlen.policies.picking import StepPicker, without_broken_attachments
from varlen.recipe.schema import Field
from varlen.recipe.text import Targets


class Truncator:
    """Decides which steps of a leading field are kept, and which samples are rejected.

    Args:
        special_tokens: those that the field's strings get.
        tail_if_complete: only a sample that keeps its end keeps its closing special tokens.
        row: the width of a packed row.
        stride: a kept stretch starts at a multiple of it, where a slower follower has one step for so many.
        loss_mask: find the learned steps even if no output of the field asks for them.

    Attributes:
        shift: 1 where inputs are shifted, and so one step shorter than the ids that they are made from.
        draws: whether the kept steps are chosen at random.
    """

    def __init__(
        self,
        field: Field,
        special_tokens: Marks,
        tail_if_complete: bool,
        targets: Targets | None,
        row: int | None,
        train: bool,
        stride: int = 1,
        loss_mask: bool = False,
    ) -> None:
        length = field.length
        self.shift = int(bool(targets and targets.shift))
        self._length = length
        self._targets = targets
        self._gives_loss_mask = loss_mask or targets is not None or "learned" in field.extras.values()
        self._row = row
        self._stride = 1 if length.keep_last or length.protect is not None else stride
        self._limit = length.max + self.shift if length.max else 0
        self._tail_if_complete = tail_if_complete
        policy = policy_for(length, train)
        self.draws = train and policy.random
        self.picker = StepPicker(length, policy, self._limit, train, tail_if_complete)
        fixed = -special_tokens.content(0) + length.keep_first + length.keep_last
        if self._limit and fixed > self._limit + int(tail_if_complete):
            raise RecipeError(
                f"fields.{field.name}.length.max: found {length.max}, but special tokens and kept ends alone "
                f"take {fixed} steps. Raise it"
            )
        room = self._limit - fixed + (special_tokens.tail if tail_if_complete else 0)
        if length.splits and room <= length.overlap:
            raise RecipeError(
                f"fields.{field.name}.length.overlap: found {length.overlap}, but a piece has room for {room} steps "
                "beside special tokens and keep_first, so all pieces would start at one step. "
                "Lower it, or raise length.max"
            )

    def truncate(self, column: Column, keys: RowKeys, read_energy: bool = True) -> Truncation:
        """Without `read_energy`, a crop at the loudest stretch gets its length right, and reads no clip."""
        truncation = Truncation(column.lengths, {}, {})
        if self._length.min:
            self._reject_short(column, truncation)
        if self._limit and max(truncation.lengths, default=0) > self._limit:
            truncation.lengths = list(truncation.lengths)
            if self._length.splits:
                self._split(column, truncation)
            else:
                self._truncate(column, truncation, keys, read_energy)
        if self._gives_loss_mask:
            self._find_targets(column, truncation)
        if self.shift:
            truncation.lengths = [max(length - 1, 0) for length in truncation.lengths]
        if self._row and max(truncation.lengths, default=0) > self._row:
            self._refuse_wider_than_row(truncation, self._row)
        return truncation

    def truncate_pieces(self, column: Column, truncation: Truncation, numbers: Sequence[int]) -> Truncation:
        """One piece of each value. `column` and `truncation` have a sample once for each of its pieces."""
        if not truncation.splits:
            return truncation
        corners: dict[int, tuple[int, ...]] = {}
        pieces = Truncation(list(truncation.lengths), {}, {}, None, truncation.splits, corners)
        for at, own in truncation.splits.items():
            pieces.cuts[at] = own.steps(numbers[at])
            pieces.lengths[at] = count_steps(pieces.cuts[at]) - self.shift
            if isinstance(own, Tiling):
                corners[at] = own.corner(numbers[at])[1:]
            elif numbers[at] and own.front + own.overlap > self.shift:
                pieces.repeated[at] = own.front + own.overlap - self.shift
        splits = (own for own in truncation.splits.values() if isinstance(own, Split))
        has_repeats = any(own.front or own.overlap or own.back for own in splits)
        if self._gives_loss_mask and (truncation.learned or has_repeats):  # or else every step is learned
            pieces.learned = list(truncation.learned or [_EMPTY] * len(numbers))
            for at, length in enumerate(column.lengths):
                if isinstance(how := truncation.splits.get(at), Split):
                    steps, given = step_numbers(pieces.cuts[at], length), column.text_marks_at(at).learned
                    is_new = how.is_new(numbers[at], steps)
                    pieces.learned[at] = is_new if given is None else is_new & given[steps]
                elif not truncation.learned:
                    pieces.learned[at] = np.ones(length, dtype=bool)
        return pieces

    def _reject_short(self, column: Column, truncation: Truncation) -> None:
        least = self._length.min
        for at, length in enumerate(column.lengths):
            content = column.marks[at].content(length) if column.marks else length
            if column.marks and (shortest := of_sound(column.marks[at]).shortest) is not None:
                content = shortest  # no rejection may depend on a draw
            if content < least and at not in column.absent:
                truncation.faults[at] = Rejection(f"has {content} steps, fewer than length.min, {least}", "too_short")

    def _too_long(self, length: int, fault: SampleError) -> SampleError:
        found = f"has {length - self.shift} steps, more than length.max, {self._length.max}"
        return type(fault)(f"{found}: {fault.cause}", fault.reason)

    def _split(self, column: Column, truncation: Truncation) -> None:
        """Until its pieces are asked for, a sample that splits has the length of its longest."""
        truncation.splits, overlap, tail_once = {}, self._length.overlap, self._tail_if_complete
        for at in [at for at, length in enumerate(column.lengths) if length > self._limit]:
            length, marks, truncation.lengths[at] = column.lengths[at], column.marks_at(at), self._limit
            # A pair's first text opens every piece.
            front = marks.head + self._length.keep_first if marks.separator is None else marks.separator.stop
            room = self._limit - front - (0 if tail_once else marks.tail)
            if room > overlap:
                truncation.splits[at] = Split(length, front, marks.tail, room, overlap, tail_once)
                continue
            what = "special tokens and keep_first" if marks.separator is None else "first text and special tokens"
            remedy = f"length.overlap, {overlap}, must be less. Lower it, or raise" if room > 0 else "Raise"
            cause = f"its {what} take {self._limit - room} steps of every piece, which leaves room for {max(room, 0)}"
            truncation.faults[at] = self._too_long(length, SampleError(f"{cause}. {remedy} length.max", "too_long"))

    def _truncate(self, column: Column, truncation: Truncation, keys: RowKeys, read_energy: bool) -> None:
        lengths, cuts = column.lengths, truncation.cuts
        longest = _longest_alternatives(column)
        for at in [at for at, length in enumerate(lengths) if length > self._limit and longest.get(at, at) == at]:
            try:
                cuts[at] = self.picker.steps(lengths[at], column.marks_at(at), partial(keys.one, at), read_energy)
            except SampleError as fault:
                truncation.faults[at] = self._too_long(lengths[at], fault)
        for at, model in longest.items():
            if at != model and model in cuts:
                kept = step_numbers(cuts[model], lengths[model])
                marks, key = column.text_marks_at(at), partial(keys.one, at)
                steps = self.picker.steps_like(kept, column.text_marks_at(model), lengths[at], marks, key)
                if count_steps(steps) < lengths[at]:
                    cuts[at] = steps
        for at, steps in cuts.items():
            if column.marks and column.text_marks_at(at).attachments:
                cuts[at] = steps = without_broken_attachments(steps, column.text_marks_at(at))
            if self._stride > 1 and isinstance(steps, slice):
                cuts[at] = slice(steps.start - steps.start % self._stride, steps.stop - steps.start % self._stride)
            truncation.lengths[at] = count_steps(steps)

    def _find_targets(self, column: Column, truncation: Truncation) -> None:
        """Find the kept steps that may be targets, and the samples that have none. A split sample counts whole."""
        targets = self._targets or Targets(if_none="keep")
        first = int(targets.objective == "causal")  # no step predicts a sample's first
        texts, lengths = list(map(of_text, column.marks or ())), column.lengths
        if any(marks.learned is not None for marks in texts):
            truncation.learned = list(map(_loss_mask, texts, lengths, map(truncation.cuts.get, range(len(texts)))))
        if targets.if_none == "keep" or (not truncation.learned and min(truncation.lengths, default=0) > first):
            return
        for at, length in enumerate(truncation.lengths):
            if truncation.learned is None:
                has_target = length > first or at in (truncation.splits or ())
            else:  # no rejection may depend on a draw, so then the whole sample is judged
                has_target = _any(truncation.learned[at][first:]) or (
                    self.draws and _any(_loss_mask(texts[at], lengths[at], None)[first:])
                )
            if not (has_target or at in column.absent or at in truncation.faults):
                cause = "it has no token to learn. Give it an answer"
                if at in truncation.cuts:
                    cause = "the cut left no token to learn. Raise length.max, cut elsewhere with length.anchor"
                    cause += _cut_first_advice(column.text_marks_at(at))
                error = Rejection if targets.if_none == "reject" else SampleError
                truncation.faults[at] = error(f"{cause}, or set targets.if_none: keep", "no_targets")

    def _refuse_wider_than_row(self, truncation: Truncation, row: int) -> None:
        for at, length in enumerate(truncation.lengths):
            if length > row and at not in truncation.faults:
                truncation.faults[at] = SampleError(
                    f"has {length} steps, and a packed row holds {row}. Raise batching.pack. To keep such samples in "
                    f"pieces, set length: {{policy: split, max: {row}}}. To drop them, set length: {{source: outlier, "
                    f"max: {row}}}, and to truncate them, add policy: crop",
                    "too_long",
                )


_EMPTY = np.zeros(0, dtype=bool)


def _any(flags: np.ndarray) -> bool:
    """`flags.any()`, which stops at the first true one and has no detour through Python."""
    return len(flags) > 0 and bool(flags[flags.argmax()])


def _cut_first_advice(marks: TextMarks) -> str:
    """Name `length.cut_first` only where it is not set yet, and would make room."""
    if marks.answer is None or marks.cut_first is not None:
        return ""
    if marks.exchanges is None:
        return " or length.cut_first"
    return " or length.cut_first: turns" if len(marks.exchanges) > 1 else ""


def _longest_alternatives(column: Column) -> dict[int, int]:
    """For each alternative that shares steps with others, the place of its sample's longest."""
    longest: dict[int, int] = {}
    for start, stop in pairwise(accumulate(column.counts or (), initial=0)):
        places = range(start, stop)
        owns = [column.text_marks_at(at).alternative for at in places]
        # A chat template may write the shared messages differently before each answer, and then nothing is shared.
        shared = {None if own is None else (own.start, column.lengths[at] - own.stop) for at, own in zip(places, owns)}
        if len(shared) == 1 and None not in shared:
            longest.update(dict.fromkeys(places, max(places, key=column.lengths.__getitem__)))
    return longest


def _loss_mask(marks: TextMarks, length: int, steps: Steps | None) -> np.ndarray:
    learned = np.ones(length, dtype=bool) if marks.learned is None else marks.learned
    if steps is None:
        return learned
    kept = step_numbers(steps, length)
    if marks.answer is not None and not ((kept >= marks.answer.start) & (kept < marks.answer.stop)).any():
        return learned[kept] & (kept < length - marks.tail)
    return learned[kept]
