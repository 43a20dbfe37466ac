"""Weighted micro-batches against one big padded batch, in float64."""

import json

import pytest
import torch

from tests.loading.helpers import run_ranks
from tests.sampling.gradients import JOBS, PACKED, PADDED, SAMPLES, Model, gradient_error, gradient_of, loader_of, train
from tests.sampling.helpers import numbered, recipe
from varlen import build_collator, build_loader


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    assert run_ranks("tests.sampling.gradients", folder) == [0, 0]
    return json.loads((folder / "results.json").read_text()), torch.load(folder / "weights.pt")


@pytest.mark.parametrize("name", JOBS)
def test_the_gradient_is_that_of_one_batch_in_one_process(name):
    assert gradient_error(name) < 1e-8


@pytest.mark.parametrize("name", JOBS)
def test_the_gradient_is_that_of_one_batch_under_ddp(name, two_ranks):
    assert two_ranks[0]["errors"][name] < 1e-8


@pytest.mark.parametrize("name", [name for name in JOBS if name not in ("masked tokens", "tagging")])
def test_samples_in_hand_give_the_gradient_of_a_plain_collators_batch(name):
    fields, loss, batching = JOBS[name]
    samples, model = SAMPLES[6:36], Model(loss)
    model(build_collator({"fields": fields})(samples)).backward()
    expected, collator = gradient_of(model), build_collator({"fields": fields, "batching": batching})
    for rank in range(3):
        for batch in collator.micro_batches(samples, rank, 3):
            (model(batch) * batch.weight / 3).backward()
    torch.testing.assert_close(gradient_of(model), expected, rtol=0, atol=1e-8)


def test_one_rank_two_ranks_and_a_run_resumed_on_other_hardware_have_the_same_losses(two_ranks):
    results, weights = two_ranks
    expected, _ = train(loader_of("causal"), 20)
    assert train(loader_of("causal", PADDED), 20)[0] == pytest.approx(expected, abs=1e-8)
    assert results["losses"] == pytest.approx(expected, abs=1e-8)
    for batching in ({"max_tokens": 50}, PACKED):
        resumed = loader_of("causal", batching)
        resumed.load_state_dict(results["state"])
        assert train(resumed, 10, weights)[0] == pytest.approx(expected[10:], abs=1e-8)


@pytest.mark.parametrize("workers", [0, 1])
def test_two_classes_of_unlike_length_weigh_the_same_under_a_token_budget(workers):
    loader = build_loader(recipe(max_tokens=4096), numbered([50, 200] * 300), num_workers=workers)
    shares = [0, 0]
    for batch in loader:
        for index in batch.indices:
            shares[index % 2] += batch.weight / batch.size / len(loader)
    assert shares == pytest.approx([0.5, 0.5])
