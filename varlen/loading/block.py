"""A block: samples with their lengths, which are planned together. A data set is one, and so is a stream's buffer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from varlen._util.draws import Draws
from varlen.batch import Batch, as_filler
from varlen.collate.work import GroupRows, Work
from varlen.layout.truncation import Pieces
from varlen.loading import bitmaps
from varlen.loading.position import BufferMark
from varlen.loading.store import Store
from varlen.sampling.epochs import EpochPlan, EpochPlanner
from varlen.sampling.items import Items
from varlen.sampling.mixing import MixedEpochs
from varlen.sampling.rows import RowPlan

# A mix may hold a sample several times in an epoch. Copy `c` draws its windows and masks as if its index were so much
# higher for each `c`.
_COPY = 1 << 44

Tally = Callable[[int, int], str]
"""The items that all ranks have had after so many global batches and micro-batches of a plan, as a state lists them."""


class Request(NamedTuple):
    """All that a process must be told to make one batch from its store.

    Attributes:
        indices: the samples to read.
        measured: by field, the steps that each sample was planned with.
        pieces: what the batch takes of its samples, unless it takes them whole.
        details: what the store needs beside the indices. See its `read`.
        draw_keys: what stands for the indices in random draws, where some samples are copies.
        is_filler: the batch only keeps this rank in step with the others.
    """

    indices: list[int]
    epoch: int
    measured: dict[str, list[int]]
    pieces: Pieces | None = None
    details: Any = ()
    draw_keys: list[int] | None = None
    is_filler: bool = False

    def collate(self, store: Store, groups: dict[str, GroupRows] | None = None) -> Batch:
        """`groups` are its samples, if they have been read."""
        indices, epoch, measured, pieces, details, draw_keys, is_filler = self
        pipeline, recipe = store.pipeline, store.pipeline.recipe
        if groups:
            work = Work(len(indices), indices, Draws(recipe.seed, epoch, indices))
            work.groups = groups
        else:
            work = store.read(indices, epoch, details)
        if draw_keys:
            work.draws = Draws(recipe.seed, epoch, draw_keys)
        # An empty batch needs no warning if it only keeps a rank in step, or if the loader puts a filler in its place.
        is_quiet = not indices or (recipe.on_error == "reject" and pipeline.train and recipe.on_empty != "raise")
        batch = pipeline.finish(work, pieces, measured, [] if is_quiet else None)
        return as_filler(batch) if is_filler else batch


@dataclass(kw_only=True)
class Block(ABC):
    """An *item* is what a plan puts into batches: a sample, a piece of a split one, or a row of concatenated ones.

    Attributes:
        store: has the samples. None for a sampler, which reads none.
        rejected: a byte for each sample that is in no batch: the code of its reason.
        indices: each sample's index, unless that is its place in the block.
        same_size: for a mix of data sets, whether the epoch was drawn with a fixed number of samples.
        repeated: the samples that a stream gives for a second time in this epoch.
        mark, last: what finds a buffer again, and whether the epoch ends with this block.
        fingerprint: in a sharded stream, what tells this reader's first buffer from another's.
    """

    store: Store | None
    rejected: bytes
    indices: np.ndarray | None = None
    same_size: bool = False
    repeated: int = 0
    mark: BufferMark | None = None
    last: bool = True
    fingerprint: str | None = None

    @abstractmethod
    def plan(self, epoch: int, before: str) -> tuple[EpochPlan | RowPlan, Tally]:
        """Plan the items that are not among those delivered `before`."""

    @abstractmethod
    def requests(self, batches: Sequence[np.ndarray], epoch: int) -> list[Request]:
        """The request for each of these batches of items."""


@dataclass(kw_only=True)
class SampleBlock(Block):
    """A block whose items are samples, or pieces of them.

    Attributes:
        items, planner, key: this epoch's items, what plans them for the ranks that share the block, and its seed.
        lengths: by field, each sample's steps, for the fields that are read again and so may have changed.
        first_pieces: where a field splits, the number of each sample's first piece, and of all pieces at the end.
        mix, selected, copies: for a mix of data sets, the sample or piece that each item is, and which copy of it.
        count: the global batches to make, unless the planner decides.
    """

    items: Items
    planner: EpochPlanner
    key: Sequence[int]
    lengths: Mapping[str, np.ndarray]
    first_pieces: np.ndarray | None = None
    mix: MixedEpochs | None = None
    selected: np.ndarray | None = None
    copies: np.ndarray | None = None
    count: int | None = None

    def plan(self, epoch: int, before: str) -> tuple[EpochPlan, Tally]:
        size = len(self.items)
        remaining = bitmaps.absent(before, size) if before else None
        plan = self.planner.plan(epoch, remaining, self.count)
        return plan, _BitTally(plan, size, before)

    def requests(self, batches: Sequence[np.ndarray], epoch: int) -> list[Request]:
        return [self._request(items, epoch) for items in batches]

    def _request(self, items: np.ndarray, epoch: int) -> Request:
        copies = None if self.copies is None else self.copies[items].astype(np.int64) * _COPY
        samples = items if self.selected is None else self.selected[items]
        pieces, counts = None, []
        if (firsts := self.first_pieces) is not None:  # a sample is read once, however many of its pieces are here
            owners = firsts.searchsorted(samples, "right") - 1
            position_of: dict[int, int] = {}
            keys = (owners if copies is None else owners + copies).tolist()
            positions = [position_of.setdefault(key, len(position_of)) for key in keys]
            pieces = Pieces(positions, (samples - firsts[owners]).tolist())
            distinct = np.array(list(position_of), dtype=np.int64)
            samples = distinct % _COPY
            copies = None if copies is None else distinct - samples
            counts = (firsts[samples + 1] - firsts[samples]).tolist()
        indices = samples if self.indices is None else self.indices[samples]
        measured = {name: lengths.take(samples).tolist() for name, lengths in self.lengths.items()}
        draw_keys = None if copies is None else (indices + copies).tolist()
        return Request(indices.tolist(), epoch, measured, pieces, counts, draw_keys)


class _BitTally:
    """A `Tally` with a bit for each item. Each call adds only the batches since the last."""

    def __init__(self, plan: EpochPlan, size: int, before: str) -> None:
        self._plan, self._size, self._before = plan, size, before
        self._bits, self._batches = np.zeros(0, np.uint8), -1  # the items of so many global batches

    def __call__(self, batches: int, micro_batches: int) -> str:
        plan = self._plan
        if 0 <= self._batches <= batches <= self._batches + 64:
            for number in range(self._batches, batches):
                bitmaps.add(self._bits, plan.items(number))
        else:
            self._bits = bitmaps.decode(self._before, self._size)
            bitmaps.add(self._bits, plan.before(batches))
        self._batches, bits = batches, self._bits
        if micro_batches:
            begun = [plan.micro_batches(batches, rank)[:micro_batches] for rank in range(plan.world_size)]
            bitmaps.add(bits := bits.copy(), np.concatenate([items for own in begun for items in own]))
        return bitmaps.encode(bits)
