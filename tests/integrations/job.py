"""Run on two ranks by test_frameworks.py: all that needs two processes, in one job."""

import gc
import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.helpers import FSDP_RUNS_ON_CPU
from tests.integrations import tasks
from tests.integrations.conftest import byte_tokenizer
from tests.integrations.helpers import (
    DPOTrainer,
    Echo,
    EchoModule,
    Seq2SeqTrainer,
    arguments,
    leaking_model,
    recipe,
    tiny_llama,
)
from tests.integrations.test_trl import build, losses, pair_recipe
from tests.loading.helpers import parquet_stream, tar_stream
from tests.sampling.helpers import Stream, numbered, small_set
from varlen.errors import RecipeError
from varlen.integrations.accelerate import prepare_loader
from varlen.integrations.lightning import DataModule
from varlen.integrations.transformers import Trainer
from varlen.loading import build_loader

SAMPLES = small_set(40)
FIELD = {"kind": "text", "key": "ids", "length": {"source": "outlier", "policy": "window", "max": 12}}
FIELD["targets"] = {"if_none": "keep"}
RECIPE = {"fields": {"input_ids": {**FIELD, "outputs": "huggingface"}}, "batching": {"max_tokens": 60}}
STEPS = len(build_loader(RECIPE, SAMPLES, rank=0, world_size=2))
# Mid-way through the second epoch, and at the last batch of the first.
RESUME_AT = (STEPS + 2, STEPS)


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
    model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    loader, synced = prepare_loader(accelerator, loader), []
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
            if step is None and len(plain.seen) in (2, *RESUME_AT):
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
        ddp_backend="gloo" if "RANK" in os.environ else None,
    )
    (dataset, options), model = data_of(folder, source), Echo()
    trainer = Trainer(model, args, train_dataset=dataset, recipe=RECIPE, loader_options=options)
    trainer.train(resume_from_checkpoint=step and str(folder / f"checkpoint-{step}"))
    loss = None if step else trainer.evaluate(dataset)["eval_loss"]
    trainer.accelerator.wait_for_everyone()
    return {**model.result(), "loss": loss}


def predictions(folder):
    """The first token of each predicted row and of its labels, and what the loss is a mean of."""
    packed = recipe({"targets": {}}, pack=64, batch_size=2)
    args = arguments(folder, ddp_backend="gloo", per_device_eval_batch_size=4, include_for_metrics=["loss"])
    trainer = Trainer(Echo(), args, recipe=packed, compute_metrics=lambda found: {"losses": len(found.losses)})
    found = {}
    for name, dataset in {"13": SAMPLES[:13], "1": SAMPLES[:1], "stream": Stream(SAMPLES[:13])}.items():
        output = trainer.predict(dataset)
        found[name] = [output.predictions[:, 0].tolist(), len(output.label_ids), output.metrics["test_losses"]]
    split = recipe({"targets": {}, "length": {"policy": "split", "max": 8, "overlap": 1}})
    found["split"] = Trainer(Echo(), args, recipe=split).predict(numbered([60, 3, 20])).predictions.tolist()
    found["evaluated stream"] = trainer.evaluate(Stream(numbered([3] * 13)))["eval_losses"]
    return found


def evaluation(folder, count):
    """Where the last round is short or half empty: the loss, the model's own on one batch, and the references."""
    model, samples, cfg = tasks.model_of("causal"), tasks.rows(count), {"fields": tasks.CAUSAL}
    settings = {"ddp_backend": "gloo", "per_device_eval_batch_size": 4, "predict_with_generate": True}
    trainer = Seq2SeqTrainer(model, arguments(folder, transformers.Seq2SeqTrainingArguments, **settings), recipe=cfg)
    output = trainer.predict(samples, max_new_tokens=2)
    references = [row[row != -100].tolist() for row in output.label_ids]
    return output.metrics["test_loss"], model(**trainer.data_collator(samples)).loss.item(), references


def preferences(folder):
    """Pairs under a token budget, so that the ranks' batches differ in size. TRL gathers a value for each pair."""
    rows = [{"prompt": "x" * (3 * count), "chosen": "yes", "rejected": "no"} for count in range(1, 12)]
    args, cfg = (
        {"ddp_backend": "gloo", "per_device_eval_batch_size": 2},
        pair_recipe(DPOTrainer, "text", max_tokens=120),
    )
    trainer = build(DPOTrainer, folder, byte_tokenizer(), rows, args, recipe=cfg)
    return {"sizes": [batch.size for batch in trainer.get_train_dataloader()], "losses": losses(trainer)}


def packs_sharded(model):
    """Whether the model, with its weights spread over the processes by FSDP, passes the trial and then trains."""
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    cfg, accelerator = recipe({"targets": {}}, pack=8, batch_size=1), accelerate.Accelerator(cpu=True)
    accelerator.prepare_model(model, evaluation_mode=True)
    try:
        for batch in prepare_loader(accelerator, build_loader(cfg, [{"ids": [1, 2, 3]}] * 8)):
            model(**batch).loss.backward()
    except RecipeError:
        return False
    return all(each.grad is not None for each in model.parameters())


def global_batches(folder):
    """For each framework: one step's gradient and loss, and 20 steps with a checkpoint after 10."""
    found = {}
    for framework, task in tasks.GRADIENT_CASES:
        cfg, rows = tasks.recipe_of(task, samples=12), tasks.rows(12)
        found[f"gradient {framework} {task}"] = tasks.train(framework, task, folder, cfg, rows, steps=1, rate=1.0)
    for framework, task in tasks.RESUME_CASES:
        cfg, rows = tasks.recipe_of(task, samples=4), tasks.rows(28)
        found[f"run {framework}"] = tasks.train(framework, task, folder / framework, cfg, rows, steps=20, save_at=10)
    return {name: (change.tolist(), logged) for name, (change, logged) in found.items()}


def with_lightning(folder, step=None, bare=False, source="list"):
    saving = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "step=end{epoch}", auto_insert_metric_name=False, save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        **({"devices": 2, "strategy": "ddp"} if "RANK" in os.environ else {}),
        max_epochs=2,
        callbacks=saving if step is None else [],
        enable_checkpointing=step is None,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = EchoModule()
    dataset, options = data_of(folder, source)
    data = (
        build_loader(RECIPE, dataset) if bare else DataModule(RECIPE, dataset, val=dataset, predict=SAMPLES, **options)
    )
    trainer.fit(module, data, ckpt_path=step and folder / f"step={step}.ckpt")
    return {**module.model.result(), "predicted": None if bare or step else trainer.predict(module, data)}


if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    root, results = Path(sys.argv[1]), {}
    for name, run, steps, options in (
        ("accelerate", with_accelerate, (*RESUME_AT, "summed"), {}),
        ("trainer", with_trainer, RESUME_AT, {}),
        ("trainer on a stream", with_trainer, RESUME_AT[:1], {"source": "stream"}),
        ("lightning", with_lightning, (*RESUME_AT, "end0"), {}),
        ("lightning on a bare loader", with_lightning, RESUME_AT[:1], {"bare": True}),
        ("lightning on a stream", with_lightning, RESUME_AT[:1], {"source": "stream"}),
        ("accelerate on shards", with_accelerate, RESUME_AT, {"source": "tar"}),
        ("trainer on shards", with_trainer, RESUME_AT, {"source": "parquet"}),
        ("lightning on shards", with_lightning, (*RESUME_AT, "end0"), {"source": "parquet"}),
    ):
        results[name] = {str(step): run(root / name, step, **options) for step in (None, *steps)}
    results["predictions"] = predictions(root / "predictions")
    results["evaluation"] = [evaluation(root / "evaluation", count) for count in (9, 13)]
    results["preferences"] = preferences(root / "preferences")
    if FSDP_RUNS_ON_CPU:
        results["packs sharded"] = [packs_sharded(model) for model in (tiny_llama(range(64)), leaking_model())]
    results |= global_batches(root / "global")
    (root / f"{os.environ['RANK']}.json").write_text(json.dumps({"steps": STEPS, **results}))
    torch.distributed.barrier()
