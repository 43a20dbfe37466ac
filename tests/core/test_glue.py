"""Followers of learned tokens, labels and draws of alternatives, paths through lists, and `shift_labels`."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

import varlen
from tests.helpers import crop, lists, many, one, pretrained

PARTS = [{"key": "q", "learn": False}, {"key": "a"}]
LEARNED = {"kind": "array", "follows": "ids", "follow_only": "learned"}
ROLLOUTS = [{"q": [1, 2], "a": [3, 4, 5], "x": [0.5, 1.5, 2.5]}, {"q": [6], "a": [7], "x": [9.0]}]


@pytest.mark.parametrize(
    ("text", "batching"),
    [
        ({}, {}),
        ({"pad": {"side": "left"}, "bos": 99}, {}),
        ({}, {"pack": "flat"}),
        ({"targets": {"shift": True}}, {"pack": 8}),
        ({"length": crop(4, anchor="tail")}, {}),
        ({"length": crop(2, anchor="tail"), "targets": {"if_none": "keep"}}, {}),
        ({"length": {"policy": "split", "max": 3, "overlap": 2}}, {}),
        ({"length": {"policy": "split", "max": 3}, "targets": {"shift": True}, "eos": 8}, {}),
    ],
)
def test_values_of_learned_tokens_lie_under_their_targets_once(text, batching):
    ids = {"kind": "text", "parts": PARTS, "targets": {}, **text}
    batch = many(ids=ids, x=LEARNED, top={"batching": batching})(ROLLOUTS)
    under = torch.tensor([0, 0, 0, 0.5, 1.5, 2.5, 0, 9, 0])
    assert torch.equal(batch["x"], under[batch["labels"].clamp(min=0)])


@pytest.mark.parametrize("number", [2, 2.0, np.float32(2), torch.tensor(2.0)])
def test_one_number_stands_for_every_learned_token(number):
    collate = many(ids={"kind": "text", "parts": PARTS, "eos": 8}, x=LEARNED)
    assert collate([{**ROLLOUTS[0], "x": number}, ROLLOUTS[1]])["x"].tolist() == [
        [0, 0, 2, 2, 2, 2],
        [0, 9, 0, 0, 0, 0],
    ]


def test_learned_tokens_take_vectors_and_alternatives_and_their_count_is_checked():
    ids = {"kind": "text", "parts": [PARTS[0], {"key": {"each": "a"}}]}
    collate = many(ids=ids, x={**LEARNED, "key": {"each": "x"}, "pad": {"value": -1}})
    batch = collate([{"q": [1], "a": [[2], [3, 4]], "x": [np.ones((1, 2)), np.full((2, 2), 2)]}])
    assert lists(batch) == [[[-1, -1], [1, 1]], [[-1, -1], [2, 2], [2, 2]]]
    assert lists(collate([{"q": [1], "a": [[2], [3, 4]], "x": [1, 2]}])) == [[-1, 1], [-1, 2, 2]]
    with pytest.raises(varlen.SampleError, match=r"has 1 values.* 2 learned tokens"):
        collate([{"q": [1], "a": [[3, 4]], "x": [[1.0]]}])


def test_a_table_may_give_one_number_or_a_list(tmp_path):
    (tmp_path / "a.csv").write_text('q,a,x,y\n[1],"[2, 3]",0.5,"[1, 2]"\n')
    recipe = {"fields": {"ids": {"kind": "text", "parts": PARTS}, "x": LEARNED, "y": LEARNED}}
    batch = varlen.build_collator(recipe)(varlen.DataFile(tmp_path / "a.csv", recipe))
    assert (lists(batch), lists(batch, "y")) == ([[0, 0.5, 0.5]], [[0, 1, 2]])


@pytest.mark.parametrize("leader", [{"kind": "array"}, {"kind": "text", "targets": {"objective": "masked"}}])
def test_follow_only_needs_fixed_learned_tokens(leader):
    with pytest.raises(varlen.RecipeError, match=r"fields\.x\.follow_only"):
        many(ids=leader, x=LEARNED)


def test_a_label_with_each_comes_in_the_order_of_the_rows():
    samples = [{"c": [1], "r": [2], "good": 10, "bad": 20}, {"c": [3], "r": [4], "good": 30, "bad": 40}]
    samples = [{**each, "both": [each["good"], each["bad"]]} for each in samples]
    ids = {"kind": "text", "key": {"each": ["c", "r"]}}
    for key in (["good", "bad"], "both"):
        batch = many(y={"kind": "label", "key": {"each": key}}, ids=ids)(samples)
        assert batch["y"].tolist() == (batch["ids"][:, 0] * 10).tolist() == [10, 30, 20, 40]
    collate = many(ids=ids, y={"kind": "label", "key": {"each": "both"}}, top={"on_error": "reject"})
    assert collate([{**samples[0], "both": [1]}, samples[1]])["y"].tolist() == [30, 40]
    assert collate.stats().reasons == {"follower_length": 1}
    with pytest.raises(varlen.RecipeError, match=r"fields\.y\.follows: is missing.*ids, more"):
        many(ids=ids, more=ids, y={"kind": "label", "key": {"each": "both"}})


def test_sampled_alternatives_are_drawn_evenly_in_each_epoch_and_within_the_budget():
    samples = [{"n": [{"ids": [at] * (at + 1), "score": at} for at in range(count)]} for count in (1, 2, 5, 5, 6)]
    ids = {"kind": "text", "key": {"each": "n.*.ids", "sample": 2}}
    recipe = {"fields": {"x": ids, "y": {"kind": "label", "key": {"each": "n.*.score"}}}}
    recipe["batching"] = {"max_tokens": 20}
    loader, drawn = varlen.build_loader(recipe, samples), Counter()
    for _ in range(100):
        for batch in loader:
            assert batch["x"].numel() <= 20 and batch["x"][:, 0].tolist() == batch["y"].tolist()
            for index, scores in zip(batch.indices, batch["y"].split(batch["x_counts"].tolist())):
                assert scores.tolist() == sorted(set(scores.tolist())) and len(scores) == min(2, index + 1)
                drawn.update(scores.tolist() if index == 2 else [])
    assert len(drawn) == 5 and all(25 < count < 55 for count in drawn.values())
    evaluated = torch.cat([batch["y"] for batch in varlen.build_loader(recipe, samples, train=False)])
    assert evaluated.tolist() == [0] + [0, 1] * 4


def test_a_shared_prompt_is_cut_for_the_alternatives_that_were_drawn():
    parts = [PARTS[0], {"key": {"each": "a", "sample": 1}}]
    recipe = {"fields": {"x": {"kind": "text", "parts": parts, "length": crop(6, anchor="head", cut_first="q")}}}
    loader = varlen.build_loader({**recipe, "batching": {"max_tokens": 6}}, [{"q": [1] * 5, "a": [[2], [3, 3, 3]]}] * 9)
    assert {tuple(row) for batch in loader for row in lists(batch)} == {(1, 1, 1, 1, 1, 2), (1, 1, 1, 3, 3, 3)}


def test_a_star_goes_through_lists_and_records_of_lists():
    collate = one("array", key="rows.*.x")
    assert lists(collate([{"rows": [{"x": 1}, {"x": 2}]}, {"rows": {"x": [3]}}, {"rows": []}])) == [[1, 2], [3], []]
    with pytest.raises(varlen.SampleError, match=r"'rows\.\*\.x' is missing"):
        collate([{"rows": [{"y": 1}]}])


@pytest.mark.parametrize("form", ["list", "jsonl", "parquet", "datasets"])
def test_retrieval_with_sampled_negatives_equals_the_tokenizers_batches(form, tmp_path):
    import datasets

    def passages(word, count):
        return [{"title": f"{word} {at}", "text": f"about {word} " * (at + 1)} for at in range(count)]

    def field(key, count):
        title = {"key": {"each": f"{key}.*.title", "sample": count}, "template": "{} "}
        return {"kind": "text", "parts": [title, {"key": {"each": f"{key}.*.text"}}]}

    rows = [
        {"query": word, "positive_passages": passages(word, 2), "negative_passages": passages("not " + word, 3 + at)}
        for at, word in enumerate(["cats", "rivers", "tea", "maps"])
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (table := datasets.Dataset.from_list(rows)).to_parquet(tmp_path / "a.parquet")
    data = {"list": rows, "datasets": table}.get(form) or varlen.DataFile(tmp_path / f"a.{form}")
    fields = {"query": {"kind": "text"}, "positive": field("positive_passages", 1)}
    fields |= {"negatives": field("negative_passages", 2)}
    fields |= {"drawn": {"kind": "meta", "key": {"each": "negative_passages"}, "follows": "negatives"}}
    tokenizer = pretrained("google-bert/bert-base-uncased")
    loader = varlen.build_loader({"fields": fields, "batching": {"max_tokens": 400}}, data, tokenizer=tokenizer)
    seen = set()
    for batch in (batch for _ in range(12) for batch in loader):
        expected = tokenizer([f"{each['title']} {each['text']}" for each in batch["drawn"]], padding=True)
        assert batch["negatives"].tolist() == expected["input_ids"]
        assert batch["negatives_mask"].tolist() == expected["attention_mask"]
        assert (len(batch["positive"]), len(batch["negatives"])) == (batch.size, 2 * batch.size)
        for at, each in enumerate(batch["drawn"]):
            assert each in rows[batch.indices[at // 2]]["negative_passages"]
            seen.add(each["title"])
    assert len(seen) >= 17  # of 18


def test_the_policy_sample_takes_one_step_from_each_stretch():
    length, steps = crop(4, policy="sample"), list(range(10))
    batch = many(x={"kind": "text", "length": length}, y={"kind": "array", "follows": "x"})([(steps, steps)] * 200)
    assert [set(column) for column in batch["x"].T.tolist()] == [{0, 1}, {2, 3, 4}, {5, 6}, {7, 8, 9}]
    assert torch.equal(batch["x"], batch["y"].long())
    assert lists(one(length=length, options={"train": False})([steps, [1]])) == [[0, 3, 6, 9], [1]]


@pytest.mark.parametrize(("side", "pack"), [("right", None), ("left", None), ("right", 8), ("right", "flat")])
def test_shift_labels_give_a_transformers_model_the_loss_of_its_own_shift(side, pack):
    from transformers.loss.loss_utils import ForCausalLMLoss

    outputs, top = {"shift_labels": "shift_labels"}, {"batching": {"pack": pack}}
    batch = one(parts=PARTS, targets={}, outputs=outputs, pad={"side": side}, top=top)(ROLLOUTS)
    assert lists(batch, "shift_labels") == [[-100, 3, 4, 5, -100], [7, -100]]
    logits = torch.randn(*batch["x"].shape, 8)
    own = ForCausalLMLoss(logits, batch["labels"], 8)
    assert ForCausalLMLoss(logits, None, 8, shift_labels=batch["shift_labels"]) == own


def test_shift_labels_are_the_targets_where_those_are_shifted_and_need_causal_ones():
    batch = one(targets={"shift": True}, outputs={"shift_labels": "next"})([[1, 2, 3], [4, 5]])
    assert batch["next"].tolist() == batch["labels"].tolist() == [[2, 3], [5, -100]]
    with pytest.raises(varlen.RecipeError, match=r"outputs\.shift_labels.*causal"):
        one(targets={"objective": "masked"}, outputs={"shift_labels": "next"})
