"""Run under torchrun by test_frameworks.py: each framework trains for two epochs, then again from checkpoints."""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.integrations.conftest import byte_tokenizer
from tests.integrations.helpers import Echo, arguments, recipe, tiny_llama
from tests.integrations.test_lightning import Module
from tests.integrations.test_trl import DPOTrainer, RewardTrainer, build, losses, pair_recipe
from tests.loading.helpers import parquet_stream, tar_stream
from tests.sampling.helpers import Stream, numbered, small_set
from varlen.integrations.accelerate import prepare_loader
from varlen.integrations.lightning import DataModule
from varlen.integrations.transformers import Trainer
from varlen.loading import build_loader

SAMPLES = small_set(75)
FIELD = {"kind": "text", "key": "ids", "length": {"source": "outlier", "policy": "window", "max": 12}}
FIELD["targets"] = {"if_none": "keep"}
RECIPE = {"fields": {"input_ids": {**FIELD, "outputs": "huggingface"}}, "batching": {"max_tokens": 60}}
STEPS = len(build_loader(RECIPE, SAMPLES, rank=0, world_size=2))
# Mid-way through either epoch, and at the last batch of the first.
RESUME_AT = (2, STEPS + 2, STEPS)


def data_of(folder, source):
    """The data set, and the loader's options for it. The shards are of unequal size, and so are the ranks' parts."""
    if source in ("parquet", "tar"):
        return (parquet_stream if source == "parquet" else tar_stream)(folder.parent / source), {"sharded": True}
    return {"list": list, "table": datasets.Dataset.from_list, "stream": Stream}[source](SAMPLES), {}


def with_accelerate(folder, step=None, source="list"):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=STEPS + 1 if step == "summed" else 1)
    plain = Echo()
    dataset, options = data_of(folder, source)
    loader = build_loader(RECIPE, dataset, **options)
    model, optimizer, same = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), lr=0.1), loader)
    loader, synced = prepare_loader(accelerator, same), []
    if isinstance(step, int):
        accelerator.load_state(str(folder / str(step)))
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            synced.append(accelerator.sync_gradients)
            if step is None and len(plain.seen) in RESUME_AT:
                accelerator.save_state(str(folder / str(len(plain.seen))))
    accelerator.wait_for_everyone()
    return {**plain.result(), "synced": synced}


def with_trainer(folder, step=None, source="table"):
    args = arguments(
        folder,
        num_train_epochs=2,
        max_steps=-1 if source == "table" else 2 * STEPS,
        save_steps=1,
        save_strategy="steps" if step is None else "no",
        ddp_backend="gloo",
    )
    (dataset, options), model = data_of(folder, source), Echo()
    trainer = Trainer(model, args, train_dataset=dataset, recipe=RECIPE, loader_options=options)
    trainer.train(resume_from_checkpoint=step and str(folder / f"checkpoint-{step}"))
    loss = trainer.evaluate(dataset)["eval_loss"]
    torch.distributed.barrier()
    return {**model.result(), "loss": loss}


def predictions(folder):
    """The first token of each predicted row and of its labels, and what the loss is a mean of."""
    packed = recipe({"targets": {}}, pack=64, batch_size=2)
    args = arguments(folder, ddp_backend="gloo", per_device_eval_batch_size=4, include_for_metrics=["loss"])
    trainer = Trainer(Echo(), args, recipe=packed, compute_metrics=lambda found: {"losses": len(found.losses)})
    found = {}
    for name, dataset in {"33": SAMPLES[:33], "1": SAMPLES[:1], "stream": Stream(SAMPLES[:33])}.items():
        output = trainer.predict(dataset)
        found[name] = [output.predictions[:, 0].tolist(), len(output.label_ids), output.metrics["test_losses"]]
    found["evaluated stream"] = trainer.evaluate(Stream(numbered([3] * 33)))["eval_losses"]
    return found


def evaluation_losses(folder):
    """The Trainer's loss, and the model's own on all samples at once, where the last round is short or half empty."""
    model, found = tiny_llama(range(64)), []
    args = arguments(folder, ddp_backend="gloo", per_device_eval_batch_size=4)
    trainer = Trainer(model, args, recipe=recipe({"targets": {}}, batch_size=4))
    for count in (9, 13):
        ids = torch.randint(64, (count, 6), generator=torch.Generator().manual_seed(0))
        found.append([trainer.evaluate([{"ids": row} for row in ids])["eval_loss"], model(ids, labels=ids).loss.item()])
    return found


def preferences(folder, kind):
    """Pairs under a token budget, so that the ranks' batches differ in size. TRL gathers a value for each pair."""
    rows = [{"prompt": "x" * (3 * count), "chosen": "yes", "rejected": "no"} for count in range(1, 12)]
    args = {"ddp_backend": "gloo", "max_steps": 4, "per_device_eval_batch_size": 2}
    trainer = build(kind, folder, byte_tokenizer(), rows, args, recipe=pair_recipe(kind, "text", max_tokens=120))
    return {"sizes": [batch.size for batch in trainer.get_train_dataloader()], "losses": losses(trainer)}


def with_lightning(folder, step=None, bare=False, source="list"):
    saving = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "step=end{epoch}", auto_insert_metric_name=False, save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        callbacks=saving if step is None else [],
        enable_checkpointing=step is None,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    dataset, options = data_of(folder, source)
    data = (
        build_loader(RECIPE, dataset) if bare else DataModule(RECIPE, dataset, val=dataset, predict=SAMPLES, **options)
    )
    trainer.fit(module, data, ckpt_path=step and folder / f"step={step}.ckpt")
    return {**module.model.result(), "predicted": None if bare else trainer.predict(module, data)}


if __name__ == "__main__":
    root, results = Path(sys.argv[1]), {}
    for name, run, steps, options in (
        ("accelerate", with_accelerate, (*RESUME_AT, "summed"), {}),
        ("trainer", with_trainer, RESUME_AT, {}),
        ("trainer on a stream", with_trainer, RESUME_AT, {"source": "stream"}),
        ("lightning", with_lightning, (*RESUME_AT, "end0"), {}),
        ("lightning on a bare loader", with_lightning, (*RESUME_AT, "end0"), {"bare": True}),
        ("lightning on a stream", with_lightning, (*RESUME_AT, "end0"), {"source": "stream"}),
        ("accelerate on shards", with_accelerate, RESUME_AT, {"source": "tar"}),
        ("trainer on shards", with_trainer, RESUME_AT, {"source": "parquet"}),
        ("lightning on shards", with_lightning, (*RESUME_AT, "end0"), {"source": "parquet"}),
    ):
        results[name] = {str(step): run(root / name, step, **options) for step in (None, *steps)}
    results["predictions"] = predictions(root / "predictions")
    results["evaluation losses"] = evaluation_losses(root / "losses")
    results["preferences"] = [preferences(root / "preferences", kind) for kind in (DPOTrainer, RewardTrainer)]
    (root / f"{os.environ['RANK']}.json").write_text(json.dumps({"steps": STEPS, **results}))
    torch.distributed.barrier()
