"""`group_by` and `distinct`."""

import re
from itertools import pairwise

import numpy as np
import pytest

from tests.sampling.helpers import Stream, flat, long_tailed, next_fit, planner_of, steps_of
from varlen import RecipeError, build_collator, build_loader

# Each passage has five queries, as in the data sets that in-batch negatives are trained on.
PASSAGES = [[at] * length for at, length in enumerate(long_tailed(80, most=200).tolist())]
SAMPLES = [{"ids": PASSAGES[at // 5], "task": "abc"[at // 5 % 7 % 3]} for at in range(400)]
WAYS = [
    {"batch_size": 8},
    {"batch_size": 8, "buckets": 3},
    {"max_tokens": 900, "shuffle": False},
    {"pack": 256, "batch_size": 3},
    {"pack": "flat", "max_tokens": 700},
    {"global_batch": {"samples": 64}, "max_tokens": 900},
    {"global_batch": {"samples": 64}, "pack": 256, "batch_size": 3},
    {"global_batch": {"tokens": 6000}, "pack": "flat", "max_tokens": 700},
]


def batches_of(batching, samples=SAMPLES, epoch=0, world_size=2, train=True, **fields):
    cfg = {"fields": fields or {"ids": {"kind": "text"}, "task": {"kind": "meta"}}, "batching": batching}
    planner, _ = planner_of(cfg, samples, world_size, train)
    plan = planner.plan(epoch)
    assert len(plan) == planner.count
    return [batch for batch in flat(flat(steps_of(plan))) if batch]


@pytest.mark.parametrize("rules", [{"group_by": "task"}, {"distinct": "ids"}, {"group_by": "task", "distinct": "ids"}])
@pytest.mark.parametrize("way", WAYS)
def test_the_rules_hold_within_the_budget_and_each_sample_comes_once(way, rules):
    batches = batches_of({**way, **rules}, epoch=6)
    assert sorted(flat(batches)) == list(range(400))
    assert len(batches) <= (1.9 if "global_batch" in way else 1.4) * len(batches_of(way))
    for batch in batches:
        lengths = [len(SAMPLES[at]["ids"]) for at in batch]
        assert "group_by" not in rules or len({SAMPLES[at]["task"] for at in batch}) == 1
        assert "distinct" not in rules or len({at // 5 for at in batch}) == len(batch)
        if way.get("pack") == 256:
            assert len(next_fit(lengths, 256)) <= 3
        else:
            assert (sum(lengths) if "pack" in way else len(batch) * max(lengths)) <= way.get("max_tokens", 8 * 200)


def test_groups_come_in_random_order():
    tasks = [SAMPLES[batch[0]]["task"] for batch in batches_of({"batch_size": 8, "group_by": "task"}, world_size=1)]
    assert sum(one != other for one, other in pairwise(tasks)) > len(tasks) / 2


@pytest.mark.parametrize(("passages", "batch_size"), [(80, 8), (8, 8)])
def test_distinct_batches_stay_full(passages, batch_size):
    batches = batches_of({"batch_size": batch_size, "distinct": "ids"}, SAMPLES[: 5 * passages], world_size=1)
    assert {len({at // 5 for at in batch}) for batch in batches} == {batch_size}


def test_no_value_comes_twice_across_fields_or_alternatives():
    samples = [{"a": [at], "b": np.array([at + 1], np.int32), "c": [[at + 2], [1000 + at // 2]]} for at in range(90)]
    fields = {"a": {"kind": "text"}, "b": {"kind": "text"}, "c": {"kind": "text", "key": {"each": "c"}}}
    for batch in batches_of({"by": "a", "batch_size": 6, "distinct": ["a", "b", "c"]}, samples, **fields):
        assert len({value for at in batch for value in (at, at + 1, at + 2, 1000 + at // 2)}) == 4 * len(batch)


@pytest.mark.parametrize("evaluate", ["in_order", "by_length"])
def test_evaluation_keeps_the_rules_and_its_order(evaluate):
    samples = [SAMPLES[at] for at in np.random.default_rng(0).permutation(60)]
    batching = {"batch_size": 4, "group_by": "task", "distinct": "ids", "evaluate": evaluate}
    batches = batches_of(batching, samples, train=False)
    assert (flat(batches) if evaluate == "in_order" else sorted(flat(batches))) == list(range(60))
    for batch in batches:
        assert len({samples[at]["task"] for at in batch}) == 1
        assert len({samples[at]["ids"][0] for at in batch}) == len(batch)


def test_a_distinct_that_cannot_be_met_names_a_batch_size_that_can():
    with pytest.raises(RecipeError, match=r"^batching\.distinct: ") as caught:
        batches_of({"batch_size": 8, "distinct": "task"})
    advised = int(re.search(r"batch_size to (\d+)", str(caught.value))[1])
    batches = batches_of({"batch_size": advised, "distinct": "task"}, world_size=1)
    assert {len({SAMPLES[at]["task"] for at in batch}) for batch in batches} == {advised}
    with pytest.raises(RecipeError, match="most batches would hold a single sample"):
        batches_of({"max_tokens": 900, "distinct": "task"}, [{"ids": [1], "task": "a"}] * 20)


@pytest.mark.parametrize("source", ["cached", "stream", "mix", "in hand"])
@pytest.mark.parametrize("size", [None, {"samples": 40}])
def test_the_rules_hold_in_every_kind_of_loader(source, size, tmp_path):
    fields = {"ids": {"kind": "text"}, "task": {"kind": "meta"}}
    batching = {"batch_size": 6, "group_by": "task", "distinct": "ids", "global_batch": size}
    cfg, samples = {"fields": fields, "batching": batching}, SAMPLES[:200]
    if source == "cached":  # by a recipe that asked for no values
        build_loader({"fields": fields, "batching": {"batch_size": 6}}, samples, cache=tmp_path)
        batches = build_loader(cfg, samples, cache=tmp_path)
    elif source == "stream":
        batches = build_loader(cfg, Stream(samples), buffer_size=120)
    elif source == "mix":
        cfg["batching"]["mix"] = {"shares": "equal", "unit": "samples"}
        batches = build_loader(cfg, {"a": samples[:150], "b": samples[150:]})
    else:
        batches = build_collator(cfg).micro_batches(samples)
    batches = list(batches)
    assert sum(batch.size for batch in batches) == 200
    for batch in batches:
        assert (len(set(batch["task"])), len(set(batch["ids"][:, 0].tolist()))) == (1, batch.size)


def test_nothing_is_planned_where_no_sample_is_left():
    cfg = {"fields": {"ids": {"kind": "text"}}, "batching": {"batch_size": 4, "distinct": "ids"}}
    planner, _ = planner_of(cfg, SAMPLES[:100])
    assert len(planner.plan(0, remaining=np.zeros(100, bool))) == 0


def test_values_are_compared_as_the_batch_holds_them():
    def sizes(dtype, values, **batching):
        fields = {"x": {"kind": "text"}, "y": {"kind": "label", "dtype": dtype}}
        collator = build_collator({"fields": fields, "batching": {"batch_size": 2, **batching}})
        return [batch.size for batch in collator.micro_batches([{"x": [1], "y": value} for value in values])]

    assert sizes("int64", [2**60, 2**60 + 1], group_by="y") == [1, 1]
    assert sizes("float32", [0.1, np.float32(0.1)], distinct=["y"]) == [1, 1]
