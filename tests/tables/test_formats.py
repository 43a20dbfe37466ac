import csv
import gzip
import json
import pickle
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
from torch.utils.data import ConcatDataset, DataLoader

from tests.loading.helpers import FRESH
from tests.tables.files import ROWS, formats, jsonl, parquet, save, table
from varlen import build_loader
from varlen.errors import VarlenError
from varlen.io.tables import DataFile, json_rows

FORMATS = formats()
COMMAS = [{**row, "score": str(row["score"]).replace(".", ",")} for row in ROWS]
SAVED = {
    "crlf.csv": table(lineterminator="\r\n"),
    "cr.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "double-spaced.csv": table(lineterminator="\r\r\n"),
    "semicolons.csv": table(COMMAS, ";"),
    "quoted-commas.csv": table(COMMAS),
    "thousands.csv": table(COMMAS, ";").replace("1250,25", "1.250,25"),
    "tabs.csv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "title.csv": "Reviews, spring 2024\n\n" + table(),
    "padded-title.csv": "Reviews;;;\nExported:;today;;\n;;;\n" + table(COMMAS, ";"),
    "merged-cells.csv": "Review,,,Tokens\n" + table(),
    "told.csv": "sep=;\n" + table(delimiter=";"),
    "blank-rows.csv": "\n" + table().replace("\n007", "\n\n  \n,,,\n007") + ",,,\n\n",
    "last-column.csv": table([{**row, "": ""} for row in ROWS]),
    "index-column.csv": table([{"": i, **row} for i, row in enumerate(ROWS)]),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "CAPITALS.CSV": table(),
    "数据 (1)/a b.jsonl": jsonl(),
    "blank-rows.jsonl": "\n" + jsonl().replace("\n", "\r\n \r\n"),
    "cr.jsonl": jsonl().replace("\n", "\r"),
    "no-end.jsonl": jsonl().rstrip(),
    "joined.jsonl": jsonl(ROWS[:2]).encode("utf-8-sig") + jsonl(ROWS[2:]).encode("utf-8-sig"),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": jsonl(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": [1], "data": ROWS}),
    "zipped.jsonl": gzip.compress(jsonl().encode("utf-16")),
    "unnamed": jsonl(),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_rows(tmp_path, suffix):
    data = DataFile(save(tmp_path, f"data.{suffix}", FORMATS[suffix]))
    assert list(data) == ROWS
    assert [data[i] for i in (3, -5, 3, 3)] == [ROWS[3], ROWS[0], ROWS[3], ROWS[3]]
    assert list(pickle.loads(pickle.dumps(data))) == ROWS
    assert data.root == tmp_path
    with pytest.raises(IndexError):
        data[len(ROWS)]


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert list(DataFile(save(tmp_path, name, SAVED[name]))) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv"])
def test_encodings(tmp_path, suffix, encoding):
    assert list(DataFile(save(tmp_path, f"d.{suffix}", FORMATS[suffix].decode().encode(encoding)))) == ROWS


@pytest.mark.parametrize("chunk", [97, 101, 128])
def test_json_rows_and_lines_do_not_depend_on_where_chunks_end(tmp_path, monkeypatch, chunk):
    rows = [{**row, "text": row["text"].replace("\n", " ")} for row in ROWS * 40]
    path = save(tmp_path, "d.json", formats(rows)["json"].replace(b"\n", b"\r\n"))
    lines = list(map(DataFile(path).line, range(200)))
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    data = DataFile(path)
    assert list(data) == rows
    assert list(map(data.line, range(200))) == lines


@pytest.mark.parametrize(
    ("name", "lines"),
    [("title.csv", [4, 5, 6, 8, 9]), ("blank-rows.jsonl", [2, 4, 6, 8, 10]), ("indented.jsonl", [1, 10, 18, 24, 34])],
)
def test_lines_are_those_an_editor_shows(tmp_path, name, lines):
    assert list(map(DataFile(save(tmp_path, name, SAVED[name])).line, range(5))) == lines


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.jsonl", "[1, 2]\n[3]\n", [[1, 2], [3]]),
        ("a.jsonl", "[1, 2]\n", [[1, 2]]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.json", '{\n "text": "a"\n}', [{"text": "a"}]),
        ("a.txt", "To be,\n\nor not\n", [{"text": "To be,"}, {"text": "or not"}]),
        ("a.csv", 'My reviews\n\ntext\n"a, b"\nc; d\ne\n', [{"text": "a, b"}, {"text": "c; d"}, {"text": "e"}]),
        ("a.tsv", 'a\tb\n"Hi" he said\t1\n"open\t2\nc\t3\n',
         [{"a": '"Hi" he said', "b": 1}, {"a": '"open', "b": 2}, {"a": "c", "b": 3}]),
        ("a.csv", "a,b\n" + "x" * 200_000 + ',"y"\n', [{"a": "x" * 200_000, "b": "y"}]),
        ("a.csv", "a,b\n", []),
        ("a.jsonl", "", []),
    ],
    ids=range(10),
)  # fmt: skip
def test_other_shapes(tmp_path, name, content, rows):
    assert list(DataFile(save(tmp_path, name, content))) == rows


def test_a_key_finds_a_header_in_another_case_or_with_spaces(tmp_path):
    row = DataFile(save(tmp_path, "a.csv", " TEXT ,Sample Rate\na,8000\n"))[0]
    assert (row["text"], row["sample_rate"], row.get("Text"), "sample_rate" in row) == ("a", 8000, "a", True)
    assert "label" not in row
    both = DataFile(save(tmp_path, "b.csv", "Text,TEXT\na,b\n"))[0]
    assert (both["TEXT"], "text" in both) == ("b", False)


@pytest.mark.parametrize("start", ["fork", FRESH], ids=["forked", "fresh"])
def test_workers_read_side_by_side(tmp_path, start):
    rows = [{"text": "x" * (i % 50 + 1), "label": i} for i in range(300)]
    files = [DataFile(save(tmp_path, f"d.{suffix}", data)) for suffix, data in formats(rows).items()]
    assert all(file[7] == rows[7] for file in files)
    loader = DataLoader(ConcatDataset(files), 50, num_workers=2, collate_fn=list, multiprocessing_context=start)
    assert [row for batch in loader for row in batch] == rows * len(files)


def test_parquet_rows_come_in_any_order_and_share_nothing(tmp_path):
    rows = [{"ids": [i]} for i in range(500)]
    data = DataFile(save(tmp_path, "d.parquet", parquet(rows, row_group_size=70)))
    for i in [499, 0, 1, 2, 2, 1, 70, 69, 64, 63, 350]:
        assert data[i] == rows[i]
        data[i]["ids"].append(0)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "csv"])
def test_the_file_is_not_held_in_memory(tmp_path, suffix):
    rows = [{"text": "x" * 10_000}] * 3000
    content = {"json": json.dumps, "csv": table}.get(suffix, jsonl)(rows).encode()
    path = save(tmp_path, f"d.{suffix}", gzip.compress(content, 1) if "gz" in suffix else content)
    tracemalloc.start()
    data = DataFile(path)
    assert sum(len(row["text"]) for row in data) == 30_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000_000
    assert len(pickle.dumps(data)) < 100_000


def test_a_worker_notices_that_the_file_has_changed(tmp_path):
    path = save(tmp_path, "d.jsonl", jsonl())
    sent = pickle.dumps(DataFile(path))
    path.write_text(jsonl(ROWS * 2), encoding="utf-8")
    with pytest.raises(VarlenError, match="has changed"):
        pickle.loads(sent)[0]


@pytest.mark.parametrize("order", [None, [1, 0]])
def test_a_tensor_column_keeps_its_shape(tmp_path, order):
    values = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    kind = pyarrow.fixed_shape_tensor(pyarrow.float32(), (3, 2), permutation=order)
    flat = pyarrow.FixedSizeListArray.from_arrays(values.ravel(), 6)
    column = pyarrow.ExtensionArray.from_storage(kind, flat)
    tensors, expected = pyarrow.table({"x": column})[1:], column.to_numpy_ndarray()[1:].tolist()
    pyarrow.parquet.write_table(tensors, tmp_path / "d.parquet")
    file = DataFile(tmp_path / "d.parquet")
    assert [row["x"] for row in file] == expected
    for data in tensors, file:
        [batch] = build_loader({"fields": {"x": {"kind": "array"}}, "batching": {"batch_size": 3}}, data, train=False)
        assert batch["x"].tolist() == expected


def test_parquet_integers_keep_their_values_whatever_their_range(tmp_path):
    rows = [
        {"small": [-1, 2**31 - 1], "large": [2**31, 1], "nested": [[2**40]]},
        {"small": [], "large": [], "nested": []},
    ]
    for options in {"row_group_size": 1}, {"write_statistics": False}:
        assert list(DataFile(save(tmp_path, "d.parquet", parquet(rows, **options)))) == rows
