import numpy as np
import pytest

from tests.sampling.helpers import flat, in_step_order, lists, long_tailed, on_ranks, recipe, sizes_of
from varlen.errors import VarlenError
from varlen.loading import build_sampler
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches, positions
from varlen.sampling.budget import Budget
from varlen.sampling.builder import BatchBuilder
from varlen.sampling.epochs import assign, count_rounds


def assigned(batches, rounds, widths, **keys):
    builder = BatchBuilder(Batching(**keys), sizes_of([widths]), Budget(2), [0], None, True)
    batches, fillers = assign(builder, batches, rounds, 2, repeat=True)
    return lists(batches), fillers


@pytest.mark.parametrize(
    ("keys", "batches", "samples", "steps"),
    [
        ({"uneven": "raise"}, 4, 4, 2),
        ({"uneven": "raise"}, 5, 6, 3),
        ({"uneven": "repeat"}, 5, 5, 3),
        ({"uneven": "drop"}, 5, 5, 2),
        ({"uneven": "raise", "drop_last": True}, 5, 50, 2),
    ],
)
def test_steps(keys, batches, samples, steps):
    assert count_rounds(Batching(**keys), batches, samples, 2) == steps


def test_rounds_hold_like_costs_and_follow_the_order_given():
    batches, fillers = assigned(Batches.cut(positions(7), np.arange(7)), 4, [50, 1, 9, 51, 2, 8, 30])
    assert (flat(batches), fillers) == ([0, 3, 1, 4, 2, 5, 6, 0], 1)


def test_uneven_drops_the_smallest_and_drop_last_the_last():
    batches = Batches.cut(positions(5), np.array([0, 1, 3]))
    assert assigned(batches, 1, [1] * 5, uneven="drop")[0] == [[1, 2], [3, 4]]
    assert assigned(batches, 1, [1] * 5, drop_last=True)[0] == [[0], [1, 2]]


def test_five_batches_on_two_ranks_take_equal_steps():
    ranks = on_ranks(recipe(batch_size=2), range(1, 11), 2)
    batches = in_step_order(ranks)
    assert [len(sampler) for sampler in ranks] == [3, 3]
    assert (sorted(flat(batches)), sorted(map(len, batches))) == (list(range(10)), [1, 1, 2, 2, 2, 2])


def test_fewer_samples_than_ranks_are_repeated_with_a_warning_or_dropped_as_asked():
    ranks = on_ranks(recipe(batch_size=4), [3, 4, 5], 8)
    with pytest.warns(UserWarning, match="repeats 5 samples in each epoch, so that all 8 ranks"):
        batches = in_step_order(ranks)
    assert (len(batches), set(flat(batches)), ranks[0].repeated) == (8, {0, 1, 2}, 5)
    ranks = on_ranks(recipe(batch_size=1, uneven="drop"), [3, 4, 5], 2)
    assert (len(in_step_order(ranks)), ranks[0].dropped) == (2, 1)
    with pytest.raises(VarlenError, match="uneven: drop would drop all 3 samples"):
        on_ranks(recipe(batch_size=4, uneven="drop"), [3, 4, 5], 8)


def test_uneven_raise_speaks_when_the_sampler_is_built():
    with pytest.raises(VarlenError, match="3 samples in 1 batches cannot give 8 ranks"):
        build_sampler(recipe(batch_size=4, uneven="raise"), [3, 4, 5], rank=0, world_size=8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("size", "expected"), [(2, [[0], [1], [2, 3], [4]]), (1, [[0], [1], [2], [3], [4], []])])
def test_evaluation_counts_nothing_twice(size, expected):
    cfg = recipe(batch_size=size, drop_last=True, uneven="drop", buckets=2, bucket_shares=[0.5, 0.5])
    ranks = on_ranks(cfg, [9, 1, 8, 2, 7], 2, train=False)
    assert in_step_order(ranks) == in_step_order(ranks) == expected


@pytest.mark.filterwarnings("error")
def test_drop_last_drops_the_short_batch_and_the_incomplete_round():
    ranks = on_ranks(recipe(batch_size=4, drop_last=True), range(1, 23), 2)
    assert [len(batch) for batch in in_step_order(ranks)] == [4] * 4
    assert ranks[0].dropped == 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("world_size", [1, 3])
def test_drop_last_with_two_budgets_drops_only_a_remainder_and_no_sample_for_good(world_size):
    lengths = long_tailed(600, most=400)
    ranks = on_ranks(recipe(batch_size=8, max_tokens=800, drop_last=True), lengths, world_size)
    epochs = [in_step_order(ranks) for _ in range(4)]
    assert all(len(flat(batches)) >= 600 - 8 * (world_size + 2) for batches in epochs)
    assert all(len(batch) <= 8 and len(batch) * lengths[batch].max() <= 800 for batch in flat(epochs))
    assert set(flat(flat(epochs))) == set(range(600))


@pytest.mark.parametrize(("samples", "world_size"), [(3, 1), (7, 2), (3, 8)])
def test_an_epoch_that_drop_last_would_empty_is_an_error(samples, world_size):
    with pytest.raises(VarlenError, match=f"drop_last would drop all {samples} samples"):
        on_ranks(recipe(batch_size=4, drop_last=True), [5] * samples, world_size)


def test_uneven_raise_lets_drop_last_take_the_rest_of_a_resumed_epoch():
    cfg = recipe(batch_size=2, drop_last=True, uneven="raise")
    first = build_sampler(cfg, [5] * 8)
    list(zip(range(3), first))
    resumed = build_sampler(cfg, [5] * 8, rank=0, world_size=2)
    resumed.load_state_dict(first.state_dict())
    assert (list(resumed), resumed.dropped) == ([], 2)
