"""Lightning in one process: resuming wherever it stops, ranks, precision and prediction."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import varlen
from tests.integrations.helpers import LIGHTNING, EchoModule, recipe
from tests.sampling.helpers import WINDOWS, Stream, flat, numbered
from varlen.integrations.lightning import DataModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
CFG, SAMPLES = recipe(WINDOWS, batch_size=3), numbered([20] * 9)


class FetchingModule(EchoModule):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("source", "limit", "kind"),
    [
        *((Stream, limit, EchoModule) for limit in (None, 2, 3, 8)),
        (list, None, EchoModule),
        (list, 2, EchoModule),
        (Stream, None, FetchingModule),
    ],
)
def test_a_run_resumes_at_every_step(tmp_path, source, limit, kind):
    def run(checkpoint=None, **options):
        trainer, module = lightning.Trainer(max_epochs=2, limit_train_batches=limit, **LIGHTNING, **options), kind()
        trainer.fit(module, DataModule(CFG, source(SAMPLES)), ckpt_path=checkpoint)
        return module.model.seen

    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = run(callbacks=[each_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    per_epoch = min(limit or 3, 3)
    assert len(unbroken) == 2 * per_epoch
    for name, taken in {"epoch=0": per_epoch, **{f"step={step}": step for step in range(1, len(unbroken))}}.items():
        assert run(tmp_path / f"{name}.ckpt", enable_checkpointing=False) == unbroken[taken:], name


def trainer_at(monkeypatch, rank, world_size, **options):
    """A trainer that names its data-parallel rank, as it does under ModelParallelStrategy, which needs GPUs."""
    monkeypatch.setattr(lightning.Trainer, "distributed_sampler_kwargs", {"rank": rank, "num_replicas": world_size})
    return lightning.Trainer(max_epochs=1, enable_checkpointing=False, **LIGHTNING, **options)


def test_batches_are_sharded_by_the_data_parallel_rank(monkeypatch):
    module = EchoModule()
    trainer_at(monkeypatch, 1, 2).fit(module, DataModule(CFG, SAMPLES))
    expected = varlen.build_loader(CFG, SAMPLES, rank=1, world_size=2)
    assert module.model.seen == [batch["input_ids"][:, 0].tolist() for batch in expected]


def fit(module, data, checkpoint=None, **options):
    options = {"max_epochs": 2, "enable_checkpointing": "callbacks" in options, **options}
    lightning.Trainer(**LIGHTNING, **options).fit(module, data, ckpt_path=checkpoint)
    return module.model


@pytest.mark.parametrize("batch_size", [1, 9])
@pytest.mark.parametrize("step", [1, 3])
def test_another_budget_loses_and_repeats_nothing_and_every_epoch_is_validated(tmp_path, batch_size, step):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    begun = fit(EchoModule(), DataModule(CFG, SAMPLES), callbacks=[saving]).seen[:step]
    data = DataModule(recipe(WINDOWS, batch_size=batch_size), SAMPLES, SAMPLES[:1])
    resumed = fit(EchoModule(), data, tmp_path / f"step={step}.ckpt", num_sanity_val_steps=0)
    assert sorted(token // 1000 for token in flat(begun + resumed.seen)) == sorted(2 * list(range(9)))
    assert len(resumed.evaluated) == (2 if step == 1 else 1)


@pytest.mark.parametrize("name", ["step=2", "epoch=0"])
def test_a_stream_that_is_resumed_at_its_end_accumulates_the_same_batches(tmp_path, name):
    def run(*checkpoint, **options):
        data = DataModule(CFG, Stream(SAMPLES), SAMPLES[:1])
        return fit(EchoModule(), data, *checkpoint, accumulate_grad_batches=2, num_sanity_val_steps=0, **options)

    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = run(callbacks=[each_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    resumed = run(tmp_path / f"{name}.ckpt")
    assert resumed.seen == unbroken.seen[3:]
    assert torch.equal(resumed.table.weight, unbroken.table.weight)


GLOBAL = recipe(global_batch={"samples": 4}, batch_size=2)


def test_reloaded_loaders_and_validation_count_global_batches():
    options = {"val_check_interval": 1, "reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}
    model, loader = (
        fit(EchoModule(), DataModule(GLOBAL, SAMPLES, SAMPLES[:1]), **options),
        varlen.build_loader(GLOBAL, SAMPLES),
    )
    assert model.seen == [batch["input_ids"][:, 0].tolist() for _ in range(2) for batch in loader]
    assert len(model.evaluated) == 2 * 3


@pytest.mark.parametrize("source", [list, Stream])
def test_overfitting_repeats_the_very_same_batches(source):
    seen = fit(EchoModule(), DataModule(CFG, source(SAMPLES), SAMPLES), overfit_batches=2, max_epochs=3).seen
    assert seen == 3 * seen[:2]
    assert fit(EchoModule(), varlen.build_loader(CFG, source(SAMPLES)), overfit_batches=2, max_epochs=3).seen == seen


def test_seed_everything_sets_the_order_unless_the_recipe_has_a_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    seeded, own = (fit(EchoModule(), DataModule(cfg, SAMPLES)).seen for cfg in (CFG, {**CFG, "seed": 6}))
    monkeypatch.setenv("PL_GLOBAL_SEED", "6")
    assert seeded != own == fit(EchoModule(), DataModule(CFG, SAMPLES)).seen


def test_a_batch_knows_its_samples_and_its_weight_under_a_true_precision():
    class Module(EchoModule):
        def training_step(self, batch):
            self.model.seen.append((batch.indices, batch.size, batch.weight, batch["x"].dtype))
            return self.model.table.weight.sum()

    cfg = {
        "fields": {"x": {"kind": "array", "outputs": {"mask": None, "lengths": None}}},
        "batching": GLOBAL["batching"],
    }
    samples = [torch.ones(count) for count in range(1, 8)]
    seen = fit(Module(), DataModule(cfg, samples), precision="bf16-true", max_epochs=1).seen
    assert seen == [
        (each.indices, each.size, each.weight, torch.bfloat16) for each in varlen.build_loader(cfg, samples)
    ]


def test_under_manual_optimization_a_global_batch_is_a_list():
    class Module(EchoModule):
        automatic_optimization = False

        def training_step(self, micro_batches):
            for batch in micro_batches:
                self.manual_backward(self.model(**batch)["loss"] * batch.weight)
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert (
        fit(Module(), DataModule(GLOBAL, SAMPLES)).result() == fit(EchoModule(), DataModule(GLOBAL, SAMPLES)).result()
    )


def test_a_bare_loader_with_global_batches_is_refused():
    with pytest.raises(varlen.VarlenError, match=r"batching.global_batch.*DataModule"):
        fit(EchoModule(), varlen.build_loader(GLOBAL, SAMPLES))


def test_prediction_keeps_a_sample_with_nothing_to_learn_and_refuses_to_leave_one_out():
    cfg = recipe({"targets": {}, "length": {"source": "outlier", "policy": "reject", "max": 3}}, batch_size=2)
    assert flat(lightning.Trainer(**LIGHTNING).predict(EchoModule(), DataModule(cfg, predict=numbered([3, 1, 2])))) == [
        0,
        1,
        2,
    ]
    for source in (list, Stream):
        with pytest.raises(varlen.VarlenError, match=r"a row for each sample.*'too_long': 1"):
            lightning.Trainer(**LIGHTNING).predict(EchoModule(), DataModule(cfg, predict=source(numbered([3, 2, 4]))))
