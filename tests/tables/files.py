"""One small data set, and the ways in which it is saved."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet

ROWS = [
    {"text": 'he said "no", twice', "label": 1, "score": 0.5, "ids": [1, 2]},
    {"text": "007", "label": 0, "score": 1250.25, "ids": [3]},
    {"text": "é 你好\nsecond; line", "label": 2, "score": -3.75, "ids": []},
    {"text": "42", "label": 1, "score": 2.0, "ids": [4, 5, 6]},
    {"text": " [not a list] ", "label": 0, "score": 1.125, "ids": [7]},
]


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=ROWS, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, **{"lineterminator": "\n", **options})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows=ROWS, **options):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


def arrow(rows=ROWS, compression="uncompressed"):
    sink = io.BytesIO()
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), sink, compression=compression, chunksize=2)
    return sink.getvalue()


def formats(rows=ROWS):
    plain = {
        "jsonl": jsonl(rows).encode(),
        "json": json.dumps(rows, indent=1, ensure_ascii=False).encode(),
        "csv": table(rows).encode(),
        "tsv": table(rows, "\t").encode(),
        "parquet": parquet(rows),
        "arrow": arrow(rows),
        "feather": arrow(rows, "lz4"),
    }
    return plain | {f"{suffix}.gz": gzip.compress(data, mtime=0) for suffix, data in plain.items()}


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
