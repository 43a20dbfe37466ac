"""Streams of the `datasets` library: one reader's part of them, and reading them as Arrow tables."""

from __future__ import annotations

import heapq
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from varlen._util.internals import StreamStages
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.ranks import Reader
from varlen.loading.workers import chunk_size

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import IterableDataset

# Cutting files into row groups opens each of them on every rank, so many files are cut only if ranks would lack one.
_FEW_FILES = 64
_ROWWISE = {"", "Arrow", "RebatchedArrow", "Formatted", "SelectColumnsIterable", "Mapped", "Filtered", "Repeat"}
_ROWWISE |= {"BufferShuffled", "InterleavedShards", "VerticallyConcatenatedMultiSources"}
_INTERLEAVING = {"CyclingMultiSources", "RandomlyCyclingMultiSources"}
# Parts are even enough if the ranks, to keep up with the largest, repeat no more than this share of the rows.
_UNEVEN = 0.02
# Past so many ranks, reading all rows on each costs more than uneven parts do.
_MOST_SHARING = 8


def is_hugging_face(source: object) -> bool:
    return any(base.__module__ == "datasets.iterable_dataset" for base in type(source).__mro__)


def is_rowwise(stream: IterableDataset, interleaved: bool = False) -> bool:
    """Whether the stream is known to give the same rows however its shards are divided or ordered.

    `take`, `skip`, `add_column` and a map `with_indices` count rows, and so would mean other ones. `interleaved` also
    allows `interleave_datasets`, which may be reshuffled, though on a part of its shards it would stop elsewhere.
    """
    return StreamStages(stream).kinds <= (_ROWWISE | _INTERLEAVING if interleaved else _ROWWISE)


def can_resume(stream: IterableDataset) -> bool:
    """The state of a shuffled stream leaves out the samples in its shuffle buffer."""
    return "BufferShuffled" not in StreamStages(stream).kinds


def part(stream: IterableDataset, reader: Reader, deal: list[int] | None, every_worker: bool) -> IterableDataset | None:
    """A copy for one pass over the rows of one reader, or None if it has none.

    Args:
        deal: seeds a new deal of the shards to the ranks.
        every_worker: workers for which there is no shard share one, instead of staying idle.
    """
    stages, (_, world_size, worker, workers, sharded) = StreamStages(stream), reader
    if is_split_among_ranks := stages.split and world_size > 1:
        _check_split(stages, reader)
    if not sharded:  # the plan divides the rows among the ranks
        return stages.copy(keep_split=not is_split_among_ranks)
    own, unsplit, sharing, turn = stages.copy(), stages.copy(keep_split=False), 1, 0
    if not is_rowwise(stream):
        return StreamStages(own).every_nth(*((workers, worker) if stages.split else (reader.parts, reader.part)))
    if not stages.split or world_size > 1:
        own, sharing, turn = _rank_part(unsplit, reader, deal)
    elif workers > 1 and unsplit.num_shards == own.num_shards * stages.split[1]:  # its node has whole shards
        own = unsplit.shard(stages.split[1], stages.split[0], contiguous=False)
    else:
        return StreamStages(own).every_nth(workers, worker)
    if every_worker and own.num_shards < workers:
        return StreamStages(own).every_nth(sharing * workers, turn * workers + worker)
    workers = min(workers, own.num_shards)
    if worker >= workers:
        return None
    return StreamStages(own.shard(workers, worker, contiguous=False) if workers > 1 else own).every_nth(sharing, turn)


def _check_split(stages: StreamStages, reader: Reader) -> None:
    (node, nodes), remedy = stages.split, "Pass the stream as it was before split_dataset_by_node"
    if nodes != reader.world_size:
        cause = f"the stream is already split among {nodes} nodes, and build_loader splits it among"
        raise VarlenError(f"{cause} {reader.world_size} ranks. {remedy}")
    if reader.sharded and node != reader.rank:
        raise VarlenError(f"the stream was split for node {node}, and this loader is rank {reader.rank}. {remedy}")
    if not reader.sharded and stages.counts_rows_after_split:
        raise VarlenError(
            "the stream has take or skip after split_dataset_by_node, so each rank has rows of its own, and "
            "build_loader would split them again. Pass sharded=True"
        )


def _rank_part(stream: IterableDataset, reader: Reader, deal: list[int] | None) -> tuple[IterableDataset, int, int]:
    """The rank's shards, how many ranks read those, and this one's turn at their rows."""
    rank, world_size, count = reader.rank, reader.world_size, stream.num_shards
    is_awkward = count % world_size or count < reader.parts
    if is_awkward and (count < world_size or count <= _FEW_FILES):
        stream = stream.reshard()  # Parquet files are cut into their row groups
    if world_size == 1:
        return stream, 1, 0
    if deal:
        stream = StreamStages(stream).with_shards_shuffled(np.random.default_rng(deal))
    sizes = _shard_sizes(stream)
    if len(sizes) >= world_size and not _is_even([sum(sizes[each::world_size]) for each in range(world_size)]):
        # The largest shard goes to the rank that has least, and so on. Shards of like size keep their random order.
        loads, shards = [(0, each) for each in range(world_size)], []
        for shard in sorted(range(len(sizes)), key=lambda shard: -round(8 * math.log(sizes[shard] + 1))):
            load, taker = heapq.heappop(loads)
            heapq.heappush(loads, (load + sizes[shard], taker))
            shards += [shard] if taker == rank else []
        if _is_even([load for load, _ in loads]) or (world_size > _MOST_SHARING and min(loads)[0]):
            return StreamStages(stream).with_shards(sorted(shards)), 1, 0
        return stream, world_size, rank
    # With fewer shards than ranks, several ranks read the same ones.
    groups = world_size if stream.num_shards >= world_size else math.gcd(stream.num_shards, world_size)
    if len(sizes) == stream.num_shards and not _is_even([sum(sizes[each::groups]) for each in range(groups)]):
        groups = 1
    stream = stream.shard(groups, rank % groups, contiguous=False) if groups > 1 else stream
    return stream, world_size // groups, rank // groups


def _is_even(parts: list[int]) -> bool:
    return max(parts) * len(parts) <= (1 + _UNEVEN) * sum(parts) + len(parts)


def _shard_sizes(stream: IterableDataset) -> list[int]:
    """Each shard's rows or bytes, where that can be told without reading it. Otherwise none."""
    lists = StreamStages(stream).shard_lists()
    if "shards" in lists and all(hasattr(shard, "num_rows") for shard in lists["shards"]):
        return [shard.num_rows for shard in lists["shards"]]
    files = lists.get("files") or lists.get("base_files") or []
    if not all(isinstance(file, str) and os.path.isfile(file) for file in files):
        return []
    if "row_groups_list" not in lists or len(set(files)) > _FEW_FILES:
        return list(map(os.path.getsize, files)) if len(set(files)) == len(files) else []
    import pyarrow.parquet as pq

    footers = {file: pq.read_metadata(file) for file in set(files)}
    return [
        sum(footers[file].row_group(each).num_rows for each in groups) if groups else footers[file].num_rows
        for file, groups in zip(files, lists["row_groups_list"])
    ]


def shuffle_seeds(stream: IterableDataset) -> list[object]:
    """What decides the order of the stream's rows and shards, which must be the same on all ranks."""
    return [generator.bit_generator.state for generator in StreamStages(stream).generators]


def tables(stream: IterableDataset, pipeline: Pipeline) -> Iterator[pa.Table] | None:
    """The stream as Arrow tables, or None where they would not hold the samples that it yields."""
    stages = StreamStages(stream)
    # A transform or a `meta` field would see a format such as `torch`.
    hands_on = pipeline.transforms or not all(field.dtype for field in pipeline.recipe.fields.values())
    if (hands_on and stages.format not in (None, "arrow")) or not (stream.features and _is_plain(stream.features)):
        return None
    # `datasets` shuffles tables in another order than rows, after which `take` and `skip` would mean other rows.
    keeps_rows = is_rowwise(stream, interleaved=True) or can_resume(stream)
    return stages.tables(chunk_size(pipeline)) if stages.has_tables and keeps_rows else None


def _is_plain(feature: object) -> bool:
    """Whether Arrow holds the feature's values as they are, with nothing to decode."""
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    name = type(feature).__name__
    if name in ("List", "LargeList", "Sequence"):
        return _is_plain(feature.feature)  # type: ignore[attr-defined]
    return name in ("Value", "ClassLabel")
