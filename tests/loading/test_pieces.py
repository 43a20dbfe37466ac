"""Split samples and alternatives in the loader: planned, packed, cached and resumed as samples are."""

import json
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pytest

import varlen
from tests.loading.test_tokens import Tallying
from tests.sampling.helpers import Counting, contents, in_step_order, numbered, recipe, through_json
from varlen.kinds.reader import FieldReader
from varlen.loading import store
from varlen.loading.cache import records

SPLIT = {"length": {"policy": "split", "max": 16}}
SAMPLES = numbered(np.random.default_rng(0).integers(1, 120, 50).tolist())
BATCHINGS = [{"batch_size": 4}, {"max_tokens": 64}, {"pack": 32, "batch_size": 2}, {"pack": "flat", "max_tokens": 50}]


def pieces(batches, field="ids"):
    return [(index, ids.tolist()) for batch in batches for index, ids in zip(batch.indices, batch.unpad(field))]


def by_hand(samples, size=16):
    rows = [(index, sample["ids"]) for index, sample in enumerate(samples) if sample]
    return [(index, ids[start : start + size]) for index, ids in rows for start in range(0, len(ids), size)]


@pytest.mark.parametrize("batching", BATCHINGS, ids=str)
@pytest.mark.parametrize("train", [True, False])
def test_each_piece_comes_once_over_all_ranks_within_the_budget(batching, train):
    cfg, samples = recipe(SPLIT, **batching), [*SAMPLES, None]
    loaders = [varlen.build_loader(cfg, samples, rank=rank, world_size=3, train=train) for rank in range(3)]
    batches = in_step_order(map(list, loaders))
    assert (sorted(pieces(batches)) if train else pieces(batches)) == by_hand(samples)
    assert max(batch["ids"].numel() for batch in batches) <= 64
    assert sum(loader.stats().samples for loader in loaders) == 51
    assert len(batches) == 3 * len(loaders[0])


@pytest.mark.parametrize("batching", BATCHINGS[1:], ids=str)
def test_the_steps_that_every_piece_repeats_count_towards_the_budget(batching):
    field = {"length": {"policy": "split", "max": 16, "keep_first": 2, "overlap": 3}, "bos": 7, "eos": 8}
    batches = list(varlen.build_loader(recipe(field, **batching), SAMPLES, train=False))
    together = varlen.build_collator(recipe(field))(SAMPLES)
    assert [ids for _, ids in pieces(batches)] == [ids.tolist() for ids in together.unpad("ids")]
    assert max(batch["ids"].numel() for batch in batches) <= batching.get("max_tokens", 64)


@pytest.mark.parametrize("batching", BATCHINGS[1:3], ids=str)
def test_resume_at_every_batch(batching):
    cfg = recipe(SPLIT, **batching)
    loader, again = (varlen.build_loader(cfg, SAMPLES[:15]) for _ in range(2))
    batches, states = zip(*((batch, through_json(loader.state_dict())) for batch in loader))
    for done, state in enumerate(states[:-1], 1):
        again.load_state_dict(state)
        rest = list(again)
        assert contents(rest) == contents(batches[done:])
        assert [batch.kept for batch in rest] == [batch.kept for batch in batches[done:]]


def test_followers_split_and_other_fields_repeat_in_workers():
    samples = [
        {
            **sample,
            "tags": [-each for each in sample["ids"]],
            "y": index,
            "options": ["a" * (1 + index % 4)] * (1 + index % 3),
        }
        for index, sample in enumerate(SAMPLES)
    ]
    cfg = recipe(SPLIT, max_tokens=80)
    cfg["fields"] |= {"tags": {"kind": "sequence_label", "follows": "ids"}, "y": {"kind": "label"}}
    cfg["fields"]["options"] = {"kind": "text", "tokenizer": "bytes", "key": {"each": "options"}}
    batches = list(varlen.build_loader(cfg, samples, num_workers=2))
    assert sorted(pieces(batches)) == by_hand(SAMPLES)
    assert [(index, [-each for each in tags]) for index, tags in pieces(batches, "tags")] == pieces(batches)
    for batch in batches:
        assert batch["y"].tolist() == batch.indices
        assert batch["options_counts"].tolist() == [1 + index % 3 for index in batch.indices]
        assert batch["ids"].numel() + batch["options"].numel() <= 80


@pytest.mark.parametrize("form", ["ids", "text"])
@pytest.mark.parametrize("holder", ["list", "Dataset", "JSON Lines"])
def test_a_long_document_is_read_hashed_and_tokenized_once_an_epoch(tmp_path, monkeypatch, form, holder):
    texts = ["text" * 5000, "text one", "text " * 3000]
    rows = [{"ids": text if form == "text" else list(text.encode())} for text in texts]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = {"list": list, "Dataset": datasets.Dataset.from_list}.get(
        holder, lambda _: varlen.DataFile(tmp_path / "d.jsonl")
    )(rows)
    loader = varlen.build_loader(recipe(SPLIT, batch_size=32), dataset, tokenizer=(tokenizer := Tallying()))
    work = Counter()
    read, digest = FieldReader.read, records.digest
    monkeypatch.setattr(
        FieldReader, "read", lambda self, samples, *rest: work.update(read=len(samples)) or read(self, samples, *rest)
    )
    monkeypatch.setattr(records, "digest", lambda *arguments: work.update(hashed=1) or digest(*arguments))
    monkeypatch.setattr(store, "MOST_BYTES", 4096)  # less than either document
    for epoch in (1, 2):
        assert sorted(pieces(loader)) == sorted(by_hand([{"ids": list(text.encode())} for text in texts]))
        assert 3 <= work["read"] <= 3 * epoch >= work["hashed"]
    assert tokenizer.seen == Counter(texts if form == "text" else [])


def test_without_room_in_memory_a_sample_with_many_pieces_is_still_read_once(monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 12_000)
    monkeypatch.setattr(store, "_SEGMENT", 20_000)
    dataset = Counting([{"ids": np.arange(length)} for length in [*[1000] * 8, *[40] * 30]])
    loader = varlen.build_loader(recipe(SPLIT, batch_size=2), dataset, transforms={"ids": np.flip})
    dataset.read.clear()
    assert sorted(pieces(loader)) == sorted(by_hand([{"ids": each["ids"][::-1].tolist()} for each in dataset.samples]))
    assert [dataset.read.count(index) for index in range(8)] == [1] * 8 and len(dataset.read) > 38


def test_a_sample_that_changes_its_length_is_an_error_or_counted_once():
    for on_error in ("raise", "reject"):
        samples = numbered([100, 100])
        loader = varlen.build_loader(
            recipe(SPLIT, batch_size=14) | {"on_error": on_error, "warn_drop_rate": None}, samples
        )
        samples[1] = {"ids": [1] * 20}
        if on_error == "raise":
            with pytest.raises(varlen.SampleError, match=r"sample 1 of the data set: has 20 steps.*measured at 100"):
                list(loader)
        else:
            assert sorted(pieces(loader)) == by_hand(samples[:1])
            assert (loader.stats().samples, loader.stats().rejected) == (2, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("field", [SPLIT, {"key": {"each": "options"}}])
def test_a_cache_keeps_pieces_and_rows(tmp_path, field):
    samples = [
        {**sample, "options": [sample["ids"][:9], [1], [2]][: 1 + index % 3]} for index, sample in enumerate(SAMPLES)
    ]
    cfg = recipe(field, max_tokens=64)
    first = varlen.build_loader(cfg, Counting(samples), cache=tmp_path)
    again = varlen.build_loader(cfg, dataset := Counting(samples), cache=tmp_path)
    assert len(dataset.read) == 55
    assert contents(again) == contents(first)


def test_lengths_add_up_over_pieces_and_alternatives():
    overlapping = recipe({"eos": 0, "length": {"policy": "split", "max": 4, "overlap": 1}})
    assert varlen.measure(overlapping, [[1] * 7, [1]])["ids"].tolist() == [12, 2]
    assert varlen.measure(recipe({"key": {"each": ["a", "b"]}}), [{"a": [1], "b": [1, 2]}])["ids"].tolist() == [3]


def test_a_sampler_refuses_pieces_and_counts_every_row_of_alternatives():
    cfg = recipe(SPLIT, batch_size=4)
    with pytest.raises(varlen.RecipeError, match=r"fields\.ids\.length\.policy.*build_loader"):
        varlen.build_sampler(cfg, varlen.measure(cfg, SAMPLES))
    with pytest.raises(varlen.RecipeError, match="only indices"):
        list(islice(varlen.build_loader(cfg, SAMPLES).batch_sampler, 1))
    with pytest.raises(varlen.VarlenError, match="one length for each sample"):
        varlen.build_loader(cfg, SAMPLES, lengths=[5] * 50)
    cfg = recipe({"key": {"each": "options"}}, max_tokens=400)
    samples = [{"options": [sample["ids"], [1], [2]][: 1 + index % 3]} for index, sample in enumerate(SAMPLES)]
    collate, sampler = varlen.build_collator(cfg), varlen.build_sampler(cfg, varlen.measure(cfg, samples))
    sizes = [collate([samples[index] for index in indices])["ids"].numel() for indices in sampler]
    assert 300 < max(sizes) <= 400


def test_the_later_pieces_of_a_refilled_waveform_are_its_own():
    class Refilling:
        wave = np.zeros(48, np.float32)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.wave[:] = index / 8
            return {"x": self.wave}

    fields = {"x": {"kind": "audio", "sample_rate": 16000, **SPLIT}}
    for batch in varlen.build_loader({"fields": fields, "batching": {"batch_size": 1}}, Refilling()):
        assert (batch["x"] == batch.indices[0] / 8).all()
