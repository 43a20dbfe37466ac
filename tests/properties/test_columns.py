"""A table gives the batch, the rejections and the lengths that its rows give as Python objects."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import varlen

pytestmark = pytest.mark.filterwarnings("ignore:varlen")
NUMBERS = {
    pa.int8(): st.integers(-128, 127),
    pa.uint16(): st.integers(0, 65535),
    pa.int32(): st.integers(0, 9),
    pa.int64(): st.integers(-(2**40), 2**40),
    pa.float32(): st.floats(-9, 9, width=32),
    pa.float64(): st.floats(-9, 9),
    pa.bool_(): st.booleans(),
}
TEXTS = dict.fromkeys([pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())], st.text(max_size=6))
FIELDS = st.fixed_dictionaries(
    {"kind": st.sampled_from(["text", "sequence_label", "array", "audio"])},
    optional={
        "optional": st.just(True),
        "dtype": st.sampled_from(["int16", "int64"]),
        "pad": st.fixed_dictionaries({"side": st.sampled_from(["left", "right"])}),
        "length": st.fixed_dictionaries(
            {
                "source": st.just("noise"),
                "policy": st.sampled_from(["crop", "window", "subsample", "reject"]),
                "max": st.integers(2, 4),
            }
        ),
    },
)


def sometimes_null(values, nulls):
    return st.one_of(values, values, values, st.none()) if nulls else values


@st.composite
def columns(draw):
    """An Arrow type, and a strategy for its values: numbers or texts, in lists of any of Arrow's three layouts."""
    leaves = NUMBERS | TEXTS
    kind = draw(st.sampled_from([*NUMBERS, *leaves]))
    values = leaves[kind]
    depth = draw(st.sampled_from([0, 0, 1] if kind in TEXTS else [0, 1, 1, 1, 2, 2, 3]))
    for level in range(depth):
        values = sometimes_null(values, draw(st.integers(0, 5)) == 5)
        layout = draw(st.sampled_from(["list", "large", "fixed"]))
        same = layout == "fixed" or (level < depth - 1 and draw(st.integers(0, 3)) < 3)
        size = draw(st.integers(1, 3))
        values = st.lists(values, min_size=size * same, max_size=size if same else 6)
        kind = pa.large_list(kind) if layout == "large" else pa.list_(kind, size if layout == "fixed" else -1)
    return kind, sometimes_null(values, draw(st.booleans()))


@st.composite
def tables(draw):
    """A table of several sliced chunks, and the key of its column, which may lie in a struct."""
    (kind, values), key = draw(columns()), "x"
    if draw(st.booleans()):
        kind, key = pa.struct({"other": pa.int8(), "y": kind}), "x.y"
        values = sometimes_null(st.fixed_dictionaries({"y": values}), draw(st.booleans()))
    chunks = [
        pa.array(rows, kind).slice(draw(st.integers(0, 2)), draw(st.integers(0, 6)))
        for rows in draw(st.lists(st.lists(values, min_size=2, max_size=7), min_size=1, max_size=3))
    ]
    return pa.table({"x": pa.chunked_array(chunks, kind)}), key


def is_ragged(value):
    if isinstance(value, dict):
        return any(map(is_ragged, value.values()))
    return isinstance(value, list) and len({len(step) for step in value if isinstance(step, list)}) > 1


def may_cut_a_null(value, most):
    if isinstance(value, dict):
        return any(may_cut_a_null(each, most) for each in value.values())
    return isinstance(value, list) and len(value) >= most and "None" in repr(value)


def plain(batch):
    outputs = {
        key: (value.dtype, value.shape, value.tolist()) if hasattr(value, "dtype") else value
        for key, value in batch.items()
    }
    return batch.kept, batch.indices, outputs


@settings(max_examples=max(settings().max_examples, 300))
@example(
    (pa.table({"x": pa.array([[0.5]], pa.list_(pa.float32()))}), "x"), {"kind": "audio", "dtype": "int16"}, False, False
)
@given(tables(), FIELDS | st.sampled_from([{"kind": "label"}, {"kind": "meta"}]), st.booleans(), st.booleans())
def test_columns_equal_rows(drawn, field, tokenizer, transform):
    table, key = drawn
    rows = table.to_pylist()
    # A null or a step of another size need not be noticed if it is cut away, and only one of the two ways looks at it.
    if most := field.get("length", {}).get("max"):
        assume(not any(is_ragged(row) or may_cut_a_null(row, most) for row in rows))
    if tokenizer and field["kind"] in ("text", "sequence_label"):
        field = field | {"tokenizer": "bytes", "eos": True}
    cfg = {"on_error": "reject", "fields": {"x": field | {"key": key}}, "batching": {"batch_size": 3}}
    options = {"transforms": {"x": np.square}} if transform and field["kind"] != "meta" else {}
    batches = [[plain(batch) for batch in varlen.build_loader(cfg, each, **options)] for each in (table, rows)]
    assert batches[0] == batches[1]
    by_column, by_row = (varlen.build_collator(cfg, train=False, **options) for _ in range(2))
    assert plain(by_column(table)) == plain(by_row(rows))
    # A sample with two faults, such as too many axes and too many steps, may be counted under either.
    assert replace(by_column.stats(), reasons={}) == replace(by_row.stats(), reasons={})
