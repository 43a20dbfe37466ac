"""The plans of varlen 0.1 and 0.2, made once more to learn which samples an old state's batches held.

`Bands`, `RowBands`, `Packer` and `RankAssigner` still plan as they did then. `tests/released` fails if one of them
changes, and its old code must then move here.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading import bitmaps, digests
from varlen.loading.block import SampleBlock
from varlen.loading.migrations.recipes import former_budgets
from varlen.loading.position import Delivered
from varlen.recipe.batching import Batching
from varlen.sampling.assignment import RankAssigner
from varlen.sampling.batches import Batches, positions
from varlen.sampling.budget import Budget, sizes_of
from varlen.sampling.items import Items
from varlen.sampling.strategies import Strategy
from varlen.sampling.strategies.bands import Bands
from varlen.sampling.strategies.buckets import Buckets, quantile_boundaries
from varlen.sampling.strategies.packing import Packer
from varlen.sampling.strategies.row_bands import RowBands

_TRIALS = (0, 1, 2, 3)
_DIGEST_OF_KNOWN_PLANS = "657fabb635dd47f3"


def delivered_in(block: SampleBlock, pipeline: Pipeline, epoch: int, earlier: Mapping[str, Any]) -> Delivered:
    """`earlier` has, for each world size that the epoch has had, that size and the batches that each rank took.

    It has either the `budget` of then, or the `rounds` that the epoch had, by which that budget is found.
    """
    if _known_plans() != _DIGEST_OF_KNOWN_PLANS:
        raise VarlenError(
            "this checkpoint is from varlen 0.2 or earlier, and counts batches in an order that this version of NumPy "
            "does not reproduce. Load it once with the NumPy that saved it, take a batch, and save it again"
        )
    budgets = [earlier["budget"]] if "budget" in earlier else former_budgets(pipeline.recipe)
    fitting = [(each, found) for each in budgets if (found := _replay(block, pipeline, epoch, earlier, each))]
    if not fitting:
        raise VarlenError(
            f"it is from varlen 0.2 or earlier, and counts the batches of an epoch that had {earlier['rounds']}, which "
            "this recipe and data do not give. Resume with the data, the batching, the number of processes and the "
            "gradient_accumulation_steps of that time. They can change once you have saved a new checkpoint"
        )
    if any(found != fitting[0][1] for _, found in fitting):
        keys = ", ".join(f"{key}: {json.dumps(value)}" for key, value in fitting[-1][0].items())
        raise VarlenError(
            "it is from varlen 0.2 or earlier and only counts batches, and the budget of this shipped recipe has "
            f"changed since. If the run had the shipped budget, write it into the recipe: batching: {{{keys}}}"
        )
    return fitting[0][1]


def _replay(
    block: SampleBlock, pipeline: Pipeline, epoch: int, earlier: Mapping[str, Any], former: Mapping[str, Any]
) -> Delivered | None:
    """What was delivered under the `former` budget. None if its epoch has another number of rounds than is known."""
    batching = replace(pipeline.recipe.batching, **former)
    train, history = pipeline.train, earlier["taken"]
    if not train:
        padding = 0 if batching.evaluate == "by_length" else 1
        batching = replace(
            batching, shuffle=False, drop_last=False, max_padding=padding, buckets=None, bucket_shares=None
        )

    def planner(items: Items, trials: Sequence[int]) -> _Planner:
        keeps_order = not train and batching.evaluate == "in_order"
        return _Planner(batching, items, block.key, trials, earlier["version"], keeps_order)

    own = planner(block.items, [epoch] if block.mark or block.mix else _TRIALS)
    count, size = own.count, own.size
    if mix := block.mix:
        mixer = mix.mixer(block.same_size)
        trials = [planner(mix.items.take(mixer.select(each)[0]), [each]) for each in _TRIALS]
        counts, sizes = [each.count for each in trials], [each.size for each in trials]
        margin = 0 if mix.is_steady(mixer) else max(counts) - min(counts) + 1 + round(max(counts) ** 0.5 / 8)
        count = min(max(counts) + margin, sizes[0]) if mixer.steady else max(counts) + margin
        count = max(min(counts) - margin, min(*counts, 1)) if own.full_only else count
        size = max(*sizes, count)

    assigner = RankAssigner(batching.drop_last, batching.uneven or "repeat", train)
    rounds = assigner.rounds(count, size, history[0][0])
    if rounds != earlier.get("rounds", rounds):
        return None
    wanted = rounds * history[0][0]
    batches = own.build(epoch, min(wanted, own.count) if mix and own.full_only else wanted, count)
    if mix or not (batching.shuffle or (not train and batching.evaluate == "by_length")):
        batches = batches.take(np.argsort(batches.items[batches.starts]))
    if batching.shuffle:
        batches = batches.take(np.random.default_rng([*block.key, epoch, 0, 2]).permutation(len(batches)))

    bits, rejected = bitmaps.decode("", len(block.items)), 0
    for world_size, taken in history:
        if taken > rounds:
            raise VarlenError(
                f"the state is at batch {taken} of an epoch that has {rounds}; it is not from this loader"
            )
        assignment, before = assigner.assign(batches, rounds, world_size, own.sizes), bitmaps.encode(bits)
        bitmaps.add(bits, own.planned[assignment.batches.take(slice(taken * world_size)).flat()])
        rejected += (len(block.rejected) - rejected) * taken // max(rounds, 1)
        batches = assignment.batches.take(slice(taken * world_size, len(assignment.batches) - assignment.fillers))
        if history := history[1:]:
            rounds = assigner.rounds(len(batches), batches.size, history[0][0])
    return Delivered(bitmaps.encode(bits), taken, 0, before, rejected, block.same_size)


def _known_plans() -> str:
    """A digest of a few plans, which tells whether the strategies and NumPy's generator still do what they did."""
    lengths = (1 + (np.arange(2000) ** 2 * 7919 % 997) ** 2 // 1000)[None]
    items = Items(lengths, lengths, np.zeros(2000, np.uint8))
    batchings = Batching(max_tokens=4096), Batching(batch_size=7, drop_last=True), Batching(pack=1024, batch_size=2)
    planners = [_Planner(batching, items, [0], [0], 2, False) for batching in batchings]
    return digests.of_arrays(each.build(0, each.count, each.count).flat() for each in planners)


class _Planner:
    """Draws the batches of one epoch, as places in `planned`."""

    def __init__(
        self, batching: Batching, items: Items, key: Sequence[int], trials: Sequence[int], version: int, in_order: bool
    ) -> None:
        self.planned, self._key = positions(len(items))[items.reasons == 0], key
        sizes, budget = sizes_of(batching, replace(items, squares=None, planes=None), self.planned)
        self.full_only = bool(batching.drop_last and batching.batch_size) and sizes.rows is None
        if self.full_only and batching.pack is None:  # items too wide for a full batch were left out
            narrow = np.flatnonzero(sizes.costs.sum(axis=0) <= np.int64(budget.tokens // budget.rows))
            self.planned, sizes = self.planned[narrow], sizes.take(narrow)
        self.sizes, self._budget = sizes, budget
        self._strategy = strategy = self._choose(batching, version, in_order)
        self.size = strategy.size
        if isinstance(strategy, Bands):
            counts = strategy.counts()
        else:
            counts = [len(self._draw(epoch, 0, 0)) for epoch in (trials[:1] if strategy.steady else trials)]
        self.count = min(counts) if self.full_only else max(counts)
        self._fallback = next((epoch for epoch, count in zip(trials, counts) if count == self.count), 0)

    def build(self, epoch: int, count: int, most: int) -> Batches:
        for attempt in range(16):
            batches = self._draw(epoch, attempt, count)
            if len(batches) >= count if self.full_only else len(batches) <= max(count, most):
                return batches
        return self._draw(self._fallback, 0, count)

    def _draw(self, epoch: int, attempt: int, count: int) -> Batches:
        batches = self._strategy.draw(np.random.default_rng([*self._key, epoch, attempt, 1]), epoch, count)
        return batches.take(batches.rows == self._budget.rows) if self.full_only else batches

    def _choose(self, batching: Batching, version: int, in_order: bool) -> Strategy:
        sizes, budget, shuffle, buckets = self.sizes, self._budget, batching.shuffle, batching.buckets
        if not len(sizes) or in_order:
            return _Buckets(sizes, budget, (), None, (), shuffle=False)
        if batching.pack is not None:
            return (_SearchingPacker if version == 1 else Packer)(sizes.widths[0], budget, shuffle=shuffle)
        if buckets is None and batching.max_padding < 1:
            if sizes.rows is not None:
                return RowBands(sizes, sizes.rows, budget, batching.max_padding, shuffle=shuffle)
            return Bands(sizes, budget, batching.max_padding, full_only=self.full_only, shuffle=shuffle)
        limits = quantile_boundaries(sizes.lengths.sum(axis=0), buckets) if isinstance(buckets, int) else buckets
        return _Buckets(sizes, budget, () if limits is None else limits, batching.bucket_shares, (), shuffle=shuffle)


class _Buckets(Buckets):
    """A bucket's share was drawn by NumPy."""

    def draw(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        parts = []
        for items, size in self._buckets:
            drawn = rng.permutation(items)[:size] if self._shuffle or size < len(items) else items
            parts.append(self._budget.fill(drawn if self._shuffle else np.sort(drawn), self._sizes))
        return Batches.join(parts)


class _SearchingPacker(Packer):
    """0.1 only searched, and on exact lengths."""

    def __init__(self, lengths: np.ndarray, budget: Budget, *, shuffle: bool) -> None:
        self._lengths, self._width, self._rows = lengths, budget.tokens, budget.rows
        self.size, self.steady, self._solved = len(lengths), not shuffle, None
