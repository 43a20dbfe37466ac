"""The commands on token files, concatenated rows, global batches, pictures and videos."""

import json

import numpy as np
import pytest

from tests.cli import forms
from varlen import DataFile, build_loader, check

pytestmark = pytest.mark.usefixtures("fresh_check_worker")

PICTURE = {"kind": "picture"}
MASK = {"kind": "picture", "follows": "image", "dtype": "int64"}
TEXT = {"kind": "text", "tokenizer": "bytes"}


@pytest.mark.parametrize("flags", [[], ["--separator", 7]], ids=["one document", "documents"])
def test_token_files(varlen, tmp_path, flags):
    ids = np.random.default_rng(0).integers(8, 250, 1_200_000).astype("uint16")
    ids[5000::5000], ids[-9] = 7, 300
    ids[9] = 0  # nor is the pad id, in rows that have no padding
    ids[5001] = 7  # a document of one token is no fault
    ids.tofile(tmp_path / "a.bin")
    assert "--dtype" in varlen("suggest", "a.bin").err
    data = "a.bin", "--dtype", "uint16", *flags
    assert varlen("suggest", *data, "-o", "r.yaml").code == 0
    file = DataFile("a.bin", dtype="uint16", separator=7 if flags else None)
    report = json.loads(varlen("check", "r.yaml", *data, "--json").out)
    assert (report["findings"], report["samples"]) == ([], len(file))
    assert report["batches"]["count"] == len(build_loader("r.yaml", file))
    [finding] = json.loads(varlen("check", "r.yaml", *data, "--json", "fields.input_ids.tokenizer=bytes").out)[
        "findings"
    ]
    assert (finding["kind"], finding["index"]) == ("out_of_range", len(file) - 1)
    for isolate in "true", "false":
        shown = varlen("show", "r.yaml", *data, f"batching.isolate={isolate}", "batching.pack=16", "--plot", "b.svg")
        assert (shown.code, "[4, 16]" in shown.out, str(ids[0]) in shown.out) == (0, True, True), shown


@pytest.mark.parametrize(
    "batching",
    [
        {"global_batch": {"samples": 16}, "max_tokens": 300},
        {"global_batch": {"tokens": 900, "micro_batches": 2}},
        {"pack": 64, "packing": "concat", "batch_size": 2},
        {"pack": 64, "packing": "concat", "isolate": False, "batch_size": 2, "global_batch": {"samples": 4}},
        {"pack": 128, "batch_size": 2, "static_shapes": True},
    ],
)
def test_check_and_show_follow_the_loader(varlen, write, batching):
    recipe = {"fields": {"text": TEXT | {"targets": {}}}, "batching": batching}
    rows = [{"text": "ab " * (1 + at % 30)} for at in range(90)]
    report = check(recipe, rows, spawn=False)
    assert (report.findings, report.batches["count"]) == ([], len(list(build_loader(recipe, rows))))
    assert varlen("show", write("r.yaml", recipe), write("d.jsonl", rows)).code == 0


def test_a_recipe_that_is_unsound_under_a_plain_mean_is_reported_with_its_weights():
    """A batch holds 80 short samples or 20 long ones, 32 on average."""
    rows = [{"x": [1] * size, "y": size // 200} for size in (50, 200) * 800]
    fields = {"x": {"kind": "text"}, "y": {"kind": "label"}}
    [finding] = check({"fields": fields, "batching": {"max_tokens": 4000}}, rows, spawn=False).findings
    assert (finding.kind, "from 0.4 to 1.6 times" in finding.message) == ("uneven_weights", True)
    assert not check({"fields": fields, "batching": {"batch_size": 32}}, rows, spawn=False).findings
    tokens = {"x": {"kind": "text", "targets": {}}}
    for batching, expected in ({"batch_size": 32}, ["uneven_weights"]), ({"max_tokens": 4000}, []):
        findings = check({"fields": tokens, "batching": batching}, rows, spawn=False).findings
        assert [each.kind for each in findings] == expected


@pytest.mark.parametrize(
    ("form", "fields", "shown"),
    [
        ("photo_masks", {"image": PICTURE, "mask": MASK}, "24 × 72 of 72 × 72"),
        ("photo_masks", {"image": PICTURE | {"size": {"area": 1024, "multiple_of": 8}}, "mask": MASK}, "line 13"),
        ("photo_masks", {"image": PICTURE | {"patches": 8, "length": {"max": 32}}, "mask": MASK}, "27 of 32"),
        ("videos", {"video": {"kind": "image", "length": {"source": "noise", "max": 10}}}, "10 cut"),
    ],
    ids=["padded", "buckets", "patches", "video"],
)
def test_pictures_and_videos(varlen, write, tmp_path, form, fields, shown):
    files = write("r.yaml", {"fields": fields, "batching": {"batch_size": 6}}), forms.FORMS[form](tmp_path)
    result = varlen("show", *files, "--plot", "b.svg")
    assert (result.code, shown in result.out) == (0, True), result
    assert json.loads(varlen("check", *files, "--json").out)["findings"] == []
