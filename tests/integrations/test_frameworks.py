"""Trainer, Accelerate and Lightning on two processes: sharded once, reshuffled, nothing dropped, resumed."""

import json
import math

import pytest
import transformers

from tests.loading.helpers import cut, write_parquet, write_tars
from tests.sampling.helpers import flat, small_set, torchrun

pytestmark = pytest.mark.xdist_group("frameworks")
frameworks = pytest.mark.parametrize(
    "name",
    [
        "accelerate",
        "trainer",
        "trainer on a stream",
        "lightning",
        "lightning on a bare loader",
        "lightning on a stream",
    ],
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    shards = cut(small_set(75), [30, 9, 20, 16])
    write_parquet(folder / "parquet", shards)
    write_tars(folder / "tar", shards)
    run = torchrun("tests.integrations.job", folder)
    assert run.returncode == 0, run.stderr[-6000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def samples(batches):
    return sorted(token // 1000 for token in flat(batches))


@frameworks
def test_two_epochs_give_each_sample_once_in_a_new_order(ranks, name):
    steps, (zero, one) = ranks[0]["steps"], (rank[name]["None"]["seen"] for rank in ranks)
    assert len(zero) == len(one) == 2 * steps
    assert samples(zero[:steps] + one[:steps]) == samples(zero[steps:] + one[steps:]) == list(range(75))
    assert samples(zero[:steps]) != samples(zero[steps:])


@frameworks
def test_a_resumed_run_sees_the_same_windows_and_ends_with_the_same_weights(ranks, name):
    steps = ranks[0]["steps"]
    checkpoints = {"2": 2, str(steps): steps, str(steps + 2): steps + 2} | ({"end0": steps} if "light" in name else {})
    for rank in ranks:
        unbroken = rank[name]["None"]
        for checkpoint, taken in checkpoints.items():
            if name == "trainer" and not hasattr(transformers.Trainer, "get_resumed_dataloader"):
                # Such a release resumes through a DataLoader of its own, which draws the windows anew.
                assert samples(rank[name][checkpoint]["seen"]) == samples(unbroken["seen"][taken:]), checkpoint
                continue
            assert rank[name][checkpoint]["seen"] == unbroken["seen"][taken:], checkpoint
            assert rank[name][checkpoint]["weights"] == unbroken["weights"], checkpoint


@pytest.mark.parametrize("name", ["accelerate on shards", "trainer on shards", "lightning on shards"])
def test_a_sharded_stream_is_read_in_parts_and_resumes_to_the_same_weights(ranks, name):
    steps, (zero, one) = ranks[0]["steps"], (rank[name]["None"]["seen"] for rank in ranks)
    assert len(zero) == len(one) > steps + 2
    assert set(samples(zero + one)) == set(range(75))
    assert not set(samples(zero[:3])) & set(samples(one[:3]))
    for rank in ranks:
        unbroken = rank[name]["None"]
        for checkpoint, resumed in rank[name].items():
            taken = len(unbroken["seen"]) - len(resumed["seen"])
            assert checkpoint in ("None", "end0", str(taken))
            assert (resumed["seen"], resumed["weights"]) == (unbroken["seen"][taken:], unbroken["weights"]), checkpoint


def test_a_sharded_stream_is_evaluated_whole(ranks):
    assert samples(flat(rank["lightning on shards"]["None"]["evaluated"] for rank in ranks)) == sorted(2 * [*range(75)])
    assert set(samples(flat(rank["trainer on shards"]["None"]["evaluated"] for rank in ranks))) == set(range(75))


def test_accelerate_steps_the_optimizer_at_an_epochs_last_batch(ranks):
    assert ranks[0]["accelerate"]["summed"]["synced"] == ([False] * (ranks[0]["steps"] - 1) + [True]) * 2


def test_trainer_evaluates_through_the_recipe(ranks):
    assert math.isfinite(ranks[0]["trainer"]["None"]["loss"])
    assert set(samples(flat(rank["trainer"]["None"]["evaluated"] for rank in ranks))) == set(range(75))


def test_trainer_predicts_and_evaluates_each_sample_once_with_a_packed_recipe(ranks):
    for rank in ranks:
        for name, count in {"33": 33, "1": 1, "stream": 33}.items():
            assert rank["predictions"][name] == [list(range(0, 1000 * count, 1000)), count, count]
        assert rank["predictions"]["evaluated stream"] == 33


def test_trainers_evaluation_loss_does_not_depend_on_the_last_round(ranks):
    for found, expected in ranks[0]["evaluation losses"]:
        assert found == pytest.approx(expected, abs=1e-5)


def test_preference_trainers_take_batches_of_different_sizes(ranks):
    for zero, one in zip(*(rank["preferences"] for rank in ranks), strict=True):
        assert zero["sizes"] != one["sizes"]
        assert zero["losses"] == one["losses"]
        assert all(map(math.isfinite, zero["losses"]))


def test_lightning_validates_and_predicts_each_sample_once(ranks):
    runs = [rank["lightning"]["None"] for rank in ranks]
    assert samples(flat(run["evaluated"] for run in runs)) == sorted(2 * list(range(75)))
    assert flat(flat(zip(*(run["predicted"] for run in runs)))) == list(range(75))
