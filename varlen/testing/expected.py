"""Whether a sample belongs in the batch, and what it brings there."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from varlen.errors import Rejection, SampleError
from varlen.recipe.registry import POLICIES
from varlen.recipe.schema import Field
from varlen.testing.contract import IGNORED, MISSING, Alternative, Contract, is_sequence
from varlen.testing.cutting import AllowedCut, own_places, plan, shifts
from varlen.testing.numbers import flaw, to_array
from varlen.testing.rates import fitted, snapped
from varlen.testing.reading import read_label, read_sequence
from varlen.testing.rows import around_alternative, pieces, plan_like
from varlen.testing.spans import answer_tokens, span_tags
from varlen.testing.tokens import Reading


@dataclass
class ExpectedRow:
    """One sample's steps in a leading field, which its followers share."""

    field: Field
    reading: Reading
    plan: AllowedCut
    special_ids: frozenset[int]
    learnable: np.ndarray | None = None  # in a piece: the steps that it may learn
    augmented: np.ndarray | None = None  # the ids, special tokens included, once the kept ones are augmented

    @property
    def size(self) -> int:
        """How many steps of a row it takes."""
        return max(self.plan.total - shifts(self.field), 0)

    def framed(self, own: ArrayLike, head: ArrayLike, separator: ArrayLike, tail: ArrayLike) -> np.ndarray:
        """`own` at the sample's own steps, and the other three at its special tokens."""
        frame, count = self.reading.frame, len(self.reading.steps)
        whole = np.zeros(count + self.reading.specials, np.int64)
        separator_at = len(frame.head) + (self.reading.separator_at or 0)
        whole[: len(frame.head)] = head
        whole[separator_at : separator_at + len(frame.separator)] = separator
        whole[len(whole) - len(frame.tail) :] = tail
        with np.errstate(invalid="ignore"):  # a step that no integer holds has been judged already
            whole[own_places(self.reading)] = own
        return whole

    def ids(self) -> np.ndarray:
        return self.framed(self.reading.steps, *self.reading.frame[:3]) if self.augmented is None else self.augmented

    def labels(self) -> np.ndarray:
        """What each step's target is, if it is one."""
        labels = self.reading.labels
        return self.ids() if labels is None else self.framed(labels, *self.reading.frame[:3])

    def learned(self, kept: np.ndarray) -> np.ndarray:
        """For every step, whether it can be a target, given that the steps `kept` are in the batch."""
        if self.learnable is not None:
            whole = replace(self, learnable=None).learned(np.arange(len(self.ids())))
            return whole & np.isin(np.arange(len(whole)), self.learnable)
        reading = self.reading
        own = True if reading.learned is None else reading.learned
        if self.field.targets and self.field.targets.objective == "masked":
            return self.framed(own, 0, 0, 0).astype(bool) & ~np.isin(self.ids(), list(self.special_ids))
        answered = reading.answer is None or self.framed(reading.answer, 0, 0, 0)[kept].any()
        return self.framed(own, 0, 1, answered).astype(bool)

    def by_token(self, extra: str) -> np.ndarray:
        """For every step, its `offsets` or its `word_ids`."""
        own, shape, elsewhere = (self.reading.offsets, (2,), 0) if extra == "offsets" else (self.reading.words, (), -1)
        whole = np.full((len(self.reading.steps) + self.reading.specials, *shape), elsewhere)
        if own is not None:
            whole[own_places(self.reading)] = own
        return whole

    def causal_targets(self, kept: np.ndarray) -> np.ndarray:
        targets = np.where(self.learned(kept), self.labels(), IGNORED)[kept]
        targets[:1] = IGNORED
        return targets[1:] if shifts(self.field) else targets

    def loss_mask(self, kept: np.ndarray) -> np.ndarray:
        """The output `learned`, unless tokens are masked at random."""
        return self.causal_targets(kept) != IGNORED if self.field.targets else self.learned(kept)[kept]


@dataclass
class ExpectedSample:
    """What the recipe should make of one sample. `values` has no entry for an absent field."""

    position: int
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    tracks: dict[str, ExpectedRow] = dataclasses.field(default_factory=dict)
    rows: dict[str, list[ExpectedSample]] = dataclasses.field(default_factory=dict)  # by leader: each alternative
    waveforms: dict[str, np.ndarray | None] = dataclasses.field(default_factory=dict)  # under a field's features
    rejected: str | None = None  # why the recipe drops it
    invalid: str | None = None  # why it is a SampleError
    doubtful: bool = False  # it has a bad value that a cut may remove unseen

    @contextmanager
    def noting_faults(self, field: Field) -> Iterator[None]:
        try:
            yield
        except Rejection as error:
            self.rejected = self.rejected or f"field {field.name!r}: {error.cause}"
        except SampleError as error:
            self.invalid = self.invalid or f"field {field.name!r}: {error.cause}"


def expect_sample(contract: Contract, sample: object, position: int) -> ExpectedSample:
    expectation = ExpectedSample(position)
    if sample is None:
        expectation.rejected = "it is None"
        return expectation
    for field in sorted(contract.fields, key=lambda field: field.follows is not None):
        with expectation.noting_faults(field):
            if field.alternatives:
                if field.follows is None:
                    _alternatives(contract, field, sample, expectation)
            elif not is_sequence(field):
                _single(contract, field, sample, expectation)
            elif field.follows is None:
                _lead(contract, field, sample, expectation)
            elif field.follows in expectation.tracks:
                _follow(contract, field, sample, expectation)
    for field in contract.leaders:
        if field.name in expectation.values and not field.alternatives:
            with expectation.noting_faults(field):
                _check_ctc(contract, field, expectation)
                _check_row(contract, expectation.tracks[field.name])
    return expectation


def in_pieces(expectation: ExpectedSample, field: Field) -> list[ExpectedSample]:
    """The sample once for each piece of `field`."""
    track = expectation.tracks[field.name]
    tracks = [replace(track, plan=AllowedCut(steps, []), learnable=new) for steps, new in pieces(field, track.reading)]
    return [replace(expectation, tracks={**expectation.tracks, field.name: each}) for each in tracks]


def _alternatives(contract: Contract, field: Field, sample: object, expectation: ExpectedSample) -> None:
    """Treat each alternative as a sample of its own, the longest first."""
    group = [field, *contract.followers(field)]
    counts = [len(contract.alternatives(sample, each.alternatives)) for each in group if each.alternatives]
    if not (counts[0] or field.optional) or set(counts[1:]) - {0, counts[0]}:
        raise SampleError(f"it and its followers have {counts} alternatives")
    views = [Alternative(sample, number) for number in range(counts[0])]
    absent = field.optional and contract.lacks(sample, field)
    readings = [] if absent else [read_sequence(contract, field, view) for view in views]
    sizes = [len(reading.steps) for reading in readings] or [0] * len(views)
    share_steps = len(set(map(around_alternative, readings))) == 1
    expectation.rows[field.name] = rows = [ExpectedSample(expectation.position) for _ in views]
    longest = None
    for at in sorted(range(len(views)), key=lambda at: -sizes[at]):
        with expectation.noting_faults(field):  # one may be invalid where another is rejected
            _lead(contract, field, views[at], rows[at], longest if share_steps else None)
            longest = longest or rows[at].tracks[field.name]
            for follower in group[1:]:
                _follow(contract, follower, views[at], rows[at])
            if not absent:
                _check_row(contract, rows[at].tracks[field.name])
        expectation.doubtful |= rows[at].doubtful
        expectation.values.update(
            (name, value) for name, value in rows[at].values.items() if len(value) or name not in expectation.values
        )


def _spanned(contract: Contract, field: Field, sample: object) -> tuple[object, str]:
    """A field's spans, and the text that they are in."""
    return contract.need(sample, field.key), contract.need(sample, field.options.text)


def _single(contract: Contract, field: Field, sample: object, expectation: ExpectedSample) -> None:
    if field.optional and contract.lacks(sample, field):
        return
    if field.dtype is None:
        value = contract.find(sample, field.key)
        expectation.values[field.name] = contract.need(sample, field.key) if value is MISSING else value
        return
    if field.follows is not None:
        if field.follows in expectation.values:
            reading = expectation.tracks[field.follows].reading
            expectation.values[field.name] = own_places(reading)[
                answer_tokens(*_spanned(contract, field, sample), reading)
            ]
        elif not contract.lacks(sample, field):
            expectation.values[field.name] = np.zeros(0, int)
        return
    label = read_label(contract, field, sample)
    if getattr(field.options, "multi", False) and field.classes:
        label = np.isin(np.arange(len(field.classes)), label)
    expectation.values[field.name] = label
    if why := flaw(field, label):
        raise SampleError(why)


def _lead(
    contract: Contract, field: Field, sample: object, expectation: ExpectedSample, longest: ExpectedRow | None = None
) -> None:
    tokenizer = contract.tokenizers[field.name]
    written = frozenset(each for each in (field.bos, field.eos) if type(each) is int)
    special_ids = tokenizer.special if tokenizer else written
    if field.optional and contract.lacks(sample, field):
        expectation.tracks[field.name] = ExpectedRow(
            field, Reading(np.zeros(0)), AllowedCut(np.arange(0), []), special_ids
        )
        return
    reading = read_sequence(contract, field, sample)
    protected = np.zeros(len(reading.steps), bool)
    if field.length.protect is not None:
        marks = to_array(contract.need(sample, field.length.protect))
        if marks.shape != (reading.units,) or not np.isin(marks, (0, 1)).all():
            raise SampleError(f"{field.length.protect!r} is not a boolean for each of {reading.units} steps")
        protected = marks.astype(bool) if reading.words is None else marks.astype(bool)[reading.words]
    if "word_ids" in field.extras.values() and reading.words is None and len(reading.steps):
        raise SampleError("it is no list of words")
    steps = plan(field, reading, protected, contract.train)
    if longest and reading.alternative is not None:
        steps = plan_like(field, reading, longest.reading, longest.plan, contract.train)
    steps = snapped(steps, field, contract.followers(field))
    if field.length.splits:
        pieces(field, reading)
    expectation.tracks[field.name] = track = ExpectedRow(field, reading, steps, special_ids)
    expectation.waveforms[field.name] = reading.waveform
    _admit(field, reading.steps, track, expectation, reading.overflows)


def _follow(contract: Contract, field: Field, sample: object, expectation: ExpectedSample) -> None:
    track = expectation.tracks[str(field.follows)]
    if contract.lacks(sample, field) and (field.optional or field.follows not in expectation.values):
        return
    if field.traits.has_spans(field):
        if field.follows not in expectation.values:
            expectation.values[field.name] = np.zeros(0, int)
            return
        reading = Reading(
            span_tags(field, *_spanned(contract, field, sample), track.reading, contract.pad_value(field))
        )
    else:
        reading = read_sequence(contract, field, sample)
    steps, expectation.waveforms[field.name] = reading.steps, reading.waveform
    if field.follows_by_rate:
        steps = fitted(field, steps, track.reading.units, contract.pad_value(field))
    elif len(steps) != track.reading.units:
        raise SampleError(f"it has {len(steps)} values for the {track.reading.units} of {field.follows!r}")
    planes = field.traits.spatial_axes and track.field.traits.spatial_axes and len(steps)
    if planes and steps.shape[-2:] != track.reading.steps.shape[-2:]:
        raise SampleError(f"its plane is not that of {field.follows!r}")
    _admit(field, steps, track, expectation, reading.overflows)


def _admit(field: Field, steps: np.ndarray, track: ExpectedRow, expectation: ExpectedSample, overflows: bool) -> None:
    expectation.values[field.name] = steps
    if why := "its waveform has values past float32" if overflows else flaw(field, steps):
        if not (track.plan.cut or field.crop_or_pad or shifts(track.field)):
            raise SampleError(why)
        expectation.doubtful = True


def _check_ctc(contract: Contract, field: Field, expectation: ExpectedSample) -> None:
    if field.ctc is None:
        return
    frames = expectation.tracks.get(contract.recipe.fields[field.ctc.input].follows or field.ctc.input)
    labels = expectation.tracks[field.name].ids()
    if (labels == field.ctc.blank).any():
        raise SampleError("the blank is among its labels")
    needed = len(labels) + (labels[1:] == labels[:-1]).sum()
    window = field.ctc.window or field.ctc.subsampling
    steps = len(range(window, frames.size + 1, field.ctc.subsampling)) if frames else needed
    if frames and (steps < needed or (field.ctc.window and not steps)):
        raise Rejection(f"CTC needs {needed} steps, and {frames.size} frames give fewer")


def _check_row(contract: Contract, track: ExpectedRow) -> None:
    targets, pack = track.field.targets, contract.recipe.batching.pack
    if targets and targets.if_none != "keep" and not _teaches(track, contract.train):
        raise (Rejection if targets.if_none == "reject" else SampleError)("it has nothing to learn")
    widest = min(track.size, track.field.length.max or track.size)
    if isinstance(pack, int) and widest > pack:
        raise SampleError(f"its {track.size} steps are wider than a row")


def _teaches(track: ExpectedRow, train: bool) -> bool:
    """Whether any target is left. No rejection depends on a draw: one start speaks for all, or the whole sample."""
    kept = track.plan.taking([0, 0])
    if track.field.targets and track.field.targets.objective == "causal":
        return bool((track.causal_targets(kept) != IGNORED).any())
    is_drawn = train and POLICIES[track.field.length.chosen].random
    return bool(track.learned(kept)[slice(None) if is_drawn else kept].any())
