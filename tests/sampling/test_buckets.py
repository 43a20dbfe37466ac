from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.batching import cost, padding
from tests.sampling.helpers import flat, long_tailed, recipe
from varlen.loading import build_sampler
from varlen.sampling import builder
from varlen.sampling.builder import quantile_boundaries

LENGTHS = long_tailed(1000)


def test_quantile_boundaries():
    lengths = np.array([7, 1, 5, 3, 9, 2, 8])
    assert [quantile_boundaries(lengths, count).tolist() for count in (1, 2, 3)] == [[], [5], [3, 7]]
    assert quantile_boundaries(np.array([4, 4, 4, 9]), 4).tolist() == [4, 4, 4]


def test_boundaries_are_inclusive_and_empty_buckets_do_no_harm():
    sampler = build_sampler(recipe(batch_size=9, buckets=[5, 20, 100, 500]), [20, 21, 100, 101, 19, 102])
    assert sorted(map(sorted, sampler)) == [[0, 4], [1, 2], [3, 5]]


@pytest.mark.parametrize("limit", [{"batch_size": 16}, {"max_tokens": 2048}])
def test_shuffling_moves_batches_and_does_not_undo_the_buckets(limit):
    sampler = build_sampler(recipe(buckets=4, **limit), np.random.default_rng(0).permutation(1000))
    lengths = np.random.default_rng(0).permutation(1000)
    for _ in range(3):
        buckets = [set(lengths[batch] // 250) for batch in sampler]
        assert {len(each) for each in buckets} == {1}
        assert sum(a != b for a, b in pairwise(buckets)) > len(buckets) / 2


def test_shares_are_drawn_afresh_in_epochs_of_one_length():
    lengths = np.repeat([5, 50, 500, 900], [100, 41, 30, 3])
    for shuffle in (True, False):
        cfg = recipe(max_tokens=1000, buckets=[20, 100, 600], bucket_shares=[0.25, 1, 0, 0.01], shuffle=shuffle)
        sampler = build_sampler(cfg, lengths)
        first, second = list(sampler), list(sampler)
        assert Counter(lengths[flat(first)]) == Counter(lengths[flat(second)]) == {5: 25, 50: 41, 900: 1}
        assert len(set(flat(first))) == 67
        assert set(flat(first)) != set(flat(second))
        assert (len(first), len(second), len(sampler), sampler.dropped) == (5, 5, 5, 0)


def test_plain_shuffling_under_a_budget_fills_batches_and_keeps_len():
    sampler = build_sampler(recipe(max_tokens=4096, max_padding=1), LENGTHS)
    epochs = [list(sampler) for _ in range(12)]
    assert {len(epoch) for epoch in epochs} == {len(sampler)}
    assert len({frozenset(map(frozenset, epoch)) for epoch in epochs}) == 12
    assert padding(LENGTHS, epochs[0]) > 0.6
    assert np.mean([cost(LENGTHS, batch) for batch in epochs[0]]) > 0.75 * 4096


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "drop_last": True, "pack": 1024}])
def test_an_epoch_whose_draws_all_miss_the_count_takes_a_trial_epochs_batches(monkeypatch, options):
    monkeypatch.setattr(builder, "ATTEMPTS", 0)
    sampler = build_sampler(recipe(max_tokens=4096, **(options or {"max_padding": 1})), LENGTHS)
    first, second = list(sampler), list(sampler)
    assert first != second
    assert sorted(first) == sorted(second)
    assert len(first) == len(sampler)


def test_without_shuffle_buckets_keep_data_set_order():
    lengths = [9, 1, 9, 1, 1, 9, 1]
    assert list(build_sampler(recipe(batch_size=2, buckets=[5], shuffle=False), lengths)) == [
        [0, 2],
        [1, 3],
        [4, 6],
        [5],
    ]
    assert list(build_sampler(recipe(batch_size=3, max_padding=1, shuffle=False, drop_last=True), lengths)) == [
        [0, 1, 2],
        [3, 4, 5],
    ]


def test_boundaries_make_one_more_bucket_for_the_longest_samples():
    with pytest.raises(ValueError, match="each of 3 buckets, of which the last is for samples longer than 99"):
        build_sampler(recipe(batch_size=2, buckets=[8, 99], bucket_shares=[1, 1]), [1])
    sampler = build_sampler(recipe(batch_size=2, buckets=[8, 99], bucket_shares=[1, 0, 1]), [8, 9, 99, 100])
    assert sorted(flat(sampler)) == [0, 3]
