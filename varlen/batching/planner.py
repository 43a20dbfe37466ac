"""From lengths to each rank's batches, as a pure function of recipe, epoch and world size."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from varlen.batching.batches import Batches, positions
from varlen.batching.dealing import Dealer
from varlen.batching.forming import TRIAL_EPOCHS, Former, budget_of
from varlen.errors import SampleError, VarlenError
from varlen.recipe.schema import Batching

Legs = tuple[tuple[int, int], ...]
"""How far an epoch has come: a world size and the steps taken with it, for each size it has had."""


@dataclass(frozen=True)
class Share:
    """One rank's part of an epoch, or of what a change of world size left of it.

    Attributes:
        batches: one for each step, as positions among the lengths given to the planner.
        first: the first step that is still to come.
        earlier: the legs that were run with other world sizes.
        rejected: the reason of each sample left out of the plan, over all ranks.
        repeated, dropped: how many samples `uneven` and `drop_last` add or take out, over all ranks.
    """

    batches: Batches
    first: int
    earlier: Legs
    rank: int
    world_size: int
    rejected: np.ndarray
    repeated: int
    dropped: int

    @property
    def steps(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each step that is still to come, and its samples."""
        rest = self.batches.take(slice(self.first, None))
        for step, (start, stop) in enumerate(zip(rest.starts, rest.stops), self.first):
            yield step, rest.samples[start:stop]

    def legs_after(self, step: int) -> Legs:
        return (*self.earlier, (self.world_size, step + 1))

    def rejected_at(self, step: int) -> np.ndarray:
        """The reasons that this rank counts at `step`. Spread evenly, they keep a drop rate right all along."""
        low, high = (len(self.rejected) * end // max(self.steps, 1) for end in (step, step + 1))
        return self.rejected[low + (self.rank - low) % self.world_size : high : self.world_size]


class Planner:
    """Plans epochs. It keeps a few arrays of one number a sample, which forked workers never touch.

    Args:
        lengths, widths: `[fields, samples]`: real steps, and the width in a batch of its own.
        reasons: for each sample, why it is rejected; 0 if it is kept.
        key: the seed of every draw.
        offset: the data set index of the first sample, for messages.
    """

    def __init__(
        self,
        batching: Batching,
        lengths: np.ndarray,
        widths: np.ndarray,
        reasons: np.ndarray,
        key: Sequence[int],
        *,
        train: bool = True,
        trials: Sequence[int] = TRIAL_EPOCHS,
        offset: int = 0,
    ) -> None:
        if not train:
            batching = replace(
                batching, shuffle=False, drop_last=False, max_padding=1, buckets=None, bucket_shares=None
            )
        self._key, self._shuffle = key, batching.shuffle
        self._dealer = Dealer(batching.drop_last, batching.uneven, train)
        self._rejected = reasons[reasons > 0]
        planned = _fitting(batching, widths, reasons == 0, offset)
        self.never_full = len(reasons) - len(self._rejected) - int(planned.sum())
        self._planned = None if planned.all() else positions(len(planned))[planned]
        if self._planned is not None:
            lengths, widths = lengths[:, planned], widths[:, planned]
        self._widths = widths
        self._former = Former(batching, lengths, widths, key, train=train, trials=trials)

    def steps(self, world_size: int) -> int:
        """The steps that each rank takes in an epoch."""
        return self._dealer.steps(self._former.count, self._former.size, world_size)

    def share(self, epoch: int, rank: int, world_size: int, legs: Legs = ()) -> Share:
        """What `rank` has still to do in `epoch`. Costs one plan, however far `legs` have come."""
        if not legs or legs[-1][0] != world_size:
            legs = (*legs, (world_size, 0))
        size = legs[0][0]
        batches = self._ordered(self._former.form(epoch, self.steps(size) * size), epoch)
        deal = self._dealer.deal(batches, self.steps(size), size, self._widths)
        due, rejected = self._former.size + self.never_full, self._rejected
        for (_, taken), (size, _) in zip(legs, (*legs[1:], (0, 0))):
            if taken > deal.steps:
                raise VarlenError(f"the state is at step {taken} of {deal.steps}; it is not from this loader")
            if size:
                rejected = rejected[len(rejected) * taken // max(deal.steps, 1) :]
                batches = deal.after(taken)
                due = int(batches.sizes.sum())
                deal = self._dealer.deal(batches, self._dealer.steps(len(batches), due, size), size, self._widths)
        given, once = int(deal.batches.sizes.sum()), int(deal.after(0).sizes.sum())
        own = deal.batches.take(slice(rank, None, world_size))
        if self._planned is not None:
            own = replace(own, samples=self._planned[own.samples])
        return Share(own, legs[-1][1], legs[:-1], rank, world_size, rejected, given - once, due - once)

    def _ordered(self, batches: Batches, epoch: int) -> Batches:
        """Whole batches are shuffled, never the samples between them."""
        if self._shuffle:
            return batches.take(np.random.default_rng([*self._key, epoch, 0, 2]).permutation(len(batches)))
        return batches.take(np.argsort(batches.samples[batches.starts]))


def warn_of_losses(share: Share, batching: Batching, never_full: int) -> None:
    """Say what a plan repeats or leaves out, beyond the remainder that `drop_last` is for."""
    if never_full:
        warnings.warn(
            f"batching.drop_last leaves {never_full} samples out of every epoch: {batching.batch_size} rows of "
            "their width would pass max_tokens. Remove drop_last or batch_size to keep them",
            stacklevel=3,
        )
    if share.repeated or (share.dropped and not batching.drop_last):
        warnings.warn(
            f"batching.uneven is {batching.uneven}: to give {share.world_size} ranks the same number of steps, "
            f"{share.repeated or share.dropped} samples are {'repeated' if share.repeated else 'dropped'}",
            stacklevel=3,
        )


def _fitting(batching: Batching, widths: np.ndarray, kept: np.ndarray, offset: int) -> np.ndarray:
    """The kept samples that can be in a batch. One that fits in none is an error."""
    budget = budget_of(batching)
    totals = widths[0] if len(widths) == 1 else widths.sum(axis=0)
    over = kept & (totals > np.int64(budget.tokens))
    if over.any():
        index = int(over.argmax())
        key = "pack" if isinstance(batching.pack, int) else "max_tokens"
        raise SampleError(
            f"it is {totals[index]} steps wide, and batching.{key} is {budget.tokens}, so it fits in no batch "
            f"({over.sum()} such in all, up to {totals[over].max()} wide). "
            f"Raise {key}, or set length.max with a policy that shortens or rejects",
            "too_long",
            " + ".join(batching.by),
            index=offset + index,
        )
    if batching.drop_last and batching.batch_size and batching.pack is None:
        # Left in the plan, these would take their batch-mates with them.
        return kept & (totals <= np.int64(budget.tokens // budget.rows))
    return kept
