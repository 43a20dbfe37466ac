"""Every use of another library's private parts. Each has a test of its name in `tests/project/test_internals.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as torch_worker

if TYPE_CHECKING:
    import datasets
    import numpy as np
    from accelerate import Accelerator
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


def forget_dead_workers(loader: DataLoader[object]) -> None:
    """Make a DataLoader start new persistent workers if one of its own was killed."""
    if not all(worker.is_alive() for worker in getattr(loader._iterator, "_workers", ())):
        loader._iterator = None


@contextmanager
def accelerate_iterating(accelerator: Accelerator, loader: object) -> Iterator[None]:
    """Make `loader` the one whose `end_of_dataloader` and `remainder` Accelerate reads."""
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)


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


class TrlPreparation:
    """Before one of TRL's trainers among a class's bases, this keeps it from tokenizing and appending an EOS."""

    def _leaves_data_to_trl(self) -> bool:
        return False

    def _prepare_dataset(self, dataset: object, *args: object, **kwargs: object) -> object:
        if self._leaves_data_to_trl():
            return super()._prepare_dataset(dataset, *args, **kwargs)  # type: ignore[misc]
        return dataset


def progress_bar(title: str, total: int) -> tqdm:
    """tqdm's bar, or where that is not installed the plain stand-in that torch has for it."""
    return torch.hub.tqdm(total=total, desc=title, unit="sample")


def dataset_fingerprint(dataset: object) -> str:
    """What changes with the contents or format of a `datasets.Dataset`. `DataFile` has one too; others give ''."""
    return str(getattr(dataset, "_fingerprint", ""))


def dataset_order(dataset: datasets.Dataset) -> np.ndarray | None:
    """The row of `dataset.data` for each index, if the data set is shuffled or filtered."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def decoded_columns(dataset: datasets.Dataset) -> frozenset[str]:
    """The columns whose stored values are not what indexing gives, such as `Audio` and `Image`."""
    return frozenset(name for name, decoded in dataset.features._column_requires_decoding.items() if decoded)
