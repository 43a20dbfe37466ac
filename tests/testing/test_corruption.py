"""check_batch can fail: spoil any output of a good batch in any way, and it says which."""

from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.properties.recipes import FAMILIES, cases
from varlen.testing import check_batch, checking

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def changed_at(tensor, at):
    copy = tensor.contiguous().clone()
    cells = copy.view(-1)
    cells[at] = not cells[at] if cells.dtype == torch.bool else 1 if cells[at] == 0 else 0
    return copy


def corruptions(value, at):
    """Wrong versions of one output, by name. Some may happen to equal it."""
    if isinstance(value, list):
        yield from {"tuple": tuple(value), "longer": [*value, 0], "item": ["wrong", *value[1:]]}.items()
        return
    if not isinstance(value, torch.Tensor):
        yield from {"number": value + 1, "tensor": torch.tensor(value)}.items()
        return
    yield "array", value.float().numpy()
    yield "dtype", value.to(torch.float32 if value.dtype == torch.float64 else torch.float64)
    if not value.numel():
        return
    yield "axis more", value[..., None]
    for place in {0, at % value.numel(), value.numel() - 1}:
        yield f"value {place}", changed_at(value, place)
    for axis in range(value.ndim):
        yield f"shorter {axis}", value.narrow(axis, 1, value.shape[axis] - 1)
        yield f"longer {axis}", torch.cat([value, value.narrow(axis, 0, 1)], axis)
        yield f"flipped {axis}", value.flip(axis)
        yield f"rolled {axis}", value.roll(1, axis)


def differs(first, second, tolerance):
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    return not torch.allclose(first.double(), second.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def has_one_right_batch(field):
    targets = getattr(field.options, "targets", None)
    return field.length.anchor != "energy" and not (targets and targets.objective == "masked")


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=8)
@given(data=st.data())
def test_every_corruption_of_every_output_is_named(family, data):
    case = data.draw(cases(family))._replace(train=False)
    collate, sample = case.build()
    fields = collate.recipe.fields
    assume(all(map(has_one_right_batch, fields.values())))
    assume(all(field.length.policy != "scatter" for field in fields.values()))
    samples = data.draw(st.lists(sample, min_size=3, max_size=3))
    batch, at = dict(collate(samples)), data.draw(st.integers(0, 10_000))
    assume(all(batch[name].numel() for name, field in fields.items() if field.kind not in ("meta", "label")))

    def check(wrong):
        with mock.patch.object(checking, "check_laws", id):  # they look at the samples alone, and have held
            check_batch(collate.recipe, samples, wrong, **case.options)

    check_batch(collate.recipe, samples, batch, **case.options)
    for key, value in batch.items():
        with pytest.raises(AssertionError, match=f"key '{key}': the batch lacks it"):
            check({other: batch[other] for other in batch if other != key})
        tolerance = 0.02 if key in fields and getattr(fields[key].options, "mfcc", None) else 0
        for name, wrong in corruptions(value, at):
            if differs(value, wrong, tolerance):
                with pytest.raises(AssertionError, match=f"^field '.*key '{key}'") as caught:
                    check({**batch, key: wrong})
                    pytest.fail(f"{key}: {name} was not noticed")
                assert not name.startswith("value") or "sample" in str(caught.value) or "cu_seq" in key
    with pytest.raises(AssertionError, match="key 'surplus': the recipe has no such output"):
        check({**batch, "surplus": batch["x"]})
