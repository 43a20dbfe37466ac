import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.batching import repeat
from tests.sampling.helpers import flat, lists, long_tailed, next_fit, numbered, recipe, sizes_of
from varlen.loading import build_loader, build_sampler
from varlen.sampling.budget import Budget
from varlen.sampling.strategies import cutting_stock, packing, subset_sum

RNG = np.random.default_rng(0)
DISTRIBUTIONS = {
    "long tail": long_tailed(3000),
    "none under 64": long_tailed(3000)[long_tailed(3000) >= 64],
    "gamma": RNG.gamma(4, 70, 2000).clip(1, 1024).astype(int),
    "uniform": RNG.integers(50, 500, 2000),
    "bell": RNG.normal(200, 50, 2000).clip(1).astype(int),
    "alike": np.random.default_rng(1).normal(300, 60, 20_000).clip(1).astype(int),
    "some over half a row": RNG.integers(100, 601, 6000),
}


def form(lengths, width, rows, tight=True):
    if not tight:
        return Budget(rows, width, packed=True).fill(np.arange(len(lengths)), sizes_of([lengths]))
    return packing.Packer.best(np.array(lengths), Budget(rows, width), shuffle=True)(np.random.default_rng(0), 0, 0)


@pytest.mark.parametrize(
    ("lengths", "room", "chosen"),
    [([5, 4, 3], 7, [3, 4]), ([5, 2, 4, 3], 7, [2, 5]), ([6, 5, 5], 9, [6]), ([4, 4, 4], 9, [4, 4]), ([1], 1, [1])],
)
def test_subset_sum_is_the_best_and_the_earliest(lengths, room, chosen):
    assert subset_sum._subset(lengths, room) == chosen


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
    monkeypatch.setattr(subset_sum, "POOL", pool)
    lengths = np.random.default_rng(low).integers(low, 61, 800)
    batches = form(lengths, width, 3)
    assert sorted(batches.items) == list(range(800))
    rows = flat(next_fit(lengths[batch].tolist(), width) for batch in lists(batches))
    assert [len(row) for row in rows] == np.diff(batches.row_starts, append=800).tolist()
    assert set(batches.rows[:-1]) == {3}


def test_the_search_does_not_grow_with_the_samples(monkeypatch):
    searches, row = [], subset_sum._row
    monkeypatch.setattr(subset_sum, "POOL", 312)  # 50 rows of these lengths
    monkeypatch.setattr(subset_sum, "_row", lambda *arguments: searches.append(1) or row(*arguments))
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


def fill(lengths, width):
    """The share of real steps, from rows that are first checked to fit and to hold each sample once."""
    rows = list(build_sampler(recipe(pack=width, batch_size=1), lengths))
    assert sorted(flat(rows)) == list(range(len(lengths)))
    assert max(lengths[row].sum() for row in rows) <= width
    return lengths.sum() / (width * len(rows))


@pytest.mark.parametrize("width", [1024, 5000, 131072])
def test_samples_of_about_a_third_of_a_row_nearly_reach_the_best_fill(width):
    # At best the samples up to 43.7% of a row come in threes and the rest in twos, which fills 98.4%.
    assert fill(np.random.default_rng(0).integers(0.23 * width, 0.46 * width, 2500), width) > 0.97


def test_the_search_of_a_wide_row_is_no_larger_than_that_of_a_narrow_one(monkeypatch):
    rooms, subset = [], subset_sum._subset
    monkeypatch.setattr(subset_sum, "_subset", lambda lengths, room: rooms.append(room) or subset(lengths, room))
    lengths = np.random.default_rng(0).integers(1, 60_000, 60_000)
    assert lengths.sum() / (131072 * len(form(lengths, 131072, 1))) > 0.998
    assert max(rooms) < 2520 and len(rooms) < 2500


@pytest.mark.parametrize("parts", [2, 3, 7])
def test_exact_parts_of_a_wide_row_still_fit_together(parts):
    lengths = np.append(np.full(200 * parts, 131072 // parts), np.arange(100) + 131072 - 100)
    assert fill(lengths, 131072) > 0.999


def pieces(lengths, width):
    return np.append(np.full((lengths // width).sum(), width), (lengths % width)[lengths % width > 0])


@pytest.mark.parametrize("width", [256, 131072])
def test_split_documents_fill_their_rows(width):
    documents = (np.random.default_rng(0).lognormal(0.5, 1, 2000) * width).astype(int)
    assert fill(pieces(documents, width), width) >= 0.995


@pytest.mark.parametrize("width", [128, 256, 1024])
def test_split_reviews_fill_their_rows(data, width):
    assert fill(pieces(np.load(data / "lengths/reviews_gpt2.npy"), width), width) >= 0.995


@settings(max_examples=settings().max_examples // 4)
@given(st.integers(0, 99), st.sampled_from([16, 50, 1025, 20_000]), st.floats(0, 0.6), st.floats(0.05, 0.4))
def test_solved_rows_fit_and_take_each_item_once(seed, width, low, spread):
    lengths = (np.random.default_rng(seed).uniform(low, low + spread, 300) * width).astype(np.int32)
    lengths[0] = width
    solved = cutting_stock.solve_rows(lengths, width)
    placed, left = solved.fill(np.arange(300))
    assert sorted([*placed, *left]) == list(range(300))
    assert np.add.reduceat(lengths[placed], np.cumsum(solved.row_sizes) - solved.row_sizes).max() <= width


def test_the_collator_gives_the_solved_rows():
    lengths = np.random.default_rng(0).integers(23, 47, 900)
    loader = build_loader(recipe(pack=100, batch_size=4, drop_last=True), numbered(lengths))
    assert {tuple(batch["ids"].shape) for batch in loader} == {(4, 100)}
