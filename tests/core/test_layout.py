"""The routes through fill give the same batch, the quick ones are taken, and outputs live where they should."""

import shutil
import tracemalloc
import types

import numpy as np
import pytest
import torch

from tests.helpers import crop, many, one
from varlen.collate import fill, memory

FORMS = {"list": np.ndarray.tolist, "array": np.asarray, "tensor": torch.from_numpy}
LAYOUTS = {
    "right": {},
    "left": {"pad": {"side": "left", "value": 7}},
    "wide": {"pad": {"to": "max", "value": 7}, "length": {"max": 3000}},
    "packed": {"pad": {"value": 7}, "top": {"batching": {"pack": 6}}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("form", "step", "given", "dtype"),
    [
        *((form, (), "int64", dtype) for form in FORMS for dtype in ("int64", "float32")),
        *((form, (), "float64", "float64") for form in FORMS),
        ("list", (), "float64", "float16"),
        ("list", (), "bool", "int8"),
        ("array", (2,), "float64", "float32"),
        ("array", (2,), "uint8", "int32"),
        ("tensor", (2, 3), "float32", "float32"),
    ],
)
def test_like_containers_go_in_bulk_and_equal_the_slow_way(monkeypatch, layout, form, step, given, dtype):
    rng = np.random.default_rng(0)
    samples = [FORMS[form]((9 * rng.random((n, *step))).astype(given)) for n in (3, 1, 5, 1, 6)]
    collate = one("array", dtype=dtype, finite=True, **LAYOUTS[layout])
    with monkeypatch.context() as patch:
        patch.setattr(fill.ArrayWriter, "_in_bulk", lambda *arguments: None)
        slow = collate(samples)
    monkeypatch.delattr(fill.ArrayWriter, "_singly")
    quick = collate(samples)
    assert all(torch.equal(quick[key], slow[key]) and quick[key].dtype == slow[key].dtype for key in slow)


@pytest.mark.parametrize(("kind", "step", "size"), [("audio", (39,), 128), ("image", (224, 224), 4), ("audio", (), 64)])
@pytest.mark.parametrize("field", [{}, {"out_axis": -1}, {"dtype": "float64", "length": crop(30, policy="subsample")}])
def test_peak_memory_stays_near_the_output(kind, step, size, field):
    scale = 1 if step or "length" in field else 100
    samples = [np.ones(((20 + at % 20) * scale, *step), np.float32) for at in range(size * 100 // max(scale, 100))]
    collate = one(kind, **field)
    collate(samples)
    tracemalloc.start()
    output = sum(tensor.nbytes for tensor in collate(samples).values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * output + 100_000


@pytest.fixture
def in_a_worker(monkeypatch):
    monkeypatch.setattr(memory, "get_worker_info", object)


@pytest.mark.parametrize("value", [0, 7])
@pytest.mark.parametrize("kind", ["array", "image"])
def test_a_worker_writes_large_outputs_straight_into_shared_memory(in_a_worker, kind, value):
    steps = memory.SHARE_FROM // 32
    collate = one(kind, pad={"value": value})
    for size, shared in ((steps, True), (steps - 1, False)):
        data = collate([np.ones((size, 2, 2)), np.ones((1, 2, 2))])["x"]
        assert (data.is_shared(), data.dtype, data.shape) == (shared, torch.float32, (2, size, 2, 2))
        assert data.sum() == 4 * (size + 1 + value * (size - 1))


@pytest.mark.parametrize(("spare", "shared"), [(1, True), (0, False), (None, True)])
def test_shared_memory_is_used_only_with_room_to_spare(in_a_worker, monkeypatch, spare, shared):
    def usage(path):
        if spare is None or path != "/dev/shm":
            raise FileNotFoundError
        return types.SimpleNamespace(free=2 * memory.SHARE_FROM + (16 << 20) + spare)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert one("array")([np.ones(memory.SHARE_FROM // 4)])["x"].is_shared() == shared


def test_padding_of_a_very_large_output_is_right():
    for value in (0, 3):
        batch = one("image", pad={"value": value})([np.ones((65, 256, 256), np.float32), np.ones((1, 1, 1))])
        assert not batch["x"].is_shared()
        assert batch["x"][1].sum(dtype=torch.float64) == 1 + value * (65 * 256 * 256 - 1)


@pytest.mark.parametrize(
    ("pad", "widths"),
    [
        ({"to": [9, 2, 4, 99]}, [2, 2, 4, 4, 9, 10]),
        ({"to": [2, 5, 10], "multiple_of": 2}, [2, 2, 6, 6, 6, 10]),
        ({"to": [10]}, [10] * 6),
        ({"multiple_of": 2}, [0, 2, 4, 4, 6, 10]),
    ],
)
def test_widths(pad, widths):
    collate = one(length={"max": 10}, pad=pad)
    assert [collate([[1] * n])["x"].shape[1] for n in (0, 2, 3, 4, 5, 10)] == widths


def test_every_extra_of_a_packed_batch():
    extras = ["positions", "segments", "padding_mask"]
    outputs = dict(zip(extras, extras))
    samples = [[1, 2], [], [3], [4, 5, 6], [7]]
    rows = one(outputs=outputs, top={"batching": {"pack": 4}})(samples)
    assert {key: (value.tolist(), str(value.dtype)) for key, value in rows.items()} == {
        "x": ([[1, 2, 3, 0], [4, 5, 6, 7]], "torch.int64"),
        "x_mask": ([[True, True, True, False], [True] * 4], "torch.bool"),
        "x_lengths": ([3, 4], "torch.int64"),
        "positions": ([[0, 1, 0, 0], [0, 1, 2, 0]], "torch.int64"),
        "segments": ([[1, 1, 3, 0], [1, 1, 1, 2]], "torch.int32"),
        "padding_mask": ([[False, False, False, True], [False] * 4], "torch.bool"),
    }
    flat = one(outputs={"cu_seqlens": "cu", "max_seqlen": "most"}, top={"batching": {"pack": "flat"}})(samples)
    assert (flat["cu"].tolist(), flat["cu"].dtype, flat["most"]) == ([0, 2, 2, 3, 6, 7], torch.int32, 3)


@pytest.mark.parametrize("top", [{}, {"batching": {"pack": 4}}])
def test_an_absent_follower_is_padding_in_every_extra(top):
    extras = ["mask", "lengths", "positions", "segments", "attention", "pixel_mask"]
    follower = {"kind": "image", "follows": "x", "optional": True, "outputs": dict(zip(extras, extras))}
    stack = np.ones((2, 1, 1))
    batch = many(x={"kind": "image"}, y=follower, top=top)([(stack, None), (stack, stack)])
    flat = {key: batch[key].flatten().int().tolist() for key in ("y", *extras)}
    assert flat["y"] == flat["mask"] == flat["pixel_mask"] == [0, 0, 1, 1]
    assert (flat["positions"], flat["segments"]) == ([0, 0, 0, 1], [0, 0, 2, 2] if top else [0, 0, 1, 1])
    assert (flat["lengths"], flat["attention"][:4]) == (([2], [1, 0, 0, 0]) if top else ([0, 2], [1, 0, 1, 1]))


@pytest.mark.parametrize("values", [[1.5, 2.5], np.array([1.5, 2.5])])
@pytest.mark.parametrize(("targets", "expected"), [(None, [9, 1.5, 9, 2.5, 9]), ({"shift": True}, [9, 1.5, 9, 2.5])])
def test_a_followers_padding_is_not_checked_as_data(values, targets, expected):
    follower = {"kind": "array", "follows": "x", "finite": True, "pad": {"value": float("nan")}}
    collate = many(x={"kind": "text", "tokenizer": "bytes", "bos": True, "targets": targets}, y=follower)
    assert collate([(["ab", "cd"], values)])["y"].nan_to_num(9).tolist() == [expected]
    with pytest.raises(ValueError, match="NaN"):
        collate([(["ab", "cd"], [1.0, float("nan")])])


@pytest.mark.parametrize(
    ("kind", "field", "samples", "shape"),
    [
        ("audio", {}, [np.zeros(0)], (1, 0)),
        ("audio", {}, [np.zeros((0, 3)), []], (2, 0, 3)),
        ("image", {}, [np.zeros((0, 1, 4)), np.zeros((0, 2, 3))], (2, 0, 2, 4)),
        ("image", {"shape": [2, 3, 4]}, [[]], (1, 0, 2, 3, 4)),
        ("image", {"shape": [2, 3, 4]}, [np.ones((1, 2, 1, 1))], (1, 1, 2, 1, 1)),
        ("array", {"out_axis": 2}, [[]], (1, 0, 0)),
        ("array", {"out_axis": -3}, [[]], (0, 1, 0)),
    ],
)
def test_shapes_that_samples_barely_tell(kind, field, samples, shape):
    assert one(kind, **field)(samples)["x"].shape == shape


def test_shapes_that_contradict_the_recipe():
    with pytest.raises(ValueError, match=r"the shape \(2,\), and the recipe's \(3,\)"):
        one("array", shape=[3])([np.ones((1, 2))])
    with pytest.raises(ValueError, match="out_axis: found 2, but the output has only 2 axes"):
        one("array", out_axis=2)([[1]])
