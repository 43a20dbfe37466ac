"""Streams of the `datasets` library: one reader's part of them, and reading them as Arrow tables."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from varlen._util import internals
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.ranks import Rank

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import IterableDataset

# Cutting files into row groups opens each of them on every rank, so many files are cut only if ranks would lack one.
_FEW_FILES = 64


class Reader(NamedTuple):
    """One of the processes that read a sharded stream."""

    rank: int
    world_size: int
    worker: int
    workers: int

    @property
    def number(self) -> int:
        return self.worker * self.world_size + self.rank

    @property
    def total(self) -> int:
        return self.workers * self.world_size


def is_hugging_face(source: object) -> bool:
    return any(base.__module__ == "datasets.iterable_dataset" for base in type(source).__mro__)


def counts_rows(stream: IterableDataset) -> bool:
    """Whether the stream has a `take` or a `skip`. Applied to each shard, these would mean other rows."""
    return internals.stream_has_stage(stream, "Take", "Skip")


def can_resume(stream: IterableDataset) -> bool:
    """The state of a shuffled stream leaves out the samples in its shuffle buffer."""
    return not internals.stream_has_stage(stream, "BufferShuffled")


def whole(stream: IterableDataset, world_size: int) -> IterableDataset:
    """A copy for one pass over all the rows, without a split among these ranks, which would be a second one."""
    if world_size == 1 or not _is_split(stream, world_size):
        return internals.stream_copy(stream, keep_split=True)
    if internals.stream_counts_rows_after_split(stream):
        raise VarlenError(
            "the stream has take or skip after split_dataset_by_node, so each rank has rows of its own, and "
            "build_loader would split them again. Pass sharded=True"
        )
    return internals.stream_copy(stream, keep_split=False)


def check_split(stream: IterableDataset, own: Rank) -> None:
    split = internals.stream_split(stream)
    if own.world_size > 1 and _is_split(stream, own.world_size) and split and split[0] != own.rank:
        raise VarlenError(
            f"the stream was split for node {split[0]}, and this loader is rank {own.rank}. "
            "Pass the stream as it was before split_dataset_by_node"
        )


def part(stream: IterableDataset, reader: Reader, order: list[int] | None) -> IterableDataset | None:
    """The rows of one reader, or None if it has none. `order` seeds a new deal of the shards to the ranks."""
    rank, world_size, worker, workers = reader
    split = internals.stream_split(stream) is not None
    if split and (world_size == 1 or counts_rows(stream)):  # it gives this rank's rows already
        own = internals.stream_copy(stream, keep_split=True)
        if counts_rows(stream) or workers == 1:
            return _every_nth(own, workers, worker)
        rank, world_size = internals.stream_split(stream)  # type: ignore[misc]
        if internals.stream_copy(stream, keep_split=False).num_shards != own.num_shards * world_size:
            return own if worker == 0 else None
        order = None
    stream = internals.stream_copy(stream, keep_split=False)
    if counts_rows(stream):
        return _every_nth(stream, reader.total, reader.number)
    if not split or reader.world_size > 1:
        stream = _with_enough_shards(stream, reader)
    if order and world_size > 1:
        stream = internals.stream_with_shards_shuffled(stream, np.random.default_rng(order))
    # With fewer shards than ranks, several ranks read the same ones and take turns at their rows.
    groups = world_size if stream.num_shards >= world_size else math.gcd(stream.num_shards, world_size)
    stream = stream.shard(groups, rank % groups, contiguous=False) if groups > 1 else stream
    workers = min(workers, stream.num_shards)
    if worker >= workers:
        return None
    stream = stream.shard(workers, worker, contiguous=False) if workers > 1 else stream
    return _every_nth(stream, world_size // groups, rank // groups)


def shuffle_seeds(stream: IterableDataset) -> list[object]:
    """What decides the order of the stream's rows and shards, which must be the same on all ranks."""
    return [generator.bit_generator.state for generator in internals.stream_generators(stream)]


def tables(stream: IterableDataset, rows: int) -> Iterator[pa.Table] | None:
    """The stream as Arrow tables of so many rows, or None where they would not hold the samples that it yields."""
    # `datasets` shuffles tables in another order than rows, after which `take` and `skip` would mean other rows.
    if not internals.stream_has_tables(stream) or (counts_rows(stream) and not can_resume(stream)):
        return None
    if not (stream.features and all(map(_is_plain, stream.features.values()))):
        return None
    return internals.stream_tables(stream, rows)


def format_shows(stream: IterableDataset, pipeline: Pipeline) -> bool:
    """Whether the stream has a format such as `torch`, which a transform or a `meta` field would see."""
    hands_on = pipeline.transforms or not all(field.dtype for field in pipeline.recipe.fields.values())
    return bool(hands_on) and internals.stream_format(stream) not in (None, "arrow")


def _is_plain(feature: object) -> bool:
    """Whether Arrow holds the feature's values as they are, with nothing to decode."""
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    name = type(feature).__name__
    if name in ("List", "LargeList", "Sequence"):
        return _is_plain(feature.feature)  # type: ignore[attr-defined]
    return name in ("Value", "ClassLabel")


def _is_split(stream: IterableDataset, world_size: int) -> bool:
    split = internals.stream_split(stream)
    if split and split[1] != world_size:
        raise VarlenError(
            f"the stream is already split among {split[1]} nodes, and build_loader splits it among "
            f"{world_size} ranks. Pass the stream as it was before split_dataset_by_node"
        )
    return split is not None


def _with_enough_shards(stream: IterableDataset, reader: Reader) -> IterableDataset:
    """Parquet files are cut into their row groups where whole ones cannot be dealt evenly."""
    shards = stream.num_shards
    uneven = shards % reader.world_size or shards < reader.total
    if uneven and (shards < reader.world_size or shards <= _FEW_FILES) and hasattr(stream, "reshard"):
        return stream.reshard()
    return stream


def _every_nth(stream: IterableDataset, step: int, offset: int) -> IterableDataset:
    return stream if step == 1 else internals.stream_every_nth(stream, step, offset)
