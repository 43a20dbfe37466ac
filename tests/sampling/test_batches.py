import numpy as np
import pytest

from tests.sampling.helpers import lists, sizes_of
from varlen.sampling.batches import Batches, positions, radix_argsort
from varlen.sampling.budget import Budget


def cut(size, starts, row_starts=None):
    return Batches.cut(positions(size), np.array(starts), None if row_starts is None else np.array(row_starts))


@pytest.mark.parametrize("top", [1, 2**16, 2**16 + 1, 2**17, 2**31, 2**40])
def test_rising_is_a_stable_sort(top):
    keys = np.append(np.random.default_rng(0).integers(0, top, 50).repeat(2), [top - 1, 0])
    assert radix_argsort(keys).tolist() == np.argsort(keys, kind="stable").tolist()
    assert radix_argsort(keys).dtype == positions(5).dtype == np.int32
    assert radix_argsort(keys[:0]).tolist() == []


def test_cut_take_and_join():
    batches = cut(6, [0, 1, 4])
    assert lists(batches) == [[0], [1, 2, 3], [4, 5]]
    assert (batches.sizes.tolist(), batches.rows.tolist(), batches.size) == ([1, 3, 2], [1, 3, 2], 6)
    assert lists(batches.take(np.array([2, 0]))) == [[4, 5], [0]]
    assert lists(Batches.join([batches, cut(3, [0, 2])])) == [[0], [1, 2, 3], [4, 5], [0, 1], [2]]
    assert Batches.join([batches]) is batches
    assert (lists(Batches.join([])), Batches.join([]).items.dtype) == ([], np.int32)


def test_cost_is_rows_times_the_added_widths_or_what_is_packed():
    widths = np.array([[5, 1, 9, 2, 3, 4], [1, 7, 1, 1, 1, 2]])
    assert sizes_of(widths).batch_costs(cut(6, [0, 1, 4])).tolist() == [6, 48, 12]
    assert sizes_of(widths).batch_costs(cut(6, [0, 1, 4]).take(np.array([2, 0]))).tolist() == [12, 6]
    assert sizes_of(widths[:1]).batch_costs(cut(6, [0, 1, 4], row_starts=[0, 1, 3, 4])).tolist() == [5, 12, 7]


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (3, [[0], [1, 2, 3], [4, 5, 6, 7]]),
        (4, [[0], [1, 2, 3], [4, 5], [6, 7]]),
        (5, [[0], [1, 2], [3], [4, 5], [6, 7]]),
        (6, [[0], [1], [2], [3], [4, 5], [6, 7]]),
        (99, [[index] for index in range(8)]),
    ],
)
def test_split_halves_the_largest_and_keeps_the_order(count, expected):
    assert lists(cut(8, [0, 1, 4]).split(count)) == expected


def test_split_cuts_a_packed_row_only_when_no_batch_has_two():
    batches = cut(9, [0, 4], row_starts=[0, 4, 5, 8])
    assert batches.rows.tolist() == [1, 3]
    assert lists(batches.split(3)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert lists(batches.split(4)) == [[0, 1, 2, 3], [4], [5, 6, 7], [8]]
    assert lists(batches.split(5)) == [[0, 1], [2, 3], [4], [5, 6, 7], [8]]
    assert batches.take(np.array([1, 0])).split(5).rows.tolist() == [1] * 5


def test_rows_in_a_budget():
    widths, expected = [0, 1, 3, 4, 6, 7, 12, 13], [4, 4, 4, 3, 2, 1, 1, 1]
    assert [Budget(4, 12).rows_in(width) for width in widths] == expected
    assert Budget(4, 12).rows_at(np.array(widths, dtype=np.int32)).tolist() == expected
    assert Budget(tokens=12).rows_in(0) == Budget(tokens=12).rows_at(np.array(0)) == 12
    assert Budget(4, 12).fixed_rows(sizes_of([[1, 2], [1, 0]])) == 4
    assert Budget(4, 12).fixed_rows(sizes_of([[1, 2], [2, 0]])) is None


def test_fill_takes_as_many_as_fit_in_the_order_given():
    widths = np.array([[1, 1, 1, 8, 6, 6, 2, 2, 2, 2, 2, 4]])
    assert lists(Budget(4, 12).fill(positions(12), sizes_of(widths))) == [
        [0, 1, 2],
        [3],
        [4, 5],
        [6, 7, 8, 9],
        [10, 11],
    ]
    assert lists(Budget(2).fill(np.array([4, 0, 2]), sizes_of(widths))) == [[4, 0], [2]]
    crossed = np.array([[5, 1, 1], [1, 5, 5]])
    assert lists(Budget(tokens=19).fill(positions(3), sizes_of(crossed))) == [[0], [1, 2]]
    assert lists(Budget(tokens=20).fill(positions(3), sizes_of(crossed))) == [[0, 1], [2]]
