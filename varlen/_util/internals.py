"""Every use of another library's private parts. The trainers' loops have theirs in `integrations/`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as torch_worker

from varlen.errors import VarlenError

if TYPE_CHECKING:
    import datasets
    import numpy as np
    from datasets import IterableDataset
    from pyarrow import Table as ArrowTable
    from tqdm import tqdm
    from transformers import ProcessorMixin

tensor_length: Callable[[torch.Tensor], int] = torch._C.TensorBase.__len__  # type: ignore[attr-defined]
"""`len(tensor)` without its detour through Python, in a fifth of the time. A tensor with no axis gives 0."""


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """`size` zero bytes that start out in shared memory, as `default_collate` gets them in a worker."""
    return torch.UntypedStorage._new_shared(size)


def default_store() -> torch.distributed.Store:
    """The key-value store through which the ranks of the default process group met."""
    return torch.distributed.distributed_c10d._get_default_store()


@contextmanager
def worker_info_as(info: object) -> Iterator[None]:
    """Make `get_worker_info()` give `info`. With None, a stream that splits itself among workers gives everything."""
    own, torch_worker._worker_info = torch_worker._worker_info, info  # type: ignore[assignment]
    try:
        yield
    finally:
        torch_worker._worker_info = own


def replace_worker_dataset(dataset: object) -> None:
    """In a worker, set `get_worker_info().dataset`, which is read-only."""
    object.__setattr__(torch_worker._worker_info, "dataset", dataset)


def start_iterator(loader: DataLoader[Any], idle: Any, **attributes: object) -> Iterator[Any]:
    """torch's iterator over `loader`, which has these `attributes` while torch reads them.

    `idle` is an earlier such iterator with persistent workers. They serve again, unless one of them was killed.
    """
    own = {name: vars(loader)[name] for name in (*attributes, "_iterator")}
    is_alive = all(worker.is_alive() for worker in getattr(idle, "_workers", ()))
    vars(loader).update(attributes, _iterator=idle if is_alive else None)
    try:
        return DataLoader.__iter__(loader)
    finally:
        vars(loader).update(own)


def predicted_picture_tokens(processor: ProcessorMixin, size: tuple[int, int]) -> tuple[int | None, object]:
    """From a picture's height and width alone: its number of tokens and its grid of tiles, or None for each."""
    try:
        count = int(processor._get_num_multimodal_tokens(image_sizes=[size]).num_image_tokens[0])
    except Exception:  # not every processor has the method, and some have it only for their default settings
        return None, None
    try:
        grid = processor.image_processor.get_number_of_image_patches(*size, {})
    except Exception:
        return count, None
    return count, grid if isinstance(grid, tuple) else None


def progress_bar(title: str, total: int) -> tqdm:
    """tqdm's bar, or where that is not installed the plain stand-in that torch has for it."""
    return torch.hub.tqdm(total=total, desc=title, unit="sample")


def dataset_fingerprint(dataset: object) -> str:
    """What changes with the contents or format of a `datasets.Dataset`. `DataFile` has one too; others give ''."""
    return str(getattr(dataset, "_fingerprint", ""))


def dataset_order(dataset: datasets.Dataset) -> np.ndarray | None:
    """The row of `dataset.data` for each index, if the data set is shuffled or filtered."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().view("int64")


def decoded_columns(dataset: datasets.Dataset) -> frozenset[str]:
    """The columns whose stored values are not what indexing gives, such as `Audio` and `Image`."""
    return frozenset(name for name, decoded in dataset.features._column_requires_decoding.items() if decoded)


class PreparedForAccelerate:
    """`accelerator.prepare` asks a DataLoader this first. It would shard the loader again, or else do nothing."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        raise VarlenError(
            "accelerator.prepare cannot prepare a varlen loader, which shards itself. Leave it out of that call, and "
            "use loader = varlen.integrations.accelerate.prepare_loader(accelerator, loader)"
        )


def calling_lightning_trainer() -> Any:
    """Inside a sampler's `set_epoch`: the Lightning `Trainer` whose training loop called it, or None."""
    frame = sys._getframe(2).f_back
    is_fit_loop = frame and frame.f_globals.get("__name__", "").endswith(".loops.fit_loop")
    return frame.f_locals["self"].trainer if frame and is_fit_loop else None


class StreamStages:
    """Looks into a stream of the `datasets` library: a tree of stages, such as a reader under a map under a shuffle.

    Attributes:
        kinds: those of its stages, such as `Take`. A map that sees row numbers, or drops rows by them, is `Counting`.
        generators: those of its shuffles and interleavings.
        split: the rank and world size that `split_dataset_by_node` was given, if it was called.
        counts_rows_after_split: whether `take` or `skip` came after that, and so counts for each node.
        format: what `with_format` was given.
        has_tables: it gets its rows as Arrow tables, and has not been given a state that counts single rows.
    """

    def __init__(self, stream: IterableDataset) -> None:
        self._stream, stages = stream, [stream._ex_iterable]
        for stage in stages:
            stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
        self.kinds = {type(stage).__name__.removesuffix("ExamplesIterable") for stage in stages}
        if any(getattr(stage, name, False) for stage in stages for name in ("with_indices", "drop_last_batch")):
            self.kinds.add("Counting")
        self.generators = [stage.generator for stage in stages if getattr(stage, "generator", None)]
        self.split = stream._distributed and (stream._distributed.rank, stream._distributed.world_size)
        self.counts_rows_after_split = not all(getattr(stage, "split_when_sharding", True) for stage in stages)
        self.format = stream._formatting and stream._formatting.format_type
        self.has_tables = bool(stream._ex_iterable.iter_arrow) and not stream._starting_state_dict
        self._readers = [stage for stage in stages if hasattr(stage, "kwargs")]

    def shard_lists(self) -> dict[str, list[Any]]:
        """By name, the lists with an entry for each shard, such as `files`. None, if it joins several streams."""
        arguments, shards = self._readers[0].kwargs if len(self._readers) == 1 else {}, self._stream.num_shards
        return {name: each for name, each in arguments.items() if isinstance(each, list) and len(each) == shards}

    def copy(self, keep_split: bool = True) -> IterableDataset:
        """A copy with a position and an epoch of its own, with or without the effect of `split_dataset_by_node`."""
        stream, own = self._stream, object.__new__(type(self._stream))
        vars(own).update(vars(stream), _ex_iterable=_copied_stage(stream._ex_iterable), _epoch=stream.epoch)
        own._distributed = stream._distributed if keep_split else None
        return own

    def with_shards(self, shards: list[int]) -> IterableDataset:
        """A copy with only these shards, of a stream that has `shard_lists`."""
        [reader] = StreamStages(own := self.copy())._readers
        reader.kwargs = reader.kwargs | {name: [each[at] for at in shards] for name, each in self.shard_lists().items()}
        return own

    def with_shards_shuffled(self, generator: np.random.Generator) -> IterableDataset:
        """A copy with its shards in another order, and no shuffle buffer added."""
        own = self.copy()
        own._ex_iterable = own._ex_iterable.shuffle_data_sources(generator)
        return own

    def every_nth(self, step: int, offset: int) -> IterableDataset:
        """The rows `offset`, `offset + step` and so on."""
        return self._stream if step == 1 else self._stream._step(step, offset)

    def tables(self, rows: int) -> Iterator[ArrowTable]:
        """`stream.with_format("arrow").iter(rows)`, except that the stream's own epoch and state stay in use."""
        self._stream._formatting = self._stream.with_format("arrow")._formatting
        return self._stream.iter(rows)


def _copied_stage(stage: Any) -> Any:
    own = copy.copy(stage)
    if hasattr(own, "ex_iterable"):
        own.ex_iterable = _copied_stage(own.ex_iterable)
    elif hasattr(own, "ex_iterables"):
        own.ex_iterables = list(map(_copied_stage, own.ex_iterables))
    return own
