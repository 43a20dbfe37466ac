"""A cache, a state or measured lengths are believed exactly while what they depend on is the same."""

import json
import pickle
import shutil
import warnings
from functools import partial

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
from torch.utils.data import Subset

import varlen
from tests.sampling.helpers import Counting, contents, numbered, recipe, through_json
from varlen.loading import digests

TEXTS = [" ".join(["a", "b", "c"][: 1 + index % 3] * (1 + index % 7)) for index in range(400)]
LIMITED = recipe({"length": {"source": "outlier", "max": 20}}, batch_size=4) | {"warn_drop_rate": None}


def words(*vocabulary):
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(["[UNK]", *vocabulary])}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def project(folder, **field):
    folder.mkdir(exist_ok=True)
    words("a", "b", "c").save(str(folder / "tokenizer.json"))
    (folder / "recipe.yaml").write_text(json.dumps(recipe({"tokenizer": "tokenizer.json", **field}, batch_size=8)))
    return folder / "recipe.yaml"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cache", ["lengths.npz", ""])
@pytest.mark.parametrize("change", [{}, {"outputs": {"mask": "attention_mask"}}, {"pad": {"value": 3}}])
def test_a_project_moves_or_renames_an_output_and_keeps_its_state_and_cache(tmp_path, cache, change):
    loader = varlen.build_loader(project(tmp_path / "old"), Counting(TEXTS), cache=tmp_path / "old" / cache)
    batches = iter(loader)
    next(batches)
    state = through_json(loader.state_dict())
    shutil.move(tmp_path / "old", tmp_path / "new")
    moved = varlen.build_loader(
        project(tmp_path / "new", **change), data := Counting(TEXTS), cache=tmp_path / "new" / cache
    )
    assert len(data.read) < len(TEXTS) + 30  # once to compare them, and a few to measure
    moved.load_state_dict(state)
    assert [batch.indices for batch in moved] == [batch.indices for batch in batches]


@pytest.mark.parametrize("change", [{"eos": 2}, {"tokenizer": "bytes"}, {"length": {"max": 99}}])
def test_a_state_is_refused_where_the_samples_would_differ(tmp_path, change):
    state = varlen.build_loader(project(tmp_path), TEXTS).state_dict()
    with pytest.raises(varlen.VarlenError, match=r"a different recipe: fields\.ids"):
        varlen.build_loader(project(tmp_path, **change), TEXTS).load_state_dict(state)


def test_lengths_of_another_tokenizer_are_refused():
    cfg, one, other = recipe(batch_size=8), words("a", "b"), words("a", "c")
    lengths = varlen.measure(cfg, TEXTS, tokenizer=one)
    assert isinstance(lengths, varlen.Lengths)
    for given in (lengths, pickle.loads(pickle.dumps(lengths))):
        with pytest.raises(varlen.VarlenError, match="another tokenizer for 'ids'"):
            varlen.build_loader(cfg, TEXTS, lengths=given, tokenizer=other)
    with pytest.raises(varlen.VarlenError, match="another tokenizer"):
        varlen.build_sampler(cfg, lengths, tokenizer=other)
    assert len(varlen.build_loader(cfg, TEXTS, lengths=lengths, tokenizer=words("a", "b"))) == 50


def test_a_sampler_needs_no_tokenizer_but_notices_another_in_the_recipe():
    named = recipe({"tokenizer": "bytes"}, batch_size=8)
    unnamed = recipe(batch_size=8)
    assert len(varlen.build_sampler(unnamed, varlen.measure(unnamed, TEXTS, tokenizer=words("a")))) == 50
    with pytest.raises(varlen.VarlenError, match="another tokenizer"):
        varlen.build_sampler(named, varlen.measure(recipe({"tokenizer": {"alphabet": "abc "}}), TEXTS))


def test_lengths_that_version_1_pickled_are_accepted():
    cfg = recipe({"tokenizer": "bytes"}, batch_size=8)
    made_for = digests.of_fields(varlen.load_recipe(cfg), ("pad", "outputs"))
    old = varlen.Lengths.__new__(varlen.Lengths)
    by_field = {"ids": np.array(list(map(len, TEXTS)))}
    old.__setstate__({"_by_field": by_field, "_codes": np.zeros(400, "u1"), "_made_for": made_for})
    assert contents(varlen.build_loader(cfg, TEXTS, lengths=old)) == contents(varlen.build_loader(cfg, TEXTS))


@pytest.mark.parametrize("fault", ["missing", "corrupt", "too long"])
def test_files_that_were_rejected_are_read_again(tmp_path, fault):
    cfg = {"on_error": "reject", "fields": {"x": {"kind": "audio", "length": {"source": "outlier", "max": 500}}}}
    soundfile.write(tmp_path / "good.wav", np.zeros(100), 16000)
    if fault == "corrupt":
        (tmp_path / "late.wav").write_bytes(b"RIFF")
    elif fault == "too long":
        soundfile.write(tmp_path / "late.wav", np.zeros(600), 16000)
    paths = ["late.wav" if 1 <= index <= 10 else "good.wav" for index in range(200)]
    assert varlen.measure(cfg, paths, root=tmp_path, cache=tmp_path / "c").rejected.sum() == 10
    shutil.copy(tmp_path / "good.wav", tmp_path / "late.wav")
    with pytest.warns(UserWarning, match="measuring again"):
        assert not varlen.measure(cfg, paths, root=tmp_path, cache=tmp_path / "c").rejected.any()


@pytest.mark.parametrize("form", ["list", "own class", "manifest", "Dataset"])
def test_a_replaced_file_is_measured_again(tmp_path, form):
    cfg, rows = {"fields": {"x": {"kind": "audio"}}}, [{"x": f"{at}.wav"} for at in range(60)]
    for row in rows:
        soundfile.write(tmp_path / row["x"], np.zeros(100), 16000)
    (tmp_path / "d.json").write_text(json.dumps(rows))
    data = {"own class": Counting(rows), "manifest": varlen.DataFile(tmp_path / "d.json")}.get(form, rows)
    data = pytest.importorskip("datasets").Dataset.from_list(rows) if form == "Dataset" else data
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            assert varlen.measure(cfg, data, root=tmp_path, cache=tmp_path)["x"][1] == 100
    soundfile.write(tmp_path / "1.wav", np.zeros(300), 16000)
    with pytest.warns(UserWarning, match="files changed in size or time"):
        assert varlen.measure(cfg, data, root=tmp_path, cache=tmp_path)["x"][1] == 300


def test_a_data_set_with_a_cache_key_is_not_read_again(tmp_path):
    reads = []
    for key in "v1", "v1", "v2":
        data = Counting(TEXTS)
        data.cache_key = key
        varlen.measure(recipe({"tokenizer": "bytes"}), data, cache=tmp_path)
        reads.append(len(data.read))
    assert reads[1] < 30 < len(TEXTS) == reads[0] == reads[2]


@pytest.mark.filterwarnings("error")
def test_a_version_2_cache_is_used_with_its_tokens_and_not_after_an_edit(tmp_path):
    from tests.released.caches import FOLDER, RECIPE, TEXTS

    folder = shutil.copytree(FOLDER, tmp_path / "cache")
    before = sorted(folder.iterdir())
    for cache in folder, folder / "one.npz":
        loader = varlen.build_loader(RECIPE, TEXTS, cache=cache)
        assert contents(loader) == contents(varlen.build_loader(RECIPE, TEXTS))
    assert sorted(folder.iterdir()) == before
    assert (folder / "one.npz").read_bytes() == (FOLDER / "one.npz").read_bytes()
    assert varlen.measure(RECIPE, [TEXTS[0], "x" * 99, *TEXTS[2:]], cache=folder / "one.npz")["ids"][1] == 99


@pytest.mark.filterwarnings("error:.*cache")
def test_a_version_2_cache_of_chats_is_measured_again(tmp_path):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words("a", "b", "c"), eos_token="c")
    tokenizer.chat_template = "{% for message in messages %}{{ message.role }} {{ message.content }} c {% endfor %}"
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "d.json").write_text(json.dumps([{"messages": turns}] * 50))
    measured = partial(varlen.measure, "chat", varlen.DataFile(tmp_path / "d.json"), tokenizer=tokenizer)
    lengths = measured(cache=(path := tmp_path / "c.npz"))["input_ids"].tolist()
    with np.load(path) as stored:
        arrays = dict(stored)
    header = json.loads(arrays["header"].tobytes()) | {"version": 2}
    arrays["lengths"][0, 7] -= 1  # as where 0.2 passed over a system column
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    assert measured(cache=path)["input_ids"].tolist() == lengths


def head(ids, count=30):
    return ids[:count]


def closure(count):
    return lambda ids: ids[:count]


class Head(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.register_buffer("count", torch.tensor(count))

    def forward(self, ids):
        return ids[: self.count]


def pairs_of_transforms():
    return [
        (partial(head, count=30), partial(head, count=10)),
        (lambda ids: ids[:30], lambda ids: ids[:10]),
        (lambda ids, count=30: ids[:count], lambda ids, count=10: ids[:count]),
        (closure(30), closure(10)),
        (Head(30), Head(10)),
        (Head(30).forward, Head(10).forward),
        (partial(np.take, indices=np.arange(25), mode="clip"), partial(np.take, indices=np.arange(5), mode="clip")),
    ]


@pytest.mark.parametrize("number", range(len(pairs_of_transforms())))
def test_a_transform_counts_by_what_it_does(tmp_path, number):
    before, after = pairs_of_transforms()[number]
    samples = Counting(numbered([25 if index == 1 else 3 for index in range(200)]))
    lengths = varlen.measure(LIMITED, samples, cache=tmp_path / "c", transforms={"ids": before})
    assert lengths.rejected[1]
    varlen.build_loader(LIMITED, samples, lengths=lengths, transforms={"ids": pairs_of_transforms()[number][0]})
    varlen.build_sampler(LIMITED, lengths)
    for transforms in {"ids": after}, None:
        with pytest.raises(varlen.VarlenError, match="another transform for 'ids'"):
            varlen.build_loader(LIMITED, samples, lengths=lengths, transforms=transforms)
    with pytest.warns(UserWarning, match="measuring again"):
        assert not varlen.measure(LIMITED, samples, cache=tmp_path / "c", transforms={"ids": after}).rejected.any()


@pytest.mark.parametrize("form", [lambda rows: rows, Counting, lambda rows: Subset(Counting(rows), range(400))])
@pytest.mark.parametrize("edit", ["a" * 15, [1] * 15, None])
def test_one_edited_sample_is_noticed(tmp_path, edit, form):
    cfg, samples = recipe({"tokenizer": "bytes"}), ["abc"] * 200 + [[1, 2]] * 200
    varlen.measure(cfg, form(samples), cache=tmp_path / "c")
    samples[1 if isinstance(edit, str) else 201] = edit
    with pytest.warns(UserWarning, match="other values"):
        assert varlen.measure(cfg, form(samples), cache=tmp_path / "c")["ids"].tolist() == [
            len(each or ()) for each in samples
        ]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.savez(path, weights=np.ones(3)),
        lambda path: np.savez(path, header=np.ones(3)),
        lambda path: torch.save({"step": 1}, path),
        lambda path: path.write_text("notes"),
    ],
)
def test_a_file_that_is_no_cache_is_left_alone(tmp_path, write):
    write(path := tmp_path / "mine.npz")
    before, samples = path.read_bytes(), Counting(numbered([1, 2]))
    with pytest.raises(varlen.VarlenError, match=r"mine\.npz exists and is not a varlen cache"):
        varlen.build_loader(LIMITED, samples, cache=path)
    assert (path.read_bytes(), samples.read) == (before, [])


@pytest.mark.filterwarnings("error")
def test_a_version_1_cache_is_found_in_a_folder(tmp_path):
    from tests.released.test_shipped_recipes import DATASETS, FOLDER

    with np.load(FOLDER / "logs.cache.npz") as arrays:
        header = json.loads(arrays["header"].tobytes())
    name = f"lengths-{header['samples']}-{digests.of_json(header['key'])}.npz"
    shutil.copy(FOLDER / "logs.cache.npz", tmp_path / name)
    varlen.measure("logs", DATASETS["logs"], cache=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_processor_counts_by_its_settings_and_not_by_its_folder(tmp_path):
    from transformers import WhisperFeatureExtractor

    def cfg(name, **settings):
        WhisperFeatureExtractor(**settings).save_pretrained(tmp_path / name)
        return {"fields": {"x": {"kind": "audio", "processor": str(tmp_path / name)}}, "batching": {"batch_size": 2}}

    clips = [np.zeros(3200, np.float32)]
    lengths = varlen.measure(cfg("first"), clips)
    assert len(varlen.build_loader(cfg("moved"), clips, lengths=lengths)) == 1
    with pytest.raises(varlen.VarlenError, match="another processor for 'x'"):
        varlen.build_loader(cfg("other", n_fft=512), clips, lengths=lengths)


@pytest.mark.parametrize("field", [{"kind": "meta"}, {"kind": "array"}])
def test_an_edit_to_a_value_that_is_kept_apart_is_noticed(tmp_path, field):
    cfg = {"fields": {"ids": {"kind": "text"}, "doc": field}, "batching": {"batch_size": 4, "distinct": "doc"}}
    cfg["batching"]["by"] = "ids"
    for shared in 1, 4:
        samples = [{"ids": [1], "doc": np.array([index // shared], float)} for index in range(32)]
        loader = varlen.build_loader(cfg, samples, cache=tmp_path)
        assert all(len({index // shared for index in batch.indices}) == batch.size for batch in loader)
        assert len(list(tmp_path.glob("lengths-*"))) == (1 if shared == 1 else 2)


@pytest.mark.parametrize("later", [{}, {"pack": 64}, {"pack": 16, "packing": "concat"}])
def test_lengths_that_left_out_what_a_narrower_row_cannot_hold_are_refused(later):
    samples, reject = numbered([4, 8, 30]), {"on_error": "reject", "warn_drop_rate": None}
    narrow, wide = (recipe(batch_size=2, **batching) | reject for batching in ({"pack": 16}, later))
    lengths = varlen.measure(narrow, samples)
    assert len(varlen.build_loader(narrow, samples, lengths=lengths)) == 1
    with pytest.raises(varlen.VarlenError, match=r"wider than batching\.pack: 16"):
        varlen.build_loader(wide, samples, lengths=lengths)
    assert len(varlen.build_loader(wide, samples[:2], lengths=varlen.measure(narrow, samples[:2]))) == 1


def test_a_wrapper_is_not_believed_for_the_fingerprint_that_it_hands_on(tmp_path):
    class Wrapper(Counting):
        def __getattr__(self, name):
            return getattr(inner, name) if name == "_fingerprint" else super().__getattribute__(name)

    (tmp_path / "d.json").write_text(json.dumps([{"ids": [1]}] * 200))
    inner = varlen.DataFile(tmp_path / "d.json")
    for length in 1, 5:
        samples = Wrapper(numbered([length if index == 7 else 1 for index in range(200)]))
        assert varlen.measure(recipe(), samples, cache=tmp_path)["ids"][7] == length


def test_a_sample_with_too_much_protected_is_read_again(tmp_path):
    cfg = recipe({"length": {"source": "outlier", "policy": "crop", "max": 3, "protect": "keep"}})
    cfg["on_error"], samples = "reject", [{"ids": [1] * 6, "keep": [index == 7] * 6} for index in range(200)]
    assert varlen.measure(cfg, samples, cache=tmp_path).reasons == {"too_many_protected": 1}
    samples[7] = samples[0]
    with pytest.warns(UserWarning, match="measuring again"):
        assert not varlen.measure(cfg, samples, cache=tmp_path).reasons
