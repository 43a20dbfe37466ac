"""`batching.packing: concat`: which rows an epoch holds, and which rank gets which. Memory grows only with documents.

A state counts the rows that were delivered, so the orders here must never change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce

import numpy as np

from varlen._util.draws import mix
from varlen.errors import RecipeError
from varlen.layout.tape import Cutter, Spans
from varlen.recipe.batching import Batching
from varlen.sampling.order import hash_order

LengthsOf = Callable[[np.ndarray], np.ndarray]
"""Gives the tokens of some documents; 0 for one that is rejected."""

_CHUNK = 1 << 16
_SAMPLED = 16384  # rows from which an epoch's mean loss terms are told


def permuted(numbers: np.ndarray, count: int, key: Sequence[int]) -> np.ndarray:
    """Where a random permutation of `range(count)` takes these numbers. It is a Feistel network, and needs no table.

    >>> permuted(np.arange(5), 5, [0]).tolist()
    [3, 4, 0, 2, 1]
    """
    bits = max((count - 1).bit_length(), 4)
    seeds = [np.uint64(reduce(mix, map(int, [*key, turn]), 1)) for turn in range(4)]
    result, outside = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(outside):  # the network permutes a power of 2, so a number that leaves the range goes through it again
        walked = result[outside]
        for seed, size in zip(seeds, [bits // 2, bits - bits // 2] * 2):
            low = walked & ((1 << size) - 1)
            walked = (low << (bits - size)) | ((walked >> size) ^ (mix(seed, low) >> (64 - bits + size)))
        result[outside] = walked
        outside = outside[walked >= count]
    return result.view(np.int64)


@dataclass
class Tape:
    """Documents end to end, and the rows that are cut from them, in the order in which they are delivered.

    Attributes:
        documents: in the order in which they lie, and `bounds` where each begins and the last ends.
        origins, counts: for each corpus of a mix, or else once: where its first row begins, and how many it has.
        key: the seed of the rows' order. None leaves them as they lie.
    """

    cutter: Cutter
    documents: np.ndarray
    bounds: np.ndarray
    origins: Sequence[int]
    counts: Sequence[int]
    key: Sequence[int] | None

    @classmethod
    def of(cls, cutter: Cutter, documents: np.ndarray, lengths: LengthsOf, key: Sequence[int] | None) -> Tape:
        """All the tokens of these documents."""
        bounds = _bounds(cutter, documents, lengths)
        return cls(cutter, documents, bounds, [0], [cutter.count_rows(int(bounds[-1]))], key)

    def __len__(self) -> int:
        return int(sum(self.counts))

    @property
    def padding(self) -> int:
        """That of the last row, which stays the last in any order."""
        end = self.origins[-1] + self.counts[-1] * self.cutter.width + self.cutter.lookahead
        return max(end - int(self.bounds[-1]), 0) if len(self) else 0

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """Where on the tape these rows begin."""
        if self.key is not None:
            full = len(self) - bool(self.padding)
            rows = rows.copy()
            rows[rows < full] = permuted(rows[rows < full], full, self.key)
        firsts = np.cumsum([0, *self.counts])
        corpora = firsts[1:].searchsorted(rows, "right")
        return np.array(self.origins)[corpora] + (rows - firsts[corpora]) * self.cutter.width

    def spans(self, rows: np.ndarray) -> Spans:
        spans = self.cutter.spans(self.bounds, self.starts(rows))
        return spans._replace(documents=self.documents[spans.documents].astype(np.int64))


def _bounds(cutter: Cutter, documents: np.ndarray, lengths: LengthsOf) -> np.ndarray:
    bounds = np.zeros(len(documents) + 1, np.int64)
    for at in range(0, len(documents), _CHUNK):
        places = cutter.places(lengths(documents[at : at + _CHUNK]))
        bounds[at + 1 : at + 1 + _CHUNK] = np.cumsum(places, dtype=np.int64) + bounds[at]
    return bounds


def places_in(cutter: Cutter, documents: np.ndarray, lengths: LengthsOf) -> int:
    """How much of a tape these documents take."""
    return sum(
        int(cutter.places(lengths(documents[at : at + _CHUNK])).sum()) for at in range(0, len(documents), _CHUNK)
    )


def document_order(count: int, key: Sequence[int] | None) -> np.ndarray:
    return np.arange(count, dtype=np.uint32) if key is None else hash_order(count, *key).astype(np.uint32)


def mixed_tape(
    cutter: Cutter,
    corpora: Sequence[np.ndarray],
    quotas: Sequence[int],
    lengths: LengthsOf,
    seed: int | None,
    epoch: int,
) -> Tape:
    """`quotas` are each corpus's rows in an epoch. A corpus is an endless tape of its documents, in a fresh order in
    each cycle, and each epoch goes on where the last one stopped. So every row is full, and from one corpus."""
    parts, origins, end = [], [], 0
    for number, (members, quota) in enumerate(zip(corpora, quotas)):
        if not quota:
            continue
        cycle_of = cache(partial(_cycle, cutter, members, lengths, None if seed is None else [seed, number]))
        start, size = epoch * quota * cutter.width, quota * cutter.width + cutter.lookahead
        total = places_in(cutter, members, lengths)
        for cycle in range(start // total, (start + size - 1) // total + 1):
            documents, bounds = cycle_of(cycle if seed is not None else 0)
            low, high = start - cycle * total, start + size - cycle * total
            first = max(int(bounds.searchsorted(low, "right")) - 1, 0)
            last = min(int(bounds.searchsorted(high)), len(documents))
            if low >= 0:
                origins.append(end + low - int(bounds[first]))
            parts.append(documents[first:last])
            end += int(bounds[last] - bounds[first])
    documents = np.concatenate(parts)
    counts = [quota for quota in quotas if quota]
    return Tape(cutter, documents, _bounds(cutter, documents, lengths), origins, counts, [seed or 0, epoch])


def _cycle(
    cutter: Cutter, members: np.ndarray, lengths: LengthsOf, key: list[int] | None, cycle: int
) -> tuple[np.ndarray, np.ndarray]:
    documents = members[document_order(len(members), key and [*key, cycle])]
    return documents, _bounds(cutter, documents, lengths)


def rows_per_step(batching: Batching, world_size: int, train: bool) -> int:
    """The rows of a whole global batch. Without `batching.global_batch`, of one batch on each rank."""
    rows, most = batching.global_rows, _most_rows(batching)
    if not (rows and batching.global_batch):
        return most * world_size
    fixed, width = batching.global_batch.micro_batches or 1, int(batching.pack or 1)
    if not train:
        return (most or -(-rows // (fixed * world_size))) * world_size
    if rows < world_size * fixed:
        key, unit = ("tokens", width) if batching.global_batch.tokens else ("samples", 1)
        raise RecipeError(
            f"batching.global_batch.{key}: that is {rows} rows of {width} tokens, too few for {world_size} ranks "
            f"to get a row in each of {fixed} micro-batches. Set it to {world_size * fixed * unit} or more"
        )
    if batching.global_batch.micro_batches and most and (needed := -(-rows // (most * world_size))) > fixed:
        raise RecipeError(
            f"batching.global_batch.micro_batches: {rows} rows do not fit in {fixed} micro-batches of "
            f"{most} rows on each of {world_size} ranks. Set it to {needed} or more"
        )
    return rows


def _most_rows(batching: Batching) -> int:
    """Those of one batch, or 0 without a budget."""
    limits = batching.batch_size, batching.max_tokens and batching.max_tokens // int(batching.pack or 1)
    return min(filter(None, limits), default=0)


class RowPlan:
    """An `EpochPlan` for the rows that are `due`. It is arithmetic, so a rank's work does not grow with the ranks.

    A global batch's rows go to each rank's first micro-batch, then to its second. So the rows that have been delivered
    are always the first so many.

    Args:
        is_last: the epoch ends with these rows, so that `drop_last` applies.
        terms_in: gives the measured loss terms of some rows.
    """

    repeated = 0

    def __init__(
        self,
        batching: Batching,
        world_size: int,
        train: bool,
        due: range,
        is_last: bool,
        terms_in: Callable[[range], float],
    ) -> None:
        self._size, self._most = rows_per_step(batching, world_size, train), _most_rows(batching)
        self._world_size, self._terms_in = world_size, terms_in
        self._global = batching.global_batch if train else None
        # An optimizer step keeps its rows on any number of ranks.
        self._origin = due.start - due.start % self._size if self._global else due.start
        self.dropped = (due.stop - self._origin) % self._size if batching.drop_last and train and is_last else 0
        self._due, self._total = range(due.start, due.stop - self.dropped), due.stop

    def __len__(self) -> int:
        return -(-(self._due.stop - self._origin) // self._size) if self._due else 0

    def items(self, number: int) -> range:
        first = self._origin + number * self._size
        return range(max(first, self._due.start), min(first + self._size, self._due.stop))

    def micro_batches(self, number: int, rank: int) -> list[np.ndarray]:
        rows = self.items(number)
        turns = self._turns(rows)
        own = range(rank, turns, self._world_size)
        return [np.arange(_share(rows, turns, turn), _share(rows, turns, turn + 1)) for turn in own]

    def first_row(self, number: int, micro_batch: int) -> int:
        """The first row of that micro-batch on any rank, or the end of the rows."""
        rows = self.items(number)
        return _share(rows, self._turns(rows), micro_batch * self._world_size) if rows else self._due.stop

    def _turns(self, rows: range) -> int:
        """The micro-batches of all ranks together."""
        if not self._global:
            return self._world_size
        return (self._global.micro_batches or -(-len(rows) // (self._most * self._world_size))) * self._world_size

    def filler(self, number: int) -> int:
        return self.items(number).start

    def terms(self, number: int) -> float:
        return self._terms_in(self.items(number)) if self._global else self._mean_terms

    @cached_property
    def _mean_terms(self) -> float:
        sampled = min(self._total, _SAMPLED)
        return self._terms_in(range(sampled)) * self._total / sampled / -(-self._total // self._size)

    def digest(self) -> str:
        """The rows follow from the recipe and the lengths alone, which the ranks compare besides."""
        return str(self._due)


def _share(rows: range, turns: int, turn: int) -> int:
    """Where one of so many even shares of the rows begins."""
    each, more = divmod(len(rows), turns)
    return rows.start + turn * each + min(turn, more)
