"""Fetching samples by index from any map-style data set, by column where it is an Arrow table underneath."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from varlen._util import internals
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError, brief
from varlen.io.arrow import ArrowTable, Numbers, RowBatch
from varlen.io.arrow.chunks import number_type
from varlen.io.arrow.table import JoinedTables, Sample, gather
from varlen.io.in_memory import is_instance, is_table, pandas_rows
from varlen.io.tables import DataFile
from varlen.loading import digests
from varlen.loading.copies import is_refilled, own_copy
from varlen.loading.failures import add_note

if TYPE_CHECKING:
    import datasets
    import pyarrow as pa

_TABLE_FORMATS = ("arrow", "pandas", "polars")  # in which a `datasets.Dataset` gives tables, and no rows
_ARRAY_FORMATS = ("numpy", "torch")


class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class NamedDatasets:
    """Data sets end to end, in the order of the dict. This is the order that `batch.indices` counts in."""

    def __init__(self, datasets: Mapping[str, MapDataset]) -> None:
        self.datasets, self.parts = datasets, list(datasets.values())
        self._size, self._reader = sum(map(size_of, self.parts)), SampleReader(self)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> object:
        return self._reader.fetch([range(self._size)[index]])[0]

    def __reduce__(self) -> tuple[object, ...]:
        return NamedDatasets, (self.datasets,)


def size_of(dataset: object) -> int:
    """The size of a map-style data set, or an error for anything else."""
    if isinstance(dataset, IterableDataset):
        raise VarlenError("a stream cannot be measured ahead. Pass it to build_loader, which measures as it reads")
    if isinstance(dataset, str | bytes) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise VarlenError(
            f"the data set is a {type(dataset).__name__}; expected samples with len() and indexing, "
            "such as a list, or for a stream a torch IterableDataset"
        )
    if isinstance(dataset, dict) and dataset and all(isinstance(key, str) for key in dataset):
        raise VarlenError(
            f"the data set is a {type(dataset).__name__} with the keys {brief(list(dataset), 200)}; expected samples "
            "by index. Pass one of its splits, or set batching.mix to train on several data sets"
        )
    return len(dataset)


class SampleReader:
    """Reads a data set's samples. It pickles as the data set does, and looks at it again in each process."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._is_subset = dataset, type(dataset) is Subset
        inner = {Subset: "dataset", ConcatDataset: "datasets", NamedDatasets: "parts"}.get(type(dataset))
        parts = getattr(dataset, inner) if inner else ()
        self._parts = list(map(SampleReader, [parts] if self._is_subset else parts))
        self._firsts = np.cumsum([0, *(len(part.dataset) for part in self._parts)])
        self._refills = False
        self._seen: object = None  # what `_table` was made from
        self._table: ArrowTable | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return SampleReader, (self.dataset,)

    @property
    def fingerprint(self) -> str:
        """Changes with the contents of a `datasets.Dataset` or a `DataFile`, also through torch's wrappers."""
        inner = "+".join(part.fingerprint for part in self._parts)
        if self._is_subset:
            return digests.of_json([inner, digests.of_arrays([np.asarray(self.dataset.indices)])])
        return inner or str(getattr(self.dataset, "cache_key", "") or internals.dataset_fingerprint(self.dataset))

    @property
    def tells_changes(self) -> bool:
        """Whether `fingerprint` covers every sample. One that a wrapper or a subclass only takes over does not."""
        if self._parts:
            return all(part.tells_changes for part in self._parts)
        dataset = self.dataset
        return bool(getattr(dataset, "cache_key", "")) or type(dataset) is DataFile or _is_plain_dataset(dataset)

    @cached_property
    def in_memory(self) -> bool:
        """Whether a sample costs next to nothing to fetch, and can change without the data set telling."""
        if self._is_subset:
            return self._parts[0].in_memory
        return type(self.dataset) in (list, tuple) or is_table(self.dataset) or _is_pandas(self.dataset)

    @property
    def table(self) -> ArrowTable | None:
        """The table whose rows its samples are, if there is one."""
        return self._parts[0].table if self._is_subset else self._current_table()

    def open_columns(self, pipeline: Pipeline) -> None:
        """Open those of a table that the recipe reads, so that workers that are forked later need not."""
        if self.table:
            pipeline.read(self.fetch([]), [], 0)

    def check_unchanged(self) -> None:
        """Raise an error if a `DataFile` that is read by column has been written since it was opened."""
        for part in self._parts:
            part.check_unchanged()
        if type(self.dataset) is DataFile and self._current_table():
            self.dataset._check_unchanged()

    def fetch(self, indices: Sequence[int], to_keep: bool = False) -> Sequence[object]:
        """One sample cannot show that the data set refills an array, so if it is fetched `to_keep`, it is copied."""
        dataset = self.dataset
        if type(dataset) is list:
            return [dataset[index] for index in indices]
        if self._is_subset:
            places = range(self._firsts[-1])  # a Subset may count from the end
            return self._parts[0].fetch([places[int(dataset.indices[index])] for index in indices], to_keep)
        if table := self._current_table():
            return table.fetch(indices)
        if self._parts:  # a part's samples must outlast the reading of the next part, which may fill the same array
            of_part = partial(SampleReader.fetch, to_keep=to_keep or len(indices) > 1)
            return gather(self._parts, self._firsts, np.array(indices, int), of_part)
        if self.in_memory:
            return pandas_rows(dataset, indices) if _is_pandas(dataset) else _fetch_rows(dataset, indices)
        if not (self._refills or (to_keep and len(set(indices)) == 1)):
            if not is_refilled(samples := _fetch_rows(dataset, indices), indices):
                return samples
            self._refills = True
        return [own_copy(sample) for index in indices for sample in _fetch_rows(dataset, [index])]

    def _current_table(self) -> ArrowTable | None:
        if self._parts and not self._is_subset:
            tables: list[Any] = [part._current_table() for part in self._parts]
            if self._seen != tables:
                self._table, self._seen = JoinedTables(tables, self._firsts) if all(tables) else None, tables
        elif self._seen != (fingerprint := internals.dataset_fingerprint(self.dataset)):  # as after `set_transform`
            self._table, self._seen = _as_table(self.dataset), fingerprint
        return self._table


def _is_plain_dataset(dataset: object) -> bool:
    """Whether it is a `datasets.Dataset`, and of no subclass."""
    return type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)


def _is_pandas(dataset: object) -> bool:
    return is_instance(dataset, "pandas", "DataFrame", "Series")


def _fetch_rows(dataset: MapDataset, indices: Sequence[int]) -> list[object]:
    samples: list[object] = []
    together = getattr(dataset, "__getitems__", None)
    try:
        if together and indices:
            samples = list(together(list(indices)))
        else:
            for index in indices:
                samples.append(dataset[index])
    except Exception as error:
        which = f"the samples {brief(list(indices), 400)}" if together else f"sample {indices[len(samples)]}"
        if isinstance(error, StopIteration):  # it would pass for the end of the epoch
            raise VarlenError(f"the data set raised StopIteration for {which}. Give None to skip a sample") from error
        add_note(error, f"The data set raised this while varlen read {which}.")
        raise
    if len(samples) != len(indices):
        raise VarlenError(
            f"the data set's __getitems__ gave {len(samples)} items for the {len(indices)} indices "
            f"{brief(list(indices), 200)}. Return a list with a sample for each index, and None for one to skip"
        )
    return samples


def _as_table(dataset: Any) -> ArrowTable | None:
    """The table behind a data set, unless code of the user's stands between the two."""
    if type(dataset) is DataFile:
        return dataset._arrow_table()
    if _is_plain_dataset(dataset):
        form = dataset.format
        is_plain = form["type"] in (None, *_ARRAY_FORMATS) and not form["format_kwargs"]
        return _DatasetTable(dataset) if is_plain or form["type"] in _TABLE_FORMATS else None
    return ArrowTable(dataset) if is_instance(dataset, "pyarrow", "Table", "RecordBatch") else None


class _DatasetTable(ArrowTable):
    """A `datasets.Dataset`. A column that its features decode, or its format changes, is fetched through it."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        form, table = dataset.format, dataset.data.table
        shown = [name for name in table.column_names if form["output_all_columns"] or name in form["columns"]]
        super().__init__(table.select(shown), internals.dataset_order(dataset))
        self._formatted = frozenset(form["columns"] if form["type"] in _ARRAY_FORMATS else ())
        self._decoded, self._features = internals.decoded_columns(dataset), dataset.features
        self._only = cache((dataset.with_format() if form["type"] in _TABLE_FORMATS else dataset).select_columns)

    def undecoded(self) -> ArrowTable:
        return ArrowTable(self.table, self._order)

    def samples(self, rows: RowBatch, names: Sequence[str]) -> list[Sample]:
        stored = [name for name in names if self.reader(name, Numbers.PYTHON)]
        samples = super().samples(rows, stored)
        for name in filterfalse(stored.__contains__, names):
            for sample, own in zip(samples, _fetch_rows(self._only(name), rows.indices)):
                sample[name] = own[name]  # type: ignore[index]
        return samples

    def _widest_float(self, name: str) -> type[np.floating]:
        return np.float32 if name in self._formatted else np.float64

    def _column(self, name: str, numbers: Numbers) -> pa.ChunkedArray | None:
        column, feature = self.table.column(name), self._features[name]
        if name in self._formatted:  # these formats make arrays of int64 and float32, which changes only a float64
            dtype, _ = number_type(column.type)
            exact = str(column.type).endswith("string") if dtype is None else dtype not in (np.float64, np.uint64)
            return column if exact and numbers is not Numbers.PYTHON and name not in self._decoded else None
        each = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        is_plain_picture = is_instance(each, "datasets", "Image", "Video") and getattr(each, "mode", None) is None
        return column if name not in self._decoded or (is_plain_picture and numbers is Numbers.PICTURES) else None
