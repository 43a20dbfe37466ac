"""From the items' sizes to each rank's batches, as a pure function of the recipe, the epoch and the world size.

Without `batching.global_batch`, all batches are built at once and then put into *rounds*: the batches that the ranks
work on at the same time, one for each rank. In round `n`, rank `r` gets batch `n * world_size + r`.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from varlen.errors import RecipeError, VarlenError
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches, positions
from varlen.sampling.budget import refuse_oversized, sizes_of
from varlen.sampling.builder import BatchBuilder
from varlen.sampling.epoch_plan import EpochPlan
from varlen.sampling.global_batches import GlobalBatcher
from varlen.sampling.items import Items
from varlen.sampling.sharing import refuse_unreachable


class EpochPlanner:
    """Plans epochs. It keeps a few arrays of one number for each item, which forked workers never touch.

    Args:
        key: the seed of every random draw.
        trials: the epochs that set the number of batches, where that depends on chance.
        offset: where the items are one buffer of a stream, the index of its first sample.

    Attributes:
        count: the global batches in every epoch. Without `batching.global_batch`, the batches of each rank.
    """

    def __init__(
        self,
        batching: Batching,
        items: Items,
        key: Sequence[int],
        world_size: int = 1,
        *,
        train: bool = True,
        trials: Sequence[int] | None = None,
        offset: int | None = None,
    ) -> None:
        batching = batching if train else for_evaluation(batching, items, world_size)
        self._items, self._world_size = items, world_size
        refuse_oversized(batching, items, offset or 0)
        is_kept = items.reasons == 0
        # Of a stream, only the first buffer is judged, and only if it is batched as a whole.
        if batching.distinct and train and (offset is None or not (offset or batching.global_batch)):
            refuse_unreachable(batching, *sizes_of(batching, items, np.flatnonzero(is_kept)))
        self._global = None
        if batching.global_batch:
            self._global = GlobalBatcher(batching, items, key, world_size, buffer=offset is not None)
            self.count = self._global.count
        else:
            self._kept = positions(len(items))[is_kept]
            self._builder = BatchBuilder(batching, *sizes_of(batching, items, self._kept), key, trials, train)
            self.count = count_rounds(batching, self._builder.count, self._builder.size, world_size)
        if offset is None and not self.count and is_kept.any():
            cause = "drop_last" if batching.drop_last else "uneven: drop"
            raise RecipeError(
                f"batching.{cause} would drop all {is_kept.sum()} samples, because they are too few to give every rank "
                f"a full batch (world_size is {world_size}). Remove it, or use smaller batches or fewer ranks"
            )

    def plan(self, epoch: int, remaining: np.ndarray | None = None, count: int | None = None) -> EpochPlan:
        """Plan an epoch, or afresh those of its items for which `remaining` is true.

        With `count`, the whole epoch gets that many global batches instead of `self.count`, if its items allow it.
        """
        if self._global:
            return self._global.plan(epoch, remaining, count)
        builder = self._builder
        plan = self._in_rounds(builder, self._kept, epoch, count, repeat=builder.train)
        if remaining is not None:  # a resumed epoch repeats nothing and loses nothing to the new number of ranks
            whole, rest = plan, np.sort(plan.held[remaining[plan.held]])
            batching = replace(builder.batching, bucket_shares=None, uneven="repeat")
            sizes, budget = sizes_of(batching, self._items, rest)
            builder = BatchBuilder(batching, sizes, budget, builder.key, [epoch], builder.train)
            plan = self._in_rounds(builder, rest, epoch, None, repeat=False)
            plan.whole = whole
        elif plan.repeated:
            warnings.warn(
                f"varlen repeats {plan.repeated} samples in each epoch, so that all {self._world_size} ranks get the "
                "same number of batches. To repeat none, use larger batches or batching.global_batch",
                stacklevel=2,
            )
        return plan

    def _in_rounds(
        self, builder: BatchBuilder, chosen: np.ndarray, epoch: int, count: int | None, repeat: bool
    ) -> EpochPlan:
        batching, world_size = builder.batching, self._world_size
        rounds = count_rounds(batching, builder.count, builder.size, world_size)
        if count is None or builder.full_only:
            rounds = rounds if count is None else min(count, rounds)
            batches = builder.build(epoch, rounds * world_size, builder.count)
        else:
            batches = builder.build(epoch, count * world_size, 0)
            rounds = max(count, count_rounds(batching, len(batches), builder.size, world_size))
        batches, fillers = assign(builder, batches, rounds, world_size, repeat)
        if len(chosen) < len(self._items):
            batches = replace(batches, items=chosen[batches.items])
        repeated = batches.take(slice(len(batches) - fillers, None)).size
        return EpochPlan(batches, self._items, batches.items, world_size, repeated)


def count_rounds(batching: Batching, batches: int, items: int, world_size: int) -> int:
    """How many batches each rank gets, out of this many batches that hold this many items."""
    down, up = batches // world_size, -(-batches // world_size)
    too_few = up * world_size > items
    if batching.drop_last or (too_few and batching.uneven == "drop"):
        return down
    if too_few and batching.uneven == "raise":
        raise VarlenError(
            f"batching.uneven is raise, and {items} samples in {batches} batches cannot give "
            f"{world_size} ranks the same number of batches. Use fewer ranks or larger batches, "
            "or set batching.uneven to repeat or drop"
        )
    return up


def assign(builder: BatchBuilder, batches: Batches, rounds: int, world_size: int, repeat: bool) -> tuple[Batches, int]:
    """Drop, split or repeat `batches`, which are in the order wanted, to make `rounds` rounds.

    Returns:
        The batches, and how many at the end only complete the last round. They are empty unless `repeat`.
    """
    count = rounds * world_size
    if len(batches) > count:
        # Under `uneven: drop` the smallest are dropped, so that the fewest items are lost.
        kept = np.arange(count) if builder.batching.drop_last else np.argsort(-batches.sizes, kind="stable")[:count]
        batches = batches.take(np.sort(kept))
    batches = batches.split(count)
    if builder.train and world_size > 1 and len(batches) > world_size:
        batches = batches.take(_order_by_cost(builder.sizes.batch_costs(batches), world_size))
    starts, stops = np.resize(batches.starts, count), np.resize(batches.stops, count)
    if not repeat:
        stops[len(batches) :] = starts[len(batches) :]
    return replace(batches, starts=starts, stops=stops), count - len(batches)


def _order_by_cost(costs: np.ndarray, world_size: int) -> np.ndarray:
    """An order in which each round holds batches that are neighbours in cost.

    The rounds, and the batches in each, follow the order given, so a random order stays random.
    An incomplete round stays at the end.
    """
    complete = len(costs) - len(costs) % world_size
    rounds = np.sort(np.argsort(costs[:complete], kind="stable").reshape(-1, world_size))
    return np.append(rounds[np.argsort(rounds[:, 0])], np.arange(complete, len(costs)))


def for_evaluation(batching: Batching, items: Items, world_size: int) -> Batching:
    """Every item once and nothing random: in data set order, or sorted by width."""
    size = batching.global_batch
    if size and size.micro_batches and not (batching.batch_size or batching.max_tokens):
        # Batches are about as large as the micro-batches of training, and hold any one item.
        widths = items.widths if items.rows is None or batching.pack else items.widths * items.rows.astype(np.int64)
        widths = widths.sum(axis=0)[items.reasons == 0]
        tokens = size.tokens or (size.samples or 0) * int(widths.sum()) // max(len(widths), 1)
        row = batching.pack if isinstance(batching.pack, int) else 1
        max_tokens = max(tokens // (size.micro_batches * world_size), int(widths.max(initial=0)), row)
        batching = replace(batching, max_tokens=max_tokens, quadratic=None)
    return replace(
        batching,
        shuffle=False,
        drop_last=False,
        uneven="repeat" if batching.uneven == "drop" else batching.uneven,
        max_padding=0 if batching.evaluate == "by_length" else 1,
        buckets=None,
        bucket_shares=None,
        global_batch=None,
    )
