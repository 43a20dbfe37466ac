"""In one process, each framework learns from grouped batches what it would from one big batch."""

import copy

import accelerate
import lightning
import pytest
import torch
import transformers

import varlen
from tests.integrations import tasks
from tests.integrations.helpers import LIGHTNING, Echo, EchoModule, arguments, recipe
from tests.sampling.helpers import Stream, flat, numbered, small_set
from varlen.integrations.accelerate import prepare_loader
from varlen.integrations.lightning import DataModule
from varlen.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize(("framework", "task"), tasks.GRADIENT_CASES)
def test_a_global_batch_has_the_gradient_and_the_logged_loss_of_one_padded_batch(tmp_path, framework, task):
    cfg = tasks.recipe_of(task, samples=12)
    assert len(varlen.build_loader(cfg, tasks.rows(12))) > 2
    gradient, [loss] = tasks.train(framework, task, tmp_path, cfg, tasks.rows(12), steps=1, rate=1.0)
    expected, expected_loss = tasks.one_batch_gradient(framework, task, tmp_path)
    assert expected.abs().max() > 1e-2
    torch.testing.assert_close(gradient, expected, atol=1e-8, rtol=0)
    assert loss == pytest.approx(expected_loss, rel=1e-6)


def assert_the_budget_changes_nothing(folder, model, fields, samples):
    """The step, the logged loss and the evaluation's, with a batch for each sample and with one for all."""
    found = []
    for size in (1, len(samples)):
        cfg = {"fields": fields, "batching": {"global_batch": {"samples": len(samples)}, "batch_size": size}}
        settings = arguments(folder, max_steps=1, max_grad_norm=0, per_device_eval_batch_size=size)
        trainer = Trainer(copy.deepcopy(model), settings, train_dataset=samples, recipe=cfg)
        losses = trainer.evaluate(samples)["eval_loss"], trainer.train().training_loss
        found.append((losses, tasks.parameters(trainer.model)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


def test_a_sample_without_a_class_is_no_loss_term(tmp_path):
    fields = {**tasks.PLAIN, "labels": {"kind": "label", "key": "topic", "optional": True}}
    samples = [{**row, "topic": row["topic"] if at % 3 else None} for at, row in enumerate(tasks.rows(6))]
    assert_the_budget_changes_nothing(tmp_path, tasks.model_of("classes"), fields, samples)


def test_a_summed_ctc_loss_becomes_the_mean_over_the_samples(tmp_path):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1}
    sizes |= {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 1}
    steady = {"hidden_dropout": 0.0, "final_dropout": 0.0, "mask_time_prob": 0.0}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=5, **sizes, **steady))
    samples = [{"input_values": torch.randn(20), "labels": [1, 2, 3][:count]} for count in (1, 2, 3)]
    fields = {
        "input_values": {"kind": "array", "outputs": {"mask": False, "lengths": False}},
        "labels": {"kind": "sequence_label", "outputs": "huggingface"},
    }
    assert_the_budget_changes_nothing(tmp_path, model, fields, samples)


def with_trainer(folder, cfg, samples, accumulation=1, kind=Trainer):
    settings = {"gradient_accumulation_steps": accumulation, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    trainer = kind(Echo(), arguments(folder, num_train_epochs=1, **settings), train_dataset=samples, recipe=cfg)
    return trainer.model, trainer.train().global_step


def with_lightning(folder, cfg, samples, accumulation=1):
    options = {"max_epochs": 1, "accumulate_grad_batches": accumulation, "enable_checkpointing": False}
    trainer, module = lightning.Trainer(**LIGHTNING, **options), EchoModule()
    trainer.fit(module, DataModule(cfg, samples))
    assert trainer.global_step == trainer.estimated_stepping_batches
    return module.model, trainer.global_step


def with_accelerate(folder, cfg, samples, accumulation=1):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation), Echo()
    loader = prepare_loader(accelerator, varlen.build_loader(cfg, samples))
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=0.1))
    for micro_batches in loader.global_batches():
        for batch in micro_batches:
            accelerator.backward(model(**batch)["loss"] * batch.weight)
        optimizer.step()
        optimizer.zero_grad()
    return model, len(loader.global_batches())


def with_accumulate(folder, cfg, samples, accumulation=1):
    """The loop of Accelerate's own manual."""
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation), Echo()
    optimizer, steps = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=0.1)), 0
    for batch in prepare_loader(accelerator, varlen.build_loader(cfg, samples)):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"] * batch.weight)
            optimizer.step()
            optimizer.zero_grad()
        steps += accelerator.sync_gradients
    return model, steps


each_framework = pytest.mark.parametrize("run", [with_trainer, with_lightning, with_accelerate, with_accumulate])


@each_framework
@pytest.mark.parametrize("accumulation", [1, 3])
def test_under_a_token_budget_short_and_long_samples_move_the_model_alike(tmp_path, run, accumulation):
    """Each sample has a parameter of its own in `Echo`, which shrinks by the sample's weight in its step."""
    samples = numbered([5] * 24 + [20] * 20)
    model, steps = run(tmp_path, recipe(max_tokens=80), samples, accumulation)
    own = [sample["ids"][0] % 97 for sample in samples]
    shrunk = 1 - model.table.weight[own] / Echo().table.weight[own]
    assert (len(model.seen), steps) == (7, -(-7 // accumulation))
    torch.testing.assert_close(shrunk, torch.full_like(shrunk, 0.2 / (44 / 7) / accumulation))


@each_framework
def test_the_optimizer_steps_once_for_each_global_batch_of_any_number_of_micro_batches(tmp_path, run):
    cfg, samples = recipe(global_batch={"samples": 6}, max_tokens=60), small_set(40)
    global_batches = list(varlen.build_loader(cfg, samples).global_batches())
    assert len(set(map(len, global_batches))) > 1
    model, steps = run(tmp_path, cfg, samples)
    assert steps == len(global_batches) == 7
    assert model.seen == [batch["input_ids"][:, 0].tolist() for batch in flat(global_batches)]


@each_framework
def test_accumulation_must_agree_with_the_global_batch(tmp_path, run):
    samples, cfg = small_set(12), recipe(global_batch={"samples": 6, "micro_batches": 2})
    with pytest.raises(varlen.RecipeError, match=r"=3 contradicts batching.global_batch.*micro_batches: 3"):
        run(tmp_path, cfg, samples, 3)
    (agreeing, steps), (plain, _) = run(tmp_path, cfg, samples, 2), run(tmp_path, cfg, samples)
    assert (agreeing.result(), steps) == (plain.result(), 2)


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
def test_a_subclass_with_a_loss_of_its_own_gets_each_micro_batch_and_its_weight(tmp_path, method):
    def compute_loss(self, model, inputs, **others):
        return model(**inputs)["loss"]

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := model(**inputs)["loss"])
        return loss.detach()

    cfg, kind = recipe(global_batch={"samples": 6}, max_tokens=60), type("Mine", (Trainer,), {method: locals()[method]})
    own, plain = (with_trainer(tmp_path, cfg, small_set(12), kind=each)[0] for each in (kind, Trainer))
    assert own.result() == plain.result()


@pytest.mark.parametrize("source", [list, Stream])
def test_the_trainer_logs_schedules_and_counts_tokens_by_global_batches(tmp_path, source):
    cfg, samples = recipe(global_batch={"samples": 6}, max_tokens=60), small_set(24)
    settings = {"logging_strategy": "steps", "logging_steps": 1, "include_num_input_tokens_seen": "non_padding"}
    trainer = Trainer(Echo(), arguments(tmp_path, max_steps=8, **settings), train_dataset=source(samples), recipe=cfg)
    trainer.train()
    logs = trainer.state.log_history[:-1]
    assert [each["learning_rate"] for each in logs] == pytest.approx([0.1 * (1 - step / 8) for step in range(8)])
    assert trainer.state.num_input_tokens_seen == 2 * sum(len(sample["ids"]) for sample in samples)
    assert source is Stream or [each["epoch"] for each in logs] == [step / 4 for step in range(1, 9)]


def test_trls_metrics_do_not_depend_on_the_micro_batches(tmp_path):
    found = []
    for budget in (90, 9000):
        cfg, model = tasks.recipe_of("rewards", 12, budget), tasks.model_of("rewards")
        settings = {"max_steps": 1, "logging_strategy": "steps", "logging_steps": 1}
        trainer = tasks.trainer_of("RewardTrainer", "rewards", model, tmp_path, cfg, tasks.rows(12), **settings)
        trainer.train()
        found.append([trainer.state.log_history[0][name] for name in ("accuracy", "margin", "mean_reward")])
    assert found[0] == pytest.approx(found[1], abs=1e-6)
