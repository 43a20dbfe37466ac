import numpy as np
import pytest

from benchmarks.batching import repeat
from tests.sampling.helpers import flat, lists, long_tailed, next_fit, numbered, recipe
from varlen.loading import build_loader, build_sampler
from varlen.sampling.budget import Budget
from varlen.sampling.strategies import packing

RNG = np.random.default_rng(0)
DISTRIBUTIONS = {
    "long tail": long_tailed(3000),
    "none under 64": long_tailed(3000)[long_tailed(3000) >= 64],
    "gamma": RNG.gamma(4, 70, 2000).clip(1, 1024).astype(int),
    "uniform": RNG.integers(50, 500, 2000),
    "bell": RNG.normal(200, 50, 2000).clip(1).astype(int),
    "some over half a row": RNG.integers(100, 601, 6000),
}


def form(lengths, width, rows, tight=True):
    packs = packing.Packer(np.array(lengths), Budget(rows, width), keep_order=not tight, shuffle=True)
    return packs.draw(np.random.default_rng(0), 0, 0)


@pytest.mark.parametrize(
    ("lengths", "room", "chosen"),
    [([5, 4, 3], 7, [3, 4]), ([5, 2, 4, 3], 7, [2, 5]), ([6, 5, 5], 9, [6]), ([4, 4, 4], 9, [4, 4]), ([1], 1, [1])],
)
def test_subset_sum_is_the_best_and_the_earliest(lengths, room, chosen):
    assert packing._subset(lengths, room) == chosen


def test_it_packs_what_best_fit_decreasing_cannot():
    lengths = np.array([5, 4, 3, 3, 3, 2])
    assert sorted(sorted(lengths[row]) for row in lists(form(lengths, 10, 1))) == [[2, 3, 5], [3, 3, 4]]


def test_in_order_is_next_fit():
    batches = form([4, 6, 0, 1, 10, 5, 6], 10, 2, tight=False)
    assert (lists(batches), batches.row_starts.tolist()) == ([[0, 1, 2, 3], [4, 5], [6]], [0, 3, 4, 5, 6])


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_rows_are_full_and_change(name):
    lengths = DISTRIBUTIONS[name]
    sampler = build_sampler(recipe(pack=1024, batch_size=1), lengths)
    first, second = list(sampler), list(sampler)
    assert lengths.sum() / (1024 * len(first)) >= 0.995
    assert repeat(first, second) <= 0.2


def test_real_instructions_fill_their_rows(data):
    lengths = np.load(data / "lengths/instruct_gpt2.npy")
    lengths = lengths[lengths <= 1024]
    assert lengths.sum() / (1024 * len(form(lengths, 1024, 1))) >= 0.999


@pytest.mark.parametrize(("width", "low", "pool"), [(64, 0, 4096), (64, 25, 4096), (64, 1, 16), (5000, 1, 4096)])
def test_next_fit_opens_a_row_exactly_at_each_seam(monkeypatch, width, low, pool):
    monkeypatch.setattr(packing, "POOL", pool)
    lengths = np.random.default_rng(low).integers(low, 61, 800)
    batches = form(lengths, width, 3)
    assert sorted(batches.items) == list(range(800))
    rows = flat(next_fit(lengths[batch].tolist(), width) for batch in lists(batches))
    assert [len(row) for row in rows] == np.diff(batches.row_starts, append=800).tolist()
    assert set(batches.rows[:-1]) == {3}


def test_the_search_does_not_grow_with_the_samples(monkeypatch):
    searches, row = [], packing._row
    monkeypatch.setattr(packing, "POOL", 312)  # 50 rows of these lengths
    monkeypatch.setattr(packing, "_row", lambda *arguments: searches.append(1) or row(*arguments))
    lengths = np.random.default_rng(0).integers(1, 41, 100_000)
    assert lengths.sum() / (128 * len(form(lengths, 128, 1))) > 0.999
    assert 50 <= len(searches) <= 50 + 40 + 20


@pytest.mark.parametrize(
    ("batching", "shape"),
    [
        ({"pack": 64, "batch_size": 3}, (3, 64)),
        ({"pack": 64, "batch_size": 3, "max_tokens": 191}, (2, 64)),
        ({"pack": "flat", "max_tokens": 100}, (1, 100)),
    ],
)
def test_the_collator_gives_the_planned_rows(batching, shape):
    lengths = np.random.default_rng(0).integers(1, 40, 200)
    batches = list(build_loader(recipe(**batching), numbered(lengths)))
    assert sorted(flat(batch.indices for batch in batches)) == list(range(200))
    assert all(np.less_equal(batch["ids"].shape, shape).all() for batch in batches)
    assert len(batches) == -(-lengths.sum() // np.prod(shape))
