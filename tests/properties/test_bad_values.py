"""A bad value, planted in any field of any sample, is blamed on that sample and costs no other."""

import numpy as np
import pytest
from hypothesis import assume, given, reject
from hypothesis import strategies as st

import varlen
from tests.properties.recipes import cases
from tests.properties.tally import MARKS, assert_equal, collated, examples
from varlen.testing.containers import CONTAINERS
from varlen.testing.contract import Contract, value_keys
from varlen.testing.expected import expect_sample
from varlen.testing.numbers import to_array

pytestmark = MARKS
BAD_NUMBERS = [2.7, np.nan, np.inf, 1e6, 1e300, 300, -7, 2**31, np.uint64(2**63)]


def spoilt(data, value, field, leader):
    """Things that `value` could have been by mistake. The field may take some, and all keep a step's sizes."""
    yield from (None, "not a file", object(), 3, {"a": 1})
    try:
        array = to_array(value)
    except varlen.SampleError:
        return
    if field.axis and isinstance(value, list):  # it may be a list of slices, which has no such axis
        return
    contain = data.draw(st.sampled_from(list(CONTAINERS.values()))) if array.ndim and not field.axis else np.array
    if array.ndim and array.size:
        yield from map(contain, (np.delete(array, 0, field.axis), np.concatenate([array, array], field.axis)))
    # A list is checked as it is copied, so only one that is copied whole is sure to be seen.
    if array.ndim and len(array) > 1 and not field.axis and not (leader.length.cuts or leader.targets):
        yield from ([*array.tolist()[:-1], item] for item in ("2", None, 1j, [[2, 3], [4]]))
    if array.size:
        at = data.draw(st.integers(0, array.size - 1))
        for number in BAD_NUMBERS:
            copy = np.abs(array.astype(float)).astype(np.asarray(number).dtype)
            copy.flat[at] = number
            yield from [contain(copy)] * 2


def planted(data, case):
    """Samples of which one is bad, its position, and what the contract makes of it."""
    collate, sample = case.build()
    contract = Contract(collate.recipe, root=None, **case.options)
    samples = data.draw(st.lists(sample, min_size=2, max_size=5))
    at = data.draw(st.integers(0, len(samples) - 1))
    fields = [field for field in contract.fields if field.kind not in ("meta", "backwards")]
    assume(fields)
    field = data.draw(st.sampled_from(fields))
    key = data.draw(st.sampled_from(value_keys(field)))
    assume(not expect_sample(contract, samples[at], at).rejected)
    values = list(spoilt(data, samples[at].get(key), field, contract.recipe.fields[field.follows or field.name]))
    first = data.draw(st.sampled_from(range(len(values))))
    for value in values[first:] + values[:first]:
        samples[at] = {**samples[at], key: value}
        expectation = expect_sample(contract, samples[at], at)
        if (expectation.invalid or expectation.doubtful) and not expectation.rejected:
            return samples, at, expectation
    return reject()


@examples(150, 2000)
@given(st.data())
def test_a_bad_value_is_blamed_on_its_sample(data):
    case = data.draw(cases())
    samples, at, expectation = planted(data, case)
    strict, _ = case.build()
    if expectation.invalid:
        with pytest.raises(varlen.SampleError, match=rf"^field '\w+', sample {at} of the batch: ") as caught:
            strict(samples)
        assert caught.value.position == at

    # A bad value in a step that is cut away may go unseen, and check_batch allows for just that.
    lenient, _ = case.build(on_error="reject")
    batch = collated(case, lenient, samples)
    varlen.testing.check_batch(lenient.recipe, samples, dict(batch), **case.options)
    assert lenient.stats().rejected == len(samples) - batch.size
    if expectation.invalid:
        assert at not in batch.kept
        assert lenient.stats().reasons[caught.value.reason] >= 1


@examples(60, 600)
@given(st.data())
def test_under_reject_the_batch_is_exactly_that_of_the_others(data):
    case = data.draw(cases())._replace(train=False)
    samples, at, expectation = planted(data, case)
    assume(expectation.invalid)
    collate, _ = case.build(on_error="reject")
    assert_equal(collated(case, collate, samples), collate(samples[:at] + samples[at + 1 :]))
