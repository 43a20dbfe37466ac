"""Writes what a release's trainers keep about the data in a checkpoint, and the batches that they go on with.

PYTHONPATH=RELEASE python tests/integrations/record_released.py tests/fixtures/trainers-VERSION.json
"""

import json
import sys
import tempfile
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import varlen
from varlen.integrations.lightning import DataModule
from varlen.integrations.transformers import Trainer

SEED, STEP, STEPS = 7, 6, 10
SAMPLES = [{"ids": [1000 * index + place for place in range(5 + index * 7 % 23)]} for index in range(40)]
RECIPE = {
    "fields": {"input_ids": {"kind": "text", "key": "ids", "outputs": "huggingface"}},
    "batching": {"pack": 48, "batch_size": 2},
}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples=SAMPLES):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, input_ids, **others):
        self.seen.append(input_ids[:, 0].tolist())
        return {"loss": self.scale.square()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_trainer(folder, source, checkpoint=None, steps=STEPS):
    settings = {"max_steps": steps, "save_steps": STEP, "seed": SEED, "gradient_accumulation_steps": 2}
    args = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **settings)
    trainer = Trainer(Module(), args, train_dataset=Stream() if source == "stream" else SAMPLES, recipe=RECIPE)
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model.seen


def with_shipped(folder, spread, checkpoint=None, steps=-1, recipe="long_classification", **settings):
    """One epoch of a recipe whose budget was 8,192 tokens in 0.2.0, on texts of which about 16 fill that."""
    samples = [{"text": [1000 + index] * (510 - index % 3 * spread), "label": 0} for index in range(176)]
    settings |= {"num_train_epochs": 1, "max_steps": steps, "save_steps": STEP}
    args = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **settings)
    trainer = Trainer(Module(), args, train_dataset=samples, recipe=recipe)
    trainer.train(checkpoint and str(checkpoint))
    return sorted(token - 1000 for batch in trainer.model.seen for token in batch)


def with_buffers(folder, steps, checkpoint=None):
    """The samples that are seen of a stream whose buffers 0.1.0 packed otherwise, and did not let grow."""
    samples = [{"ids": [1 + index] * (20 + index * index * 7 % 61)} for index in range(9000)]
    module, seen = Module(), []
    module.register_forward_pre_hook(
        lambda _, __, batch: seen.extend(set(batch["input_ids"].flatten().tolist()) - {0}), with_kwargs=True
    )
    args = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, max_steps=steps, save_steps=2)
    recipe = {**RECIPE, "batching": {"pack": 128, "batch_size": 1200}}
    Trainer(module, args, train_dataset=Stream(samples), recipe=recipe).train(checkpoint and str(checkpoint))
    return seen


def with_lightning(folder, source, checkpoint=None):
    lightning.seed_everything(SEED, verbose=False)
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, module = lightning.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=[saving], **quiet), Module()
    trainer.fit(module, DataModule(RECIPE, Stream() if source == "stream" else SAMPLES), ckpt_path=checkpoint)
    return module.seen


if __name__ == "__main__":
    found = {}
    for source in ("list", "stream"):
        with tempfile.TemporaryDirectory() as name:
            folder, checkpoint = Path(name), Path(name, f"checkpoint-{STEP}")
            taken, seen = len(with_trainer(folder, source, steps=STEP)), with_trainer(folder, source)
            files = {file.name: json.loads(file.read_text()) for file in checkpoint.glob("*.json")}
            found[f"trainer {source}"] = {"files": files, "rest": seen[taken:]}
            seen = with_lightning(folder, source)
            states = torch.load(folder / "step=3.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"]
            found[f"lightning {source}"] = {"states": states, "rest": seen[3:]}
    for spread in (70, 20) if varlen.__version__ != "0.1.0" else ():
        with tempfile.TemporaryDirectory() as name:
            taken = with_shipped(name, spread, steps=STEP)
            files = {file.name: json.loads(file.read_text()) for file in Path(name).glob("*/*.json")}
            found[f"trainer shipped {spread}"] = {"files": files, "taken": taken}
    if varlen.__version__ == "0.1.0":
        with tempfile.TemporaryDirectory() as name:
            bits = sum(1 << sample for sample in with_buffers(name, 2))
            files = {file.name: json.loads(file.read_text()) for file in Path(name).glob("*/*.json")}
            found["trainer buffers"] = {"files": files, "taken": hex(bits)}
    Path(sys.argv[1]).write_text(json.dumps(found) + "\n")
