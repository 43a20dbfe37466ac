"""What holds of any recipe beside the batch's content: no side effects, inverses, counts and lengths."""

import pickle
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.recipes import cases
from tests.properties.tally import MARKS, assert_equal, collated, examples
from varlen.loading import measure
from varlen.testing import check_batch
from varlen.testing.contract import Contract
from varlen.testing.expected import expect_sample

pytestmark = MARKS


def drawn(data, **changes):
    case = data.draw(cases())._replace(**changes)
    collate, sample = case.build()
    return case, collate, data.draw(st.lists(sample, min_size=2, max_size=5))


def frozen(value):
    """Everything about a sample that a careless collator could change."""
    if isinstance(value, dict):
        return [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [frozen(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.stride(), frozen(value.numpy())
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.strides, value.flags.writeable, value.tobytes()
    return value


def expectations(case, collate, samples):
    contract = Contract(collate.recipe, root=None, **case.options)
    return contract, [expect_sample(contract, sample, position) for position, sample in enumerate(samples)]


@examples(80, 700)
@given(st.data())
def test_samples_stay_as_they_were_and_nothing_shares_memory(data):
    case, collate, samples = drawn(data)
    before = frozen(samples)
    for some in (samples, samples[:1]):  # a lone sample needs no padding, which invites a view
        first, second = collate(some), collated(case, collate, some)
        for tensor in first.values():
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(tensor == 0)
        assert frozen(samples) == before
        check_batch(collate.recipe, some, second, **case.options)
        collated(case, collate, some)


@examples(80, 700)
@given(st.data())
def test_unpad_gives_each_sample_as_it_would_be_alone(data):
    case, collate, samples = drawn(data, train=False)
    batch = collated(case, collate, samples)
    alone = [collated(case, collate, [samples[position]]) for position in batch.kept]
    contract, expected = expectations(case, collate, samples)
    for leader in contract.leaders:
        sizes = [expected[position].tracks[leader.name].size for position in batch.kept]
        targets = [key for key, extra in leader.extras.items() if extra == "targets"]
        assert [len(steps) for steps in batch.unpad(leader.name)] == sizes
        for key in (leader.name, *targets, *(field.name for field in contract.followers(leader))):
            for steps, single, position in zip(batch.unpad(key), alone, batch.kept, strict=True):
                own = expected[position].values.get(key, () if key not in targets else [0])
                if len(own) and len(steps):  # else nothing tells the sizes of a step
                    assert_equal({key: steps}, {key: single.unpad(key)[0]})


def loses_plane(track):
    sides, steps = track.field.crop_or_pad, track.reading.steps
    return bool(sides and len(steps)) and any(own > side for own, side in zip(steps.shape[-2:], sides))


@examples(80, 700)
@given(st.data())
def test_statistics_add_up(data):
    case, collate, samples = drawn(data)
    lists = [samples, [None, *samples[1:]]]
    batches = [collated(case, collate, some) for some in lists]
    stats, kept = collate.stats(), sum(batch.size for batch in batches)
    assert (stats.samples, stats.rejected) == (2 * len(samples), 2 * len(samples) - kept)
    assert sum(stats.reasons.values()) == stats.rejected
    assert stats.reasons["none"] == 1
    assert stats.drop_rate == pytest.approx(stats.rejected / stats.samples)
    contract, expected = expectations(case, collate, samples)
    for leader in contract.leaders:
        tracks = [expected[position].tracks[leader.name] for batch in batches for position in batch.kept]
        cells = sum(batch[leader.name].movedim(leader.out_axis, 1).shape[:2].numel() for batch in batches)
        padding = cells - sum(track.size for track in tracks)
        assert stats.fields[leader.name].padding_rate == pytest.approx(padding / cells if cells else 0)
        assert stats.fields[leader.name].cropped == sum(each.plan.cut or loses_plane(each) for each in tracks)
    collate.reset_stats()
    assert collate.stats().samples == collate.stats().rejected == 0


@examples(80, 700)
@given(st.data())
def test_measure_agrees_with_the_collator(data):
    case, collate, samples = drawn(data)
    batch = collated(case, collate, samples)
    lengths = measure(collate.recipe, samples, **case.options)
    assert np.flatnonzero(~lengths.rejected).tolist() == batch.kept
    assert lengths.reasons == collate.stats().reasons
    assert set(collate.recipe.batching.by) <= set(lengths.fields)
    for name in lengths.fields:
        assert lengths[name][batch.kept].tolist() == [len(steps) for steps in batch.unpad(name)]


@examples(50, 500)
@given(st.data())
def test_any_form_of_sample_and_a_pickled_collator_give_the_same_batch(data):
    case, collate, samples = drawn(data, train=False)
    expected = collated(case, collate, samples)
    assert_equal(pickle.loads(pickle.dumps(collate))(samples), expected)
    fields = collate.recipe.fields.values()
    keys = expectations(case, collate, [])[0].keys
    named = namedtuple("Sample", sorted(keys))
    forms = [lambda sample: named(*map(sample.get, named._fields))]
    if len(fields) > 1 or all(samples):  # under one field, an object without its attribute is the bare value
        forms.append(lambda sample: SimpleNamespace(**sample))
    if keys == [field.key for field in fields]:
        forms.append(lambda sample: tuple(map(sample.get, keys)))
    values = [sample.get(keys[0]) for sample in samples]
    if len(keys) == 1 and not any(isinstance(value, tuple | dict | None) for value in values):
        forms.append(lambda sample: sample[keys[0]])
    for form in forms:
        assert_equal(collated(case, collate, [form(sample) for sample in samples]), expected)
