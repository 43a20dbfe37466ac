import errno
import io
import json
import os
import pickle
import sys

import datasets
import numpy as np
import pytest
import soundfile

import varlen
from tests.sampling.helpers import Counting, Stream, numbered, recipe
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError, VarlenError
from varlen.io.tables import DataFile
from varlen.loading import build_loader, measure
from varlen.recipe.registry import POLICIES

CFG = recipe({"eos": 2, "length": {"source": "outlier", "max": 20}}, batch_size=4)
LENGTHS = [1 + index * 7 % 25 for index in range(1200)]
EXPECTED = [length + 1 if length < 20 else 0 for length in LENGTHS]


@pytest.fixture
def dataset():
    return Counting(numbered(LENGTHS))


@pytest.mark.parametrize("workers", [0, 2])
def test_lengths_and_rejections(dataset, workers, capsys):
    dataset.samples[-1] = None
    lengths = measure(CFG, dataset, num_workers=workers)
    assert lengths["ids"].tolist() == [*EXPECTED[:-1], 0]
    assert lengths.rejected.tolist() == [not length for length in lengths["ids"]]
    assert (len(lengths), lengths.fields, lengths.reasons) == (1200, ("ids",), {"none": 1, "too_long": 288})
    assert len(dataset.read) == (0 if workers else 1200)
    assert repr(pickle.loads(pickle.dumps(lengths))).startswith("Lengths(1200 samples")
    assert capsys.readouterr().err == ""
    with pytest.raises(VarlenError, match="Did you mean 'ids'"):
        lengths["id"]


def test_an_error_from_a_worker_keeps_its_field_and_index(dataset):
    dataset.samples[700] = {"other": [1]}
    with pytest.raises(SampleError, match=r"^field 'ids', sample 700 of the data set") as caught:
        measure(CFG, dataset, num_workers=2)
    assert (caught.value.index, caught.value.reason) == (700, "missing_key")
    assert measure({**CFG, "on_error": "reject"}, dataset).reasons["missing_key"] == 1


def test_a_terminal_gets_a_progress_bar(dataset, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    measure(CFG, dataset)
    assert terminal.getvalue().count("1200/1200")


def test_clips_are_measured_by_their_headers(tmp_path, monkeypatch):
    for number, size in enumerate([4000, 9000]):
        soundfile.write(tmp_path / f"{number}.flac", np.zeros(size), 8000)
    cfg = {"fields": {"wav": {"kind": "audio", "mfcc": {}}}, "batching": {"batch_size": 2}}
    with monkeypatch.context() as patched:
        patched.delattr(soundfile.SoundFile, "read")
        lengths = measure(cfg, ["0.flac", "1.flac"], root=tmp_path)
    (batch,) = build_loader(cfg, ["0.flac", "1.flac"], root=tmp_path, lengths=lengths, train=False)
    assert lengths["wav"].tolist() == batch["wav_lengths"].tolist() == [51, 113]


@pytest.mark.parametrize(
    ("source", "message"),
    [(Stream([]), "stream cannot be measured"), (iter([]), "list_iterator"), ("a.jsonl", "a str")],
)
def test_what_cannot_be_measured(source, message):
    with pytest.raises(VarlenError, match=message):
        measure(CFG, source)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["new/lengths.cache", ""])
def test_a_cache_saves_the_reading(dataset, tmp_path, place):
    dataset.cache_key = "v1"
    first = measure(CFG, dataset, cache=tmp_path / place)
    dataset.read.clear()
    again = measure({**CFG, "batching": {"max_tokens": 99}}, dataset, cache=tmp_path / place)
    assert (again["ids"].tolist(), again.reasons, len(dataset.read)) == (EXPECTED, first.reasons, 64)
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1


@pytest.mark.parametrize(
    ("cfg", "samples", "options"),
    [
        (recipe(), numbered(LENGTHS), {}),
        (CFG, numbered(LENGTHS[:-1]), {}),
        (CFG, numbered(LENGTHS[::-1]), {}),
        (CFG, numbered(LENGTHS), {"transforms": {"ids": np.unique}}),
    ],
)
def test_a_stale_cache_is_noticed_and_replaced(dataset, tmp_path, cfg, samples, options, recwarn):
    measure(CFG, dataset, cache=tmp_path / "c")
    for _ in range(2):
        found = measure(cfg, samples, cache=tmp_path / "c", **options)
        assert found["ids"].tolist() == measure(cfg, samples, **options)["ids"].tolist()
    assert ["measuring again" in str(warning.message) for warning in recwarn] == [True]


def test_one_changed_row_of_a_hugging_face_data_set_is_noticed(tmp_path):
    measure(CFG, datasets.Dataset.from_list(numbered(LENGTHS)), cache=tmp_path / "c")
    changed = datasets.Dataset.from_list(numbered([1, 3, *LENGTHS[2:]]))
    with pytest.warns(UserWarning, match="another recipe or data set"):
        assert measure(CFG, changed, cache=tmp_path / "c")["ids"][1] == 4


def test_a_data_file_brings_its_folder_its_fingerprint_and_the_recipes_types(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(5))
    cfg = {"fields": {"code": {"kind": "text", "tokenizer": "bytes"}, "x": {"kind": "array"}}}
    cfg["batching"] = {"batch_size": 50}
    for last in ("007", "0070"):
        (tmp_path / "m.csv").write_text("code,x\n" + "12,a.npy\n" * 20 + f"{last},a.npy\n" + "12,a.npy\n" * 9)
        assert measure(cfg, DataFile(tmp_path / "m.csv"), cache=tmp_path)["code"][20] == len(last)
    (batch,) = build_loader(cfg, DataFile(tmp_path / "m.csv"))
    assert (batch["code"].shape, batch["x"].shape) == ((30, 4), (30, 5))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a cache was unpickled",)


def rewritten(content, **changes):
    with np.load(io.BytesIO(content)) as arrays:
        arrays = dict(arrays)
    header = json.loads(arrays["header"].tobytes()) | changes.pop("header", {})
    np.savez(out := io.BytesIO(), **{**arrays, **changes, "header": np.frombuffer(json.dumps(header).encode(), "u1")})
    return out.getvalue()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:1000] + bytes([content[1000] ^ 1]) + content[1001:],
        lambda content: rewritten(content, lengths=np.array([Trap()])),
        lambda content: rewritten(content, lengths=np.ones((1, 5), dtype=int)),
        lambda content: rewritten(content, reasons=np.full(1200, 200, dtype="u1")),
        lambda content: rewritten(content, header={"version": 99}),
    ],
)
def test_a_damaged_cache_is_noticed_and_replaced(dataset, tmp_path, damage, recwarn):
    path = tmp_path / "c"
    measure(CFG, dataset, cache=path)
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert measure(CFG, dataset, cache=path)["ids"].tolist() == EXPECTED
    assert [str(path) in str(warning.message) for warning in recwarn] == [True]


def test_a_full_disk_leaves_the_old_cache_and_nothing_else(dataset, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    measure(recipe(), dataset, cache=tmp_path / "c")
    old = (tmp_path / "c").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning) as caught:
        assert measure(CFG, dataset, cache=tmp_path / "c")["ids"].tolist() == EXPECTED
    assert "cannot be written (No space left" in str(caught[-1].message)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_a_folder_that_cannot_be_written_costs_only_a_warning(dataset, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "locked").mkdir(mode=0o500)
    places = ["file/c"] if os.access(tmp_path / "locked", os.W_OK) else ["file/c", "locked"]  # root writes anywhere
    for place in places:
        with pytest.warns(UserWarning, match="cannot be written"):
            assert measure(CFG, dataset, cache=tmp_path / place)["ids"].tolist() == EXPECTED
    assert len(list(tmp_path.rglob("*"))) == 2


def test_evaluation_takes_what_a_policy_of_the_users_rejects(request):
    request.addfinalizer(lambda: POLICIES.pop("never"))
    varlen.register_policy("never")(lambda cut: None)
    length = {"source": "noise", "policy": "never", "max": 2}
    cfg = {"fields": {"x": {"kind": "text", "length": length}}, "batching": {"batch_size": 2}, "warn_drop_rate": None}
    assert [batch.indices for batch in varlen.build_loader(cfg, [[1, 2, 3], [4]], train=False)] == [[1]]


@pytest.mark.parametrize("holder", [list, Stream])
def test_a_chunk_is_bounded_in_tokens(holder, monkeypatch):
    monkeypatch.setattr("varlen.loading.workers._TOKENS_IN_A_CHUNK", 5000)
    sizes, read = [], Pipeline.read
    monkeypatch.setattr(Pipeline, "read", lambda self, rows, *rest: sizes.append(len(rows)) or read(self, rows, *rest))
    cfg = recipe({"tokenizer": "bytes", "length": {"source": "noise", "max": 4}}, batch_size=1)
    next(iter(build_loader(cfg, holder(["x" * 1000] * 100))))
    assert sizes[0] <= 8 and max(sizes[1:]) == 5 and sizes.count(5) > 15  # the first is read before any is known


def test_lengths_that_dropped_faulty_samples_do_not_serve_a_recipe_that_raises():
    strict = {"fields": {"ids": {"kind": "text"}}, "batching": {"batch_size": 2}}
    lenient = {**strict, "on_error": "reject"}
    faulty, sound = [{"ids": [1]}, {"other": [2]}], [{"ids": [1]}, None]
    with pytest.raises(VarlenError, match=r"on_error: reject \(\{'missing_key': 1\}\).*Call measure"):
        build_loader(strict, faulty, lengths=measure(lenient, faulty))
    assert [batch.indices for batch in build_loader(strict, sound, lengths=measure(lenient, sound))] == [[0]]
