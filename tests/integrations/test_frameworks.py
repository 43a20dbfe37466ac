"""Trainer, Accelerate and Lightning on two processes: sharded once, weighted, nothing dropped, resumed."""

import json
import math

import pytest
import torch

from tests.helpers import FSDP_RUNS_ON_CPU
from tests.integrations import job, tasks
from tests.loading.helpers import cut, run_ranks, write_parquet, write_tars
from tests.sampling.helpers import flat, numbered, small_set

pytestmark = [pytest.mark.xdist_group("frameworks"), pytest.mark.filterwarnings("ignore:::lightning")]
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
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("frameworks")


@pytest.fixture(scope="module")
def ranks(folder):
    shards = cut(small_set(40), [12, 8, 11, 9])
    write_parquet(folder / "parquet", shards)
    write_tars(folder / "tar", shards)
    assert run_ranks("tests.integrations.job", folder) == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def samples(batches):
    return sorted(token // 1000 for token in flat(batches))


@frameworks
def test_two_epochs_give_each_sample_once_in_a_new_order(ranks, name):
    steps, (zero, one) = ranks[0]["steps"], (rank[name]["None"]["seen"] for rank in ranks)
    assert len(zero) == len(one) == 2 * steps
    assert samples(zero[:steps] + one[:steps]) == samples(zero[steps:] + one[steps:]) == list(range(40))
    assert samples(zero[:steps]) != samples(zero[steps:])


@frameworks
def test_a_resumed_run_sees_the_same_windows_and_ends_with_the_same_weights(ranks, name):
    for rank in ranks:
        unbroken = rank[name]["None"]
        for checkpoint in rank[name].keys() - {"None", "summed"}:
            taken = rank["steps"] if checkpoint == "end0" else int(checkpoint)
            assert rank[name][checkpoint]["seen"] == unbroken["seen"][taken:], checkpoint
            assert rank[name][checkpoint]["weights"] == unbroken["weights"], checkpoint


@pytest.mark.parametrize("name", ["accelerate", "trainer", "lightning"])
def test_one_process_takes_over_from_two_and_loses_nothing(ranks, folder, name):
    begun = flat(rank[name]["None"]["seen"][:2] for rank in ranks)
    rest = getattr(job, f"with_{name}")(folder / name, 2)["seen"]
    assert samples(begun + rest) == sorted(2 * list(range(40)))


@pytest.mark.parametrize(("framework", "task"), tasks.GRADIENT_CASES)
def test_two_processes_have_the_gradient_and_the_logged_loss_of_one_padded_batch(ranks, tmp_path, framework, task):
    expected, expected_loss = tasks.one_batch_gradient(framework, task, tmp_path)
    for gradient, [loss] in (rank[f"gradient {framework} {task}"] for rank in ranks):
        torch.testing.assert_close(torch.tensor(gradient, dtype=torch.float64), expected, atol=1e-8, rtol=0)
        assert loss == pytest.approx(expected_loss, rel=1e-6)


@pytest.mark.parametrize(("framework", "task"), tasks.RESUME_CASES)
def test_one_process_with_another_budget_takes_the_same_steps_also_when_it_takes_over(ranks, folder, framework, task):
    change, losses = ranks[0][f"run {framework}"]
    cfg, rows = tasks.recipe_of(task, samples=4, budget=200), tasks.rows(28)
    for resume in (None, 10):
        own_change, own = tasks.train(framework, task, folder / "global" / framework, cfg, rows, 20, resume=resume)
        assert own == pytest.approx(losses[resume or 0 :], rel=1e-6)
        assert own_change.tolist() == pytest.approx(change, abs=1e-8)


@pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="needs FSDP on a CPU")
def test_packing_is_tried_under_fsdp(ranks):
    assert [rank["packs sharded"] for rank in ranks] == [[True, False]] * 2


@pytest.mark.parametrize("name", ["accelerate on shards", "trainer on shards", "lightning on shards"])
def test_a_sharded_stream_is_read_in_parts_and_resumes_to_the_same_weights(ranks, name):
    steps, (zero, one) = ranks[0]["steps"], (rank[name]["None"]["seen"] for rank in ranks)
    assert len(zero) == len(one) > steps + 2
    assert set(samples(zero + one)) == set(range(40))
    assert not set(samples(zero[:3])) & set(samples(one[:3]))
    for rank in ranks:
        unbroken = rank[name]["None"]
        for checkpoint, resumed in rank[name].items():
            taken = len(unbroken["seen"]) - len(resumed["seen"])
            assert checkpoint in ("None", "end0", str(taken))
            assert (resumed["seen"], resumed["weights"]) == (unbroken["seen"][taken:], unbroken["weights"]), checkpoint


def test_a_sharded_stream_is_evaluated_whole(ranks):
    assert samples(flat(rank["lightning on shards"]["None"]["evaluated"] for rank in ranks)) == sorted(2 * [*range(40)])
    assert set(samples(flat(rank["trainer on shards"]["None"]["evaluated"] for rank in ranks))) == set(range(40))


def test_accelerate_steps_the_optimizer_at_an_epochs_last_batch(ranks):
    assert ranks[0]["accelerate"]["summed"]["synced"] == ([False] * (ranks[0]["steps"] - 1) + [True]) * 2


def test_trainer_evaluates_through_the_recipe(ranks):
    assert math.isfinite(ranks[0]["trainer"]["None"]["loss"])
    assert set(samples(flat(rank["trainer"]["None"]["evaluated"] for rank in ranks))) == set(range(40))


def test_trainer_predicts_and_evaluates_each_sample_once_with_a_packed_recipe(ranks):
    for rank in ranks:
        for name, count in {"13": 13, "1": 1, "stream": 13}.items():
            assert rank["predictions"][name] == [list(range(0, 1000 * count, 1000)), count, count]
        assert rank["predictions"]["evaluated stream"] == 13
        assert rank["predictions"]["split"] == [(row["ids"] + [-100] * 60)[:60] for row in numbered([60, 3, 20])]


def test_trainers_loss_and_references_do_not_depend_on_the_last_round(ranks):
    for (found, expected, references), count in zip(ranks[0]["evaluation"], (9, 13), strict=True):
        assert found == pytest.approx(expected, rel=1e-6)
        assert references == [row["chosen"] for row in tasks.rows(count)]


def test_preference_trainers_take_batches_of_different_sizes(ranks):
    zero, one = (rank["preferences"] for rank in ranks)
    assert zero["sizes"] != one["sizes"]
    assert zero["losses"] == one["losses"]
    assert all(map(math.isfinite, zero["losses"]))


def test_lightning_validates_and_predicts_each_sample_once(ranks):
    runs = [rank["lightning"]["None"] for rank in ranks]
    assert samples(flat(run["evaluated"] for run in runs)) == sorted(2 * list(range(40)))
    assert flat(flat(zip(*(run["predicted"] for run in runs)))) == list(range(40))
