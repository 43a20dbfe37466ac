"""Lightning in one process: resuming wherever it stops, ranks, precision and prediction."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import varlen
from tests.integrations.helpers import Echo, recipe
from tests.sampling.helpers import WINDOWS, Stream, flat, numbered
from varlen.integrations.lightning import DataModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
CFG, SAMPLES = recipe(WINDOWS, batch_size=3), numbered([20] * 15)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Echo()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        if len(batch["input_ids"]):
            self.model(**batch)

    def predict_step(self, batch):
        return batch.indices

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class FetchingModule(Module):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("source", "limit", "kind"),
    [*((Stream, limit, Module) for limit in (None, 3, 5, 8)), (list, 3, Module), (Stream, None, FetchingModule)],
)
def test_a_run_resumes_at_every_step(tmp_path, source, limit, kind):
    def run(checkpoint=None, **options):
        trainer, module = lightning.Trainer(max_epochs=2, limit_train_batches=limit, **QUIET, **options), kind()
        trainer.fit(module, DataModule(CFG, source(SAMPLES)), ckpt_path=checkpoint)
        return module.model.seen

    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = run(callbacks=[each_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    per_epoch = min(limit or 5, 5)
    assert len(unbroken) == 2 * per_epoch
    for name, taken in {"epoch=0": per_epoch, **{f"step={step}": step for step in range(1, len(unbroken))}}.items():
        assert run(tmp_path / f"{name}.ckpt", enable_checkpointing=False) == unbroken[taken:], name


def trainer_at(monkeypatch, rank, world_size, **options):
    """A trainer that names its data-parallel rank, as it does under ModelParallelStrategy, which needs GPUs."""
    monkeypatch.setattr(lightning.Trainer, "distributed_sampler_kwargs", {"rank": rank, "num_replicas": world_size})
    return lightning.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET, **options)


def test_batches_are_sharded_by_the_data_parallel_rank(monkeypatch):
    module = Module()
    trainer_at(monkeypatch, 1, 2).fit(module, DataModule(CFG, SAMPLES))
    expected = varlen.build_loader(CFG, SAMPLES, rank=1, world_size=2)
    assert module.model.seen == [batch["input_ids"][:, 0].tolist() for batch in expected]


def test_the_manuals_way_to_skip_an_empty_batch_works_under_bf16_true(monkeypatch):
    module, data = Module(), DataModule(recipe(batch_size=1), val=SAMPLES[:3])
    trainer_at(monkeypatch, 1, 2, precision="bf16-true").validate(module, data, verbose=False)
    assert module.model.evaluated == [[1000]]


def test_prediction_keeps_a_sample_with_nothing_to_learn_and_reports_the_rejected():
    cfg = recipe({"targets": {}, "length": {"source": "outlier", "policy": "reject", "max": 3}}, batch_size=2)
    data = DataModule({**cfg, "warn_drop_rate": None}, predict=numbered([3, 1, 4, 2]))
    with pytest.warns(UserWarning, match="no prediction.*'too_long': 1"):
        assert flat(lightning.Trainer(**QUIET).predict(Module(), data)) == [0, 1, 3]
