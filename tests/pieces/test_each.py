"""`{each: ...}`: a row for each alternative."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import varlen
from tests.helpers import assert_names, crop, lists, many, one, window

PAIRS = [{"key": "prompt", "learn": False}, {"key": {"each": ["chosen", "rejected"]}}]


def test_a_list_of_keys_gives_its_rows_key_by_key():
    collate = many(x={"kind": "text", "parts": PAIRS, "outputs": {"learned": "answer"}}, margin={"kind": "label"})
    batch = collate([([1], [2, 3], [4], 7), None, {"prompt": [5, 5], "chosen": [6], "rejected": [7, 8], "margin": 9}])
    assert lists(batch) == [[1, 2, 3], [5, 5, 6], [1, 4], [5, 5, 7, 8]]
    assert [sum(row) for row in lists(batch, "answer")] == [2, 1, 1, 2]
    assert (batch["margin"].tolist(), batch.kept, batch.size, collate.stats().samples) == ([7, 9], [0, 2], 2, 3)


def test_a_key_that_holds_a_list_gives_its_rows_sample_by_sample_with_counts():
    collate = many(
        x={"kind": "text", "key": {"each": "negatives"}, "optional": True},
        tags={"kind": "sequence_label", "key": {"each": "tags"}, "follows": "x"},
    )
    first = {"negatives": [[1], [2, 3]], "tags": [[11], [12, 13]]}
    batch = collate([first, {"negatives": []}, {}, {"negatives": np.array([[4, 5]]), "tags": [[14, 15]]}])
    assert (lists(batch), lists(batch, "tags")) == ([[1], [2, 3], [4, 5]], [[11], [12, 13], [14, 15]])
    assert (batch["x_counts"].tolist(), batch["x_present"].tolist()) == ([2, 0, 0, 1], [True, False, False, True])


def test_a_bag_of_clips_is_cut_clip_by_clip_and_counts_as_one_sample():
    collate = one("audio", key={"each": "clips"}, length=crop(2))
    batch = collate([{"clips": [np.arange(6.0), np.arange(1.0), np.arange(4.0)]}])
    assert lists(batch) == [[2, 3], [0], [1, 2]]
    assert (collate.stats().samples, collate.stats().fields["x"].cropped) == (1, 1)


@pytest.mark.filterwarnings("ignore:.*no sample is left")
@given(
    prompt=st.integers(0, 12),
    answers=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    most=st.integers(3, 16),
    how=st.sampled_from([{"anchor": "head"}, {"anchor": "tail"}, {}, {"policy": "subsample"}]),
    cut_first=st.booleans(),
    eos=st.sampled_from([False, True, "if_complete"]),
)
def test_what_alternatives_share_is_cut_once_to_fit_the_longest(prompt, answers, most, how, cut_first, eos):
    def collator(key):
        length = crop(most, **how, cut_first="prompt" if cut_first else None)
        parts = [{"key": "prompt"}, {"key": key}, {"template": "\x7f"}]
        return one(parts=parts, tokenizer="bytes", bos=True, eos=eos, length=length, options={"train": False})

    sample = {"prompt": list(range(1, prompt + 1)), "answers": [list(range(50, 50 + size)) for size in answers]}
    rows = lists(collator({"each": "answers"})([sample]))
    longest = int(np.argmax(answers))
    assume(rows)  # the cut left no difference between two answers
    assert cut_first or rows[longest] == lists(collator(f"answers.{longest}")([sample]))[0]
    shared = [[token for token in row if not 50 <= token < 100] for row in rows]
    for row, own, size in zip(rows, shared, answers):
        assert len(row) <= most
        complete = row == [254, *sample["prompt"], *range(50, 50 + size), 127, 255]
        assert own == shared[longest] or (eos == "if_complete" and complete)
        assert len(row) - len(own) == min(size, most - len(own))


@pytest.mark.parametrize(
    ("how", "rows"),
    [
        ({"anchor": "head"}, [[1, 10, 11, 12], [1, 20, 21, 22]]),
        ({"anchor": "center"}, [[1, 13, 14, 15], [1, 23, 24, 25]]),
        ({"anchor": "tail"}, [[1, 16, 17, 18], [1, 24, 25, 26]]),
        ({"policy": "subsample"}, [[1, 10, 14, 18], [1, 20, 23, 26]]),
    ],
)
def test_a_shorter_alternative_is_cut_where_the_longest_is(how, rows):
    collate = one(parts=PAIRS, targets={}, length=crop(4, keep_first=1, **how))
    assert lists(collate([([1], list(range(10, 19)), list(range(20, 27)))])) == rows


def test_one_rejected_alternative_rejects_the_sample():
    collate = one(parts=PAIRS, targets={}, length={"source": "outlier", "max": 3})
    batch = collate([([1], [2], [3, 4, 5]), ([1], [], [2]), ([1], [2], [3])])
    assert (lists(batch), collate.stats().reasons) == ([[1, 2], [1, 3]], {"too_long": 1, "no_targets": 1})


def test_a_bad_value_is_blamed_on_its_sample():
    with pytest.raises(varlen.SampleError) as caught:
        one(parts=PAIRS, vocab_size=9, targets={})([([1], [2], [99]), ([1], [2], [3])])
    assert (caught.value.reason, caught.value.position) == ("out_of_range", 0)


def test_alternatives_are_repeated_for_each_piece_of_another_field():
    collate = many(
        doc={"kind": "text", "length": {"policy": "split", "max": 2}}, x={"kind": "text", "key": {"each": "x"}}
    )
    batch = collate([{"doc": [1, 2, 3], "x": [[7], [8]]}, {"doc": [4], "x": [[9]]}])
    assert (lists(batch), batch["x_counts"].tolist()) == ([[7], [8], [7], [8], [9]], [2, 2, 1])


@pytest.mark.parametrize(
    ("key", "sample", "reason", "facts"),
    [
        ("negatives", {"negatives": []}, "wrong_shape", ["'negatives'", "empty", "optional: true"]),
        ("negatives", {"negatives": "one text"}, "wrong_type", ["'negatives'", "list"]),
        ("negatives", {"negative": [[1]]}, "missing_key", ["'negatives'", "'negative'"]),
        ("negatives", {"negatives": [[1], None]}, "missing_key", ["alternative 1", "'negatives'", "None"]),
        (["a", "b"], {"a": [1], "b": None}, "missing_key", ["'b'"]),
    ],
)
def test_alternatives_that_are_not_there_are_an_error(key, sample, reason, facts):
    with pytest.raises(varlen.SampleError) as caught:
        one(key={"each": key})([{"negatives": [[1], [2]], "a": [1], "b": [2]}, sample])
    assert (caught.value.reason, caught.value.position) == (reason, 1)
    assert_names(caught.value, *facts)


@pytest.mark.parametrize(
    ("fields", "batching", "facts"),
    [
        ({"x": {"kind": "text", "key": {"each": []}}}, {}, ["fields.x", "empty"]),
        ({"x": {"kind": "label", "key": {"each": "a"}}}, {}, ["fields.x.key", "there is none"]),
        ({"x": {"kind": "text", "pair": [{"each": "a"}, {"each": ["b"]}]}}, {}, ["fields.x", "one form"]),
        ({"x": {"kind": "text", "key": {"each": "a"}}, "y": {"kind": "text", "follows": "x"}}, {}, ["fields.y.key"]),
        ({"x": {"kind": "text", "parts": PAIRS, "length": window(4)}}, {}, ["fields.x.length.policy", "draw"]),
    ],
)
def test_a_recipe_that_cannot_have_alternatives_says_why(fields, batching, facts):
    with pytest.raises(varlen.RecipeError) as caught:
        many(**fields, top={"batching": batching})
    assert_names(caught.value, *facts)


def test_alternatives_pack_into_one_flat_row():
    batch = one(parts=PAIRS, targets={}, outputs="huggingface", top={"batching": {"pack": "flat"}})(
        [([1], [2], [3]), ([4], [5], [6, 7])]
    )
    assert (batch["x"].tolist(), batch["cu_seq_lens_q"].tolist()) == ([[1, 2, 4, 5, 1, 3, 4, 6, 7]], [0, 2, 4, 6, 9])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_prompt_that_all_answers_repeat_as_ids_comes_once(form):
    parts = [{"key": "prompt", "learn": False}, {"key": {"each": ["chosen", "rejected"]}}]
    collate = many(x={"kind": "text", "parts": parts, "targets": {"objective": "causal"}})
    repeated = collate([{"prompt": form([1, 2]), "chosen": form([1, 2, 3]), "rejected": form([1, 2, 4, 5])}])
    assert (lists(repeated), repeated["labels"][0, :3].tolist()) == ([[1, 2, 3], [1, 2, 4, 5]], [-100, -100, 3])
    assert lists(collate([{"prompt": form([1]), "chosen": form([1, 3]), "rejected": form([4])}])) == [[1, 1, 3], [1, 4]]
