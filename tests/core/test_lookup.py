"""A key is found among a sample's own named values, and a value means the same in every container."""

import collections
import dataclasses
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import varlen
from tests.helpers import assert_names, crop, lists, many, one

Utterance = collections.namedtuple("Utterance", "x speaker")


@dataclasses.dataclass
class Record:
    x: list

    def label(self):
        return 1

    @property
    def size(self):
        return len(self.x)


@pytest.mark.parametrize("name", ["label", "count", "index", "values", "keys", "shape", "name", "dtype"])
@pytest.mark.parametrize(
    "sample",
    [
        Utterance([1, 2], 7),
        Record([1, 2]),
        pd.Series({"x": [1, 2], "speaker": 7}, name=3),
        np.array([([1, 2], 7)], dtype=[("x", int, 2), ("speaker", int)])[0],
        collections.UserDict(x=[1, 2]),
    ],
    ids=lambda sample: type(sample).__name__,
)
def test_a_name_is_never_taken_by_position_or_from_the_type(sample, name):
    batch = many(x={"kind": "text"}, y={"kind": "label", "key": name, "optional": True})([sample])
    assert (lists(batch), batch["y_present"].tolist()) == ([[1, 2]], [False])
    with pytest.raises(varlen.SampleError) as caught:
        many(x={"kind": "text"}, y={"kind": "label", "key": name})([sample])
    assert caught.value.reason == "missing_key"


def test_a_property_and_a_place_in_a_named_tuple_are_values():
    assert many(x={"kind": "text"}, size={"kind": "label"})([Record([5, 6, 7])])["size"].tolist() == [3]
    assert one("label", key=1)([Utterance([1], 7)])["x"].tolist() == [7]


@pytest.mark.parametrize(
    ("key", "sample"),
    [
        ("translation.en", {"translation": {"en": [1], "ro": [2]}}),
        ("translation.en", {"translation": {"en": [2]}, "translation.en": [1]}),
        ("cuts.1.text", {"cuts": [{"text": [2]}, {"text": [1]}]}),
        ("cuts.0.text", types.SimpleNamespace(cuts=np.array([types.SimpleNamespace(text=[1])]))),
        ("a.b.c", {"a": {"z": 0}, "a.b": {"c": [1]}}),
        ("speaker.x", Utterance([2], Record([1]))),
    ],
)
def test_a_key_may_be_a_path(key, sample):
    assert lists(one(key=key)([sample])) == [[1]]


@pytest.mark.parametrize("sample", [{"cuts": []}, {"cuts": None}, {"cuts": [{}]}, {"cuts": "text"}, {"cuts": [5]}])
def test_a_path_that_leads_nowhere_is_a_missing_key(sample):
    assert one(key="cuts.0.text", optional=True)([sample])["x_present"].tolist() == [False]
    with pytest.raises(varlen.SampleError, match=r"'cuts\.0\.text'") as caught:
        one(key="cuts.0.text")([sample])
    assert caught.value.reason == "missing_key"


MASKED = np.ma.array([1, -9999, 3], mask=[0, 1, 0])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((kind, MASKED) for kind in ("text", "array", "audio", "label", "sequence_label")),
        ("array", [MASKED, MASKED]),
        ("array", [[1, 2, 3], MASKED]),
        ("array", [[np.ones(3), np.ones(3)], [np.ones(3), MASKED]]),
        ("audio", {"array": MASKED / 10**4, "sampling_rate": 16000}),
        ("audio", (MASKED / 10**4, 16000)),
        ("audio", MASKED[:, None]),
        ("audio", (MASKED, 16000)),
        ("image", MASKED[:, None, None]),
        ("array", pa.array([1.0, None])),
        ("array", pd.array([1.0, None], dtype="Float64")),
    ],
)
def test_a_masked_or_null_value_is_no_real_step(kind, value):
    with pytest.raises(varlen.SampleError) as caught:
        one(kind)([{"x": value}])
    assert caught.value.reason == "wrong_type"


@pytest.mark.parametrize("gap", [float("nan"), np.float32("nan"), pd.NA, np.ma.masked])
def test_what_pandas_writes_for_a_missing_cell_is_absent(gap):
    collate = many(x={"kind": "text", "optional": True}, y={"kind": "label", "optional": True})
    batch = collate([{"x": gap, "y": gap}, {"x": [1], "y": 2.0}])
    assert (batch["x_present"].tolist(), batch["y"].tolist()) == ([False, True], [-100, 2])
    assert one("label", dtype="float32")([float("nan")])["x"].isnan().all()


CONTAINERS = [
    list,
    tuple,
    np.array,
    torch.tensor,
    np.ma.array,
    pd.Series,
    pa.array,
    lambda ids: np.array(ids, dtype=object),
    lambda ids: [*map(np.int64, ids[:1]), *(np.uint64(each) if each > 0 else each for each in ids[1:])],
    lambda ids: [float(each) if float(each) == each else each for each in ids],
    lambda ids: np.array([float(each) if float(each) == each else each for each in ids], dtype=object),
]


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.sampled_from([1, 2**53 + 1]), min_size=1, max_size=4))
def test_a_value_means_the_same_in_every_container(ids):
    for kind in ("text", "array"):
        assert lists(one(kind, dtype="int64")([{"x": form(ids)} for form in CONTAINERS])) == [ids] * len(CONTAINERS)


STARS = ["1", "2", "3", "4", "5"]


def test_a_number_that_may_be_a_name_or_an_id_is_refused_until_the_recipe_says_which():
    with pytest.raises(varlen.SampleError) as caught:
        one("label", classes=STARS)([4])
    assert_names(caught.value, "'4' (id 3)", "'5'", "class_numbers")
    assert one("label", classes=STARS, class_numbers="names")([4, "4", 5.0])["x"].tolist() == [3, 3, 4]
    assert one("label", classes=STARS, class_numbers="ids")([4, "4", 0])["x"].tolist() == [4, 3, 0]
    assert one("label", classes=["10", "20"])([20, "20"])["x"].tolist() == [1, 1]
    assert one("label", classes=["0", "1"])([1, "1"])["x"].tolist() == [1, 1]


def test_true_and_false_may_be_class_names():
    assert one("label", classes=["false", "true"])([True, "true"])["x"].tolist() == [1, 1]
    with pytest.raises(varlen.SampleError, match="class_numbers"):
        one("label", classes=["true", "false"])([True])


def test_a_list_of_classes_gives_a_multi_hot_row():
    collate = one("label", classes=["a", "b", "c"], multi=True, optional=True)
    batch = collate([{"x": value} for value in (["c", "a"], [], np.array([1]), "b", None)])
    assert batch["x"].tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0]]
    assert batch["x"].dtype == torch.float32
    with pytest.raises(varlen.SampleError, match="multi-hot row already"):
        collate([{"x": [0, 1, 0]}])


@pytest.mark.parametrize("container", [list, np.array])
def test_a_bare_value_is_not_its_own_protection(container):
    with pytest.raises(varlen.SampleError, match="the key 'names' is missing") as caught:
        one(length=crop(2, protect="names"))([container([1, 0, 0, 1])])
    assert caught.value.reason == "missing_key"
