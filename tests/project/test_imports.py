"""The core stands on torch, NumPy and OmegaConf alone."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import varlen
from tests.helpers import one
from tests.integrations.conftest import byte_tokenizer

EXTRAS = "librosa torchaudio soundfile soxr scipy nibabel pydicom tifffile PIL transformers tokenizers tiktoken"
EXTRAS += " datasets jinja2 hypothesis rich matplotlib pyarrow accelerate lightning"


def test_importing_and_batching_ids_loads_no_extra():
    program = """
import sys, torch
before = set(sys.modules)
import varlen
assert varlen.build_collator("logs")(["ab", [1]])["text_lengths"].tolist() == [2, 1]
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "varlen" in loaded
    assert not set(loaded) & set(EXTRAS.split())


@pytest.mark.parametrize(
    ("module", "field", "extra"),
    [
        ("transformers", {"kind": "text", "tokenizer": "gpt2"}, "text"),
        ("tokenizers", {"kind": "text", "tokenizer": "tokenizer.json"}, "text"),
        ("tiktoken", {"kind": "text", "tokenizer": {"tiktoken": "p50k_base"}}, "text"),
        ("librosa.filters", {"kind": "audio", "mfcc": {}}, "audio"),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, module, field, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(varlen.VarlenError, match=rf"varlen\[{extra}\]"):
        one(field["kind"], **field)


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [("--help", ""), ("recipes", ""), ("schema", "torch"), ("suggest d.csv", "torch rich")],
)
def test_a_command_imports_only_what_it_needs(tmp_path, arguments, needed):
    (tmp_path / "d.csv").write_text("text,label\ngood film,1\nbad film,0\n")
    program = f"""
import sys
{"import torch" * ("torch" in needed)}
before = set(sys.modules)
from varlen.cli import main
assert main(sys.argv[1:]) == 0
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}}, file=sys.stderr)
"""
    command = [sys.executable, "-c", program, *arguments.replace("d.csv", str(tmp_path / "d.csv")).split()]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stderr.split()
    assert set(loaded) & {"torch", *EXTRAS.split()} <= set(needed.split())


@pytest.mark.parametrize("chat", [False, True])
def test_a_package_that_a_tokenizer_lacks_drops_no_sample(monkeypatch, chat):
    def lacking(*arguments, **options):
        raise ImportError("jinja2 is too old")

    tokenizer = byte_tokenizer() if chat else SimpleNamespace(encode=lambda text: [1])
    monkeypatch.setattr(tokenizer, "apply_chat_template" if chat else "encode", lacking)
    with pytest.raises(ImportError, match="missing or too old: jinja2"):
        collate = one(chat=chat, top={"on_error": "reject"}, options={"tokenizer": tokenizer})
        collate([{"x": [{"role": "user", "content": "Hi"}] if chat else "Hi"}])
