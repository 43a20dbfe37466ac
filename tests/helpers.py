import json

import pytest
import torch

import varlen
from varlen.features.processors import load_pretrained

FSDP_RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # not in torch 2.6


def one(kind="text", /, *, top=None, options=None, **field):
    """A collator of one field, `x`. `top` holds the recipe's other keys, and `options` go to build_collator."""
    return varlen.build_collator({"fields": {"x": {"kind": kind, **field}}, **(top or {})}, **(options or {}))


def many(*, top=None, options=None, **fields):
    return varlen.build_collator({"fields": fields, **(top or {})}, **(options or {}))


def crop(most, **more):
    return {"source": "noise", "max": most, **more}


def window(most, **more):
    return {"source": "outlier", "policy": "window", "max": most, **more}


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def lists(batch, key="x"):
    return [sample.tolist() for sample in batch.unpad(key)]


def assert_names(error, *facts):
    """The message has each of these facts, in whatever words stand around them."""
    assert [fact for fact in facts if fact not in str(error)] == [], str(error)


def import_monai():
    """MONAI, or a skip. Its release 1.6 cannot be imported beside a torch without `torch.jit.interface`."""
    try:
        return pytest.importorskip("monai")
    except AttributeError as error:
        pytest.skip(f"MONAI cannot be imported beside torch {torch.__version__}: {error}")


def pretrained(name, auto_class="AutoTokenizer", **options):
    """What transformers loads by this name, shared with recipes that name it. A test must not change it."""
    return load_pretrained(auto_class, name, "a test", "", **options)
