import json
import shutil
from itertools import islice

import pytest

from tests.sampling.helpers import ROOT, WINDOWS, Counting, Stream, contents, flat, numbered, recipe, through_json
from varlen.errors import VarlenError
from varlen.loading import build_loader, build_sampler, digests, measure

V1 = ROOT / "tests/fixtures/v1"
LENGTHS = [1 + index * index * 7919 % 97 * (index % 7) // 6 for index in range(300)]
CFG = recipe(WINDOWS, batch_size=4)


def after(steps, cfg=CFG, **options):
    sampler = build_sampler(cfg, LENGTHS, **options)
    list(islice(sampler, steps))
    return sampler


def test_the_state_is_small_json_and_counts_what_was_handed_out():
    state = after(3).state_dict()
    assert through_json(state) == state
    assert len(json.dumps(state)) < 200
    assert (state["version"], state["epoch"], state["taken"]) == (1, 0, [{"world_size": 1, "steps": 3}])


def test_set_epoch_keeps_a_restored_position_in_that_epoch_alone():
    sampler = after(0)
    epochs = [list(sampler) for _ in range(2)]
    state = after(3).state_dict()
    sampler.load_state_dict(state)
    sampler.set_epoch(0)
    assert sampler.state_dict() == state
    next(iter(sampler))
    assert (list(sampler), list(sampler)) == (epochs[0][3:], epochs[1])
    sampler.load_state_dict(state)
    sampler.set_epoch(1)
    assert (sampler.state_dict()["taken"], list(sampler)) == ([], epochs[1])


def test_a_state_saved_at_the_last_batch_does_not_replay_its_epoch():
    sampler = after(0)
    epochs = [list(sampler) for _ in range(2)]
    state = after(75).state_dict()
    sampler.load_state_dict(state)
    assert (sampler.epoch, list(sampler)) == (1, epochs[1])
    sampler.load_state_dict(state)
    sampler.set_epoch(0)
    sampler.set_epoch(0)
    assert (list(sampler), list(sampler)) == ([], epochs[1])
    sampler.load_state_dict(state)
    sampler.set_epoch(5)
    sampler.set_epoch(0)
    assert list(sampler) == epochs[0]


@pytest.mark.parametrize(
    ("cfg", "lengths", "options", "message"),
    [
        (recipe(WINDOWS, batch_size=5), LENGTHS, {}, "another recipe"),
        (recipe(WINDOWS, seed=1, batch_size=4), LENGTHS, {}, "another recipe"),
        (recipe(batch_size=4), LENGTHS, {}, "another recipe"),
        (CFG, LENGTHS, {"train": False}, "value of train"),
        (CFG, LENGTHS[1:], {}, "another data set"),
        (CFG, [2, *LENGTHS[1:]], {}, "another data set"),
    ],
)
def test_a_state_from_elsewhere_is_refused(cfg, lengths, options, message):
    with pytest.raises(VarlenError, match=message):
        build_sampler(cfg, lengths, **options).load_state_dict(after(3).state_dict())


def test_writing_out_a_default_is_not_another_recipe():
    after(0, {**recipe(WINDOWS, batch_size=4, shuffle=True), "warn_drop_rate": 1}).load_state_dict(
        after(3).state_dict()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "has version 99, and this varlen reads versions 1 to"),
        ({"epoch": -1}, "damaged.*epoch is -1"),
        ({"taken": 3}, "damaged"),
        ({"taken": [{"steps": 1}]}, "damaged.*world_size"),
        ({"taken": [{"world_size": 0, "steps": 1}]}, "damaged.*world_size is 0"),
        ({"buffer": {"start": 0, "size": 0}}, "damaged.*size is 0"),
        ({"taken": [{"world_size": 1, "steps": 76}]}, "step 76 of an epoch that has 75"),
        ({"taken": [{"world_size": 2, "steps": 39}]}, "step 39 of an epoch that has 38"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    sampler = after(0)
    with pytest.raises(VarlenError, match=message):
        sampler.load_state_dict(sampler.state_dict() | change)
        list(sampler)


@pytest.mark.parametrize("state", [None, {}, "state.json"])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(VarlenError, match="is not a varlen state"):
        after(0).load_state_dict(state)


@pytest.mark.parametrize("name", ["loader_state", "stream_state"])
def test_version_1_states_give_the_batches_that_were_to_come(name):
    saved = json.loads((V1 / f"{name}.json").read_text())
    samples = numbered(LENGTHS)
    source, options = (Stream(samples), {"buffer_size": 64}) if name == "stream_state" else (samples, {})
    loader = build_loader(saved["recipe"], source, rank=1, world_size=2, **options)
    loader.load_state_dict(saved["state"])
    assert through_json(contents(islice(loader, 2))) == saved["next"]


@pytest.mark.filterwarnings("error")
def test_the_version_1_cache_opens(tmp_path):
    dataset = Counting(numbered(LENGTHS))
    cfg = recipe({"length": {"source": "outlier", "max": 60}})
    lengths = measure(cfg, dataset, cache=shutil.copy(V1 / "lengths.npz", tmp_path))
    assert lengths["ids"].tolist() == [length * (length <= 60) for length in LENGTHS]
    assert len(dataset.read) < 30


@pytest.mark.filterwarnings("ignore:batching")
@pytest.mark.parametrize("plan", json.loads((V1 / "plans.json").read_text()), ids=lambda plan: str(plan["batching"]))
def test_plans_are_those_that_version_1_states_count_steps_in(plan):
    """A change of plan needs a new state version, and the old plan kept for old states."""
    assert plan_digest(plan["batching"], plan["world_size"]) == plan["digest"]


def plan_digest(batching, world_size):
    columns = {"a": LENGTHS * 4, "b": [1 + (length + index % 23) // 2 for index, length in enumerate(LENGTHS * 4)]}
    names = batching.get("by", ["a"])
    cfg = {"seed": 3, "fields": {name: {"kind": "text"} for name in names}, "batching": batching}
    lengths = measure(cfg, [tuple([1] * n for n in each) for each in zip(*map(columns.get, names))])
    sampler = build_sampler(cfg, lengths, rank=world_size - 1, world_size=world_size)
    return digests.of_json(flat(sampler for _ in range(5)))
