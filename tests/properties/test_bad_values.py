"""A bad value, planted in any field of any sample, is blamed on that sample and costs no other."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import varlen
from tests.properties.recipes import cases
from tests.properties.tally import MARKS, assert_equal, collated, examples
from varlen.testing.making import CONTAINERS
from varlen.testing.strategies import value_keys

pytestmark = MARKS


def unfit_numbers(field):
    """Numbers that the field's dtype cannot hold, or that it forbids."""
    if "float" not in field.dtype:
        return [2.7, np.nan, np.inf, 1e300, np.uint64(2**63)]
    return ([1e300] if field.dtype != "float64" else []) + ([np.nan, np.inf] if field.finite else [])


def spoilt(data, value, field, leader):
    """Things that `value` could have been by mistake, and that the field must refuse."""
    yield from (object(), {"a": 1})
    if not field.traits.tokenized and not getattr(field.options, "classes", None):
        yield "not a file"
    is_numbers = isinstance(value, np.ndarray | torch.Tensor) or (isinstance(value, list) and not field.axis)
    computes = any(getattr(field.options, name, None) for name in ("mfcc", "intensity", "input_rate", "chat"))
    # A value is checked as it is copied, so only one that is copied whole is sure to be seen.
    cuts = leader.length.cuts or getattr(leader.options, "targets", None) or getattr(leader.options, "crop_or_pad", 0)
    if not is_numbers or computes or cuts or (array := np.asarray(value)).dtype.kind not in "biuf" or not array.size:
        return
    contain = data.draw(st.sampled_from(list(CONTAINERS.values()))) if array.ndim and not field.axis else np.array
    if field.follows:
        yield contain(np.concatenate([array, array], field.axis))
    if array.ndim and len(array) > 1 and not field.axis:
        yield from ([*array.tolist()[:-1], item] for item in (None, 1j, [[2, 3], [4]]))
    for number in unfit_numbers(field):
        copy = np.array(np.abs(array.astype(float)), np.asarray(number).dtype)
        copy.flat[data.draw(st.integers(0, array.size - 1))] = number
        yield contain(copy)


def planted(data, case):
    """Samples of which one is bad, and its position."""
    collate, sample = case.build()
    samples = data.draw(st.lists(sample, min_size=2, max_size=5))
    at = data.draw(st.integers(0, len(samples) - 1))
    fields = [field for field in collate.recipe.fields.values() if field.kind not in ("meta", "backwards")]
    assume(fields and collate([samples[at]]).size)
    field = data.draw(st.sampled_from(fields))
    key, leader = data.draw(st.sampled_from(value_keys(field))), collate.recipe.fields[field.follows or field.name]
    assume(all(samples[at].get(each) is not None for each in (key, *value_keys(leader))))
    values = list(spoilt(data, samples[at][key], field, leader))
    samples[at] = {**samples[at], key: data.draw(st.sampled_from(values[::-1]))}
    return samples, at


def hides_its_masking(field):
    """Without the targets, a batch's keys do not tell which tokens were masked, and `check_batch` says so."""
    targets = field.option("targets")
    return targets and targets.objective == "masked" and not field.output_key("targets")


@examples(150, 2000)
@given(st.data())
def test_a_bad_value_is_blamed_on_its_sample_and_the_batch_is_that_of_the_others(data):
    case = data.draw(cases())
    samples, at = planted(data, case)
    strict, _ = case.build()
    with pytest.raises(varlen.SampleError, match=rf"^field '\w+', sample {at} of the batch: ") as caught:
        strict(samples)
    assert caught.value.position == at

    lenient, _ = case.build(on_error="reject")
    batch = collated(case, lenient, samples)
    if not hides_its_masking(lenient.recipe.fields["x"]):
        varlen.testing.check_batch(lenient.recipe, samples, dict(batch), **case.options)
    assert at not in batch.kept
    assert lenient.stats().rejected == len(samples) - batch.size
    assert lenient.stats().reasons[caught.value.reason] >= 1
    if not case.train:
        assert_equal(batch, lenient(samples[:at] + samples[at + 1 :]))
