"""`packing: concat` for samples in hand: the rows are the documents end to end, cut at the row's width."""

import pytest

import varlen
from varlen.testing import check_batch

DOCUMENTS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9, 10], [11, 12]]
X = -100


def recipe(isolate=True, more=None, **field):
    fields = {"ids": {"kind": "text", "targets": {"objective": "causal"}, **field}, **(more or {})}
    return {"fields": fields, "batching": {"pack": 5, "packing": "concat", "isolate": isolate}}


def collated(cfg, samples=DOCUMENTS):
    batch = varlen.build_collator(cfg)(samples)
    check_batch(cfg, samples, batch)
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}


def test_isolated_documents_have_their_own_positions_and_targets():
    batch = collated(recipe(outputs="huggingface"))
    assert batch["ids"] == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, 0, 0, 0]]
    assert batch["position_ids"] == [[0, 1, 2, 0, 0], [0, 1, 2, 3, 4], [0, 1, 0, 0, 0]]
    assert batch["labels"] == [[X, 2, 3, X, X], [X, 7, 8, 9, 10], [X, 12, X, X, X]]
    assert batch["cu_seq_lens_q"] == [0, 3, 4, 5, 10, 12, 15]


def test_a_plain_row_holds_only_ids_and_labels():
    assert collated(recipe(False, outputs="huggingface")) == {
        "ids": [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, 0, 0, 0]],
        "labels": [[X, 2, 3, 4, 5], [X, 7, 8, 9, 10], [X, 12, X, X, X]],
    }


def test_with_shift_no_target_is_lost_at_a_cut():
    apart = collated(recipe(targets={"shift": True}))
    assert (apart["ids"], apart["labels"]) == (
        [[1, 2, 5, 6, 7], [8, 9, 11, 0, 0]],
        [[2, 3, 6, 7, 8], [9, 10, 12, X, X]],
    )
    plain = collated(recipe(False, targets={"shift": True}, outputs={"positions": "at"}))
    assert plain["ids"] == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 0, 0, 0, 0]]
    assert plain["labels"] == [[2, 3, 4, 5, 6], [7, 8, 9, 10, 11], [12, X, X, X, X]]
    assert plain["at"][0] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("isolate", [True, False])
def test_special_tokens_followers_and_loss_masks_are_cut_with_the_ids(isolate):
    samples = [
        {"ids": [1, 2, 3], "w": [0.5] * 3, "m": [0, 0, 1]},
        {"ids": [4, 5, 6, 7], "w": [1, 2, 3, 4], "m": [0, 1, 0, 1]},
    ]
    cfg = recipe(isolate, {"w": {"kind": "array", "follows": "ids"}}, eos=9, targets={"learn": "m"})
    batch = collated(cfg, samples)
    assert batch["ids"] == [[1, 2, 3, 9, 4], [5, 6, 7, 9, 0]]
    assert batch["w"] == [[0.5, 0.5, 0.5, 0, 1], [2, 3, 4, 0, 0]]
    assert batch["labels"] == [[X, X, 3, 9, X], [X, X, 7, 9, X]]
    given = [{"ids": [1, 2, 3], "y": [X, 20, 30]}, {"ids": [4, 5, 6, 7], "y": [X, 50, 60, X]}]
    assert collated(recipe(isolate, targets={"given": "y"}), given)["labels"] == [[X, 20, 30, X, 50], [X] * 5]


@pytest.mark.parametrize("isolate", [True, False])
def test_a_policy_applies_to_whole_documents_and_is_counted(isolate):
    collate = varlen.build_collator(recipe(isolate, length={"source": "noise", "anchor": "tail", "max": 4}))
    assert collate(DOCUMENTS)["ids"].tolist() == [[1, 2, 3, 4, 7], [8, 9, 10, 11, 12]]
    assert (collate.stats().samples, collate.stats().fields["ids"].cropped) == (4, 1)


@pytest.mark.parametrize("isolate", [True, False])
def test_a_bad_token_is_blamed_on_its_own_document(isolate):
    cfg, samples = recipe(isolate, vocab_size=50), [[1, 2], [3, 99], [4, 5]]
    with pytest.raises(varlen.SampleError, match="99") as caught:
        varlen.build_collator(cfg)(samples)
    assert caught.value.position == 1
    ids = collated(cfg | {"on_error": "reject"}, samples)["ids"]
    assert [token for row in ids for token in row if token] == [1, 2, 4, 5]
    collate = varlen.build_collator(cfg | {"on_error": "reject"})
    collate(samples)
    assert (collate.stats().samples, collate.stats().rejected) == (3, 1)


def test_concat_takes_the_place_of_a_split():
    cfg = varlen.load_recipe(
        "pretraining", ["fields.input_ids.tokenizer=bytes", "batching.pack=4", "batching.packing=concat"]
    )
    ids = varlen.build_collator(cfg)([{"text": "abcde"}, {"text": "f"}])["input_ids"]
    assert ids.shape == (2, 4)
    assert ids[:, 0].tolist() == list(b"ae")


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (recipe() | {"batching": {"packing": "concat"}}, "pack: 2048"),
        (recipe() | {"batching": {"pack": 5, "isolate": False}}, "without packing: concat"),
        (recipe(False, {"y": {"kind": "label"}}), r"fields\.y: .*value for each sample"),
        (recipe(False, outputs={"segments": "s"}), "the output segments"),
        (recipe(length={"policy": "split", "max": 4}), "Remove length"),
        (recipe(False, {"y": {"kind": "array", "follows": "ids", "follow_only": "learned"}}), r"y\.follow_only: "),
    ],
    ids=range(6),
)
def test_what_cannot_go_with_concat_says_why(cfg, message):
    with pytest.raises(varlen.RecipeError, match=message):
        varlen.load_recipe(cfg)
