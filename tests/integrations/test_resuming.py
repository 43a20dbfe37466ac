"""The Trainer's checkpoints hold the loader's state, and those of earlier releases still resume."""

import json

import pytest
import torch

import varlen
from tests.integrations import record_released as released
from tests.integrations.helpers import Echo, arguments, recipe
from tests.sampling.helpers import ROOT, WINDOWS, Stream, flat, numbered, small_set
from varlen.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
SAMPLES = numbered([20] * 14)


@pytest.fixture
def run(tmp_path):
    def train(cfg, dataset=SAMPLES, resume=None, **settings):
        settings = settings if resume else {"save_strategy": "steps", "save_steps": 1, **settings}
        trainer = Trainer(Echo(), arguments(tmp_path, **settings), train_dataset=dataset, recipe=cfg)
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        return trainer

    return train


def samples(*trainers):
    return sorted(token // 1000 for trainer in trainers for token in flat(trainer.model.seen))


@pytest.mark.parametrize(("source", "accumulation"), [(list, 1), (list, 3), (Stream, 1), (Stream, 3)])
def test_a_run_resumes_at_every_step_with_the_same_windows(run, source, accumulation):
    cfg, settings = recipe(WINDOWS, batch_size=4), {"max_steps": 6, "gradient_accumulation_steps": accumulation}
    unbroken = run(cfg, source(SAMPLES), **settings).model
    sizes = 3 * [min(accumulation, 4 - start) for start in range(0, 4, accumulation)]
    for step in range(1, 6):
        resumed = run(cfg, source(SAMPLES), step, **settings).model
        assert resumed.seen == unbroken.seen[sum(sizes[:step]) :]
        assert resumed.result()["weights"] == unbroken.result()["weights"]


@pytest.mark.parametrize(("batch_size", "accumulation"), [(2, 2), (2, 5), (1, 1), (7, 1)])
def test_another_budget_or_accumulation_loses_and_repeats_nothing(run, batch_size, accumulation):
    begun = run(recipe(batch_size=2), max_steps=2)
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": accumulation}
    resumed = run(recipe(batch_size=batch_size), resume=2, **settings)
    assert samples(begun, resumed) == sorted(2 * list(range(14)))
    assert (resumed.state.epoch, resumed.state.global_step) == (2, resumed.state.max_steps)


def test_another_seed_or_other_data_is_refused_and_the_remedy_works(run):
    cfg = recipe(batch_size=2)
    run(cfg, max_steps=2)
    for dataset, settings, cause in ((SAMPLES, {"seed": 1}, "seed"), (small_set(14), {}, "data")):
        with pytest.raises(varlen.VarlenError, match=f"checkpoint-2: .*{cause}.*ignore_data_skip=True"):
            run(cfg, dataset, 2, max_steps=4, **settings)
        assert len(run(cfg, dataset, 2, max_steps=4, ignore_data_skip=True, **settings).model.seen) == 2


def test_a_stream_resumes_without_reading_its_earlier_passes(run):
    run(recipe(batch_size=4), Stream(SAMPLES), max_steps=13, save_steps=13)
    run(recipe(batch_size=4), stream := Stream(SAMPLES), 13, max_steps=14)
    assert stream.read == len(SAMPLES)


each_release = pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
each_source = pytest.mark.parametrize("source", ["list", "stream"])


def recorded(version, name):
    return json.loads((ROOT / f"tests/fixtures/trainers-{version}.json").read_text())[name]


@each_release
@each_source
def test_a_trainers_checkpoint_of_an_earlier_release_goes_on_and_so_does_its_next(tmp_path, version, source):
    saved, checkpoint = recorded(version, f"trainer {source}"), tmp_path / f"checkpoint-{released.STEP}"
    released.with_trainer(tmp_path, source, steps=released.STEP)
    for name, content in saved["files"].items():
        (checkpoint / name).write_text(json.dumps(content))
    first = released.with_trainer(tmp_path, source, checkpoint, steps=released.STEP + 1)
    rest = released.with_trainer(tmp_path, source, tmp_path / f"checkpoint-{released.STEP + 1}")
    assert first + rest == saved["rest"]


def test_a_streams_checkpoint_of_the_first_release_is_read_by_the_buffers_and_packing_of_then(tmp_path):
    saved = recorded("0.1.0", "trainer buffers")
    taken = [sample for sample in range(9001) if int(saved["taken"], 16) >> sample & 1]
    assert sorted(released.with_buffers(tmp_path, 2)) != taken
    for name, content in saved["files"].items():
        (tmp_path / "checkpoint-2" / name).write_text(json.dumps(content))
    rest = released.with_buffers(tmp_path, 5, tmp_path / "checkpoint-2")
    assert sorted(taken + rest[: 9000 - len(taken)]) == list(range(1, 9001))


def with_released_files(folder, name):
    saved = recorded("0.2.0", name)
    for file, content in saved["files"].items():
        (folder / f"checkpoint-{released.STEP}" / file).write_text(json.dumps(content))
    return saved, folder / f"checkpoint-{released.STEP}"


def test_an_earlier_checkpoint_of_a_shipped_recipe_is_read_by_the_budget_of_then(tmp_path):
    """Its epoch had 10 batches, and has 11 today."""
    released.with_shipped(tmp_path, 70, steps=released.STEP)
    saved, checkpoint = with_released_files(tmp_path, "trainer shipped 70")
    assert sorted(saved["taken"] + released.with_shipped(tmp_path, 70, checkpoint)) == list(range(176))
    for settings, words in (
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps of that time"),
        ({"train_sampling_strategy": "sequential"}, "ignored train_sampling_strategy"),
    ):
        with pytest.raises(varlen.VarlenError, match=words):
            released.with_shipped(tmp_path, 70, checkpoint, **settings)


def test_an_earlier_checkpoint_that_fits_two_budgets_is_refused_and_the_remedy_works(tmp_path):
    released.with_shipped(tmp_path, 20, steps=released.STEP)
    saved, checkpoint = with_released_files(tmp_path, "trainer shipped 20")
    with pytest.raises(varlen.VarlenError, match=r"batching: \{batch_size: null, max_tokens: 8192"):
        released.with_shipped(tmp_path, 20, checkpoint)
    cfg = varlen.load_recipe("long_classification", ["batching.batch_size=null", "batching.max_tokens=8192"])
    assert sorted(saved["taken"] + released.with_shipped(tmp_path, 20, checkpoint, recipe=cfg)) == list(range(176))


@each_release
@each_source
def test_a_lightning_checkpoint_of_an_earlier_release_goes_on(tmp_path, monkeypatch, version, source):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is put back afterwards
    saved, file = recorded(version, f"lightning {source}"), tmp_path / "step=3.ckpt"
    released.with_lightning(tmp_path, source)
    checkpoint = torch.load(file)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = saved["states"]
    torch.save(checkpoint, file)
    assert released.with_lightning(tmp_path, source, file) == saved["rest"]
