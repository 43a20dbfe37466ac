"""Each recipe here is refused, with the dotted key at fault and a word of the remedy."""

import pickle

import pytest
import torch

import varlen
from tests.helpers import crop, window
from varlen.errors import DataError

CAUSAL = {"objective": "causal"}
PARTS = [{"key": "p", "learn": False}, {"key": "c"}]

FIELDS = [
    ({"kind": "txet"}, "kind", "'text'"),
    ({}, "kind", "missing"),
    ({"tokenizer": "bytes"}, "kind", "missing"),
    ({"kind": "text", "lenght": {}}, "lenght", "'length'"),
    ({"kind": "text", "length": {"source": "nosie"}}, "length.source", "'noise'"),
    ({"kind": "text", "length": {"max": 0}}, "length.max", "1 to"),
    ({"kind": "text", "length": {"max": 2.5}}, "length.max", "whole number"),
    ({"kind": "text", "length": {"max": True}}, "length.max", "whole number"),
    ({"kind": "text", "length": {"source": "noise"}}, "length.max", "missing"),
    ({"kind": "text", "length": {"policy": "crop", "max": 4}}, "length.policy", "source: noise"),
    ({"kind": "text", "length": crop(4, policy="pad")}, "length.policy", "source: task"),
    ({"kind": "text", "length": crop(4, policy="windw")}, "length.policy", "'window'"),
    ({"kind": "text", "length": crop(4, min=5)}, "length.min", "more than"),
    ({"kind": "text", "length": crop(4, anchor="energy")}, "length.anchor", "audio"),
    ({"kind": "text", "length": window(4, anchor="head")}, "length.anchor", "no effect"),
    ({"kind": "text", "length": {"keep_first": 1}}, "length.keep_first", "no effect"),
    ({"kind": "text", "length": crop(4, keep_first=3, keep_last=2)}, "length.keep_first", "more than"),
    ({"kind": "text", "length": crop(2, keep_last=1), "bos": 1, "eos": 2}, "length.max", "special tokens"),
    ({"kind": "text", "length": crop(4, cut_first="p")}, "length.cut_first", "without parts"),
    ({"kind": "text", "parts": PARTS, "length": crop(4, cut_first="q")}, "length.cut_first", "allowed: p, c"),
    ({"kind": "text", "pad": {"to": "max"}}, "pad.to", "length.max"),
    ({"kind": "text", "pad": {"to": [4, 8]}, "length": crop(9)}, "pad.to", "add 9"),
    ({"kind": "text", "pad": {"value": 0.5}}, "pad.value", "int64"),
    ({"kind": "text", "pad": {"value": 3}, "tokenizer": "bytes"}, "pad.value", "pads with 0"),
    ({"kind": "array", "pad": {"value": 1e6}, "dtype": "float16"}, "pad.value", "float16"),
    ({"kind": "array", "pad": {"value": float("nan")}, "dtype": "int32"}, "pad.value", "int32"),
    ({"kind": "sequence_label", "dtype": "uint8"}, "dtype", "-100"),
    ({"kind": "text", "dtype": torch.int64}, "dtype", "as text"),
    ({"kind": "text", "dtype": "int8", "eos": 300}, "eos", "int8"),
    ({"kind": "text", "vocab_size": 5, "bos": 5}, "bos", "vocab_size 5"),
    ({"kind": "text", "mfcc": {}}, "mfcc", "audio"),
    ({"kind": "label", "length": {"max": 3}}, "length", "label field has no"),
    ({"kind": "label", "classes": ["a", "a"]}, "classes", "once"),
    ({"kind": "label", "classes": [False, True]}, "classes.0", "quote"),
    ({"kind": "audio", "mfcc": {"n_mfcc": 50}}, "mfcc.n_mfcc", "n_mels"),
    ({"kind": "image", "crop_or_pad": [3]}, "crop_or_pad", "two sizes"),
    ({"kind": "image", "shape": [3]}, "shape", "2 or 3"),
    ({"kind": "text", "axis": 1}, "axis", "-1 to 0"),
    ({"kind": "text", "out_axis": 2}, "out_axis", "-2 to 1"),
    ({"kind": "text", "follows": "x"}, "follows", "leads"),
    ({"kind": "text", "follows": "y"}, "follows", "allowed: x"),
    ({"kind": "text", "eos": True}, "eos", "no tokenizer"),
    ({"kind": "text", "eos": True, "tokenizer": {"alphabet": "ab"}}, "eos", "no EOS"),
    ({"kind": "text", "tokenizer": {"alphabet": "aba"}}, "tokenizer.alphabet", "once"),
    ({"kind": "text", "tokenizer": {}}, "tokenizer", "one of"),
    ({"kind": "text", "tokenizer": {"tiktoken": "p50k_bse"}}, "tokenizer.tiktoken", "'p50k_base'"),
    ({"kind": "text", "tokenizer": "absent/tokenizer.json"}, "tokenizer", "cannot be loaded"),
    ({"kind": "text", "tokenizer": "bytes", "chat": True}, "chat", "no chat template"),
    ({"kind": "text", "chat": True}, "chat", "tokenizer"),
    ({"kind": "text", "pair": ["a"]}, "pair", "two keys"),
    ({"kind": "text", "pair": ["a", "b"], "parts": PARTS}, "parts", "one of"),
    ({"kind": "text", "parts": []}, "parts", "at least one"),
    ({"kind": "text", "parts": [{"key": "a", "template": "{} {} {}"}]}, "parts.0.template", "once"),
    ({"kind": "text", "parts": [{"key": "a", "template": "Q: {}"}]}, "parts.0.template", "tokenizer"),
    ({"kind": "text", "parts": PARTS[:1], "targets": CAUSAL}, "parts", "no part is learned"),
    ({"kind": "text", "parts": PARTS[1:], "generate": True}, "generate", "no part comes before"),
    ({"kind": "text", "parts": PARTS, "targets": CAUSAL, "length": window(4)}, "targets.if_none", "keep"),
    ({"kind": "text", "targets": {"rate": 0.2}}, "targets.rate", "no effect"),
    ({"kind": "text", "targets": {"objective": "masked", "shift": True}}, "targets.shift", "never"),
    ({"kind": "text", "targets": {"objective": "masked"}}, "targets.mask_id", "missing"),
    ({"kind": "text", "targets": {"objective": "masked", "mask_id": 1}}, "vocab_size", "missing"),
    ({"kind": "text", "targets": {"shift": True}, "outputs": "huggingface"}, "targets.shift", "themselves"),
    ({"kind": "audio", "outputs": "huggingface"}, "outputs", "text"),
    ({"kind": "text", "outputs": {"masks": "m"}}, "outputs.masks", "'mask'"),
    ({"kind": "text", "outputs": {"mask": "x"}}, "outputs", "collides"),
    ({"kind": "text", "outputs": {"mask": "x_lengths"}}, "outputs", "collides"),
    ({"kind": "text", "outputs": {"targets": "y"}}, "outputs.targets", "objective"),
    ({"kind": "text", "outputs": {"cu_seqlens": "c"}}, "outputs.cu_seqlens", "batching.pack"),
    ({"kind": "text", "outputs": {"token_types": "t"}}, "outputs.token_types", "pair"),
    ({"kind": "array", "outputs": {"pixel_mask": "p"}}, "outputs.pixel_mask", "image"),
    ({"kind": "sequence_label", "outputs": {"decoder_inputs": "d"}}, "outputs.decoder_inputs", "decoder_start"),
    ({"kind": "sequence_label", "decoder_start": 0}, "decoder_start", "no effect"),
    ({"kind": "text", "attention": {"causal": True}}, "attention", "no effect"),
]

TEXT = {"x": {"kind": "text"}}
RECIPES = [
    ({}, "fields", "missing"),
    ({"fields": {}}, "fields", "at least one"),
    ({"fields": TEXT, "version": 2}, "version", "Upgrade"),
    ({"fields": TEXT, "on_error": "skip"}, "on_error", "raise, reject"),
    ({"fields": TEXT, "batching": {"by": "y"}}, "batching.by", "allowed: x"),
    ({"fields": TEXT, "batching": {"buckets": [9, 3]}}, "batching.buckets", "rising"),
    ({"fields": TEXT, "batching": {"buckets": 2, "max_padding": 0.1}}, "batching.max_padding", "no effect"),
    ({"fields": TEXT, "batching": {"buckets": [4], "bucket_shares": [1]}}, "batching.bucket_shares", "2 buckets"),
    ({"fields": TEXT, "batching": {"bucket_shares": [1]}}, "batching.bucket_shares", "without buckets"),
    ({"fields": TEXT, "batching": {"pack": 8, "max_tokens": 4}}, "batching.max_tokens", "one packed row"),
    ({"fields": {**TEXT, "y": {"kind": "text"}}, "batching": {"pack": 8}}, "fields.y", "follows: x"),
    (
        {"fields": {"x": {"kind": "text", "pad": {"side": "left"}}}, "batching": {"pack": 8}},
        "fields.x.pad.side",
        "pack",
    ),
    ({"fields": {**TEXT, "x_mask": {"kind": "label"}}}, "fields.x.outputs", "collides"),
    ({"fields": {**TEXT, "y": {"kind": "text", "follows": "x", "length": {"max": 3}}}}, "fields.y.length", "follower"),
    (
        {"fields": {**TEXT, "y": {"kind": "text", "follows": "x"}, "z": {"kind": "text", "follows": "y"}}},
        "fields.z.follows",
        "follows too",
    ),
]


@pytest.mark.parametrize(
    ("recipe", "key", "remedy"),
    [({"fields": {"x": field}}, f"fields.x.{key}", remedy) for field, key, remedy in FIELDS] + RECIPES,
)
def test_is_refused(recipe, key, remedy):
    with pytest.raises(varlen.RecipeError) as caught:
        varlen.build_collator(recipe)
    assert str(caught.value).startswith(f"{key}:")
    assert remedy in str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"transforms": {"xx": abs}}, "Did you mean 'x'"),
        ({"transforms": {"x": 3}}, "callable"),
        ({"transforms": abs}, "dict of callables"),
        ({"tokenizer": {"y": "bytes"}}, "allowed: x"),
        ({"tokenizer": 3}, "expected a tokenizer"),
    ],
)
def test_arguments_are_checked(options, words):
    with pytest.raises(varlen.RecipeError, match=words):
        varlen.build_collator({"fields": TEXT}, **options)


def test_errors_are_value_errors():
    assert issubclass(varlen.RecipeError, varlen.VarlenError)
    assert issubclass(varlen.SampleError, varlen.VarlenError)
    assert issubclass(varlen.VarlenError, ValueError)


@pytest.mark.parametrize("error", [varlen.SampleError("bad", "too_long", "x", 1, 7), DataError("bad", 3, "a.csv")])
def test_errors_come_whole_out_of_a_worker(error):
    sent = pickle.loads(pickle.dumps(error))
    assert (type(sent), str(sent), vars(sent)) == (type(error), str(error), vars(error))
