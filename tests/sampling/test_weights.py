"""Loss terms, `batch.weight` and `collator.micro_batches`."""

import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from accelerate.utils import recursively_apply
from lightning_utilities import apply_to_collection

from tests.sampling.helpers import flat, long_tailed, numbered, planner_of, recipe
from varlen import Batch, VarlenError, build_collator, build_loader, load_recipe
from varlen.collate.terms import LossTerms
from varlen.io.in_memory import all_rows
from varlen.recipe.shipped import shipped_names

RNG = np.random.default_rng(0)
IDS = [RNG.integers(5, 50, length).tolist() for length in RNG.integers(4, 30, 24)]
SAMPLES = [
    {
        "ids": ids,
        "prompt": "p" * (at % 5),
        "answer": "a" * len(ids),
        "other": "b" * (1 + at),
        "learn": [int(place >= at % 4) for place in range(len(ids))],
        "own": [-100] * (at % 3) + ids[at % 3 :],
        "tags": [-100 if token % 4 == 0 else token % 3 for token in ids],
        "label": None if at % 3 == 0 else 1,
    }
    for at, ids in enumerate(IDS)
]
TEXT, BYTES, CAUSAL = {"kind": "text"}, {"kind": "text", "tokenizer": "bytes"}, {"targets": {"objective": "causal"}}
PARTS = {**BYTES, "parts": [{"key": "prompt", "learn": False}, {"key": "answer"}]}
PAIRS = {**BYTES, **CAUSAL, "parts": [{"key": "prompt", "learn": False}, {"key": {"each": ["answer", "other"]}}]}
SPLIT, CROP = {"length": {"policy": "split", "max": 9, "overlap": 2}}, {"length": {"source": "noise", "max": 9}}
TAGS = {"kind": "sequence_label", "follows": "ids"}


def learned(key, first=0):
    return lambda batch: int((batch[key][:, first:] != -100).sum())


# The fields, the batching, and what a loss would count.
CASES = {
    "samples": ({"ids": TEXT}, {}, lambda batch: len(batch["ids"])),
    "pieces": ({"ids": {**TEXT, **SPLIT}}, {}, lambda batch: len(batch["ids"])),
    "causal": ({"ids": {**TEXT, **CAUSAL}}, {}, learned("labels", 1)),
    "left": ({"ids": {**TEXT, **CAUSAL, "pad": {"side": "left"}}}, {}, learned("labels", 1)),
    "shifted": ({"ids": {**TEXT, "targets": {"shift": True, "learn": "learn"}}}, {}, learned("labels")),
    "given": ({"ids": {**TEXT, **CROP, "targets": {"given": "own"}}}, {}, learned("labels", 1)),
    "prompts, packed": ({"ids": {**PARTS, **CAUSAL}}, {"pack": 40}, learned("labels", 1)),
    "split": ({"ids": {**PARTS, **CAUSAL, **SPLIT}}, {}, learned("labels", 1)),
    "split ids": ({"ids": {**TEXT, **CAUSAL, **SPLIT}}, {"pack": "flat"}, learned("labels", 1)),
    "split between special tokens": (
        {"ids": {**TEXT, **CAUSAL, **SPLIT, "bos": 1, "eos": 2}},
        {},
        learned("labels", 1),
    ),
    "split and shifted": (
        {"ids": {**TEXT, "targets": {"shift": True}, "length": {"policy": "split", "max": 9}, "eos": 2}},
        {},
        learned("labels"),
    ),
    "alternatives": ({"ids": PAIRS}, {}, learned("labels", 1)),
    "pairs": ({"ids": PAIRS}, {"loss_terms": "samples"}, lambda batch: len(batch["ids"]) // 2),
    "tags": ({"ids": {**TEXT, "bos": 1}, "tags": TAGS}, {}, learned("tags")),
    "cut tags": ({"ids": {**TEXT, **CROP, "bos": 1}, "tags": TAGS}, {}, learned("tags")),
    "split tags": ({"ids": {**TEXT, **SPLIT}, "tags": TAGS}, {}, learned("tags")),
    "labels that a model shifts": (
        {"ids": {**TEXT, "outputs": "huggingface"}, "labels": {**TAGS, "key": "own"}},
        {},
        learned("labels", 1),
    ),
    "translation": ({"ids": TEXT, "other": {**BYTES, "kind": "sequence_label"}}, {}, learned("other")),
    "labels padded with 0": (
        {"ids": TEXT, "learn": {"kind": "sequence_label", "pad": {"value": 0}}},
        {},
        lambda batch: int(batch["learn_mask"].sum()),
    ),
    "ctc": (
        {"ids": TEXT, "other": {**BYTES, "kind": "sequence_label", "key": "prompt", "ctc": {"input": "ids"}}},
        {},
        lambda batch: len(batch["ids"]),
    ),
    "steps": ({"ids": TEXT}, {"loss_terms": "ids"}, lambda batch: int(batch["ids_mask"].sum())),
    "a loss mask": (
        {"ids": {**PARTS, "outputs": {"learned": "mask"}}},
        {"loss_terms": "ids"},
        lambda batch: int(batch["mask"].sum()),
    ),
    "a loss mask without a BOS": (
        {"ids": {**TEXT, "bos": 1, "outputs": {"learned": "mask"}}},
        {"loss_terms": "ids"},
        lambda batch: int(batch["mask"].sum()),
    ),
    "a label": (
        {"ids": TEXT, "label": {"kind": "label", "optional": True}},
        {"loss_terms": "label"},
        lambda batch: int((batch["label"] != -100).sum()),
    ),
}
DRAWN = {
    "masked": {**TEXT, "vocab_size": 50, "targets": {"objective": "masked", "mask_id": 1, "rate": 0.3}},
    "windows": {
        **TEXT,
        "targets": {"given": "tags", "if_none": "keep"},
        "length": {"source": "noise", "policy": "window", "max": 9},
    },
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("given", [SAMPLES, all_rows(pa.Table.from_pylist(SAMPLES))], ids=["list", "arrow"])
def test_measured_and_counted_terms_are_those_of_the_loss(name, given):
    fields, batching, count = CASES[name]
    cfg = {"fields": fields, "batching": {"max_tokens": 120, **batching}}
    collator = build_collator(cfg)
    whole, (_, items) = collator(SAMPLES), planner_of(cfg, given)
    assert LossTerms(collator.recipe).count(whole) == items.terms_in(np.flatnonzero(items.reasons == 0)) == count(whole)
    for batch in flat(collator.micro_batches(SAMPLES, rank, 3) for rank in range(3)):
        assert batch.weight == (pytest.approx(3 * count(batch) / count(whole), abs=1e-12) if batch.size else 0)


def test_a_counted_label_may_be_absent_from_all_the_samples_that_are_measured_together():
    fields, batching, _ = CASES["a label"]
    samples = [{"ids": [1], "label": None}] * 1000 + [{"ids": [1], "label": 1}] * 3
    [batch] = build_loader({"fields": fields, "batching": {"batch_size": 1003, **batching}}, samples)
    assert (batch.weight, int((batch["label"] == 1).sum())) == (1, 3)


@pytest.mark.parametrize("name", DRAWN)
def test_weights_are_exact_where_chance_decides_the_terms(name):
    collator = build_collator({"fields": {"ids": DRAWN[name]}, "batching": {"max_tokens": 60}})
    batches = flat(collator.micro_batches(SAMPLES, rank, 2) for rank in range(2))
    counts = np.array(list(map(learned("labels"), batches)))
    assert [batch.weight for batch in batches] == pytest.approx(2 * counts / counts.sum(), abs=1e-12)
    assert collator.stats().samples == len(SAMPLES)
    again = collator.micro_batches(SAMPLES, 0, 2, epoch=1)
    assert not torch.equal(again[0]["ids"], batches[0]["ids"])


def test_the_measured_terms_of_masking_are_their_mean():
    cfg = {"fields": {"ids": DRAWN["masked"]}, "batching": {"max_tokens": 60}}
    drawn = learned("labels")(build_collator(cfg)(SAMPLES * 50)) / 50
    assert planner_of(cfg, SAMPLES)[1].terms.sum() == pytest.approx(drawn, rel=0.05)


def test_micro_batches_hold_each_kept_sample_once_and_count_the_rejected():
    lengths = long_tailed(40)
    collator = build_collator(recipe({"length": {"source": "outlier", "max": 200}}, pack="flat", max_tokens=400))
    ranks = [collator.micro_batches(numbered(lengths), rank, 2) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(flat(batch.indices for batch in flat(ranks))) == np.flatnonzero(lengths <= 200).tolist()
    assert all([int(row[0]) // 1000 for row in batch.unpad("ids")] == batch.indices for batch in flat(ranks))
    assert (collator.stats().samples, collator.stats().rejected) == (40, (lengths > 200).sum())


def test_a_rank_without_a_sample_gets_a_filler_that_a_model_can_run():
    collator = build_collator(recipe(max_tokens=9))
    [filler] = collator.micro_batches(numbered([5, 2]), rank=2, world_size=3)
    assert (filler.size, filler.indices, filler.weight, filler.unpad("ids")) == (0, [], 0, [])
    assert filler["ids"].shape == (1, 2)
    with pytest.raises(VarlenError, match="rank=3 and world_size=3"):
        collator.micro_batches(numbered([5]), 3, 3)


def test_the_weight_survives_copies_and_the_rebuilding_that_frameworks_do():
    batch = build_collator({"fields": {"x": {"kind": "array"}}})([{"x": [1.0, 2.0]}, {"x": [3.0]}])
    assert batch.weight == 1
    batch.weight = 0.25

    def cast(tensor):
        return tensor.bfloat16() if tensor.is_floating_point() else tensor

    for rebuild in (
        lambda batch: pickle.loads(pickle.dumps(batch)),
        copy.deepcopy,
        lambda batch: batch.to("meta", torch.float16),
        lambda batch: apply_to_collection(batch, torch.Tensor, cast),
        lambda batch: recursively_apply(cast, batch),
    ):
        assert (rebuild(batch).weight, rebuild(batch).size) == (0.25, 2)
    with pytest.raises(VarlenError, match="weight"):
        _ = Batch({key: value.clone() for key, value in batch.items()}).weight


def test_flat_alternatives_each_cost_by_their_own_length():
    def fits(lengths, max_tokens):
        cfg = recipe({"key": {"each": "ids"}}, pack="flat", quadratic=6, max_tokens=max_tokens)
        try:
            return planner_of(cfg, [{"ids": [[1] * length for length in lengths]}])[0].count == 1
        except VarlenError:
            return False

    assert [fits([5, 5], 24), fits([12, 3, 3], 45), fits([12, 3, 3], 44)] == [True, True, False]


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_recipe_is_sound_under_a_plain_mean(name):
    """One that counts samples has a constant number in a batch. One that counts tokens does not count rows."""
    loaded = load_recipe(name)
    batching, fields = loaded.batching, [loaded.fields[name] for name in loaded.batching.by]
    if LossTerms(loaded).field is None:
        assert batching.batch_size and not (batching.max_tokens or batching.pack)
        assert batching.batch_unit == "samples" or not any(
            field.alternatives and field.alternatives.counted for field in fields
        )
    else:  # but these are of one width, and so not grouped by length
        assert batching.max_tokens or batching.pack or name in ("corpus_windows", "instruct_chinese", "whisper")


def test_under_retrieval_no_query_meets_its_own_passage_as_a_negative():
    passages = [f"passage {at} " + "x" * length for at, length in enumerate(long_tailed(200, most=200))]
    rows = [
        {"query": f"query {at}", "positive": passages[at // 5], "negatives": [passages[(7 * at) % 199]] * (at % 2)}
        for at in range(992)
    ]
    rows = [row for row in rows if row["positive"] not in row["negatives"]][:960]
    for batch in build_loader(load_recipe("retrieval", ["fields.query.tokenizer=bytes"]), rows):
        held = [text for at in batch.indices for text in (rows[at]["positive"], *rows[at]["negatives"])]
        assert (batch.size, len(set(held))) == (32, len(held))


def test_ranks_get_equally_many_micro_batches_though_there_are_fewer_samples():
    batching = {"global_batch": {"samples": 9, "micro_batches": 3}}
    collator = build_collator({"fields": {"x": {"kind": "text"}}, "batching": batching})
    sizes = [[batch.size for batch in collator.micro_batches([[1, 2], [3]], rank, 3)] for rank in range(3)]
    assert sizes == [[1, 0, 0], [1, 0, 0], [0, 0, 0]]


def test_ranks_agree_on_the_labels_that_a_crop_by_energy_keeps():
    sound = {"kind": "audio", "length": {"source": "noise", "max": 2, "anchor": "energy"}}
    fields = {"x": sound, "y": {"kind": "sequence_label", "follows": "x"}}
    collator = build_collator({"fields": fields, "batching": {"batch_size": 1}})
    sample = {"x": np.array([[3.0], [3], [0], [0], [0], [0]]), "y": [1, 1, -100, -100, -100, -100]}
    assert [batch.weight for rank in range(2) for batch in collator.micro_batches([sample] * 2, rank, 2)] == [1, 1]
