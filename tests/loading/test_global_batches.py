"""`batch.weight` and `loader.global_batches()` for every source, against the gradient of one big batch."""

from itertools import islice

import pytest
import torch

from tests.loading.helpers import Part, as_ranks, who
from tests.sampling.helpers import Counting, Stream, flat, numbered, recipe, small_set, through_json
from varlen import RecipeError, build_loader, build_sampler

SAMPLES = [{"ids": [30 * at + 2 + place for place in range(len(each["ids"]))]} for at, each in enumerate(small_set(68))]
WINDOWS = {"length": {"source": "outlier", "policy": "window", "max": 12}}
MASKED = {**WINDOWS, "vocab_size": 2100, "targets": {"objective": "masked", "mask_id": 1, "rate": 0.3}}
MIX = {"mix": {"shares": {"a": 1, "b": 1}}}
SOURCES = {
    "data set": ({}, lambda rank, size: SAMPLES, {}),
    "mix": (MIX, lambda rank, size: {"a": SAMPLES[:20], "b": SAMPLES[20:]}, {}),
    "stream": ({}, lambda rank, size: Stream(SAMPLES), {"buffer_size": 40}),
    "mix of streams": (MIX, lambda rank, size: {"a": Stream(SAMPLES[:20]), "b": SAMPLES[20:]}, {"buffer_size": 40}),
    "sharded": ({}, lambda rank, size: Part(SAMPLES[rank::size]), {"buffer_size": 20, "sharded": True}),
}
UNSHARDED = [name for name in SOURCES if name != "sharded"]


def loader_of(source, rank=0, world_size=1, field=MASKED, size=None, options=None, **budget):
    keys, data, usual = SOURCES[source]
    cfg = recipe(field, global_batch=size or {"samples": 16}, **keys, **budget or {"max_tokens": 36})
    return build_loader(cfg, data(rank, world_size), rank=rank, world_size=world_size, **usual, **options or {})


def losses(batch):
    """A made-up loss for each target of the batch's tensors."""
    return batch["labels"][batch["labels"] != -100].double().sin()


def rows(micro_batches):
    return sorted(tuple(row.tolist()) for batch in micro_batches for row in batch.unpad("labels"))


def assert_is_one_mean(ranks):
    """`ranks` has each rank's micro-batches of one optimizer step."""
    assert len(set(map(len, ranks))) == 1
    batches = flat(ranks)
    weighted = sum(float(losses(batch).mean()) * batch.weight for batch in batches) / len(ranks)
    assert weighted == pytest.approx(
        torch.cat([losses(batch) for batch in batches if batch.size]).mean().item(), abs=1e-12
    )


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("world_size", [1, 2])
def test_the_weights_give_the_mean_over_all_masked_tokens_of_all_ranks(source, world_size):
    ranks = as_ranks(world_size, lambda rank, _: list(loader_of(source, rank, world_size).global_batches()))
    steps = list(zip(*ranks, strict=True))
    for step in steps:
        assert_is_one_mean(step)
    assert {sum(batch.size for batch in flat(step)) for step in steps[:-1]} == {16}
    if "mix" not in source:
        assert (
            len(set(indices := [index for batch in flat(flat(steps)) for index in batch.indices])) == len(indices) == 68
        )


def test_a_rank_whose_part_has_run_out_repeats_nothing():
    def work(rank, _):
        cfg = recipe(MASKED, global_batch={"samples": 16}, max_tokens=36)
        loader = build_loader(cfg, Part(SAMPLES[10:] if rank else SAMPLES[:10]), rank=rank, world_size=2, sharded=True)
        return list(loader.global_batches()), loader.repeated

    (zero, repeated), (one, _) = as_ranks(2, work)
    for step in zip(zero, one, strict=True):
        assert_is_one_mean(step)
    assert (sum(batch.size for batch in flat(zero + one)), repeated) == (len(SAMPLES), 0)


class Failing(Counting):
    """Was whole when it was measured."""

    def __getitem__(self, index):
        return {"ids": ["damaged"]} if index % 3 else self.samples[index]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batching", [{"global_batch": {"samples": 16}}, {}])
def test_samples_that_are_rejected_late_leave_exact_weights_and_no_empty_tensors(batching):
    cfg = {**recipe({"targets": {}}, batch_size=2, **batching), "on_error": "reject", "warn_drop_rate": 1}
    samples = numbered([2 + index % 9 for index in range(64)])

    def work(rank, _):
        loader = build_loader(
            cfg, Failing(samples), lengths=[len(each["ids"]) for each in samples], rank=rank, world_size=2
        )
        return list(loader.global_batches()), loader.stats().rejected

    (zero, rejected), (one, more) = as_ranks(2, work)
    batches = flat(zero + one)
    assert sorted(who(batches)) == list(range(0, 64, 3)) and rejected + more == 42
    assert all(batch["ids"].numel() and bool(batch.weight) == bool(batch.size) for batch in batches)
    for step in zip(zero, one) if batching else ():
        assert_is_one_mean(step)


@pytest.mark.parametrize("source", UNSHARDED)
@pytest.mark.parametrize("size", [{"samples": 16}, {"tokens": 150}], ids=str)
def test_other_ranks_and_another_budget_take_the_same_steps_also_after_a_resume(source, size):
    loader = loader_of(source, size=size)
    list(loader)
    steps, states = zip(*[(rows(step), through_json(loader.state_dict())) for step in loader.global_batches()])
    for taken, budget in [(0, {"batch_size": 3}), (3, {"max_tokens": 24})]:
        ranks = [loader_of(source, rank, 2, size=size, **budget) for rank in range(2)]
        for rank in ranks:
            rank.load_state_dict(states[taken - 1]) if taken else rank.set_epoch(1)
        if "stream" not in source:
            assert (len(ranks[0].global_batches()), ranks[0].global_batches().remaining) == (
                len(steps),
                len(steps) - taken,
            )
        resumed = zip(*(rank.global_batches() for rank in ranks), strict=True)
        found, expected = [rows(flat(step)) for step in resumed], list(steps[taken:])
        if len(found) < len(expected):  # the last was too small for two ranks, and joined the one before
            expected[-2:] = [sorted(expected[-2] + expected[-1])]
        assert found == expected


@pytest.mark.parametrize("source", SOURCES)
def test_a_plain_loop_gives_the_same_micro_batches_and_resumes_among_them(source):
    def seen(batches):
        return [(batch.indices, batch.weight) for batch in batches]

    def work(rank, _):
        loader = loader_of(source, rank, 2)
        whole = seen(flat(loader.global_batches()))
        loader.set_epoch(0)
        assert loader.is_stream or len(loader) == len(whole)
        plain, states = zip(*[(batch, through_json(loader.state_dict())) for batch in loader])
        assert seen(plain) == whole
        for taken in (1, 2, 5):
            loader.load_state_dict(states[taken - 1])
            assert [each for each in seen(loader) if each[0]] == [each for each in whole[taken:] if each[0]]
        other = loader_of(source, rank, 2, batch_size=2)
        other.load_state_dict(states[0])
        return sorted(plain[0].indices + flat(batch.indices for batch in other)), sorted(
            flat(each[0] for each in whole)
        )

    resumed, whole = zip(*as_ranks(2, work))
    assert sorted(flat(resumed)) == sorted(flat(whole))


@pytest.mark.parametrize("source", ["data set", "stream", "sharded"])
def test_workers_give_whole_global_batches(source):
    steps = list(loader_of(source, options={"num_workers": 2, "multiprocessing_context": "fork"}).global_batches())
    for step in steps:
        assert_is_one_mean([step])
    assert sum(batch.size for batch in flat(steps)) == 68


def test_without_a_process_group_the_weights_rest_on_the_measured_counts():
    ranks = [loader_of("data set", rank, 2, field={**WINDOWS, "targets": {}}).global_batches() for rank in range(2)]
    for step in zip(*ranks):
        assert sum(batch.weight for batch in flat(step)) == pytest.approx(2)


@pytest.mark.parametrize("data", [SAMPLES, Stream(SAMPLES)])
@pytest.mark.parametrize("field", [None, {"targets": {}}])
def test_without_a_global_batch_every_term_weighs_the_same(data, field):
    steps = flat(
        build_loader(recipe(field, max_tokens=60), data, rank=rank, world_size=2).global_batches() for rank in (0, 1)
    )
    assert set(map(len, steps)) == {1}
    terms = [len(losses(batch)) if field else batch.size for batch in flat(steps)]
    assert [batch.weight for batch in flat(steps)] == pytest.approx(
        [count * len(terms) / sum(terms) for count in terms]
    )


def test_given_lengths_do_not_count_a_masked_prompt_as_loss_terms():
    cfg = recipe(
        {"tokenizer": "bytes", "parts": [{"key": "q", "learn": False}, {"key": "a"}], "targets": {}}, batch_size=4
    )
    loader = build_loader(cfg, [{"q": "q" * 30, "a": "a" * 10}] * 40, lengths=[40] * 40)
    assert [batch.weight for batch in loader] == pytest.approx([1] * 10)


def test_the_first_batch_plans_only_its_own_global_batch(monkeypatch):
    from varlen.sampling.micro_batches import MicroPlanner

    planned, plan = [], MicroPlanner.plan
    monkeypatch.setattr(MicroPlanner, "plan", lambda self, items: planned.append(len(items)) or plan(self, items))
    loader = loader_of("data set")
    list(islice(loader.global_batches(), 1)), len(loader.global_batches()), loader.state_dict()
    assert planned == [16]


def test_a_sampler_cannot_give_global_batches():
    with pytest.raises(RecipeError, match=r"global_batch.*Use build_loader"):
        build_sampler(recipe(batch_size=2, global_batch={"samples": 4}), [1] * 8)
