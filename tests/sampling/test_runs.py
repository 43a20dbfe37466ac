from itertools import combinations, pairwise

import numpy as np
import pytest

from tests.sampling.helpers import sizes_of
from varlen.sampling.strategies.runs import WidthRuns


def runs_of(widths, batches):
    return WidthRuns(sizes_of(widths), batches)


def expected_widths(runs, bounds, rows):
    return runs.expected_maxima(runs.widths, bounds, rows)


def test_one_field_is_lined_up_widest_first():
    runs = runs_of(np.array([[3, 9, 3, 1, 9, 3]]), 2)
    assert (runs.order.tolist(), runs.edges.tolist()) == ([1, 4, 0, 2, 5, 3], [0, 2, 5, 6])
    assert runs.widths.tolist() == [[9, 3, 1]]
    assert [runs.cost(start, 6) for start in range(6)] == [9, 9, 3, 3, 3, 1]


def test_two_fields_are_lined_up_in_strips_that_run_down_and_up():
    runs = runs_of(np.array([(10 * a, 11 * b) for a in range(4) for b in range(4)]).T, 4)
    strips = (runs.widths.T // [10, 11]).reshape(2, 8, 2)
    assert strips[:, :, 1].tolist() == [[3, 2] * 4, [1, 0] * 4]
    assert strips[:, :, 0].tolist() == [[3, 3, 2, 2, 1, 1, 0, 0], [0, 0, 1, 1, 2, 2, 3, 3]]
    assert [runs.cost(7, 8), runs.cost(6, 8), runs.cost(7, 11), runs.cost(8, 10)] == [22, 33, 32, 11]


def test_the_widest_field_leads_where_strips_would_be_looser():
    widths = np.array([[90, 80, 1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 70, 60]])
    assert runs_of(widths, 4).order.tolist() == [0, 1, 6, 7, 5, 4, 3, 2]


@pytest.mark.parametrize("fields", [1, 2, 3])
def test_expected_width_is_the_mean_over_every_possible_batch(fields):
    widths = np.random.default_rng(fields).integers(1, 7, (fields, 19)) ** 2
    runs, bounds, rows = runs_of(widths, 4), np.array([0, 2, 9, 16, 19]), np.array([3, 4, 2, 1])
    expected = [
        np.mean([widths[:, batch].max(axis=1).sum() for batch in combinations(runs.order[a:b], min(size, b - a))])
        for (a, b), size in zip(pairwise(bounds), rows)
    ]
    assert expected_widths(runs, bounds, rows) == pytest.approx(expected, rel=2e-4)


def test_very_many_widths_are_estimated_coarsely_and_never_too_low(monkeypatch):
    widths, bounds = np.random.default_rng(0).lognormal(9, 1, (1, 20_000)).astype(int), np.array([0, 100, 5000, 20_000])
    coarse = runs_of(widths, 600)
    monkeypatch.setattr("varlen.sampling.strategies.runs.GRADES", 10**9)
    ratios = expected_widths(coarse, bounds, np.full(3, 32)) / expected_widths(
        runs_of(widths, 600), bounds, np.full(3, 32)
    )
    assert 1 <= ratios.min() <= ratios.max() < 1.001
    assert 2048 < len(coarse._coarse) <= 4097


def test_only_runs_that_a_bound_cuts_are_shuffled():
    runs = runs_of(np.repeat([[3, 2, 1]], 20, axis=1), 3)
    order = runs.shuffled_ties(np.array([0, 20, 30, 60]), np.random.default_rng(0)).tolist()
    assert order[:20] + sorted(order[20:40]) + order[40:] == runs.order.tolist() == list(range(60))
    assert order[20:40] != sorted(order[20:40])
