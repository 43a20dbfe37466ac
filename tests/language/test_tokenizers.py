"""Tokenizers for targets, for texts that continue another, and with options."""

import pytest

from tests.helpers import lists, many, one
from varlen import RecipeError
from varlen.features.tokenizers import open_tokenizer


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
    """The ids of the two texts as two values, which must equal those with either as literal text."""
    forms = [[{"key": "a"}, {"key": "b"}], [{"key": "a"}, {"template": second}]]
    forms += [[{"template": first}, {"key": "b"}]] * bool(first)
    options = {"tokenizer": tokenizer}
    ids, *others = (
        lists(one(parts=parts, eos=False, options=options)([{"a": first, "b": second}]))[0] for parts in forms
    )
    assert others == [ids] * len(others)
    return ids


@pytest.mark.parametrize("style", ["normalizer", "pre-tokenizer"])
@pytest.mark.parametrize(
    "texts", [("天气:", "很好"), ("the:", " good"), ("the: ", "good"), ("the\n", "good"), ("", "go")]
)
def test_parts_gain_no_space(style, texts):
    backend = sentencepiece_like(style)
    ids = in_two_parts(backend, *texts)
    assert "".join(map(backend.id_to_token, ids)) == "".join(backend.encode("".join(texts)).tokens)


def test_an_unknown_first_character_is_kept():
    backend = sentencepiece_like("normalizer")
    [(ids, spans)] = open_tokenizer(backend, "x").tokenize(["ßgo"], continued=True)
    assert (list(map(backend.id_to_token, ids)), spans.tolist()) == (["<unk>", "g", "o"], [[0, 1], [1, 2], [2, 3]])


@pytest.mark.parametrize("texts", [("Answer:", "yes"), ("Answer: ", "yes"), ("Answer:\n", "yes"), ("Answer:", " yes")])
def test_parts_lose_no_space_where_the_tokenizer_trims(t5, texts):
    ids = in_two_parts(t5, *texts)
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
    collate = many(en={"kind": "text"}, fr={"kind": "sequence_label"}, options={"tokenizer": original})
    batch, expected = collate([("yes", "oui")]), original("yes", text_target="oui")
    assert (lists(batch, "en"), lists(batch, "fr")) == ([expected["input_ids"]], [expected["labels"]])
    assert original.convert_tokens_to_ids("fra_Latn") in expected["labels"]


def test_a_target_language_that_the_tokenizer_lacks():
    with pytest.raises(RecipeError, match="tgt_lang"):
        one("sequence_label", options={"tokenizer": nllb(tgt_lang="french")})


def test_labels_lack_the_start_token_that_whisper_adds():
    from transformers import AutoProcessor

    options = {"language": "de", "task": "translate"}
    processor = AutoProcessor.from_pretrained("openai/whisper-tiny", **options)
    expected = processor.tokenizer("Ja")["input_ids"]
    assert processor.tokenizer.decode(expected[:3]) == "<|startoftranscript|><|de|><|translate|>"
    named = {"tokenizer": {"huggingface": "openai/whisper-tiny", "options": options}}
    assert lists(one("sequence_label", **named)(["Ja"])) == [expected]
    for given in (named, {"options": {"processor": processor}}):
        assert lists(one("sequence_label", outputs="huggingface", **given)(["Ja", expected])) == [expected[1:]] * 2


def test_labels_lack_the_decoder_start_of_the_recipe_under_any_tokenizer(bert):
    field = {"decoder_start": 101, "outputs": {"preset": "huggingface", "decoder_inputs": "d"}}
    for tokenizer in (bert, bert.backend_tokenizer):
        assert lists(one("sequence_label", **field, options={"tokenizer": tokenizer})(["a"])) == [[1037, 102]]


def test_labels_keep_a_start_token_that_the_model_does_not_add(roberta):
    collate = one("sequence_label", outputs="huggingface", options={"tokenizer": roberta})
    assert lists(collate(["Yes"])) == [roberta("Yes")["input_ids"]]


@pytest.mark.parametrize(
    "key", ["trust_remote_code", "revision", "tokenizer_file", "proxies", "token", "chat_template", "auto_map", "vocab"]
)
def test_an_option_that_names_code_a_file_or_a_host_is_refused(tmp_path, key):
    with pytest.raises(RecipeError, match=rf"x\.tokenizer\.options\.{key}: not allowed"):
        one(tokenizer={"huggingface": str(tmp_path), "options": {key: True}})


def with_dropout():
    from tokenizers import Tokenizer, models

    return Tokenizer(models.BPE({"天": 0, "气": 1, "天气": 2}, [("天", "气")], dropout=0.5))


@pytest.mark.parametrize(
    ("field", "sample"),
    [
        ({}, "天气" * 40),
        ({}, ["天气" * 40]),
        ({"outputs": {"offsets": "offsets"}}, "天气" * 40),
        ({"pair": ["a", "b"]}, {"a": "天气" * 40, "b": "天"}),
        ({"parts": [{"key": "a"}, {"key": "b"}], "outputs": {"offsets": "offsets"}}, {"a": "天", "b": "天气" * 40}),
    ],
)
def test_a_random_tokenizer_draws_anew_for_equal_texts(field, sample):
    batch = one(**field, options={"tokenizer": with_dropout()})([sample] * 32)
    assert len(set(map(tuple, lists(batch)))) > 1
    for ids, offsets in zip(batch.unpad("x"), batch.unpad("offsets") if "offsets" in batch else ()):
        assert (offsets[:, 1] - offsets[:, 0]).tolist() == [2 if each == 2 else 1 for each in ids]


def test_alternatives_share_one_draw_of_their_prompt():
    collate = one(parts=[{"key": "a"}, {"key": {"each": ["b", "c"]}}], options={"tokenizer": with_dropout()})
    chosen, rejected = lists(collate([{"a": "天气" * 40, "b": "天", "c": "气"}]))
    assert chosen[:-1] == rejected[:-1]
