"""The one way from samples to a batch: read, plan, place, fill, derive."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from varlen._util.draws import Draws
from varlen.batch import Batch
from varlen.collate import transport  # noqa: F401 (it tells workers how to send a batch)
from varlen.collate.field import Laid
from varlen.collate.fill import BadSamples
from varlen.collate.lanes import Root, Transforms, compile_lanes, stepwise_keys
from varlen.collate.stats import Counters
from varlen.collate.taking import check_follower
from varlen.errors import REASONS, Rejection, SampleError, VarlenError
from varlen.kinds.reader import common_type
from varlen.layout.columns import Column, Faults, Plan
from varlen.policies.planner import reject_unaligned
from varlen.recipe.schema import Recipe


class Measured(NamedTuple):
    """Each sample's lengths by field, and its number in `REASONS`, 0 if it is kept.

    `lengths` are after the policy, special tokens and shift, and 0 for a rejected sample. `raw` are before.
    """

    lengths: dict[str, np.ndarray]
    raw: dict[str, np.ndarray]
    reasons: np.ndarray


class _Work:
    """One call's samples on their way. `kept` are the positions of those still in the columns and plans."""

    __slots__ = ("columns", "draws", "indices", "kept", "lost", "plans")

    def __init__(self, size: int, indices: Sequence[int] | None, draws: Draws) -> None:
        self.indices = indices
        self.draws = draws
        self.kept: Sequence[int] = range(size)
        self.columns: dict[str, Column] = {}
        self.plans: dict[str, Plan] = {}
        self.lost: Faults = {}  # by position

    def lose(self, field: str | None, faults: Faults) -> None:
        """Note faults, by place in the columns. A sample keeps its first, but an error outranks a rejection."""
        for at, fault in faults.items():
            position = self.kept[at]
            known = self.lost.get(position)
            if known is None or (isinstance(known, Rejection) and not isinstance(fault, Rejection)):
                index = None if self.indices is None else int(self.indices[position])
                kind = Rejection if isinstance(fault, Rejection) else SampleError
                self.lost[position] = kind(fault.cause, fault.reason, field, position, index)
                self.lost[position].__cause__ = fault.__cause__

    def drop_lost(self) -> None:
        places = [at for at, position in enumerate(self.kept) if position not in self.lost]
        self.kept = [self.kept[at] for at in places]
        self.columns = {name: column.select(places) for name, column in self.columns.items()}
        self.plans = {name: plan.select(places) for name, plan in self.plans.items()}


class Pipeline:
    """The engine behind `Collator`, `measure` and `build_loader`, which therefore cannot disagree."""

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: Any = None,
        root: Root | None = None,
        transforms: Transforms | None = None,
        train: bool = True,
    ) -> None:
        self.recipe = recipe
        self.train = train
        lanes = compile_lanes(recipe, tokenizer, root, transforms, train)
        self._transforms = transforms or {}
        self.lanes = {lane.name: lane for lane in lanes}
        self._order = sorted(lanes, key=lambda lane: lane.field.follows is not None)  # leaders first
        self._aligned = [lane.field for lane in lanes if lane.field.ctc]
        self.keys = stepwise_keys(lanes)
        self.tokenizers = {lane.name: lane.kind.tokenizer for lane in lanes if lane.kind.tokenizer}
        counted = {lane.name: lane.name in self.tokenizers for lane in self._order if lane.kind.sequence}
        self.counters = Counters(counted, recipe.warn_drop_rate)
        # Keys come out in the recipe's order, also where a follower stands before its leader.
        in_order = [key for lane in lanes for key in (lane.name, *lane.field.extras)]
        self._key_order = None if self._order == lanes else in_order

    def collate(
        self,
        samples: Sequence[Any],
        *,
        indices: Sequence[int] | None = None,
        epoch: int = 0,
        measured: Mapping[str, Any] | None = None,
        report: list[SampleError] | None = None,
    ) -> Batch:
        """Make a batch.

        Args:
            indices: the samples' indices in the data set. With them, draws depend on `epoch` and index alone.
            measured: lengths by field that the samples must not exceed.
            report: gets every rejection and error, and then nothing is raised or warned of.
        """
        work = self._read_and_plan(samples, indices, epoch, listen=True)
        if measured:
            self._hold_to(measured, work)
        while True:  # fill is the last check of plain containers, and what it finds leaves every field
            if work.lost:
                if report is None:
                    self._raise_errors(work.lost)
                work.drop_lost()
            if (laid := self._lay(work)) is not None:
                break
        batch, amounts = laid
        if work.lost:
            reasons = Counter(fault.reason for fault in work.lost.values())
            self.counters.add_rejected(reasons, len(work.kept), amounts)
        else:
            self.counters.add_batch(len(work.kept), amounts)
        if report is not None:
            report += (work.lost[position] for position in sorted(work.lost))
        elif not work.kept:
            self._on_empty(work.lost)
        return batch

    def measure(self, samples: Sequence[Any], indices: Sequence[int]) -> Measured:
        """Read and plan, and no more. Files are read only as far as their length needs."""
        work = self._read_and_plan(samples, indices, 0, listen=False)
        self._raise_errors(work.lost)
        if self.recipe.on_error == "reject":
            self._try_out(work)
        reasons = np.zeros(len(samples), dtype=np.uint8)
        for position, fault in work.lost.items():
            reasons[position] = REASONS.index(fault.reason)
        measured = Measured({}, {}, reasons)
        for name, lane in self.lanes.items():
            if lane.kind.sequence:
                leader = lane.field.follows or name
                column, (lengths, raw) = work.columns[leader], np.zeros((2, len(samples)), dtype=np.int64)
                lengths[work.kept] = work.plans[leader].lengths
                lengths[reasons > 0] = 0
                marked = zip(column.marks or (), column.lengths)
                raw[work.kept] = [marks.content(length) for marks, length in marked] or column.lengths
                measured.lengths[name], measured.raw[name] = lengths, raw
        return measured

    def measure_lengths(self, field: str, raw: np.ndarray) -> Measured:
        """`measure`, from one leading field's lengths before policy and special tokens."""
        planner = self.lanes[field].planner
        if planner is None:
            raise VarlenError(f"{field!r} has no lengths of its own; name a leading sequence field")
        lengths, reasons, errors = planner.plan_lengths(raw, Draws(self.recipe.seed, 0, [0]))
        self._raise_errors({at: SampleError(each.cause, each.reason, field, index=at) for at, each in errors.items()})
        return Measured({field: lengths}, {field: raw}, reasons)

    def widths(self, field: str, lengths: np.ndarray) -> np.ndarray:
        """The width of a padded batch, for each length of its longest sample."""
        placer = self.lanes[self.recipe.fields[field].follows or field].placer
        return placer.widths(lengths) if placer else np.ones_like(lengths)

    def fingerprint(self) -> str:
        """Changes with whatever can change lengths and rejections, and not with where files lie."""
        recipe = self.recipe
        fields = {name: field for name, field in recipe.to_dict()["fields"].items() if field}
        for name, tokenizer in self.tokenizers.items():
            fields[name]["tokenizer"] = tokenizer.identity()
        for name, transform in self._transforms.items():
            fields[name]["transform"] = getattr(transform, "__qualname__", type(transform).__qualname__)
        facts = [list(fields), fields, recipe.on_error, recipe.batching.pack, self.train]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def _read_and_plan(self, samples: Sequence[Any], indices: Sequence[int] | None, epoch: int, listen: bool) -> _Work:
        work = _Work(len(samples), indices, Draws(self.recipe.seed, epoch, indices))
        form = common_type(samples)
        if form in (None, NoneType) and any(sample is None for sample in samples):
            work.lose(None, {at: Rejection("is None", "none") for at, each in enumerate(samples) if each is None})
            work.drop_lost()
            samples = [samples[position] for position in work.kept]
            form = common_type(samples)
        for lane in self._order:
            if follows := lane.field.follows:
                column = lane.reader.read(samples, form, work.columns[follows].absent)
                check_follower(column, work.columns[follows], follows)
            else:
                column = lane.reader.read(samples, form)
            work.columns[lane.name] = column
            if column.faults:
                work.lose(lane.name, column.faults)
            if lane.planner:
                work.plans[lane.name] = plan = lane.planner.plan(column, work.draws, work.kept, listen)
                if plan.faults:
                    work.lose(lane.name, plan.faults)
        for field in self._aligned:
            frames = self.recipe.fields[field.ctc.input if field.ctc else ""]
            work.lose(
                field.name,
                reject_unaligned(field, work.columns[field.name], work.plans[frames.follows or frames.name]),
            )
        return work

    def _try_out(self, work: _Work) -> None:
        """Find now what fill would reject among the values in memory, so that it shortens no planned batch."""
        for lane in self._order:
            work.drop_lost()
            leader = lane.field.follows or lane.name
            try:
                lane.layout.try_out(work.columns[lane.name], work.columns[leader], work.plans.get(leader))
            except BadSamples as bad:
                work.lose(lane.name, bad.faults)

    def _hold_to(self, measured: Mapping[str, Any], work: _Work) -> None:
        for name, promised in measured.items():
            lengths = work.plans[self.recipe.fields[name].follows or name].lengths
            promised = np.asarray(promised).tolist()
            faults = {
                at: SampleError(
                    f"has {length} steps, and was measured at {promised[position]}. The data or a transform has "
                    "changed, and the batch could pass its budget: measure again",
                    "too_long",
                )
                for at, (length, position) in enumerate(zip(lengths, work.kept))
                if length > promised[position] and position not in work.lost
            }
            work.lose(name, faults)

    def _lay(self, work: _Work) -> tuple[Batch, list[int]] | None:
        """Place, fill and derive every field: the batch and what to count, or None if a sample was lost."""
        batch = Batch()
        laid: dict[str, Laid] = {}
        spots: dict[str, tuple[Any, ...]] = {}
        amounts: list[int] = []
        for lane in self._order:
            name = lane.name
            column = work.columns[name]
            try:
                if lane.placer:
                    plan = work.plans[name]
                    leader = Laid(column, plan, lane.placer.place(plan.lengths))
                elif lane.field.follows:
                    leader = laid[lane.field.follows]
                else:
                    lane.layout.lay_singles(batch, column)
                    continue
                laid[name] = own = lane.layout.lay(batch, column, leader, work.draws, work.kept)
            except BadSamples as bad:
                work.lose(name, bad.faults)
                return None
            place, cuts = own.place, own.plan.cuts
            spots[name] = (place, own.filled.boxes if own.filled else None, leader.column.lengths, cuts)
            amounts += (len(cuts), sum(place.filled), place.rows * place.width, own.unknown)
        if self._key_order:
            batch = Batch((key, batch[key]) for key in self._key_order if key in batch)
        batch.__dict__ = {"_kept": work.kept, "_indices": work.indices, "_spots": spots, "_keys": self.keys}
        return batch, amounts

    def _raise_errors(self, lost: Faults) -> None:
        if self.recipe.on_error == "raise":
            for position in sorted(lost):
                if not isinstance(lost[position], Rejection):
                    raise lost[position]

    def _on_empty(self, lost: Faults) -> None:
        reasons = dict(Counter(fault.reason for fault in lost.values()))
        message = f"no sample is left in the batch: {len(lost)} were given" + f", rejected as {reasons}" * bool(lost)
        if self.recipe.on_empty == "raise":
            raise SampleError(f"{message}. Raise length.max, mend the data, or say on_empty: empty")
        warnings.warn(f"varlen: {message}. The batch is empty; skip it if batch.size is 0", stacklevel=4)
