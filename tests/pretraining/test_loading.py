"""`packing: concat` through the loader: every token comes once, on any ranks, and after any resume."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import varlen
from tests.tables.token_files import llmc
from varlen.testing import check_batch

WIDTH, END = 16, 1
LENGTHS = [*np.random.default_rng(0).integers(1, 40, 60).tolist(), 400]
# Each token but the separator is another number.
DOCUMENTS = [[*range(stop - length + 2, stop + 1), END] for length, stop in zip(LENGTHS, itertools.accumulate(LENGTHS))]
TOKENS = Counter(itertools.chain(*DOCUMENTS))
LAYOUTS = [(True, False), (True, True), (False, False), (False, True)]
STEPS = {"global_batch": {"tokens": 12 * WIDTH}}


class Stream(IterableDataset):
    def __init__(self, documents=DOCUMENTS):
        self.documents = documents

    def __iter__(self):
        return ({"input_ids": ids} for ids in self.documents)


def recipe(isolate=True, shift=False, field=None, **batching):
    ids = {"kind": "text", "targets": {"shift": shift}, "outputs": {"positions": "positions"}, **(field or {})}
    packing = {"pack": WIDTH, "packing": "concat", "isolate": isolate, "batch_size": 3}
    return {"fields": {"input_ids": ids}, "batching": packing | batching}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for at in range(0, len(DOCUMENTS), 25):
        llmc(folder / f"{at:02}.bin", list(itertools.chain(*DOCUMENTS[at : at + 25])))
    return varlen.DataFile(folder, separator=END)


@pytest.fixture(params=["files", "list", "stream"])
def build(request, files):
    data = {"files": files, "list": [{"input_ids": ids} for ids in DOCUMENTS], "stream": Stream()}[request.param]
    options = {"buffer_size": 16} if request.param == "stream" else {}
    return lambda cfg, **more: varlen.build_loader(cfg, data, **options, **more)


def rows(batches, key="input_ids"):
    real = [batch for batch in batches if batch.size]
    return [
        tuple(row[mask].tolist())
        for batch in real
        for row, mask in zip(batch[key], batch["input_ids_mask"])
        if mask.any()
    ]


def tokens(batches, key="input_ids"):
    return Counter(itertools.chain(*rows(batches, key)))


def ranks(build, cfg, world_size, state=None, **options):
    loaders = [build(cfg, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


@pytest.mark.parametrize(("isolate", "shift"), LAYOUTS)
def test_every_token_comes_once_and_only_the_last_row_has_padding(build, isolate, shift):
    loader = build(recipe(isolate, shift))
    first, second = list(loader), list(loader)
    assert rows(first) != rows(second)
    for epoch in first, second:
        assert {len(row) for row in rows(epoch)[:-1]} == {WIDTH}
        if not shift:
            assert tokens(epoch) == TOKENS
        elif isolate:
            pairs = zip(itertools.chain(*rows(epoch)), itertools.chain(*rows(epoch, "labels")))
            assert Counter(pairs) == Counter(pair for ids in DOCUMENTS for pair in itertools.pairwise(ids))
        else:
            assert (TOKENS - tokens(epoch, "labels")).total() == 1 == (TOKENS - tokens(epoch)).total()
            assert all(ids[1:] == labels[:-1] for ids, labels in zip(rows(epoch), rows(epoch, "labels")))
    assert loader.stats().samples == 2 * sum(length > (isolate and shift) for length in LENGTHS)
    assert loader.is_stream or len(loader) == len(first)


@pytest.mark.parametrize(("isolate", "shift"), LAYOUTS)
def test_token_files_give_the_batches_that_the_same_documents_in_a_list_give(files, isolate, shift):
    cfg = recipe(isolate, shift)
    loaders = varlen.build_loader(cfg, files), varlen.build_loader(cfg, DOCUMENTS)
    for own, other in zip(*loaders, strict=True):
        assert (own.indices, own.weight) == (other.indices, other.weight)
        assert list(own) == list(other)
        assert all(torch.equal(own[key], other[key]) and own[key].is_contiguous() for key in other)
        assert all(map(torch.equal, own.unpad("labels"), other.unpad("labels")))
        for value in own.values():
            value.zero_()  # a batch shares no memory with the next
    assert loaders[0].stats() == loaders[1].stats()


def test_positions_begin_again_with_each_document_unless_the_row_is_one_sequence(files):
    batches = list(varlen.build_loader(recipe(), files))
    for ids, positions, labels in zip(rows(batches), rows(batches, "positions"), rows(batches, "labels")):
        begins = [True, *(token == END for token in ids[:-1])]
        assert [position == 0 for position in positions] == [label == -100 for label in labels] == begins
    assert set(rows(varlen.build_loader(recipe(False), files), "positions")[:-1]) == {tuple(range(WIDTH))}


def test_a_huge_document_is_spread_over_the_epoch(tmp_path):
    data = varlen.DataFile(llmc(tmp_path / "one.bin", range(1000 * WIDTH)))
    starts = [row[0] // WIDTH for row in rows(varlen.build_loader(recipe(False, batch_size=100), data))]
    assert sorted(starts) == list(range(1000))
    assert abs(np.corrcoef(starts, range(1000))[0, 1]) < 0.1


def test_a_document_may_have_more_tokens_than_int32_counts(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2**33)  # a sparse file
    loader = varlen.build_loader(recipe(False, batch_size=8), varlen.DataFile(tmp_path / "train.bin", dtype="uint16"))
    assert (len(loader), next(iter(loader))["input_ids"].shape) == (2**32 // WIDTH // 8, (8, WIDTH))
    assert len(json.dumps(loader.state_dict())) < 1000
    with pytest.raises(varlen.VarlenError, match="separator="):
        varlen.measure(recipe(), loader.dataset)


@pytest.mark.parametrize(("world_size", "train"), [(3, True), (7, True), (7, False)])
def test_ranks_get_equally_many_batches_and_repeat_nothing(build, world_size, train):
    parts = [list(loader) for loader in ranks(build, recipe(), world_size, train=train)]
    assert len(set(map(len, parts))) == 1
    assert tokens(itertools.chain(*parts)) == TOKENS


def steps_of(loaders):
    """For each optimizer step: its rows, and each loss term's weight after averaging over the ranks."""
    for parts in zip(*(loader.global_batches() for loader in loaders), strict=True):
        assert len(set(map(len, parts))) == 1
        batches = [batch for part in parts for batch in part if batch.size]
        terms = [int((batch["labels"] != -100).sum()) for batch in batches]
        for batch, count in zip(batches, terms):
            assert batch.weight / len(loaders) == pytest.approx(count / sum(terms))
        yield sorted(rows(batches))


@pytest.mark.parametrize(("isolate", "shift"), LAYOUTS)
def test_optimizer_steps_are_the_same_on_any_hardware_and_after_a_resume(build, isolate, shift):
    steps = list(steps_of(ranks(build, recipe(isolate, shift, **STEPS), 1)))
    assert {len(step) for step in steps[:-1]} == {12}
    assert list(steps_of(ranks(build, recipe(isolate, shift, **STEPS, batch_size=1), 5))) == steps
    loader = build(recipe(isolate, shift, **STEPS))
    list(itertools.islice(loader.global_batches(), 3))
    resumed = ranks(build, recipe(isolate, shift, **STEPS, batch_size=2), 2, loader.state_dict())
    assert list(steps_of(resumed)) == steps[3:]


@pytest.mark.parametrize("batching", [{}, STEPS])
@pytest.mark.parametrize("taken", [1, 4, 9])
def test_a_resume_between_any_two_batches(build, batching, taken):
    loaders = ranks(build, recipe(**batching), 2)
    passes = list(map(iter, loaders))
    done = [batch for each in passes for batch in itertools.islice(each, taken)]
    state = loaders[0].state_dict()
    assert state == loaders[1].state_dict()
    for same, unbroken in zip(ranks(build, recipe(**batching), 2, state), passes):
        assert [(rows([each]), each.weight) for each in same] == [(rows([each]), each.weight) for each in unbroken]
    others = ranks(build, recipe(**batching, batch_size=2), 3, state)
    assert tokens([*done, *itertools.chain(*others)]) == TOKENS


def test_a_state_is_refused_for_other_rows(files):
    state = varlen.build_loader(recipe(), files).state_dict()
    for cfg in recipe(pack=8), recipe(False):
        with pytest.raises(varlen.VarlenError, match="different recipe"):
            varlen.build_loader(cfg, files).load_state_dict(state)
    with pytest.raises(varlen.VarlenError, match="different data"):
        varlen.build_loader(recipe(), varlen.DataFile(files.paths[::-1], separator=END)).load_state_dict(state)


def test_drop_last_and_static_shapes_give_one_shape(build):
    assert {batch["input_ids"].shape for batch in build(recipe(drop_last=True))} == {(3, WIDTH)}
    for isolate in True, False:
        cfg = recipe(isolate, field={"outputs": "huggingface"}, batch_size=7, static_shapes=True)
        shapes = {tuple(getattr(value, "shape", value) for value in batch.values()) for batch in build(cfg)}
        assert len(shapes) == 1


def test_workers_give_the_same_batches(build):
    assert rows(build(recipe(), num_workers=2)) == rows(build(recipe()))


def test_what_a_spawned_worker_is_sent_holds_no_tokens(files):
    loader = varlen.build_loader(recipe(), files)
    assert rows(pickle.loads(pickle.dumps(loader))) == rows(loader)


def test_a_sharded_stream():
    assert tokens(varlen.build_loader(recipe(**STEPS), Stream(), sharded=True, buffer_size=16)) == TOKENS


@pytest.mark.parametrize("form", ["files", "lists", "streams"])
def test_corpora_are_mixed_by_tokens(files, tmp_path, form):
    small = [[5000 + at] * 10 for at in range(10)]
    corpora = {
        "files": {"web": files, "code": varlen.DataFile(llmc(tmp_path / "code.bin", list(itertools.chain(*small))))},
        "lists": {"web": DOCUMENTS, "code": small},
        "streams": {"web": Stream(), "code": Stream(small)},
    }[form]
    loader = varlen.build_loader(recipe(False, mix={"shares": {"web": 3, "code": 1}}), corpora)
    epochs = [tokens(loader) for _ in range(4)]
    for epoch in epochs:
        code = [count for token, count in epoch.items() if token >= 5000]
        assert sum(code) / epoch.total() == pytest.approx(0.25, abs=0.04)
    seen = sum(epochs, Counter())
    web = [seen[token] for token in TOKENS if token != END]
    assert max(web) - min(web) <= 1 <= min(web)


def test_texts_with_rejections_special_tokens_and_masked_targets():
    texts = ["x" * (at % 30) for at in range(100)]
    field = {"tokenizer": "bytes", "eos": 2, "length": {"min": 5}}
    loader = varlen.build_loader(recipe(field=field) | {"warn_drop_rate": None}, texts)
    kept = [text for text in texts if len(text) >= 5]
    assert tokens(loader) == {ord("x"): sum(map(len, kept)), 2: len(kept)}
    assert (loader.stats().samples, loader.stats().rejected) == (100, 100 - len(kept))
    masked = {"tokenizer": "bytes", "targets": {"objective": "masked", "mask_id": 3}}
    labels = tokens(varlen.build_loader(recipe(False, field=masked), texts), "labels")
    assert labels[ord("x")] / labels.total() == pytest.approx(0.15, abs=0.04)


def test_what_concat_cannot_do_says_why(files):
    with pytest.raises(varlen.RecipeError, match="Set it to 64 or more"):
        varlen.build_loader(recipe(global_batch={"tokens": 32}), files, rank=0, world_size=4)
    with pytest.raises(varlen.RecipeError, match=r"micro_batches.*Set it to 4 or more"):
        varlen.build_loader(recipe(global_batch={"samples": 12, "micro_batches": 2}), files)
    with pytest.raises(varlen.RecipeError, match="drop_last would drop all"):
        varlen.build_loader(recipe(batch_size=1000, drop_last=True), files)
    with pytest.raises(varlen.RecipeError, match="Use build_loader"):
        varlen.build_sampler(recipe(), LENGTHS)


def test_a_shard_that_is_cut_during_an_epoch_is_an_error_that_names_it(tmp_path):
    batches = iter(varlen.build_loader(recipe(), varlen.DataFile(path := llmc(tmp_path / "a.bin", range(50_000)))))
    next(batches)
    path.write_bytes(b"")
    with pytest.raises(varlen.VarlenError, match=r"a\.bin: the file has changed"):
        next(batches)


@pytest.mark.parametrize("isolate", [True, False])
def test_the_trainer_trains_and_evaluates_on_rows(files, tmp_path, isolate):
    import transformers

    from varlen.integrations.transformers import Trainer

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": WIDTH, "vocab_size": max(TOKENS) + 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=END, eos_token_id=END))
    settings = {"max_steps": 3, "learning_rate": 1e-2, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    cfg = recipe(isolate, field={"outputs": "huggingface"}, **STEPS, batch_size=6)
    trainer = Trainer(
        model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=files, eval_dataset=files, recipe=cfg
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    assert len(trainer.predict(files).label_ids) == len(files)


@pytest.mark.parametrize(("isolate", "shift"), LAYOUTS)
def test_check_batch_takes_a_loaders_batch(build, isolate, shift):
    cfg, data = recipe(isolate, shift, batch_size=12), [{"input_ids": ids} for ids in DOCUMENTS]
    for batch in build(cfg):
        samples = [data[index] for index in batch.indices] if isolate else data
        check_batch(cfg, samples, pickle.loads(pickle.dumps(batch)))
    batch["input_ids"][0, 0] += 1
    with pytest.raises(AssertionError, match=r"key 'input_ids': found \d+ at \[0, 0\]"):
        check_batch(cfg, samples, batch)
    if not isolate:
        with pytest.raises(varlen.VarlenError, match="whole data set"):
            check_batch(cfg, data[:1], batch)


@pytest.mark.parametrize(("isolate", "shift"), LAYOUTS)
def test_weights_average_one_where_labels_are_the_loss_terms(isolate, shift):
    cfg = recipe(isolate, shift, loss_terms="tags")
    cfg["fields"]["tags"] = {"kind": "sequence_label", "follows": "input_ids"}
    data = [{"input_ids": ids, "tags": [1 if each % 3 == END else -100 for each in ids]} for ids in DOCUMENTS]
    assert np.mean([batch.weight for batch in varlen.build_loader(cfg, data)]) == pytest.approx(1, abs=0.005)


def test_a_merger_joins_the_parts_of_documents_or_says_why_not(files):
    merger = varlen.Merger("input_ids")
    for batch in varlen.build_loader(recipe(), [{"input_ids": ids} for ids in DOCUMENTS]):
        merger.add(batch, batch["input_ids"])
    assert [ids.tolist() for ids in merger.result().values()] == DOCUMENTS
    with pytest.raises(varlen.VarlenError, match="further parts"):
        merger.pop_complete()
    for cfg in recipe(), recipe(isolate=False):
        batch = next(iter(varlen.build_loader(cfg, files)))
        with pytest.raises(varlen.VarlenError, match="do not know their documents"):
            varlen.Merger("input_ids").add(batch, batch["input_ids"])
