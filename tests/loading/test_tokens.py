"""A text is tokenized once, and what is served is what tokenizing it again would give."""

import errno
import gc
import json
import os
import pickle
import subprocess
import sys
import tempfile
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import tokenizers

import varlen
from tests.loading.helpers import FRESH, run_ranks
from tests.released.samples import datasets
from tests.sampling.helpers import Counting, contents, recipe
from varlen.io.ragged import Ragged
from varlen.loading.cache import token_files

TEXTS = [f"text {index} " + "é" * (index % 40) for index in range(300)]
CFG = recipe({"eos": 0}, batch_size=16)


class Tallying:
    """A tokenizer that counts the texts of the data set that it is given, in a file if processes share the count."""

    def __init__(self, log=None, shift=0):
        self.seen, self.log, self.shift = Counter(), log, shift

    def encode(self, text):
        if not text.startswith("text"):
            return [1]
        self.seen[text] += 1
        if self.log:
            with open(self.log, "a") as file:
                file.write(".")
        return [byte + self.shift for byte in text.encode()]


def rows(loader):
    return {index: ids.tolist() for batch in loader for index, ids in zip(batch.indices, batch.unpad("ids"))}


def expected(texts, shift=0):
    return {index: [*(byte + shift for byte in text.encode()), 0] for index, text in enumerate(texts)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["no cache", "file", "folder", "lengths"])
def test_three_epochs_tokenize_each_text_once(tmp_path, way):
    tokenizer = Tallying()
    options = {"file": {"cache": tmp_path / "c.npz"}, "folder": {"cache": tmp_path}}.get(way, {})
    if way == "lengths":
        options = {"lengths": varlen.measure(CFG, TEXTS, tokenizer=tokenizer)}
    loader = varlen.build_loader(CFG, TEXTS, tokenizer=tokenizer, **options)
    assert [rows(loader) for _ in range(3)] == [expected(TEXTS)] * 3
    assert tokenizer.seen == Counter(TEXTS)


@pytest.mark.filterwarnings("error")
def test_a_second_run_tokenizes_only_its_probes_from_files_that_numpy_reads(tmp_path):
    varlen.measure(CFG, TEXTS, tokenizer=Tallying(), cache=tmp_path)
    loader = varlen.build_loader(CFG, TEXTS, tokenizer=(tokenizer := Tallying()), cache=tmp_path)
    assert rows(loader) == expected(TEXTS)
    assert tokenizer.seen.total() == 2 + 300 // 16
    with next(tmp_path.glob("tokens-*.npy")).open("rb") as file:
        _, entries, header = (np.load(file, allow_pickle=False) for _ in range(3))
    assert (len(entries), json.loads(header.tobytes())["version"]) == (300, 1)


@pytest.mark.parametrize("context", ["fork", FRESH], ids=["forked", "fresh"])
def test_workers_write_and_read_the_temporary_file(tmp_path, context):
    tokenizer = Tallying(tmp_path / "log")
    loader = varlen.build_loader(CFG, TEXTS, tokenizer=tokenizer, num_workers=1, multiprocessing_context=context)
    assert rows(loader) == expected(TEXTS)
    assert len((tmp_path / "log").read_text()) == 300


@pytest.mark.parametrize("name", ["chat", "instruct", "instruct_chinese", "masked_tokens", "tagging", "translation"])
def test_served_marks_give_the_batches_of_the_plain_collator(name, monkeypatch):
    samples = datasets()[name]
    loader, collate = varlen.build_loader(name, samples, train=False), varlen.build_collator(name, train=False)
    wanted = [
        collate._pipeline.collate([samples[at] for at in batch.indices], indices=batch.indices) for batch in loader
    ]
    for tokenizer in loader._pipeline.tokenizers.values():
        monkeypatch.setattr(type(tokenizer), "encode", lambda *_: pytest.fail("a text was tokenized again"))
    for batch, other in zip(loader, wanted, strict=True):
        assert batch.keys() == other.keys()
        assert all(np.array_equal(batch[key], other[key]) for key in batch)


def test_a_changed_value_is_never_served(tmp_path):
    texts = list(TEXTS)
    loader = varlen.build_loader(CFG, Counting(texts), tokenizer=Tallying(), cache=tmp_path)
    texts[1], texts[2], texts[3] = "text 1 è", "text", TEXTS[1]
    assert rows(loader) == expected(texts)
    assert rows(varlen.build_loader(CFG, Counting(texts), tokenizer=Tallying(), cache=tmp_path)) == expected(texts)


def test_a_tokenizer_that_changes_in_secret_is_noticed(tmp_path):
    varlen.measure(CFG, TEXTS, tokenizer=Tallying(), cache=tmp_path)
    with pytest.warns(UserWarning, match="other tokens"):
        assert rows(varlen.build_loader(CFG, TEXTS, tokenizer=Tallying(shift=1), cache=tmp_path)) == expected(TEXTS, 1)


def test_ids_texts_and_long_texts_share_a_batch():
    samples = ["text", [5, 6], "text" * 5000, np.arange(3), "text b"]
    loader = varlen.build_loader(CFG, samples, tokenizer=(tokenizer := Tallying()), train=False)
    assert [ids.tolist() for ids in varlen.build_collator(CFG, tokenizer=Tallying())(samples).unpad("ids")] == list(
        rows(loader).values()
    )
    assert set(tokenizer.seen.values()) == {1}


def test_what_draws_is_read_anew_in_each_epoch():
    cfg, rng = (
        recipe({"length": {"source": "outlier", "policy": "crop", "max": 50}}, batch_size=1),
        np.random.default_rng(0),
    )
    dropout = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "n": 1, "an": 2}, [("a", "n")], dropout=0.5))
    dropout.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for options in ({"tokenizer": dropout}, {"tokenizer": Tallying(), "transforms": {"ids": rng.permutation}}):
        loader = varlen.build_loader(cfg, ["text" + " an" * 200], **options)
        assert contents(loader) != contents(loader)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
        lambda content: content[:-20] + b"x" * 20,
        lambda content: pickle.dumps(content),
    ],
)
def test_a_damaged_token_file_costs_a_warning_and_is_mended(tmp_path, damage, recwarn):
    varlen.measure(CFG, TEXTS, tokenizer=Tallying(), cache=tmp_path)
    [path] = tmp_path.glob("tokens-*")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    for _ in range(2):
        assert rows(varlen.build_loader(CFG, TEXTS, tokenizer=Tallying(), cache=tmp_path)) == expected(TEXTS)
    assert "damaged" in str(recwarn[0].message)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("loaded_under", [0, 1 << 20])
@pytest.mark.parametrize("holder", [list, lambda texts: pa.table({"ids": texts})])
@pytest.mark.parametrize("keep", [slice(None), slice(200)], ids=["changed", "truncated"])
def test_a_token_file_that_is_damaged_during_a_run_changes_no_batch(
    tmp_path, monkeypatch, loaded_under, holder, keep, recwarn
):
    monkeypatch.setattr(token_files, "_LOADED_UNDER", loaded_under)
    loader = varlen.build_loader(CFG, holder(TEXTS), tokenizer=Tallying(), cache=tmp_path)
    assert rows(loader) == expected(TEXTS)
    [path] = tmp_path.glob("tokens-*")
    content = path.read_bytes()
    path.write_bytes((content[:129] + b"\x40" + content[130:])[keep])
    assert rows(loader) == expected(TEXTS)
    assert ["damaged" in str(each.message) for each in recwarn] == ([] if loaded_under else [True])


@pytest.mark.parametrize("step", [(token_files, "_write_header"), (token_files, "chain"), (np, "save")])
@pytest.mark.parametrize("cached", [False, True])
def test_a_full_disk_costs_a_warning_and_leaves_nothing(tmp_path, monkeypatch, step, cached):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(*step, full)
    with pytest.warns(UserWarning, match="No space left.*tokenize again"):
        loader = varlen.build_loader(CFG, TEXTS * 3, tokenizer=Tallying(), cache=tmp_path if cached else None)
    assert rows(loader) == expected(TEXTS * 3)
    assert not list(tmp_path.iterdir())


def test_a_data_sets_own_os_error_is_not_taken_for_a_full_disk(tmp_path):
    class Failing(Counting):
        def __getitem__(self, index):
            return self.samples[index] if index < 299 else open(tmp_path / "gone")

    (data := Failing(TEXTS)).cache_key = "v1"
    with pytest.raises(FileNotFoundError, match="gone"):
        varlen.measure(CFG, data, tokenizer=Tallying(), cache=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("named", [False, True])
def test_the_temporary_file_goes_with_the_loader(tmp_path, monkeypatch, named):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if named:  # as on a system without /proc
        monkeypatch.setattr(token_files.os.path, "isdir", lambda _: False)
    lengths = varlen.measure(CFG, TEXTS, tokenizer=Tallying())
    pickled, [path] = pickle.dumps(lengths), [file.path for file in lengths._tokens.files]
    assert path.exists()
    del lengths
    gc.collect()
    assert not path.exists() and not list(tmp_path.iterdir())
    assert rows(varlen.build_loader(CFG, TEXTS, tokenizer=Tallying(), lengths=pickle.loads(pickled))) == expected(TEXTS)


def test_memory_grows_by_the_index_and_not_by_the_tokens(monkeypatch):
    monkeypatch.setattr(token_files, "_LOADED_UNDER", 0)

    class Generated:
        def __init__(self, size):
            self.size = size

        def __len__(self):
            return self.size

        def __getitem__(self, index):
            return f"{index:500}"

    def peak(size):
        tracemalloc.start()
        for _ in varlen.build_loader(recipe({"tokenizer": "bytes"}, batch_size=64), Generated(size)):
            pass
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    small, large = peak(1024), peak(10240)
    assert (large - small) / 9216 < 150  # a sample's ids take 2,000 bytes


def test_the_core_alone_keeps_tokens(tmp_path):
    code = f"""import sys
sys.modules.update(dict.fromkeys(["pyarrow", "pandas", "datasets", "tqdm", "transformers", "tokenizers"]))
import varlen
cfg = {recipe({"tokenizer": "bytes"}, batch_size=2)}
print([batch["ids"].tolist() for batch in varlen.build_loader(cfg, ["ab"], cache={str(tmp_path)!r})])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout == "[[[97, 98]]]\n", done.stderr
    assert len(list(tmp_path.glob("tokens-*"))) == 1


@pytest.mark.xdist_group("ranks")
def test_ranks_share_the_measuring_and_each_others_tokens(tmp_path):
    assert run_ranks("tests.loading.measuring_job", tmp_path) == [0, 0]
    zero, one = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for run in ("temporary", "cache", "cache again"):
        assert zero[run]["rows"] | one[run]["rows"] == {str(index): ids for index, ids in expected(TEXTS).items()}
        assert zero[run]["in the epoch"] == one[run]["in the epoch"] == 0
    for run in ("temporary", "cache"):
        assert zero[run]["measuring"] + one[run]["measuring"] == 300 + 2 * 16  # each rank probes 16 samples
        assert max(zero[run]["measuring"], one[run]["measuring"]) < 250
    assert zero["cache again"]["measuring"] == 2 + 300 // 16
    assert zero["alone"] == 300
    assert (zero["own data"], one["own data"]) == (len(TEXTS[1].encode()) + 1, 5)


def test_a_cache_that_is_measured_again_removes_the_token_files_that_it_replaces(tmp_path):
    varlen.measure(CFG, TEXTS, tokenizer=Tallying(), cache=tmp_path)
    [own] = tmp_path.glob("tokens-*")
    own.rename(str(own).replace("-1-of-1", "-1-of-8"))  # as several ranks write them
    (foreign := tmp_path / "tokens-300-0-1-of-1.npy").touch()
    with pytest.warns(UserWarning, match="measuring again"):
        varlen.measure(CFG, TEXTS, tokenizer=Tallying(), cache=tmp_path)
    assert set(tmp_path.glob("tokens-*")) == {own, foreign}


@pytest.mark.parametrize("holder", [list, lambda texts: pa.table({"ids": texts})])
def test_kept_tokens_reach_the_batch_without_an_array_for_each(holder, monkeypatch):
    loader = varlen.build_loader(CFG, holder(TEXTS), tokenizer=Tallying())
    monkeypatch.setattr(Ragged, "__getitem__", lambda *_: pytest.fail("an array was built"))
    monkeypatch.setattr(Ragged, "__iter__", lambda *_: pytest.fail("arrays were built"))
    assert rows(loader) == rows(loader) == expected(TEXTS)
