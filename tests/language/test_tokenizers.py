"""Tokenizers for targets, for texts that continue another, and with options."""

import pytest

from varlen import RecipeError
from varlen.features.tokenizers import open_tokenizer
from varlen.features.tokenizers.pretrained import load


def sentencepiece_like(style):
    """Llama's two ways to put a space before a text: in the normalizer, and in the pre-tokenizer."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    tokens = ["<unk>", *"▁天气:很好thegod\n", "▁t", "▁g", "▁很"]
    merges = [("▁", "t"), ("▁", "g"), ("▁", "很")]
    backend = Tokenizer(models.BPE({t: at for at, t in enumerate(tokens)}, merges, unk_token="<unk>", fuse_unk=True))
    if style == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return backend


def in_two_parts(tokenizer, first, second):
    encode = tokenizer.encode_continued if tokenizer.is_continued(first) else tokenizer.encode
    return tokenizer.encode([first])[0] + encode([second])[0]


@pytest.mark.parametrize("style", ["normalizer", "pre-tokenizer"])
@pytest.mark.parametrize(
    "texts", [("天气:", "很好"), ("the:", " good"), ("the: ", "good"), ("the\n", "good"), ("", "go")]
)
def test_parts_gain_no_space(style, texts):
    backend = sentencepiece_like(style)
    ids = in_two_parts(open_tokenizer(backend, "x"), *texts)
    assert "".join(map(backend.id_to_token, ids)) == "".join(backend.encode("".join(texts)).tokens)


def test_an_unknown_first_character_is_kept():
    backend = sentencepiece_like("normalizer")
    [(ids, spans)] = open_tokenizer(backend, "x").encode_spans(["ßgo"], continued=True)
    assert (list(map(backend.id_to_token, ids)), spans) == (["<unk>", "g", "o"], [(0, 1), (1, 2), (2, 3)])


@pytest.mark.parametrize("texts", [("Answer:", "yes"), ("Answer: ", "yes"), ("Answer:\n", "yes"), ("Answer:", " yes")])
def test_parts_lose_no_space_where_the_tokenizer_trims(t5, texts):
    ids = in_two_parts(open_tokenizer(t5, "x"), *texts)
    assert t5.decode(ids) == t5.decode(t5.encode("".join(texts), add_special_tokens=False))


def test_a_tokenizer_that_adds_no_space_is_left_alone(gpt2, bert):
    assert not open_tokenizer(gpt2, "x").is_continued("a") and not open_tokenizer(bert, "x").is_continued("a")


def nllb(**languages):
    from transformers import NllbTokenizer

    tokens = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz"]
    return NllbTokenizer(vocab={token: at for at, token in enumerate(tokens)}, **languages)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_target_has_the_targets_language(legacy):
    original = nllb(src_lang="eng_Latn", tgt_lang="fra_Latn", legacy_behaviour=legacy)
    source = open_tokenizer(original, "x")
    target = source.as_target("x")
    assert [*target.head, *target.encode(["oui"])[0], *target.tail] == original(text_target="oui")["input_ids"]
    assert [*source.head, *source.encode(["yes"])[0], *source.tail] == original("yes")["input_ids"]
    assert (target.head, target.tail) != (source.head, source.tail)


def test_options_reach_the_tokenizer():
    tokenizer = load("openai/whisper-tiny", "x", {"language": "de", "task": "translate"})
    assert tokenizer.pieces(tokenizer.head[:3]) == ["<|startoftranscript|>", "<|de|>", "<|translate|>"]
    assert tokenizer.decoder_start() == tokenizer.head[0]
    assert load("google-t5/t5-small", "x").decoder_start() == 0


@pytest.mark.parametrize(
    "key", ["trust_remote_code", "revision", "tokenizer_file", "proxies", "token", "chat_template", "auto_map", "vocab"]
)
def test_an_option_that_names_code_a_file_or_a_host_is_refused(tmp_path, key):
    with pytest.raises(RecipeError, match=rf"x\.options\.{key}: not allowed"):
        load(str(tmp_path), "x", {key: True})
