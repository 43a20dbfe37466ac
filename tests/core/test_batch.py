import copy
import pickle

import numpy as np
import pytest
import torch

import varlen
from tests.helpers import lists, many, one


@pytest.fixture(params=[{}, {"batching": {"pack": 4}}, {"batching": {"pack": "flat"}}], ids=["pad", "rows", "flat"])
def batch(request):
    fields = {"x": {"kind": "text", "targets": {}}, "f": {"kind": "array", "follows": "x"}, "id": {"kind": "meta"}}
    samples = [([1, 2, 3], np.ones((3, 2)), "a"), None, ([4, 5], np.ones((2, 2)), "b"), ([6, 7], np.ones((2, 2)), "c")]
    return many(**fields, top=request.param)(samples)


def test_it_holds_the_outputs_and_knows_its_samples(batch):
    assert isinstance(batch, dict)
    assert list(batch) == ["x", "x_mask", "x_lengths", "labels", "f", "id"]
    for each in (batch, batch.copy(), copy.copy(batch), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert (each.kept, each.size, each.indices, each["id"]) == ([0, 2, 3], 3, None, ["a", "b", "c"])
        assert lists(each) == [[1, 2, 3], [4, 5], [6, 7]]
        assert lists(each, "labels") == [[-100, 2, 3], [-100, 5], [-100, 7]]


def test_nested(batch):
    assert [each.tolist() for each in batch.nested("x").unbind()] == lists(batch)
    assert (batch.nested("f").layout, batch.nested("f").values().shape) == (torch.jagged, (7, 2))


def test_unpad_does_not_trust_keys_that_the_user_may_change(batch):
    batch["x_mask"].zero_()
    batch["x_lengths"].zero_()
    assert lists(batch) == [each.tolist() for each in batch.nested("x").unbind()] == [[1, 2, 3], [4, 5], [6, 7]]


def test_to(batch):
    moved = batch.to("meta")
    assert (moved["x"].device.type, batch["x"].device.type, moved.kept) == ("meta", "cpu", batch.kept)
    half = batch.to(torch.float16)
    assert (half["f"].dtype, half["x"].dtype, half["x_mask"].dtype) == (torch.float16, torch.int64, torch.bool)


def test_an_additive_mask_stays_finite_in_half_precision():
    batch = one(outputs={"attention": "a"}, attention={"form": "additive"})([[1], [1, 2]]).to(torch.float16)
    assert batch["a"].flatten().tolist() == [0, torch.finfo(torch.float16).min, 0, 0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinning(batch):
    pinned = batch.pin_memory()
    assert pinned["x"].is_pinned()
    assert lists(pinned.to("cuda", non_blocking=True)) == lists(batch)


def test_astuple(batch):
    assert batch.astuple("id", "x")[1] is batch["x"]
    assert len(batch.astuple()) == 6
    with pytest.raises(varlen.VarlenError, match="Did you mean 'labels'"):
        batch.astuple("label")
    with pytest.raises(varlen.VarlenError, match="has no steps"):
        batch.unpad("id")


@pytest.mark.parametrize(
    ("field", "sample", "extras", "defaults"),
    [
        ({"kind": "text", "targets": {}}, [1, 2], ["positions", "learned"], ["x_mask", "x_lengths", "labels"]),
        ({"kind": "image"}, np.ones((2, 3, 3)), ["positions", "pixel_mask"], ["x_mask", "x_lengths"]),
        ({"kind": "sequence_label", "decoder_start": 1}, [3], ["segments", "decoder_inputs"], ["x_mask", "x_lengths"]),
    ],
)
def test_extras_come_after_the_default_ones_in_the_recipes_order(field, sample, extras, defaults):
    for named in extras, extras[::-1]:
        assert list(many(x={**field, "outputs": dict(zip(named, named))})([sample])) == ["x", *defaults, *named]


def test_a_rebuilt_batch_says_what_it_lost(batch):
    rebuilt = type(batch)(dict(batch))
    assert rebuilt.to("cpu").astuple("id") == (["a", "b", "c"],)
    assert not hasattr(rebuilt, "size")
    for ask in (lambda: rebuilt.kept, lambda: rebuilt.indices, lambda: rebuilt.unpad("x")):
        with pytest.raises(varlen.VarlenError, match="has only the keys"):
            ask()
