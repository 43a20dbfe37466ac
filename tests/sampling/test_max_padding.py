"""`max_padding`: padding within the limit, as much randomness as it allows, and full batches."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.batching import cost, imbalance, length_grouped, padding, plain_sort, repeat, scores
from tests.sampling.helpers import flat, long_tailed, on_ranks, recipe
from varlen.loading import build_sampler, measure

LENGTHS = long_tailed(8000)
LIMITS = [{"batch_size": 16}, {"max_tokens": 4096}, {"batch_size": 32, "max_tokens": 4096}]


def epochs(lengths, count=5, field=None, **batching):
    sampler = build_sampler(recipe(field, **batching), lengths)
    return [list(sampler) for _ in range(count)]


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("share", [0.02, 0.07, 0.2])
def test_padding_comes_close_under_the_limit_and_batches_stay_full(limit, share):
    found = epochs(LENGTHS, max_padding=share, **limit)
    assert 0.85 * share < max(padding(LENGTHS, epoch) for epoch in found) <= share
    for epoch in found:
        rows, tokens = limit.get("batch_size", np.inf), limit.get("max_tokens", np.inf)
        assert len(epoch) <= 1.1 * sum(max(len(batch) / rows, cost(LENGTHS, batch) / tokens) for batch in epoch)


def test_more_padding_buys_more_randomness():
    repeats = [repeat(*epochs(LENGTHS, 2, batch_size=16, max_padding=share)) for share in (0, 0.02, 0.1, 0.5, 1)]
    assert repeats == sorted(set(repeats), reverse=True)
    assert repeats[-1] == pytest.approx(15 / 7999, rel=0.3)


@pytest.mark.parametrize("size", [100, 1000, 1010])
def test_out_of_reach_gives_the_padding_of_a_plain_sort(size):
    lengths = LENGTHS[:size]
    (epoch,) = epochs(lengths, 1, batch_size=32, max_padding=0)
    assert len(epoch) == -(-size // 32)
    assert padding(lengths, epoch) <= padding(lengths, plain_sort(lengths, 0))


def test_far_apart_clusters_are_not_mixed():
    rng = np.random.default_rng(0)
    lengths = np.concatenate([rng.integers(10, 20, 3000), rng.integers(1000, 1500, 3000)])
    padded, repeated, *_ = scores(lengths, epochs(lengths, batch_size=32, max_padding=0.05))
    assert padded <= 0.05
    assert repeated < 0.05


def test_one_width_for_all_is_plain_shuffling():
    first, second = epochs(LENGTHS, 2, {"length": {"max": 1024}, "pad": {"to": "max"}}, max_tokens=16 * 1024)
    assert {len(batch) for batch in first} == {16}
    assert repeat(first, second) < 0.004


def test_rounding_counts_as_padding():
    for epoch in epochs(LENGTHS, 3, {"pad": {"multiple_of": 8}}, batch_size=16, max_padding=0.05):
        steps = sum(cost(-(-LENGTHS // 8) * 8, batch) for batch in epoch)
        assert 0.04 < 1 - LENGTHS.sum() / steps <= 0.05


@pytest.mark.parametrize("limit", [{"batch_size": 8}, {"max_tokens": 600}])
def test_two_unrelated_fields_are_both_kept_tight(limit):
    a, b = np.random.default_rng(0).integers(5, 60, (2, 3000))
    cfg = {"fields": {"a": {"kind": "text"}, "b": {"kind": "text"}}, "batching": {"by": ["a", "b"], **limit}}
    cfg["batching"]["max_padding"] = 0.1
    sampler = build_sampler(cfg, measure(cfg, [([1] * m, [1] * n) for m, n in zip(a, b)]))
    costs = [cost(a, batch) + cost(b, batch) for batch in sampler]
    assert 0.08 < 1 - (a.sum() + b.sum()) / sum(costs) <= 0.1
    assert len(sampler) == 375 if "batch_size" in limit else 500 < np.mean(costs) <= max(costs) <= 600


def test_drop_last_does_not_always_drop_the_same_samples():
    lengths = np.arange(1, 104)
    missing = Counter()
    for epoch in epochs(lengths, 30, batch_size=10, drop_last=True):
        assert [len(batch) for batch in epoch] == [10] * 10
        missing.update(set(range(103)) - set(flat(epoch)))
    assert max(missing.values()) <= 5


@pytest.mark.parametrize("tokens", [4096, 20_000])
def test_eight_ranks_have_like_costs(tokens):
    ranks = [list(sampler) for sampler in on_ranks(recipe(max_tokens=tokens), LENGTHS, 8)]
    assert imbalance(LENGTHS, ranks) < 0.05


def test_the_figures_on_real_instructions(data):
    lengths = np.load(data / "lengths/instruct_gpt2.npy")
    lengths = lengths[lengths <= 1024]
    for limit, most in (
        ({"batch_size": 32}, (0.02, 0.2)),
        ({"max_tokens": 8192, "max_padding": 0.064}, (0.064, 0.083)),  # Lhotse's
        ({"max_tokens": 8192, "max_padding": 0.198}, (0.198, 0.023)),  # SpeechBrain's
    ):
        padded, repeated, *_ = scores(lengths, epochs(lengths, **limit))
        assert padded <= most[0]
        assert repeated <= most[1]


@pytest.mark.parametrize("name", ["instruct_gpt2", "librispeech_train_clean_100_frames"])
def test_no_more_repeat_than_transformers_at_its_padding(data, name):
    lengths = np.load(data / f"lengths/{name}.npy")
    theirs = scores(lengths, [length_grouped(lengths, epoch) for epoch in range(3)])
    ours = scores(lengths, epochs(lengths, 3, batch_size=32, max_padding=float(theirs[0])))
    assert ours[0] <= theirs[0]
    assert ours[1] <= theirs[1]
