"""The plans of varlen 0.1 and 0.2, made once more to learn which samples an old state's batches held.

Today's planner still plans as they did, but for what `_Builder` changes. `tests/released` fails if it changes in
another way, and its old code must then move here.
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
from varlen.sampling.batches import positions
from varlen.sampling.budget import sizes_of
from varlen.sampling.builder import TRIAL_EPOCHS, BatchBuilder, Strategy
from varlen.sampling.epochs import assign, count_rounds, for_evaluation
from varlen.sampling.items import Items
from varlen.sampling.sizes import ItemSizes
from varlen.sampling.strategies.packing import Packer

_DIGEST_OF_KNOWN_PLANS = "f88528a5d5aeb08a"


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
    batching = batching if train else for_evaluation(batching, block.items, 1)

    def planner(items: Items, trials: Sequence[int]) -> _Builder:
        return _Builder(batching, items, block.key, trials, train, earlier["version"])

    own = planner(block.items, [epoch] if block.mark or block.mix else TRIAL_EPOCHS)
    count, size = own.count, own.size
    if mix := block.mix:
        mixer = mix.mixer(block.same_size)
        trials = [planner(mix.items.take(mixer.select(each)[0]), [each]) for each in TRIAL_EPOCHS]
        counts, sizes = [each.count for each in trials], [each.size for each in trials]
        margin = 0 if mix.is_steady(mixer) else max(counts) - min(counts) + 1 + round(max(counts) ** 0.5 / 8)
        count = min(max(counts) + margin, sizes[0]) if mixer.steady else max(counts) + margin
        count = max(min(counts) - margin, min(*counts, 1)) if own.full_only else count
        size = max(*sizes, count)

    rounds = count_rounds(batching, count, size, history[0][0])
    if rounds != earlier.get("rounds", rounds):
        return None
    wanted = rounds * history[0][0]
    batches = own.build(epoch, min(wanted, own.count) if mix and own.full_only else wanted, count)

    bits, rejected = bitmaps.decode("", len(block.items)), 0
    for world_size, taken in history:
        if taken > rounds:
            raise VarlenError(
                f"the state is at batch {taken} of an epoch that has {rounds}; it is not from this loader"
            )
        (assigned, fillers), before = assign(own, batches, rounds, world_size, repeat=train), bitmaps.encode(bits)
        bitmaps.add(bits, own.planned[assigned.take(slice(taken * world_size)).flat()])
        rejected += (len(block.rejected) - rejected) * taken // max(rounds, 1)
        batches = assigned.take(slice(taken * world_size, len(assigned) - fillers))
        if history := history[1:]:
            rounds = count_rounds(batching, len(batches), batches.size, history[0][0])
    return Delivered(bitmaps.encode(bits), taken, 0, before, rejected, block.same_size)


def rounds_in_version_1(block: SampleBlock, batching: Batching, epoch: int, world_size: int) -> int:
    """The batches that each rank had of a stream's buffer."""
    builder = _Builder(batching, block.items, block.key, [epoch], True, 1)
    return count_rounds(batching, builder.count, builder.size, world_size)


def _known_plans() -> str:
    """A digest of a few plans, which tells whether the strategies and NumPy's generator still do what they did."""
    lengths = (1 + (np.arange(2000) ** 2 * 7919 % 997) ** 2 // 1000)[None]
    items = Items(lengths, lengths, np.zeros(2000, np.uint8))
    batchings = Batching(max_tokens=4096), Batching(batch_size=7, drop_last=True), Batching(pack=1024, batch_size=2)
    builders = [_Builder(batching, items, [0], [0], True, 2) for batching in batchings]
    return digests.of_arrays(each.build(0, each.count, each.count).flat() for each in builders)


class _Builder(BatchBuilder):
    """Draws the batches of one epoch, as places in `planned`."""

    def __init__(
        self, batching: Batching, items: Items, key: Sequence[int], trials: Sequence[int], train: bool, version: int
    ) -> None:
        self.planned, self._version = positions(len(items))[items.reasons == 0], version
        items = replace(items, squares=None, planes=None, labels=None, values=None, spare=None)
        sizes, budget = sizes_of(batching, items, self.planned)
        self.full_only = bool(batching.drop_last and batching.batch_size) and sizes.rows is None
        if self.full_only and batching.pack is None:  # items too wide for a full batch were left out
            narrow = np.flatnonzero(sizes.costs.sum(axis=0) <= np.int64(budget.tokens // budget.rows))
            self.planned, sizes = self.planned[narrow], sizes.take(narrow)
        super().__init__(batching, sizes, budget, key, trials, train)

    def _choose(self, sizes: ItemSizes) -> Strategy:
        if self._version == 1 and self.budget.packed:  # 0.1 only searched, and on exact lengths
            return Packer(sizes.widths[0], self.budget.tokens, self.budget.rows, self.batching.shuffle)
        return super()._choose(sizes)

    def _from_bucket(self, items: np.ndarray, size: int, rng: np.random.Generator, epoch: int) -> np.ndarray:
        """A bucket's share was drawn by NumPy."""
        drawn = rng.permutation(items)[:size] if self.batching.shuffle or size < len(items) else items
        return drawn if self.batching.shuffle else np.sort(drawn)
