"""Each recipe with several rows for a sample, on real data, against the tool that is usual for the job."""

import collections
import math
import re
import string

import datasets
import pytest
import torch
import transformers
from trl.trainer.dpo_trainer import DataCollatorForPreference

import varlen
from tests.helpers import lists, pretrained, rows
from tests.loading.helpers import run_ranks
from tests.pieces import jobs

SQUAD = "distilbert/distilbert-base-cased-distilled-squad"


def tokenizer_of(name):
    return pretrained(varlen.load_recipe(name).fields["input_ids"].tokenizer)


@pytest.mark.parametrize("source", ["list", "shards"])
def test_pretraining_gives_every_target_once_in_full_rows(data, source):
    documents, tokenizer = rows(data / "reviews/data.jsonl")[:800], tokenizer_of("pretraining")
    ids = [[*each, tokenizer.eos_token_id] for each in tokenizer([row["text"] for row in documents])["input_ids"]]
    # A piece opens with the last token of the one before, from which it predicts its own first.
    expected = collections.Counter(tuple(each[at : at + 256]) for each in ids for at in range(0, len(each) - 1, 255))
    recipe = varlen.load_recipe("pretraining", ["batching.pack=256"])
    if source == "list":
        loader = varlen.build_loader(recipe, documents)
    else:
        stream = datasets.Dataset.from_list(documents).to_iterable_dataset(num_shards=4)
        loader = varlen.build_loader(recipe, stream, sharded=True)
    assert collections.Counter(tuple(piece) for batch in loader for piece in lists(batch, "input_ids")) == expected
    stats = loader.stats()
    print(f"\npretraining from a {source}: {sum(map(len, ids))} tokens, {stats}")
    assert (stats.samples, stats.pieces) == (len(documents), expected.total())
    assert stats.fields["input_ids"].padding_rate <= 0.005


@torch.no_grad()
def test_perplexity_equals_a_sliding_window_loop(data):
    play = (data / "shakespeare/input.txt").read_text()
    texts, width, stride = [play[:250], play[5000:5050], play[9000:9150]], 32, 16
    tokenizer = tokenizer_of("perplexity")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    loss = scored = 0
    for ids in map(torch.tensor, tokenizer(texts)["input_ids"]):
        start, done = 0, 1
        while done < len(ids):
            window = ids[start : start + width]
            losses = torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
            loss += losses[done - start - 1 :].sum().item()
            scored += start + len(window) - done
            start, done = start + stride, start + len(window)

    limits = [f"fields.input_ids.length.max={width}", f"fields.input_ids.length.overlap={width - stride}"]
    ours = counted = 0
    for batch in varlen.build_loader(varlen.load_recipe("perplexity", limits), texts, train=False):
        targets = int((batch["labels"] != -100).sum())
        ours, counted = ours + model(**batch).loss.item() * targets, counted + targets
    print(f"\nperplexity {math.exp(ours / counted):.4f}, by the loop {math.exp(loss / scored):.4f}, {counted} tokens")
    assert counted == scored == sum(len(ids) - 1 for ids in tokenizer(texts)["input_ids"])
    assert ours == pytest.approx(loss, rel=1e-5)


def overflowing(tokenizer, questions, most, overlap):
    return tokenizer(
        *([row[key] for row in questions] for key in ("question", "context")),
        truncation="only_second",
        max_length=most,
        stride=overlap,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )


def question_answering(most, overlap):
    outputs = "fields.input_ids.outputs={preset: huggingface, offsets: offsets, token_types: in_context}"
    limits = [f"fields.input_ids.length.max={most}", f"fields.input_ids.length.overlap={overlap}"]
    return varlen.load_recipe("question_answering", [*limits, outputs])


@pytest.mark.parametrize(("most", "overlap"), [(384, 128), (128, 32)])
def test_pieces_of_a_context_are_the_tokenizers_and_point_at_the_answer(data, most, overlap):
    questions, tokenizer = rows(data / "qa/data.jsonl"), tokenizer_of("question_answering")
    batch = varlen.build_collator(question_answering(most, overlap))(questions)
    theirs = overflowing(tokenizer, questions, most, overlap)
    assert (lists(batch, "input_ids"), batch.kept) == (theirs["input_ids"], theirs["overflow_to_sample_mapping"])
    assert lists(batch, "offsets") == [list(map(list, piece)) for piece in theirs["offset_mapping"]]
    answered, exact = set(), set()
    for piece, (at, first, last) in enumerate(zip(batch.kept, batch["start_positions"], batch["end_positions"])):
        [answer], [start] = questions[at]["answers"].values()
        offsets = batch["offsets"][piece][batch["in_context"][piece].bool()][:-1]
        assert bool(first or last) == bool(offsets[0, 0] <= start and start + len(answer) <= offsets[-1, 1])
        if first:
            found = questions[at]["context"][batch["offsets"][piece, first, 0] : batch["offsets"][piece, last, 1]]
            answered.add(at)
            exact |= {at} if found == answer else set()
            assert answer in found  # an answer may begin or end inside a token
    print(f"\n{batch.size} pieces of {len(questions)} questions; {len(exact)} answers decode exactly")
    assert len(answered) == len(questions)
    assert len(exact) >= 0.99 * len(questions)


def best_span(starts, ends, offsets):
    """The score and characters of the best answer of up to 30 tokens."""
    scores = (starts[:, None] + ends[None, :]).masked_fill(
        ~torch.ones(len(ends), len(ends)).bool().triu().tril(29), -1e9
    )
    first, last = divmod(int(scores.argmax()), len(ends))
    return scores.max().item(), int(offsets[first][0]), int(offsets[last][1])


def squad_scores(questions, spans):
    """Exact match and F1, as SQuAD defines them."""

    def words(text):
        return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()

    exact = f1 = 0
    for row, (_, start, end) in zip(questions, spans, strict=True):
        found, right = words(row["context"][start:end]), words(row["answers"]["text"][0])
        exact += found == right
        f1 += 2 * (collections.Counter(found) & collections.Counter(right)).total() / (len(found) + len(right))
    return 100 * exact / len(questions), 100 * f1 / len(questions)


@torch.no_grad()
def answer_both_ways(questions, most, overlap):
    """Each question's best span through `Merger`, and by the usual choice of the best over its pieces."""
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD).eval()
    mergers = {key: varlen.Merger("input_ids") for key in ("start_logits", "end_logits", "offsets", "in_context")}
    for batch in varlen.build_loader(question_answering(most, overlap), questions, train=False):
        values = {**batch, **model(batch["input_ids"], batch["attention_mask"])}
        for key, merger in mergers.items():
            merger.add(batch, values[key])
    merged = zip(*(merger.result().values() for merger in mergers.values()))
    ours = [best_span(*(each[in_context.bool()] for each in values)) for *values, in_context in merged]

    pieces, usual = overflowing(tokenizer_of("question_answering"), questions, most, overlap), {}
    for piece, at in enumerate(pieces["overflow_to_sample_mapping"]):
        output = model(torch.tensor([pieces["input_ids"][piece]]))
        context = [step for step, text in enumerate(pieces.sequence_ids(piece)) if text == 1]
        offsets = [pieces["offset_mapping"][piece][step] for step in context]
        span = best_span(output.start_logits[0, context], output.end_logits[0, context], offsets)
        usual[at] = max(usual.get(at, span), span)
    return ours, list(usual.values())


def test_a_trained_model_answers_through_merger_as_with_the_usual_code(data):
    questions = rows(data / "qa/data.jsonl")
    questions = [*questions[::80], *sorted(questions, key=lambda row: -len(row["context"]))[:12:6]]
    ours, usual = answer_both_ways(questions, 384, 128)
    assert squad_scores(questions, ours) == squad_scores(questions, usual)
    assert squad_scores(questions, ours)[1] > 70


def test_two_ranks_give_one_prediction_for_each_word_and_text_in_order(data, tmp_path):
    assert run_ranks("tests.pieces.ranks_job", data, tmp_path) == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name in jobs.LONG_TEXTS:
        samples, tokenizer, merged = jobs.long_texts(data, name), tokenizer_of(name), first[name]["merged"]
        assert list(merged) == list(range(len(samples)))
        torch.testing.assert_close(merged, second[name]["merged"])
        assert set(first[name]["seen"]) & set(second[name]["seen"]), "some sample has pieces on both ranks"
        assert first[name]["seen"] != sorted(first[name]["seen"]), "batches are grouped by length"
        for sample, found in zip(samples, merged.values()):
            if name == "long_tagging":
                words = tokenizer(sample["tokens"], add_special_tokens=False)["input_ids"]
                assert found[:, 0].tolist() == [ids[0] for ids in words]
            else:
                pieces = tokenizer(
                    sample["text"], truncation=True, max_length=128, stride=16, return_overflowing_tokens=True
                )
                assert found.item() == pytest.approx(sum(map(len, pieces["input_ids"])) / len(pieces["input_ids"]))


def test_preference_pairs_that_are_not_cut_equal_trls(data):
    pairs, tokenizer = jobs.preference_pairs(data), tokenizer_of("preferences")
    batch = varlen.build_collator(varlen.load_recipe("preferences", ["fields.input_ids.length.max=9999"]))(pairs)
    ids = [
        {
            f"{key}_ids": tokenizer(text + tokenizer.eos_token * (key != "prompt"))["input_ids"]
            for key, text in pair.items()
        }
        for pair in pairs
    ]
    theirs = DataCollatorForPreference(pad_token_id=tokenizer.eos_token_id)(ids)
    assert {key: value.long().tolist() for key, value in batch.items()} == {
        key: value.tolist() for key, value in theirs.items()
    }


@pytest.mark.parametrize("cut_first", ["prompt", "null"])
def test_the_prompt_of_a_pair_that_is_cut_is_the_same_in_both_rows(data, cut_first):
    limits = ["fields.input_ids.length.max=512", f"fields.input_ids.length.cut_first={cut_first}"]
    loader, seen = varlen.build_loader(varlen.load_recipe("preferences", limits), jobs.preference_pairs(data)), 0
    for batch in loader:
        prompts = [
            ids[~answer].tolist() for ids, answer in zip(batch.unpad("input_ids"), batch.unpad("completion_mask"))
        ]
        assert prompts[: batch.size] == prompts[batch.size :]
        assert batch["input_ids"].numel() <= 8192
        seen += batch.size
    print(f"\n{loader.stats()}")
    assert seen + loader.stats().rejected == 150 and (seen == 150 or cut_first == "null")
    assert loader.stats().fields["input_ids"].cropped > 30


def test_retrieval_gives_a_row_for_each_negative_within_the_budget(data):
    samples = jobs.questions_with_passages(data)[::4]
    tokenizer = pretrained(varlen.load_recipe("retrieval").fields["query"].tokenizer)
    seen = []
    for batch in varlen.build_loader("retrieval", samples):
        negatives = [samples[at]["negatives"] for at in batch.indices]
        texts = [text for own in negatives for text in own]
        assert batch["negatives_counts"].tolist() == list(map(len, negatives))
        assert lists(batch, "negatives") == (texts and tokenizer(texts, truncation=True, max_length=256)["input_ids"])
        assert len(batch["query"]) == len(batch["positive"]) == batch.size <= 32
        seen += batch.indices
    assert sorted(seen) == list(range(len(samples)))


def test_multiple_choice_equals_the_collator_of_transformers(data):
    samples, tokenizer = jobs.questions_with_choices(data)[::5], tokenizer_of("multiple_choice")
    for batch in varlen.build_loader("multiple_choice", samples):
        some = [samples[at] for at in batch.indices]
        features = [{**tokenizer([row["question"]] * 4, row["choices"]), "label": row["label"]} for row in some]
        theirs = transformers.DataCollatorForMultipleChoice(tokenizer)(features)
        assert batch.pop("input_ids_counts").tolist() == [4] * len(some)
        assert batch.keys() == theirs.keys()
        assert all(torch.equal(batch[key].view(theirs[key].shape), theirs[key]) for key in batch)
