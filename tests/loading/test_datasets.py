"""Every kind of data set gives the batches that a list of its rows gives."""

import contextlib
import io
import os

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import varlen
from tests.loading.helpers import FRESH
from tests.sampling.helpers import Counting, contents, numbered, recipe
from varlen.io.arrow import ArrowTable, Numbers, RowBatch
from varlen.io.ragged import Ragged

ROWS = [
    {"ids": list(range(index, index + 1 + index % 9)), "pair": {"en": "x" * (index % 5 + 1)}, "y": index % 3, "z": 0.5}
    for index in range(60)
]
FIELDS = {
    "ids": {"kind": "text"},
    "en": {"kind": "text", "key": "pair.en", "tokenizer": "bytes"},
    "y": {"kind": "label"},
    "z": {"kind": "label", "dtype": "float32"},
    "absent": {"kind": "text", "optional": True},
}
CFG = {"fields": FIELDS, "batching": {"batch_size": 8}}


def epoch(dataset, cfg=CFG, **options):
    loader = varlen.build_loader(cfg, dataset, **options)
    return [(batch.indices, {key: np.asarray(value).tolist() for key, value in batch.items()}) for batch in loader]


@pytest.fixture(scope="module")
def stored():
    return datasets.Dataset.from_list(ROWS)


VIEWS = {
    "plain": lambda data: data,
    "shuffled": lambda data: data.shuffle(seed=1),
    "filtered": lambda data: data.filter(lambda row: row["y"]).shuffle(seed=2),
    "sliced": lambda data: data.select(range(7, 40)),
    "concatenated": lambda data: datasets.concatenate_datasets([data.shuffle(seed=3), data.select(range(5, 9)), data]),
    "side by side": lambda data: datasets.concatenate_datasets(
        [data.select_columns(["ids", "y"]), data.select_columns(["pair", "z"]).shuffle(seed=4)], axis=1
    ),
    "torch's concatenation": lambda data: ConcatDataset([data.shuffle(seed=6), data.select([]), data.select([3])]),
    "subset": lambda data: Subset(data.shuffle(seed=5), torch.arange(50, 10, -1).tolist()),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_dataset_is_read_by_column(stored, view, monkeypatch):
    dataset = VIEWS[view](stored)
    expected = epoch([dataset[index] for index in range(len(dataset))])
    monkeypatch.delattr(datasets.Dataset, "__getitem__")
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda *_: pytest.fail("a row was read"), raising=False)
    monkeypatch.setattr(RowBatch, "__iter__", lambda _: pytest.fail("rows were built"))
    assert epoch(dataset) == expected


@pytest.mark.parametrize("form", ["numpy", "torch", "arrow", "pandas"])
def test_each_format_gives_the_same_batches(stored, form):
    assert epoch(stored.shuffle(seed=1).with_format(form)) == epoch(list(stored.shuffle(seed=1)))


def test_a_format_hides_columns_rounds_floats_and_reaches_meta():
    dataset = datasets.Dataset.from_dict({"x": [[0.1, 0.2]], "hidden": [1], "note": [[1, 2]]})
    fields = {"x": {"kind": "array", "dtype": "float64"}, "hidden": {"kind": "label", "optional": True}}
    cfg = {"fields": fields | {"note": {"kind": "meta"}}, "batching": {"batch_size": 1}}
    [batch] = varlen.build_loader(cfg, dataset.with_format("torch", columns=["x", "note"]))
    assert batch["x"].tolist() == [np.float32([0.1, 0.2]).tolist()]
    assert batch["hidden_present"].tolist() == [False]
    assert isinstance(batch["note"][0], torch.Tensor)
    [batch] = varlen.build_loader(cfg, dataset)
    assert (batch["x"].tolist(), batch["hidden"].tolist(), batch["note"]) == ([[0.1, 0.2]], [1], [[1, 2]])


def test_a_transform_or_a_subclass_is_honoured_also_when_set_later():
    class Doubled(datasets.Dataset):
        def __getitems__(self, indices):
            return [{"ids": [2 * each for each in row["ids"]]} for row in super().__getitems__(indices)]

    dataset, cfg = datasets.Dataset.from_dict({"ids": [[1, 2]]}), recipe(batch_size=1)
    loader = varlen.build_loader(cfg, dataset)
    assert contents(loader) == [([0], [[1, 2]])]
    assert contents(varlen.build_loader(cfg, Doubled(dataset.data))) == [([0], [[2, 4]])]
    dataset.set_transform(lambda rows: {"ids": [ids[::-1] for ids in rows["ids"]]})
    assert contents(loader) == [([0], [[2, 1]])]


def test_features_are_decoded_and_array_features_are_frames():
    PIL.Image.new("L", (3, 2), 7).save(png := io.BytesIO(), "png")
    features = datasets.Features(scan=[datasets.Image()], frames=datasets.Array2D((None, 2), "float32"))
    rows = {"scan": [[{"bytes": png.getvalue(), "path": None}] * 2], "frames": [[[1, 2], [3, 4], [5, 6]]]}
    cfg = {"fields": {"scan": {"kind": "image"}, "frames": {"kind": "array"}}, "batching": {"batch_size": 1}}
    [batch] = varlen.build_loader(cfg, datasets.Dataset.from_dict(rows, features))
    assert (batch["scan"].tolist(), batch["frames"].tolist()) == ([[[[7] * 3] * 2] * 2], rows["frames"])


def test_a_transform_gets_the_dtype_that_a_list_would_give():
    table = pa.table({"ids": pa.array([[100, 120]], pa.list_(pa.int8()))})
    collate = varlen.build_collator(recipe(), transforms={"ids": lambda ids: ids * 2})
    assert collate(table)["ids"].tolist() == [[200, 240]]


def test_tables_and_data_frames_are_data_sets_and_batches():
    table, expected = pa.Table.from_pylist(ROWS), epoch(ROWS)
    frame = pd.DataFrame(ROWS, index=range(100, 40, -1))
    collate = varlen.build_collator(CFG)
    for given in (table, table.to_batches()[0], frame, table.to_pandas()):
        assert epoch(given) == expected
        assert torch.equal(collate(given)["en"], collate(ROWS)["en"])
        assert varlen.check(CFG, given, spawn=False).samples == 60


def test_a_data_frames_gaps_are_absent_and_a_series_goes_by_position():
    frame = pd.DataFrame({"text": ["ab", None, np.nan], "y": pd.array([1, None, 2], "Int64")}, index=[2, 0, 1])
    fields = {
        "text": {"kind": "text", "tokenizer": "bytes", "optional": True},
        "y": {"kind": "label", "optional": True},
    }
    [batch] = varlen.build_loader({"fields": fields, "batching": {"batch_size": 3}}, frame, train=False)
    assert (batch["text_present"].tolist(), batch["y"].tolist()) == ([True, False, False], [1, -100, 2])
    series = pd.Series(["a", "bb", "ccc"], index=[2, 0, 1])
    assert varlen.measure(recipe({"tokenizer": "bytes"}), series)["ids"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("context", [None, FRESH], ids=["here", "fresh"])
def test_parquet_is_read_by_column_under_folded_names_until_it_changes(tmp_path, context, monkeypatch):
    table = pa.Table.from_pylist(ROWS).rename_columns(["IDs", "pair", "y", "z"])
    pq.write_table(table, path := tmp_path / "rows.parquet", row_group_size=16)
    monkeypatch.setattr(RowBatch, "__iter__", lambda _: pytest.fail("rows were built"))
    file = varlen.DataFile(path)
    options = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    assert epoch(file, lengths=varlen.measure(CFG, file), **options) == epoch(ROWS)
    loader = varlen.build_loader(CFG, file)
    pq.write_table(table.slice(1), path)
    with pytest.raises(varlen.VarlenError, match="has changed"):
        list(loader)


def test_an_error_names_the_index_and_the_columns(stored):
    with pytest.raises(varlen.SampleError, match=r"sample 0 of the data set.*'idz' is missing.*Did you mean 'ids'"):
        varlen.measure(recipe({"key": "idz"}), stored)
    with pytest.raises(varlen.VarlenError, match=r"keys \['train'\].*one of its splits"):
        varlen.measure(CFG, datasets.DatasetDict(train=stored))


def test_a_data_sets_own_exception_gets_a_note_of_the_index():
    class Failing(Counting):
        def __getitem__(self, index):
            if index == 5:
                raise OSError(5, "the disk is gone")
            return self.samples[index]

    with pytest.raises(OSError, match="the disk is gone") as caught:
        varlen.measure(recipe(), Failing(numbered([1] * 9)))
    assert caught.value.errno == 5 and "sample 5" in caught.value.__notes__[0]


@pytest.mark.parametrize("lengths", [None, [1] * 4])
def test_a_data_set_cannot_end_an_epoch_or_shift_its_indices(lengths):
    class Stopping(Counting):
        def __getitem__(self, index):
            return next(iter(self.samples[index:3]))

    class Filtering(Counting):
        def __getitems__(self, indices):
            return [self.samples[index] for index in indices if index != 2]

    class Skipping(Counting):
        def __getitems__(self, indices):
            return [None if index == 2 else self.samples[index] for index in indices]

    samples, cfg = numbered([1] * 4), recipe(batch_size=4)
    for kind, message in (Stopping, "StopIteration for sample 3"), (Filtering, "3 items for the 4 indices"):
        with pytest.raises(varlen.VarlenError, match=f"{message}.*None"):
            list(varlen.build_loader(cfg, kind(samples), lengths=lengths))
    [batch] = varlen.build_loader(cfg, Skipping(samples), lengths=lengths)
    assert sorted(batch.indices) == [0, 1, 3]


def test_a_data_set_that_fills_one_dict_again_gives_each_sample():
    class Refilling(Counting):
        def __getitem__(self, index):
            self.read[:] = self.samples[index]["ids"]
            return vars(self).setdefault("row", {"ids": self.read})

    samples, cfg = numbered(range(1, 20)), recipe(batch_size=4)
    assert contents(varlen.build_loader(cfg, Refilling(samples))) == contents(varlen.build_loader(cfg, samples))


@pytest.mark.parametrize(
    "field", [{}, {"eos": 300}, {"bos": 201, "eos": 202, "pad": {"side": "left"}}, {"pad": {"value": -1}}]
)
@pytest.mark.parametrize("batching", [{"batch_size": 300}, {"pack": 16, "batch_size": 9}])
def test_many_rows_of_ids_stay_flat_across_chunks(field, batching, monkeypatch):
    if "pack" in batching:
        field = {key: value for key, value in field.items() if "side" not in str(value)}
    rows = [{"ids": [index % 200] * (index % 7)} for index in range(1000)]
    whole = pa.Table.from_pylist(rows, pa.schema({"ids": pa.list_(pa.uint8())}))
    table = pa.concat_tables([whole.slice(0, 3), whole.slice(3, 0), whole.slice(3, 600), whole.slice(603)])
    cfg = recipe(field | {"targets": {}}, **batching) | {"warn_drop_rate": None}
    assert epoch(table, cfg, train=False) == epoch(rows, cfg, train=False)
    assert epoch(table.slice(5, 700), cfg) == epoch(rows[5:705], cfg)
    if field.get("eos") != 300:  # which uint8 cannot hold
        monkeypatch.setattr(Ragged, "__getitem__", lambda *_: pytest.fail("an array was built"))
        monkeypatch.setattr(Ragged, "__iter__", lambda *_: pytest.fail("arrays were built"))
        assert epoch(table, cfg) == epoch(rows, cfg)


def test_a_mix_of_tables_is_read_by_column_though_their_columns_differ(tmp_path, stored, monkeypatch):
    other = [{"IDs": row["ids"], "absent": [1], "y": 1, "z": 2.0, "pair.en": "b"} for row in ROWS[:20]]
    pq.write_table(pa.Table.from_pylist(other), tmp_path / "other.parquet")
    file = varlen.DataFile(tmp_path / "other.parquet")
    cfg = {"fields": FIELDS, "batching": {"batch_size": 8, "mix": {"shares": {"a": 0.5, "b": 0.5}}}}
    expected = epoch({"a": ROWS, "b": list(file)}, cfg)
    monkeypatch.setattr(RowBatch, "__iter__", lambda _: pytest.fail("rows were built"))
    loader = varlen.build_loader(cfg, {"a": stored, "b": file}, root=tmp_path)
    assert epoch({"a": stored, "b": file}, cfg, root=tmp_path) == expected
    pq.write_table(pa.Table.from_pylist(other[1:]), tmp_path / "other.parquet")
    with pytest.raises(varlen.VarlenError, match="has changed"):
        list(loader)


def test_subsets_of_one_size_have_caches_of_their_own(tmp_path, stored):
    for second in (1, 5):
        subset = Subset(stored, [0, second, *range(10, 60)])
        assert varlen.measure(CFG, subset, cache=tmp_path)["ids"][1] == second + 1


def test_a_subset_may_count_from_the_end():
    dataset = datasets.Dataset.from_list([{"ids": [number] * 2} for number in range(5)])
    [batch] = varlen.build_loader(recipe(batch_size=2), torch.utils.data.Subset(dataset, range(-2, 0)), train=False)
    assert batch["ids"].tolist() == [[3, 3], [4, 4]]


@pytest.mark.parametrize("gap", [None, [1, None]])
def test_a_null_takes_no_other_row_off_the_flat_path(gap):
    rows = [{"ids": gap if index % 25 == 9 else [index] * (index % 4)} for index in range(100)]
    whole, cfg = pa.Table.from_pylist(rows), recipe(batch_size=8) | {"on_error": "reject", "warn_drop_rate": None}
    table = pa.concat_tables([whole.slice(3, 6), whole.slice(9, 26), whole.slice(35)])
    assert (lengths := varlen.measure(cfg, table)).reasons == varlen.measure(cfg, rows[3:]).reasons
    assert epoch(table, cfg, lengths=lengths) == epoch(rows[3:], cfg)
    for start, form in (0, Ragged), (4, list), (7, Ragged), (29, list), (32, Ragged), (56, list):
        ids = ArrowTable(table).fetch(range(start, start + 3)).column("ids", Numbers.STORED)
        assert type(ids) is form
        assert [np.array(each).tolist() for each in ids] == [row["ids"] for row in rows[start + 3 : start + 6]]


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_table_that_is_read_ahead_gives_the_batches_and_the_errors_of_its_rows(world_size):
    rows = [{"ids": list(range(1, 2 + at % 9)), "choices": [[at]] * (1 + at % 3), "y": at} for at in range(100)]
    fields = {"ids": {"kind": "text", "eos": 99, "length": {"source": "noise", "policy": "window", "max": 5}}}
    fields |= {"choices": {"kind": "text", "key": {"each": "choices"}}, "y": {"kind": "label", "dtype": "uint8"}}
    cfg = {"fields": fields, "batching": {"batch_size": 3, "batch_unit": "samples", "by": "ids"}}

    def until_the_error(data, train):
        batches, loader = [], varlen.build_loader(cfg, data, rank=world_size - 1, world_size=world_size, train=train)
        with contextlib.suppress(varlen.SampleError):
            batches.extend((batch.indices, {key: each.tolist() for key, each in batch.items()}) for batch in loader)
        return batches, loader.state_dict(), loader.stats()

    for train in True, False:
        whole = until_the_error(rows, train)
        assert until_the_error(pa.Table.from_pylist(rows), train) == whole
        faulty = [{**row, "y": 300} if at == whole[0][5][0][0] else row for at, row in enumerate(rows)]
        assert until_the_error(pa.Table.from_pylist(faulty), train) == until_the_error(faulty, train)
        assert len(until_the_error(faulty, train)[0]) == 5


@pytest.mark.parametrize("name", ["ids.arrow", "ids.npy"])
def test_a_mapped_file_that_is_cut_short_is_an_error_of_the_very_next_batch(tmp_path, name):
    ids = np.tile(np.arange(1, 2049, dtype=np.int32), 64)
    if name == "ids.npy":
        np.save(tmp_path / name, ids)
    else:
        table = pa.table({"input_ids": ids.reshape(64, -1).tolist()})
        with pa.ipc.new_file(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    data = varlen.DataFile(tmp_path / name, separator=2048 if name == "ids.npy" else None)
    batches = iter(
        varlen.build_loader({"fields": {"input_ids": {"kind": "text"}}, "batching": {"batch_size": 2}}, data)
    )
    next(batches)
    os.truncate(tmp_path / name, 64)
    with pytest.raises(varlen.VarlenError, match="has changed"):
        next(batches)
