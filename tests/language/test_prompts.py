"""Parts, pairs, targets and the tokenizers, on text small enough to read."""

import pickle

import numpy as np
import pytest
import torch

import varlen
from tests.helpers import crop, lists, many, one, window

PARTS = [{"key": "q", "template": "Q:{}|", "learn": False}, {"key": "a", "template": "={}"}]
NAMES = {254: "^", 255: "$", -100: "_"}


def spelt(batch, key="x"):
    return ["".join(NAMES.get(each) or chr(each) for each in ids) for ids in lists(batch, key)]


def instruct(**field):
    return one(**{"tokenizer": "bytes", "parts": PARTS, "bos": True, "eos": True, "targets": {}, **field})


def head(most, **more):
    return crop(most, anchor="head", **more)


@pytest.mark.parametrize(
    ("field", "inputs", "targets"),
    [
        ({}, "^Q:abc|=xyz$", "_______=xyz$"),
        ({"targets": {"shift": True}}, "^Q:abc|=xyz", "______=xyz$"),
        ({"length": head(10)}, "^Q:abc|=x$", "_______=x$"),
        ({"length": head(9), "targets": {"shift": True}}, "^Q:abc|=x", "______=x$"),
        ({"length": head(10), "eos": "if_complete"}, "^Q:abc|=xy", "_______=xy"),
        ({"length": head(10, cut_first="q")}, "^Q:c|=xyz$", "_____=xyz$"),
        ({"length": head(7, cut_first="q")}, "^Q:|=x$", "____=x$"),
        ({"length": head(11, cut_first="a")}, "^Q:abc|=yz$", "_______=yz$"),
        ({"length": head(10, cut_first="q", keep_first=3)}, "^Q:a|=xyz$", "_____=xyz$"),
        ({"length": head(8), "targets": {"if_none": "keep"}}, "^Q:abc|$", "________"),
        ({"length": crop(4, anchor="tail"), "bos": False}, "xyz$", "_yz$"),
        ({"parts": PARTS[::-1]}, "^=xyzQ:abc|$", "_=xyz_______"),
    ],
)
@pytest.mark.parametrize(
    "form", [str, lambda text: list(text.encode()), lambda text: np.frombuffer(text.encode(), "B")]
)
def test_what_is_kept_and_learned(field, inputs, targets, form):
    batch = instruct(**field)([{"q": form("abc"), "a": form("xyz")}])
    assert (spelt(batch), spelt(batch, "labels")) == ([inputs], [targets])


def test_generation_takes_the_same_field():
    batch = instruct(generate=True, targets={"shift": True})([{"q": "abc", "a": "x"}, {"q": "a"}])
    assert (spelt(batch), list(batch)) == (["^Q:abc|", "^Q:a|"], ["x", "x_mask", "x_lengths"])
    assert batch["x"][1, :3].tolist() == [0, 0, 254]


@pytest.mark.parametrize(("sample", "length"), [({"q": "a", "a": ""}, {}), ({"q": "abc", "a": "x"}, head(8))])
def test_nothing_to_learn(sample, length):
    good = {"q": "", "a": "x"}
    collate = instruct(length=length)
    assert (collate([sample, good]).kept, collate.stats().reasons) == ([1], {"no_targets": 1})
    with pytest.raises(varlen.SampleError, match=r"sample 0 .* no token to learn"):
        instruct(length=length, targets={"if_none": "raise"})([sample, good])


def test_one_token_cannot_be_learned_and_an_absent_field_need_not_be():
    assert one(targets={}, optional=True)([{"x": [1]}, {"x": []}, {"x": [1, 2]}, {}]).kept == [2, 3]


def test_followers_align_with_shifted_inputs():
    collate = many(x={"kind": "text", "bos": 9, "targets": {"shift": True}}, w={"kind": "array", "follows": "x"})
    batch = collate([([1, 2, 3], np.array([0.5, 1.5, 2.5]))])
    assert [batch[key].tolist() for key in ("x", "labels", "w")] == [[[9, 1, 2]], [[1, 2, 3]], [[0, 0.5, 1.5]]]


def test_time_first_targets():
    batch = one(targets={}, out_axis=0)([[1, 2, 3], [4, 5]])
    assert (batch["labels"].tolist(), batch["x_mask"].shape) == ([[-100, -100], [2, 5], [3, -100]], (2, 3))
    assert lists(batch, "labels") == [[-100, 2, 3], [-100, 5]]


def test_braces_and_references_in_a_text_stay_text():
    text = "{} {0} {x} ${oc.env:HOME} }{"
    assert spelt(instruct()([{"q": text, "a": "{}"}])) == [f"^Q:{text}|={{}}$"]


def test_cut_first_spares_a_template_whose_space_joins_the_value(gpt2):
    parts = [{"key": "q", "template": "User: {}\nAssistant:", "learn": False}, {"key": "a", "template": " {}"}]
    for most, expected in ((7, "User: three\nAssistant: yes"), (6, "User:\nAssistant: yes")):
        collate = one(parts=parts, length=head(most, cut_first="q"), options={"tokenizer": gpt2})
        assert gpt2.decode(collate([{"q": "one two three", "a": "yes"}])["x"][0]) == expected


def test_special_tokens_come_once(bert):
    parts = [{"key": 0}, {"key": 1}]
    for field in ({}, {"bos": True, "eos": True}):
        batch = one(parts=parts, options={"tokenizer": bert}, **field)([("a", "b")])
        assert bert.decode(batch["x"][0]) == "[CLS] a b [SEP]"
    assert lists(one(options={"tokenizer": bert})([[5], "a", []])) == [[5], [101, 1037, 102], []]
    assert lists(one(bos=False, eos=7, options={"tokenizer": bert})([[5], "a"])) == [[5, 7], [1037, 7]]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda ids: bytes(ids).decode("latin-1")])
@pytest.mark.parametrize(
    ("length", "ids", "values"), [({}, [5, 6, 7, 2], [1, 2, 3, 4]), (head(3), [5, 6, 2], [1, 2, 4])]
)
def test_ids_that_end_in_eos_get_no_second_one(form, length, ids, values):
    class Codes:
        eos_token_id = 2

        def encode(self, text):
            return map(ord, text)

    text = {"kind": "text", "eos": True, "length": length, "targets": {}}
    collate = many(x=text, y={"kind": "array", "follows": "x"}, options={"tokenizer": Codes()})
    batch = collate([{"x": form([5, 6, 7, 2]), "y": [1, 2, 3, 4]}, {"x": form([5, 6]), "y": [1, 2]}])
    assert (lists(batch), lists(batch, "y")) == ([ids, [5, 6, 2]], [values, [1, 2, 0]])
    assert lists(batch, "labels")[0] == [-100, *ids[1:]]


def test_special_tokens_come_once_from_arrow_from_parts_and_under_a_mask():
    import pyarrow as pa

    rows = [{"x": [1, 5, 2], "mask": [0, 1, 1], "a": [6, 2]}, {"x": [5], "mask": [1], "a": [6]}]
    for data in (rows, pa.Table.from_pylist(rows)):
        for field, expected in [
            ({}, [1, 5, 2]),
            ({"targets": {"learn": "mask"}}, [1, 5, 2]),
            ({"parts": [{"key": "a"}]}, [1, 6, 2]),
        ]:
            recipe = {"fields": {"x": {"kind": "text", "bos": 1, "eos": 2, **field}}, "batching": {"batch_size": 2}}
            [batch] = varlen.build_loader(recipe, data, train=False)
            assert lists(batch) == [expected] * 2


@pytest.mark.parametrize(("answer", "last_label"), [([8, 2], -100), ([8], -100), ([2], 2)])
def test_an_answers_own_eos_is_not_learned_once_the_rest_of_it_is_cut_away(answer, last_label):
    parts = [{"key": 0, "learn": False}, {"key": 1}]
    batch = one(parts=parts, eos=2, length=head(3), targets={"if_none": "keep"})([([5, 6, 7], answer)])
    assert (lists(batch), lists(batch, "labels")) == ([[5, 6, 2]], [[-100, -100, last_label]])


def test_words_where_a_string_belongs_are_not_blamed_on_the_tokenizer():
    with pytest.raises(varlen.SampleError, match="Join the list"):
        instruct()([{"q": ["a", "b"], "a": "c"}])
    with pytest.raises(varlen.SampleError, match="all strings"):
        one(tokenizer="bytes")([["a", None]])


def test_a_pair_with_a_follower_and_no_template():
    text = {"kind": "text", "tokenizer": "bytes", "pair": [0, 1], "eos": True, "length": crop(6, anchor="tail")}
    collate = many(x={**text, "outputs": {"token_types": "t"}}, y={"kind": "sequence_label", "follows": "x", "key": 2})
    batch = collate([("abcd", "efg", list(range(7))), ("", "e", [0])])
    assert (spelt(batch), lists(batch, "t")) == (["bcdfg$", "e$"], [[0, 0, 0, 1, 1, 1], [1, 1]])
    assert lists(batch, "y") == [[1, 2, 3, 5, 6, -100], [0, -100]]


@pytest.mark.parametrize("tags", [[1, 2, 3], np.array([1, 2, 3], np.uint8)])
def test_a_cut_inside_a_word_gives_its_rest_no_tag(tags):
    def collate(**length):
        text = {"kind": "text", "tokenizer": "bytes", "bos": True, "length": crop(5, **length)}
        batch = many(x=text, y={"kind": "sequence_label", "follows": "x"})(
            [{"x": ["ab", "cde", "fg"], "y": tags, "keep": [True, False, False]}]
        )
        return spelt(batch) + lists(batch, "y")

    assert collate(anchor="tail") == ["^defg", [-100, -100, -100, 3, -100]]
    assert collate(anchor="tail", protect="keep") == ["^abfg", [-100, 1, -100, 3, -100]]


@pytest.mark.parametrize(("side", "expected"), [("right", [[7, 1, 2], [7, 4, 8]]), ("left", [[7, 1, 2], [8, 8, 7]])])
def test_decoder_inputs(side, expected):
    field = {"decoder_start": 7, "decoder_pad": 8, "outputs": {"decoder_inputs": "d"}, "pad": {"side": side}}
    assert one("sequence_label", **field)([[1, 2, 3], [4]])["d"].tolist() == expected


MASKED = {"tokenizer": "bytes", "bos": True, "eos": True, "targets": {"objective": "masked"}}


def test_masking_follows_berts_shares():
    torch.manual_seed(0)
    batch = one(**MASKED)(["a" * 500, "a" * 250] * 200)
    ids, chosen = batch["x"], batch["labels"] != -100
    assert set(batch["labels"].unique().tolist()) == {-100, ord("a")}
    assert set(ids[~chosen].unique().tolist()) == {0, ord("a"), 254, 255}
    assert chosen.sum() / 150_000 == pytest.approx(0.15, abs=0.004)
    shares = [(ids[chosen] == token).float().mean().item() for token in (253, ord("a"))]
    assert shares == pytest.approx([0.8, 0.1], abs=0.008)
    assert set(ids[chosen].tolist()) == set(range(1, 254))
    assert len({str(row) for row in chosen.tolist()}) == 400


def test_masking_takes_at_least_one_token_and_never_a_special_one():
    collate = one(**{**MASKED, "targets": {"objective": "masked", "rate": 1e-9}}, length=window(9))
    batch = collate(["ab", [254, 253, 5, 0, 255], "", [255]] * 20)
    assert collate.stats().reasons == {"no_targets": 40}
    assert [sum(each != -100 for each in row) for row in lists(batch, "labels")] == [1] * 40
    assert set(batch["labels"].unique().tolist()) == {-100, 5, ord("a"), ord("b")}


def test_masking_is_fixed_for_each_sample_in_evaluation():
    texts = ["the quick brown fox" * 3, "jumps over the lazy dog" * 3]
    evaluate, train = one(**MASKED, options={"train": False}), one(**MASKED)
    assert (
        lists(evaluate(texts)) == lists(evaluate(texts[::-1]))[::-1] == [lists(evaluate([text]))[0] for text in texts]
    )
    assert lists(train(texts)) != lists(train(texts))


def test_a_tokenizer_json_is_neither_truncating_nor_far_from_its_recipe(tmp_path, bert):
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(bert.backend_tokenizer.to_str())
    backend.enable_truncation(3)
    backend.enable_padding(length=9)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "recipe.yaml").write_text("fields: {x: {kind: text, tokenizer: tokenizer.json}}")
    for collate in (varlen.build_collator(tmp_path / "recipe.yaml"), one(options={"tokenizer": backend})):
        assert lists(pickle.loads(pickle.dumps(collate))(["a b c d"])) == [bert.encode("a b c d")]
    assert backend.truncation["max_length"] == 3


def test_unknown_tokens_are_counted(bert, gpt2):
    collate = one(options={"tokenizer": bert})
    collate(["a \N{SNOWMAN}", "a b c d"])
    assert collate.stats().fields["x"].unknown_rate == 0.1
    collate = one(eos=True, options={"tokenizer": gpt2})
    assert collate(["a", "a b"])["x"].tolist() == [[64, 50256, 50256], [64, 275, 50256]]
    assert collate.stats().fields["x"].unknown_rate == 0


def test_text_that_spells_a_special_token(gpt2):
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
    encoding = tiktoken.Encoding("own", pat_str=r" ?\S+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 257})
    collate = pickle.loads(pickle.dumps(one(eos=True, options={"tokenizer": encoding})))
    batch = collate(["ab", "<|endoftext|>", ["ab", "c"]])
    assert lists(batch) == [[256, 257], [*b"<|endoftext|>", 257], [32, 256, 32, 99, 257]]
    assert batch["x"][0, -1] == 257
    assert lists(one(options={"tokenizer": gpt2})(["<|endoftext|>"])) == [[50256]]


def test_a_window_with_nothing_to_mask_is_kept_if_its_sample_has_something(bert):
    collate = one(targets={"objective": "masked"}, length=window(6), options={"tokenizer": bert})
    batch = collate([*["[SEP]" * 30 + " word"] * 20, "[SEP]" * 30])
    assert (batch.size, collate.stats().reasons) == (20, {"no_targets": 1})


def test_a_tokenizer_written_in_python():
    from transformers import ByT5Tokenizer

    class Own:
        pad_token_id = 7

        def encode(self, text):
            return map(len, text.split())

    slow = ByT5Tokenizer()
    assert lists(one(pair=[0, 1], options={"tokenizer": slow})([("ab", "c")])) == [slow.encode("ab", "c")]
    assert one(options={"tokenizer": Own()})(["a bc", "def"])["x"].tolist() == [[1, 2], [3, 7]]
