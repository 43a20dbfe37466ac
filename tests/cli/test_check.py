import json
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import IterableDataset

from varlen.inspection.check.checking import check
from varlen.loading import build_loader
from varlen.recipe.registry import POLICIES

IDS = {"kind": "text"}
TAGS = {"kind": "sequence_label", "follows": "ids"}
QA = {"kind": "text", "tokenizer": "bytes", "parts": [{"key": "q", "learn": False}, {"key": "a"}]}
CTC = {"x": {"kind": "audio"}, "ids": {"kind": "sequence_label", "ctc": {"input": "x"}}}
CLEAN = {
    "ids": [5, 6, 7], "tags": [1, 2, 1], "y": 1, "x": [[0.5, 1.0]] * 3, "q": "ab", "a": "cd",
    "attention_mask": [1, 1, 1], "ids_length": 3,
}  # fmt: skip
NAN = float("nan")

# The fields, the change to line 17, and the level and kind of what must be found there.
FAULTS = [
    ({"ids": IDS}, {"ids": [5, 2.7, 7]}, "error lossy_cast"),
    ({"ids": IDS | {"dtype": "uint8"}}, {"ids": [5, 300, 7]}, "error lossy_cast"),
    ({"y": {"kind": "label"}}, {"y": 2.7}, "error lossy_cast"),
    ({"y": {"kind": "label"}}, {"y": "one"}, "error wrong_type"),
    ({"x": {"kind": "array"}}, {"x": [[1_700_000_001, 0]]}, "warning lossy_cast"),
    ({"x": {"kind": "array"}}, {"x": [[0.5, NAN]]}, "error not_finite"),
    ({"x": {"kind": "array", "pad": {"value": NAN}}}, {"x": [[float("inf"), 1]]}, "error not_finite"),
    ({"x": {"kind": "array", "length": {"source": "noise", "policy": "window", "max": 2}}},
     {"x": [[0, 0]] * 500 + [[NAN, 0]]}, "error not_finite"),
    ({"y": {"kind": "label", "dtype": "float32"}}, {"y": NAN}, "error not_finite"),
    ({"x": {"kind": "array"}}, {"x": [[1, 2, 3]]}, "error wrong_shape"),
    ({"ids": IDS}, {"attention_mask": [1, 1]}, "error mask_mismatch"),
    ({"ids": IDS}, {"attention_mask": [1, 1, 0]}, "error mask_mismatch"),
    ({"ids": IDS}, {"ids_length": 2}, "error length_mismatch"),
    ({"ids": IDS, "tags": TAGS}, {"tags": [1, 2]}, "error follower_length"),
    ({"ids": IDS}, {"ids": [5, 0, 7]}, "warning pad_is_real"),
    ({"ids": IDS | {"pad": {"side": "left", "value": 9}, "out_axis": 0}}, {"ids": [9, 6, 7]}, "warning pad_is_real"),
    ({"ids": IDS | {"bos": 1}, "tags": TAGS | {"pad": {"value": 0}}}, {"tags": [1, 0, 1]}, "warning pad_is_real"),
    ({"ids": IDS | {"tokenizer": "bytes"}}, {"ids": [5, 256, 7]}, "error out_of_range"),
    ({"ids": IDS}, {"ids": [5, -100, 7]}, "error out_of_range"),
    ({"q": IDS | {"tokenizer": "words.json"}}, {"q": "zebra"}, "warning unknown_tokens"),
    ({"q": IDS | {"tokenizer": {"alphabet": "ab"}}}, {"q": "abc"}, "error unknown_symbol"),
    ({"t": QA | {"targets": {}}}, {"a": ""}, "warning no_targets"),
    ({"t": QA | {"targets": {"if_none": "keep", "shift": True}}}, {"a": ""}, "warning no_targets"),
    ({"t": QA | {"targets": {"if_none": "raise"}}}, {"a": ""}, "error no_targets"),
    ({"ids": IDS, "tags": TAGS}, {"tags": [-100] * 3}, "warning no_targets"),
    (CTC, {"ids": [4, 4, 5]}, "warning ctc"),
    ({"q": IDS | {"tokenizer": "bytes", "length": {"max": 5}}}, {"q": "too long"}, "error too_long"),
    ({"x": {"kind": "array"}}, {"x": []}, "warning empty"),
    ({"ids": IDS}, {"ids": None}, "error missing_key"),
    ({"x": {"kind": "audio"}}, {"x": "absent.wav"}, "error missing_file"),
]  # fmt: skip


def found(report):
    return [(f"{each.level} {each.kind}", each.place) for each in report.findings]


@pytest.mark.parametrize(("fields", "change", "expected"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_planted_fault_is_found_at_its_line_and_clean_data_is_clean(write, varlen, fields, change, expected):
    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "ab": 2}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save("words.json")
    rows = [CLEAN, CLEAN | {"x": [[0.5, 1.0]] * 4}] * 20
    assert found(check({"fields": fields}, write("clean.jsonl", rows), spawn=False)) == []
    rows[15] = CLEAN | change
    data = write("bad.jsonl", "\n" + write("bad.jsonl", rows).read_text())
    report = check({"fields": fields}, data, spawn=False)
    assert found(report) == [(expected, "line 17")]
    assert (report.ok, report.samples, report.findings[0].line) == (expected.startswith("warning"), 40, 17)


def test_the_exit_codes_and_the_json(write, varlen):
    recipe = write("r.yaml", {"fields": {"ids": IDS}})
    for ids, code, levels in ([1], 0, []), ([0], 0, ["warning"]), ([0.5], 1, ["error"]):
        data = write("d.jsonl", [{"ids": [1, 2, 3]}] * 16 + [{"ids": ids}])
        result = varlen("check", recipe, data, "--json", "--no-spawn")
        report = json.loads(result.out)
        assert (result.code, result.err, report["samples"], report["rejected"]) == (code, "", 17, code)
        assert [finding["level"] for finding in report["findings"]] == levels
        assert report["fields"]["ids"]["lengths"]["max"] == 3
        plain = varlen("check", recipe, data, "--no-spawn")
        assert (plain.code, "line 17" in plain.out) == (code, bool(levels))


@pytest.mark.parametrize("on_error", ["raise", "reject"])
def test_bad_lines_do_not_end_the_run(write, on_error):
    lines = ['{"ids": [1]}'] * 600
    lines[2], lines[400], lines[599] = "{oops", '{"ids": "text"}', '{"ids": [1'
    report = check({"fields": {"ids": IDS}, "on_error": on_error}, write("d.jsonl", "\n".join(lines)), spawn=False)
    assert sorted(each.line for each in report.findings) == [3, 401, 600]
    assert (report.samples, report.rejected, report.ok) == (600, 3, on_error == "reject")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("d.json", '[{"ids": [1]},\n{oops}]', ("error bad_file", "line 2")),
        ("d.json", '[{"ids": [1]}, {"ids": [0.5]}]', ("error lossy_cast", "line 1, row 2")),
        ("d.csv", 'Title\n\nIDS ,note\n1 2,"a\nb"\n1.5,c\n', ("error lossy_cast", "line 6")),
        ("d.jsonl", "", ("error no_samples", None)),
    ],
)
def test_places(write, name, text, expected):
    assert found(check({"fields": {"ids": IDS}}, write(name, text), spawn=False)) == [expected]


def test_the_drop_rate(write):
    recipe = {"fields": {"ids": IDS | {"length": {"source": "outlier", "max": 2}}}}
    for long, expected in (5, []), (6, [("warning drop_rate", "line 95")]), (100, [("error drop_rate", "line 1")]):
        data = write("d.jsonl", [{"ids": [1]}] * (100 - long) + [{"ids": [1, 2, 3]}] * long)
        report = check(recipe, data, spawn=False)
        assert (found(report), report.reasons) == (expected, {"too_long": long})


def test_a_fault_in_every_row_is_counted_and_not_listed():
    report = check({"fields": {"ids": IDS}}, [[0.5]] * 1000, spawn=False)
    assert (len(report.findings), report.findings[-1].more) == (10, 990)


def test_dtypes_and_shapes_are_compared_over_the_whole_data_set():
    recipe = {"fields": {"x": {"kind": "array"}}}
    rows = [np.ones((3, 2), np.float32), torch.ones(2, 2)] * 64
    assert found(check(recipe, rows, spawn=False)) == []
    odd = [np.ones((3, 2), np.float64), *rows[1:], np.ones((3, 5), np.float32)]
    expected = [("error wrong_shape", "sample 128"), ("warning mixed_dtypes", "sample 0")]
    assert found(check(recipe, odd, spawn=False)) == expected


@pytest.mark.parametrize(
    ("options", "batching"),
    [
        (
            {"pad": {"multiple_of": 8}, "outputs": {"attention": "a"}, "attention": {"causal": True}},
            {"max_tokens": 200},
        ),
        ({"targets": {"if_none": "keep"}, "outputs": "huggingface"}, {"pack": 64, "batch_size": 3}),
        ({"length": {"source": "outlier", "max": 30}}, {"batch_size": 7, "buckets": 3}),
    ],
)
def test_the_shapes_bytes_and_padding_are_those_of_the_real_loader(options, batching):
    draw = np.random.default_rng(0)
    rows = [
        {"ids": [1] * size, "scan": np.zeros(draw.integers(1, 6, 3), np.float32), "y": [1, 2]}
        for size in draw.integers(2, 40, 150)
    ]
    scan = {} if "pack" in batching else {"scan": {"kind": "image", "outputs": {"pixel_mask": "pixels"}}}
    recipe = {
        "fields": {"ids": IDS | options, "y": {"kind": "label"}, **scan},
        "batching": batching,
        "warn_drop_rate": 1,
    }
    loader = build_loader(recipe, rows)
    batches = [[value for value in batch.values() if isinstance(value, torch.Tensor)] for batch in loader]
    report = check(recipe, rows, spawn=False)
    assert report.batches == {
        "count": len(batches),
        "shapes": len({tuple(value.shape for value in batch) for batch in batches}),
        "largest_bytes": max(sum(value.nbytes for value in batch) for batch in batches),
        "assumed": None,
    }
    assert report.fields["ids"]["padding_rate"] == pytest.approx(loader.stats().fields["ids"].padding_rate)


def test_a_sample_over_the_budget_and_a_batch_over_the_limit(monkeypatch):
    rows = [[1]] * 30 + [[1] * 100]
    over = check({"fields": {"ids": IDS}, "batching": {"max_tokens": 50}}, rows, spawn=False)
    assert found(over) == [("error over_budget", "sample 30")]
    monkeypatch.setenv("VARLEN_MAX_BATCH_BYTES", "5000")
    assert found(check({"fields": {"ids": IDS}}, rows, spawn=False)) == [("warning too_large", "sample 30")]
    monkeypatch.setenv("VARLEN_MAX_BATCH_BYTES", "700")
    assert found(check({"fields": {"ids": IDS}}, rows, spawn=False)) == [("error invalid", "sample 30")]


class Stream(IterableDataset):
    def __iter__(self):
        yield from ([1], None, [0.5], [2, 3])


class Flaky(list):
    def __getitem__(self, index):
        return [1 // (index - 2) + 5]


def test_streams_and_data_sets_that_raise():
    recipe = {"fields": {"ids": IDS}, "warn_drop_rate": 0.5}
    assert found(check(recipe, Stream(), spawn=False)) == [("error lossy_cast", "sample 2")]
    assert found(check(recipe, Flaky(range(5)), spawn=False)) == [("error bad_row", "sample 2")]


def test_a_data_set_that_refills_one_array_is_read_as_a_loader_reads_it():
    class Refilled:
        ids = np.ones(3, int)

        def __len__(self):
            return 5

        def __getitem__(self, index):
            self.ids[:] = -1 if index == 2 else 1
            return self.ids

    assert found(check({"fields": {"ids": IDS}}, Refilled(), spawn=False)) == [("error out_of_range", "sample 2")]


def test_what_cannot_be_pickled_does_not_survive_a_spawned_worker(write):
    recipe, locked = {"fields": {"ids": IDS}}, Flaky([0])
    locked.lock = threading.Lock()
    for report in (
        check(recipe, write("d.jsonl", [{"ids": [1]}]), transforms={"ids": lambda ids: ids}),
        check(recipe, locked),
    ):
        assert found(report) == [("error spawn", None)]
        assert "pickle" in report.findings[0].message


def test_what_cannot_be_rebuilt_does_not_survive_a_spawned_worker(write, varlen, request):
    request.addfinalizer(lambda: POLICIES.pop("only_here"))
    source = """
import varlen
print("noise from the module")
def make():
    global late
    def late(cut):
        return slice(cut.keep)
    varlen.register_policy("only_here")(late)
    return [[1, 2, 3]] * 20000
"""
    write("late_policy.py", source)
    length = {"source": "noise", "policy": "only_here", "max": 2}
    result = varlen(
        "check", write("r.yaml", {"fields": {"ids": IDS | {"length": length}}}), "late_policy:make", "--json"
    )
    [finding] = json.loads(result.out)["findings"]
    assert (result.code, finding["kind"], result.err) == (1, "spawn", "noise from the module\n")
    assert "'late'" in finding["message"]


def test_memory_does_not_grow_with_the_text(write):
    recipe = {"fields": {"text": {"kind": "text", "tokenizer": "bytes"}}, "batching": {"max_tokens": 100_000}}
    rows = [{"text": "x" * 300}] * 12_000
    rows[100] = {"text": "x" * 100_000}  # would pad its chunk to 200 MB
    data = write("d.jsonl", rows)
    tracemalloc.start()
    assert check(recipe, data, spawn=False).samples == 12_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24_000_000  # the ids alone would take 29 MB


@pytest.mark.parametrize(
    ("labels", "expected"), [([0, 1, -1, 2, -1], [(2, 1)]), ([1, -1], []), ([-2, -1, 0], []), ([0, -100], [])]
)
def test_the_label_minus_one_among_classes(labels, expected):
    recipe = {"fields": {"x": {"kind": "array"}, "y": {"kind": "label"}}}
    findings = check(recipe, [{"x": [1.0], "y": label} for label in labels], spawn=False).findings
    assert [(each.index, each.more) for each in findings if each.kind == "negative_label"] == expected


def test_a_large_epoch_is_estimated_with_its_longest_samples(monkeypatch):
    monkeypatch.setattr("varlen.inspection.check.epoch._MOST_SAMPLES", 1000)
    rows = [[1] * (1 + at % 7) for at in range(4000)]
    rows[2001] = [1] * 900
    recipe = {"fields": {"ids": IDS}, "batching": {"batch_size": 10}}
    batches = check(recipe, rows, spawn=False).batches
    assert batches["count"] == pytest.approx(len(build_loader(recipe, rows)), rel=0.02)
    assert batches["largest_bytes"] > 900 * 8 and "of the samples" in batches["assumed"]
    for data, index in (rows, 2001), (iter(rows[:2000] * 5 + rows), 12001):
        report = check({"fields": {"ids": IDS}, "batching": {"max_tokens": 800}}, data, spawn=False)
        assert found(report) == [("error over_budget", f"sample {index}")]
