"""Several files as one data set, and files that change."""

import gc
import os
import pickle

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest

from tests.tables.files import ROWS, formats, parquet, save
from varlen import DataFile, VarlenError, build_loader

SUFFIXES = ["jsonl", "csv.gz", "parquet", "arrow", "feather"]


def shard(number):
    return [{"id": 3 * number + at, "text": f"t{number}"} for at in range(3)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_list_a_glob_and_a_folder(tmp_path, suffix):
    paths = [save(tmp_path, f"part-{at}.{suffix}", formats(shard(at))[suffix]) for at in range(3)]
    for name in "README.txt", "_SUCCESS", ".hidden.csv", "notes.md":
        save(tmp_path, name, "no data")
    rows = [*shard(0), *shard(1), *shard(2)]
    for given in paths, tmp_path, str(tmp_path / f"*.{suffix}"), iter(paths):
        data = DataFile(given)
        assert (list(data), data.paths, data.root) == (rows, tuple(paths), tmp_path)
    assert data.__getitems__([8, 0, 4, 1, -1]) == [rows[at] for at in (8, 0, 4, 1, 8)]
    assert list(pickle.loads(pickle.dumps(data))) == rows
    assert list(DataFile(paths[::-2])) == shard(2) + shard(0)
    assert DataFile(paths)._fingerprint != DataFile(paths[::-1])._fingerprint


def test_formats_mix_and_empty_files_add_nothing(tmp_path):
    paths = [save(tmp_path, f"d.{suffix}", content) for suffix, content in formats().items()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS)[:0], tmp_path / "empty.parquet")
    data = DataFile([save(tmp_path, "empty.jsonl", ""), tmp_path / "empty.parquet", *paths])
    assert (list(data), data._arrow_table()) == (ROWS * len(paths), None)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_files_are_not_held_open(tmp_path, suffix):
    content = formats(shard(0))[suffix]
    for at in range(60):
        save(tmp_path, f"{at}.{suffix}", content)
    before = psutil.Process().num_fds()
    data = DataFile(tmp_path)
    assert len(list(data)) == len(list(pickle.loads(pickle.dumps(data)))) == 180
    assert psutil.Process().num_fds() <= before + 4


def test_large_parquet_and_arrow_are_one_mapped_table(tmp_path, monkeypatch):
    monkeypatch.setattr("varlen.io.tables.arrow.MOST_IN_MEMORY", 1000)
    rows = [{"ids": list(range(at % 300)), "kind": "ab"[at // 300]} for at in range(600)]
    paths = [save(tmp_path, f"d.{suffix}", formats(rows)[suffix]) for suffix in ("arrow", "feather")]
    shards = [save(tmp_path, f"{at}.parquet", parquet(rows, row_group_size=140)) for at in range(2)]
    for files in paths, shards:
        before = pyarrow.total_allocated_bytes()
        table = DataFile(files)._arrow_table()
        assert list(table.fetch(range(1200))) == rows * 2
        assert pyarrow.total_allocated_bytes() - before < 7000  # the ids take 700,000 bytes
    kinds = pyarrow.table({"kind": pyarrow.array([row["kind"] for row in rows]).dictionary_encode()})
    pyarrow.parquet.write_table(kinds, tmp_path / "kinds.parquet", row_group_size=140)
    assert list(DataFile(tmp_path / "kinds.parquet")) == kinds.to_pylist()


@pytest.mark.parametrize(("most", "held"), [(1 << 20, 2), (600_000, 1), (300_000, 0)])
def test_small_parquet_holds_only_the_columns_that_are_read(tmp_path, monkeypatch, most, held):
    monkeypatch.setattr("varlen.io.tables.arrow.MOST_IN_MEMORY", most)
    rows = [{"ids": [at] * 100, "repeated": "x" * 4000} for at in range(100)]
    for at in range(2):
        save(tmp_path, f"{at}.parquet", parquet(rows))
    gc.collect()
    before = pyarrow.total_allocated_bytes()
    recipe = {"fields": {"ids": {"kind": "text"}}, "batching": {"batch_size": 200}}
    [batch] = loader = build_loader(recipe, DataFile(tmp_path), train=False)
    assert (pyarrow.total_allocated_bytes() - before) // 40_000 == held
    assert batch["ids"].tolist() == [row["ids"] for row in rows] * 2
    assert list(loader.dataset) == rows * 2


def test_damage_inside_small_parquet_names_the_file_when_it_is_read(tmp_path):
    content = parquet([{"ids": [at] * 50} for at in range(400)], row_group_size=200, use_dictionary=False)
    start = pyarrow.parquet.read_metadata(pyarrow.BufferReader(content)).row_group(1).column(0).data_page_offset
    data = DataFile(save(tmp_path, "d.parquet", content[:start] + b"\xff" * 40 + content[start + 40 :]))
    with pytest.raises(VarlenError, match=r"d\.parquet.*not a whole Parquet file"):
        build_loader({"fields": {"ids": {"kind": "text"}}, "batching": {"batch_size": 8}, "on_error": "reject"}, data)


@pytest.mark.parametrize("most", [0, 1 << 20], ids=["unpacked", "in memory"])
def test_a_changed_byte_in_parquet_with_checksums_is_noticed(tmp_path, monkeypatch, most):
    monkeypatch.setattr("varlen.io.tables.arrow.MOST_IN_MEMORY", most)
    rows = [{"text": f"row {at}"} for at in range(400)]
    content = parquet(rows, row_group_size=200, compression="none", write_page_checksum=True)
    assert list(DataFile(save(tmp_path, "whole.parquet", content))) == rows
    with pytest.raises(VarlenError, match=r"d\.parquet.*not a whole Parquet file.*checksum"):
        list(DataFile(save(tmp_path, "d.parquet", content.replace(b"row 300", b"row 301"))))


def test_a_folder_that_datasets_saved(tmp_path):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"label": 9})  # leaves a cache file beside the data
    assert list(DataFile(tmp_path)) == ROWS


def test_a_column_has_one_type_in_all_files(tmp_path):
    paths = [save(tmp_path, "a.csv", "code,n\n12,1\n"), save(tmp_path, "b.csv", "n,code\n2,007\n")]
    assert list(DataFile(paths)) == [{"code": "12", "n": 1}, {"code": "007", "n": 2}]


def test_messages_name_the_file(tmp_path):
    paths = [save(tmp_path, "a.jsonl", '{"a": 1}\n'), save(tmp_path, "b.jsonl", '{"a": 2}\n{oops\n')]
    with pytest.raises(VarlenError, match=r"b\.jsonl, line 2"):
        DataFile(paths)[2]
    save(tmp_path, "labels.json", '["cat", "dog"]')
    for given, message in (
        (tmp_path, r"labels\.json.*no column in common"),
        (tmp_path / "*.csv", "matches"),
        ([], "empty"),
    ):
        with pytest.raises(VarlenError, match=message):
            DataFile(given)
    assert len(DataFile(save(tmp_path, "d[1].jsonl", "{}"))) == 1


@pytest.mark.parametrize("name", ["d.txt", "d.csv", "d.jsonl", "d.arrow"])
@pytest.mark.parametrize("on_error", ["raise", "reject"])
def test_a_file_that_changes_under_a_loader_is_an_error(tmp_path, name, on_error):
    def content(first):
        rows = [{"text": text} for text in (first, *(f"text {at}" for at in range(99)))]
        return formats(rows).get(name[2:]) or "\n".join(row["text"] for row in rows)

    path = save(tmp_path, name, content("short"))
    data = DataFile(path)
    fields = {"text": {"kind": "text", "tokenizer": "bytes"}}
    loader = build_loader({"fields": fields, "batching": {"batch_size": 8}, "on_error": on_error}, data)
    data._check_unchanged()
    path.write_bytes(save(tmp_path, "new", content("a good deal longer")).read_bytes())
    for use in lambda: list(loader), data._check_unchanged:
        with pytest.raises(VarlenError, match="file has changed"):
            use()
    os.remove(path)
    with pytest.raises(VarlenError, match="cannot be read"):
        data[0]


def test_media_paths_start_at_their_own_files_folder(tmp_path):
    for size, folder in enumerate("ab", 1):
        save(tmp_path, f"{folder}/d.csv", "Steps\nx.npy\n")
        np.save(tmp_path / folder / "x.npy", np.full(size, size))
    recipe = {"fields": {"steps": {"kind": "array"}}, "batching": {"batch_size": 2}}
    [batch] = build_loader(recipe, DataFile(tmp_path / "*" / "d.csv"), train=False)
    assert batch["steps"].tolist() == [[1, 0], [2, 2]]
