"""Two gloo processes train a DDP model, are killed in the second epoch, and resume."""

import json

import pytest

from tests.sampling.helpers import flat, torchrun

pytestmark = pytest.mark.xdist_group("ranks")
kinds = pytest.mark.parametrize("kind", ["budget", "packed", "stream"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    first = torchrun("tests.loading.ddp_job", "first", folder)
    assert first.returncode and "SIGKILL" in first.stderr, first.stderr
    second = torchrun("tests.loading.ddp_job", "second", folder)
    assert second.returncode == 0, second.stderr
    return [
        [json.loads((folder / f"{run}{rank}.json").read_text()) for rank in range(2)] for run in ("unbroken", "resumed")
    ]


@kinds
def test_each_sample_comes_once_an_epoch_in_equal_steps(runs, kind):
    zero, one = (rank[kind]["seen"] for rank in runs[0])
    assert [epoch for epoch, _ in zero] == [epoch for epoch, _ in one]
    epochs = [flat(indices for at, indices in zero + one if at == epoch) for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(83))
    assert epochs[0] != epochs[1]


@kinds
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(runs, kind):
    assert runs[0][0][kind]["state"] == runs[0][1][kind]["state"]
    for unbroken, resumed in zip(*runs):
        assert resumed[kind]["seen"] == [step for step in unbroken[kind]["seen"] if step[0] == 1][5:] != []
        assert resumed[kind]["weights"] == unbroken[kind]["weights"]


def test_a_stream_that_splits_itself_by_rank_is_refused(runs):
    assert any("must not split itself by rank" in rank.get("refusal", "") for rank in runs[0])
