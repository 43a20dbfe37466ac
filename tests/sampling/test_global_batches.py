"""Global batches as plans: what each holds, and how it is cut for the ranks."""

import re
from itertools import combinations, pairwise

import numpy as np
import pytest
from transformers.trainer_pt_utils import BatchRebalanceSampler

from tests.sampling.helpers import flat, long_tailed, next_fit, numbered, planner_of, recipe, steps_of
from varlen import RecipeError, load_recipe
from varlen.sampling.order import hash_order

LENGTHS = long_tailed(300, most=256)
SAMPLES = numbered(LENGTHS)
BUDGETS = [
    {"max_tokens": 600},
    {"batch_size": 5},
    {"max_tokens": 900, "batch_size": 7, "quadratic": 200},
    {"pack": 256, "batch_size": 2},
    {"pack": "flat", "max_tokens": 500},
    {"pack": "flat", "max_tokens": 900, "quadratic": 200},
]


def steps(world_size=1, epoch=0, samples=SAMPLES, **batching):
    return steps_of(planner_of(recipe(**batching), samples, world_size)[0].plan(epoch))


def held(steps):
    return [sorted(flat(flat(ranks))) for ranks in steps]


def fits(lengths, batching):
    rows, most, quadratic = batching.get("batch_size", 999), batching.get("max_tokens", 9999), batching.get("quadratic")
    costs = lengths + (lengths**2 / quadratic if quadratic else 0)
    if batching.get("pack") == "flat":
        return costs.sum() <= most
    if "pack" in batching:
        return len(next_fit(lengths, batching["pack"])) <= rows
    return len(lengths) <= rows and len(lengths) * costs.max(initial=0) <= most


def test_the_order_is_splitmix64_and_so_the_same_in_every_release():
    def splitmix(state, number):
        z = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert splitmix(0, 0) == 0xE220A8397B1DCDAF  # the generator's well-known first output
    stream = splitmix(splitmix(0, 2**64 - 1), 3)
    assert hash_order(40_000, 2**64 - 1, 3).tolist() == sorted(range(40_000), key=lambda at: splitmix(stream, at) >> 32)


@pytest.mark.parametrize("size", [{"samples": 32}, {"tokens": 3000}])
@pytest.mark.parametrize("budget", BUDGETS)
def test_ranks_and_budget_change_the_cut_and_never_the_draw(size, budget):
    expected = held(steps(global_batch={**size, "micro_batches": 1}))
    assert sorted(flat(expected)) == list(range(300))
    for world_size in (1, 2, 5):
        planned = steps(world_size, global_batch=size, **budget)
        assert held(planned) == expected
        for ranks in planned:
            assert len(set(map(len, ranks))) == 1
            assert all(fits(LENGTHS[batch], budget) for batch in flat(ranks))
            assert all(flat(ranks)) or len(flat(flat(ranks))) < len(flat(ranks))


def test_a_draw_knows_nothing_of_lengths_and_is_new_in_each_epoch():
    batching = {"global_batch": {"samples": 32}, "max_tokens": 600}
    first = held(steps(**batching))
    assert first == held(steps(samples=SAMPLES[::-1], **batching))
    assert first != held(steps(epoch=1, **batching)) != held(steps(seed=1, **batching))
    assert flat(held(steps(shuffle=False, **batching))) == list(range(300))


def test_tokens_are_met_to_within_one_sample_in_equally_many_steps():
    epochs = [held(steps(2, epoch, global_batch={"tokens": 2000}, max_tokens=600)) for epoch in range(8)]
    assert len(set(map(len, epochs))) == 1
    assert all(abs(LENGTHS[step].sum() - 2000) < LENGTHS.max() for epoch in epochs for step in epoch[:-1])


@pytest.mark.parametrize(
    ("count", "world_size", "more", "sizes"),
    [
        (19, 2, {}, [8, 8, 3]),
        (19, 4, {}, [8, 11]),
        (19, 2, {"drop_last": True}, [8, 8]),
        (3, 4, {}, [3]),
        (17, 2, {"batch_size": 2, "global_batch": {"samples": 8, "micro_batches": 2}}, [8, 8, 1]),
    ],
)
def test_the_last_global_batch(count, world_size, more, sizes):
    batching = {"global_batch": {"samples": 8}, "max_tokens": 600, **more}
    planner, _ = planner_of(recipe(**batching), SAMPLES[:count], world_size)
    plan = planner.plan(0)
    assert (list(map(len, held(steps_of(plan)))), planner.count) == (sizes, len(sizes))
    assert plan.dropped == count - sum(sizes)


@pytest.mark.parametrize("seed", range(4))
def test_one_rank_gets_the_fewest_batches_and_the_best_cut(seed):
    lengths = np.sort(long_tailed(14, seed, 200))[::-1]
    [[batches]] = steps(samples=numbered(lengths), global_batch={"samples": 14}, max_tokens=500)

    def best(count):
        cuts = (pairwise((0, *inner, 14)) for inner in combinations(range(1, 14), count - 1))
        costs = ([(stop - start) * lengths[start] for start, stop in cut] for cut in cuts)
        return min((sum(each) for each in costs if max(each) <= 500), default=None)

    assert best(len(batches) - 1) is None
    assert sum(len(batch) * lengths[batch].max() for batch in batches) == best(len(batches))


@pytest.mark.parametrize(("world_size", "each"), [(1, 8), (8, 1), (8, 4), (64, 1), (64, 2)])
def test_the_slowest_rank_has_less_to_do_than_under_transformers_sampler(world_size, each):
    lengths = long_tailed(512)
    batching = {"global_batch": {"samples": 256, "micro_batches": each}, "shuffle": False}
    ours = steps(world_size, samples=numbered(lengths), **batching)
    peers = [BatchRebalanceSampler(lengths.tolist(), 256, world_size, each, False, rank=at) for at in range(world_size)]
    theirs = (
        [[batches[at : at + each] for batches in map(list, peers)] for at in (0, each)]
        if world_size < 64
        else [peers[0]._assign(list(range(at, at + 256)), lengths[at : at + 256].tolist()) for at in (0, 256)]
    )

    def slowest(steps):
        return sum(max(sum(len(batch) * lengths[batch].max() for batch in own) for own in ranks) for ranks in steps)

    assert {len(own) for own in flat(ours)} == {each}
    assert slowest(ours) < slowest(theirs)


@pytest.mark.parametrize("more", [{"max_tokens": 2048}, {"max_tokens": 9000, "quadratic": 500}, {"micro_batches": 8}])
def test_flat_rows_give_eight_ranks_the_same_work(more):
    lengths, budget = long_tailed(256), {key: value for key, value in more.items() if key != "micro_batches"}
    size = {"samples": 256, "micro_batches": more.get("micro_batches")}
    [ranks] = steps(8, samples=numbered(lengths), global_batch=size, pack="flat", **budget)
    costs = lengths + lengths**2 / more.get("quadratic", np.inf)
    loads = [costs[flat(own)].sum() for own in ranks]
    assert max(loads) < 1.03 * np.mean(loads)


def test_alternatives_stay_together_and_all_their_rows_count():
    rng = np.random.default_rng(0)
    samples = [
        {"q": [1] * rng.integers(1, 9), "a": [[1] * n for n in rng.integers(1, 30, at % 4 + 1)]} for at in range(60)
    ]
    fields = {"q": {"kind": "text"}, "a": {"kind": "text", "key": {"each": "a"}}}
    cfg = {"fields": fields, "batching": {"global_batch": {"samples": 20}, "max_tokens": 250, "batch_size": 9}}
    planned = steps_of(planner_of(cfg, samples, 2)[0].plan(0))
    assert sorted(flat(held(planned))) == list(range(60))
    for batch in flat(flat(planned)):
        questions, answers = [samples[at]["q"] for at in batch], flat(samples[at]["a"] for at in batch)
        assert len(answers) <= 9
        assert sum(len(rows) * max(map(len, rows)) for rows in (questions, answers)) <= 250


@pytest.mark.parametrize("size", [{"samples": 32}, {"tokens": 3000}])
def test_the_rest_of_an_epoch_has_the_same_global_batches_on_other_hardware(size):
    before = planner_of(recipe(global_batch=size, max_tokens=600), SAMPLES, 2)[0].plan(3)
    remaining = np.ones(300, bool)
    remaining[[*before.before(4), *before.micro_batches(4, 0)[0]]] = False
    after = planner_of(recipe(global_batch=size, pack="flat", max_tokens=300), SAMPLES, 3)[0].plan(3, remaining)
    assert held(steps_of(after)) == [[at for at in step if remaining[at]] for step in held(steps_of(before))[4:]]


@pytest.mark.parametrize("batching", [*BUDGETS, {"batch_size": 1}, {"global_batch": {"samples": 16}, "batch_size": 4}])
def test_any_subset_is_planned_afresh_with_nothing_lost_or_repeated(batching):
    remaining = np.random.default_rng(0).random(300) < 0.3
    planned = steps_of(planner_of(recipe(**batching), SAMPLES, 7)[0].plan(1, remaining))
    assert sorted(flat(held(planned))) == np.flatnonzero(remaining).tolist()
    assert len(planned) <= 14


def test_evaluation_needs_no_budget_beside_a_number_of_micro_batches():
    cfg = recipe(global_batch={"samples": 32, "micro_batches": 4})
    batches = flat(flat(steps_of(planner_of(cfg, SAMPLES, 2, train=False)[0].plan(0))))
    assert flat(batches) == list(range(300))
    assert max(len(batch) * LENGTHS[batch].max() for batch in batches) <= 4 * LENGTHS.mean()


@pytest.mark.parametrize(
    ("size", "budget", "world_size", "key"),
    [
        ({"samples": 4}, {"max_tokens": 600}, 8, "samples"),
        ({"tokens": 100}, {"max_tokens": 600}, 1, "tokens"),
        ({"tokens": 300}, {"max_tokens": 600}, 8, "tokens"),
        ({"samples": 8, "micro_batches": 5}, {}, 2, "micro_batches"),
        *(({"samples": 64, "micro_batches": 1}, budget, 2, "micro_batches") for budget in BUDGETS),
        *(({"tokens": 4000, "micro_batches": 1}, budget, 2, "micro_batches") for budget in BUDGETS),
    ],
)
def test_an_impossible_global_batch_names_the_key_and_a_value_that_works(size, budget, world_size, key):
    with pytest.raises(RecipeError, match=rf"^batching\.global_batch\.{key}: ") as caught:
        planner_of(recipe(global_batch=size, **budget), SAMPLES, world_size)
    advised = int(re.search(r"Set \w+ to (\d+)", str(caught.value))[1])
    planner, _ = planner_of(recipe(global_batch={**size, key: advised}, **budget), SAMPLES, world_size)
    assert all(sorted(flat(held(steps_of(planner.plan(epoch))))) == list(range(300)) for epoch in range(2))


@pytest.mark.parametrize(
    ("batching", "message"),
    [
        ({"global_batch": {}}, "either samples or tokens"),
        ({"global_batch": {"samples": 8, "tokens": 9}}, "either samples or tokens"),
        ({"global_batch": {"samples": 8}, "buckets": 2}, "buckets: .*no effect with global_batch"),
        ({"loss_terms": "id"}, "loss_terms: .*'ids'"),
        ({"group_by": "ids"}, "group_by: .*expected a label or meta field"),
        ({"distinct": ["id"]}, "distinct: .*'id'.*expected a field"),
    ],
)
def test_invalid_keys(batching, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(recipe(**batching))
