"""The transformers Trainer in one process: its tokenizer, its arguments, evaluation, prediction and streams."""

import json
import types

import numpy as np
import pytest
import transformers

import varlen
from tests.integrations.conftest import byte_tokenizer
from tests.integrations.helpers import Echo, arguments, needs_shifted_count, recipe, tiny_llama
from tests.sampling.helpers import WINDOWS, Stream, flat, numbered, small_set
from varlen.integrations.transformers import RecipeMixin, Trainer

SAMPLES = small_set(21)
ANSWERS = {"parts": [{"key": "prompt", "learn": False}, {"key": "answer"}], "targets": {}, "tokenizer": "bytes"}
NO_ANSWER = [{"prompt": "ab", "answer": "c"}, {"prompt": "de", "answer": ""}, {"prompt": "fg", "answer": "hi"}]


@pytest.fixture
def trainer_of(tmp_path):
    def build(cfg, dataset=SAMPLES, model=None, args=None, **options):
        return Trainer(
            model or Echo(), arguments(tmp_path, **(args or {})), train_dataset=dataset, recipe=cfg, **options
        )

    return build


def answers(**field):
    cfg = recipe({**ANSWERS, **field}, batch_size=2)
    del cfg["fields"]["input_ids"]["key"]
    return cfg


def order(trainer):
    return [batch.indices for batch in trainer.get_train_dataloader()]


def test_the_trainers_tokenizer_serves_a_recipe_that_names_none(trainer_of, tokenizer):
    trainer = trainer_of(recipe(batch_size=1), [{"ids": "hello"}], processing_class=tokenizer)
    for batches in (trainer.get_train_dataloader(), trainer.get_test_dataloader([{"ids": "hello"}])):
        assert [batch["input_ids"].tolist() for batch in batches] == [[tokenizer.encode("hello")]]


def test_the_tokenizer_of_a_processor_serves_too(trainer_of, tokenizer):
    trainer = trainer_of(recipe(batch_size=1), processing_class=types.SimpleNamespace(tokenizer=tokenizer))
    assert trainer.data_collator([{"ids": "hello"}])["input_ids"].tolist() == [tokenizer.encode("hello")]


def test_the_trainers_feature_extractor_serves_a_clip(trainer_of):
    cfg = {"fields": {"input_values": {"kind": "audio", "outputs": "huggingface"}}, "batching": {"batch_size": 1}}
    extractor, clip = transformers.Wav2Vec2FeatureExtractor(), np.linspace(0, 0.5, 800, dtype=np.float32)
    (batch,) = trainer_of(cfg, [clip], processing_class=extractor).get_train_dataloader()
    np.testing.assert_allclose(batch["input_values"], extractor(clip, sampling_rate=16000).input_values, atol=1e-5)


def test_a_recipe_without_text_needs_no_tokenizer(trainer_of, tokenizer):
    cfg = {"fields": {"x": {"kind": "array"}}, "batching": {"batch_size": 2}}
    assert order(trainer_of(cfg, [np.ones(3)], processing_class=tokenizer)) == [[0]]


@pytest.mark.parametrize("named", ["bytes", {"alphabet": "abc"}, "folder", "file", "object"])
def test_another_vocabulary_is_refused_and_the_remedy_works(trainer_of, tokenizer, tmp_path, named):
    other = byte_tokenizer(reverse=True)  # of the same size
    other.save_pretrained(tmp_path)
    name = {"folder": str(tmp_path), "file": str(tmp_path / "tokenizer.json"), "object": None}.get(str(named), named)
    cfg, options = recipe({"tokenizer": name} if name else {}, batch_size=1), {} if name else {"tokenizer": other}
    with pytest.raises(varlen.RecipeError, match=r"input_ids.tokenizer.*another vocabulary.*259 ids.*loader_options"):
        trainer_of(cfg, processing_class=tokenizer, loader_options=options)
    trainer = trainer_of(cfg, processing_class=tokenizer, loader_options={"tokenizer": tokenizer})
    assert trainer.data_collator([{"ids": "abc"}])["input_ids"].tolist() == [tokenizer.encode("abc")]


def test_the_chat_recipe_is_refused_for_gpt2(trainer_of):
    with pytest.raises(varlen.RecipeError, match="another vocabulary"):
        trainer_of("chat", processing_class=transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"))


def test_added_tokens_are_no_other_vocabulary_but_another_chat_template_is_reported(trainer_of, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template += " "
    with pytest.warns(UserWarning, match="another chat template"):
        trainer_of(recipe({"tokenizer": str(tmp_path), "chat": True}, batch_size=1), processing_class=tokenizer)


def test_a_classifier_on_a_decoder_gets_its_own_pad_id(trainer_of, tokenizer):
    model = tiny_llama(tokenizer, transformers.LlamaForSequenceClassification, pad_token_id=7)
    samples = [{"ids": [1, 2, 3, 4]}, {"ids": [5, 6]}]
    trainer = trainer_of(recipe(batch_size=2), model=model)
    alone = np.concatenate([trainer.predict([sample]).predictions for sample in samples])
    np.testing.assert_allclose(trainer.predict(samples).predictions, alone, atol=1e-5)


def test_data_seed_is_followed_where_the_recipe_has_no_seed(trainer_of):
    cfg = recipe(batch_size=4)
    expected = [batch.indices for batch in varlen.build_loader({**cfg, "seed": 5}, SAMPLES)]
    assert order(trainer_of(cfg, args={"data_seed": 5})) == expected != order(trainer_of(cfg))
    with pytest.warns(UserWarning, match="no effect: data_seed"):
        assert order(trainer_of({**cfg, "seed": 5}, args={"data_seed": 6})) == expected


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "dataloader_multiprocessing_context"), reason="no such argument"
)
def test_the_workers_context_is_followed(trainer_of):
    args = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
    lengths = varlen.measure(recipe(batch_size=4), SAMPLES)
    trainer = trainer_of(recipe(batch_size=4), args=args, loader_options={"lengths": lengths})
    assert trainer.get_train_dataloader().multiprocessing_context.get_start_method() == "spawn"


def test_drop_last_is_followed_in_training_alone(trainer_of):
    trainer = trainer_of(recipe({"targets": {"if_none": "keep"}}, batch_size=4), args={"dataloader_drop_last": True})
    assert len(flat(order(trainer))) == 20
    assert len(trainer.predict(SAMPLES).predictions) == 21
    with pytest.warns(UserWarning, match=r"no effect: .*dataloader_drop_last.*batching.drop_last"):
        trainer_of(recipe(max_tokens=60), args={"dataloader_drop_last": True})


@pytest.mark.parametrize(
    "batching", [{"batch_size": 3}, {"pack": 64, "batch_size": 2}, {"pack": "flat", "max_tokens": 64}]
)
@pytest.mark.parametrize("source", [list, Stream])
def test_predict_gives_a_row_for_each_sample(trainer_of, batching, source):
    predictions = trainer_of(recipe({"targets": {}}, **batching)).predict(source(SAMPLES)).predictions
    for row, sample in zip(predictions.tolist(), SAMPLES, strict=True):
        assert row[: len(sample["ids"])] == sample["ids"]
        assert set(row[len(sample["ids"]) :]) <= {0, -100}


@pytest.mark.parametrize("size", [1, 2])
def test_a_sample_with_nothing_to_learn_is_predicted_but_not_evaluated(trainer_of, size):
    trainer = trainer_of(answers(), args={"per_device_eval_batch_size": size})
    assert bytes(trainer.predict(NO_ANSWER).predictions[:, 0].tolist()) == b"adf"
    trainer.model.evaluated.clear()
    with pytest.warns(UserWarning, match="leaves out.*'no_targets': 1"):
        trainer.evaluate(NO_ANSWER)
    assert bytes(flat(trainer.model.evaluated)) == b"af"
    with pytest.raises(varlen.VarlenError, match=r"every sample.*'no_targets': 1"):
        trainer.evaluate(NO_ANSWER[1:2])


def test_predict_refuses_to_leave_a_sample_out(trainer_of):
    trainer = trainer_of(answers(length={"source": "outlier", "policy": "reject", "max": 3}))
    with pytest.raises(varlen.VarlenError, match=r"'too_long': 1.*sample 2\b"):
        trainer.predict(NO_ANSWER)


def test_a_file_that_fails_after_measuring_gives_no_empty_batch_and_no_short_prediction(trainer_of, tmp_path):
    np.save(tmp_path / "whole.npy", np.ones(3))
    np.save(tmp_path / "damaged.npy", np.array([1, 0.5, 1]))  # its header is sound
    field = {"kind": "array", "key": "ids", "dtype": "int64"}
    cfg = {"fields": {"input_ids": field}, "batching": {"batch_size": 1}, "on_error": "reject"}
    samples = [{"ids": tmp_path / name} for name in ("whole.npy", "damaged.npy")]
    trainer = trainer_of(cfg, samples)
    with pytest.warns(UserWarning, match="lossy_cast"), pytest.raises(varlen.VarlenError, match="cannot skip"):
        trainer.train()
    with pytest.raises(varlen.VarlenError, match=r"a row for each sample.*'lossy_cast': 1"):
        trainer.predict(samples)
    assert varlen.check(cfg, samples).reasons == {"lossy_cast": 1}


@pytest.mark.parametrize("samples", [[], [None] * 3])
def test_a_data_set_without_a_batch_is_refused(trainer_of, samples):
    with pytest.raises(varlen.VarlenError, match="train_dataset gives no batch"):
        trainer_of(recipe(batch_size=2), samples, args={"max_steps": 2}).train()


def test_outputs_that_need_packing_are_evaluated_packed_and_refused_for_prediction(trainer_of):
    trainer = trainer_of(recipe({"targets": {}, "outputs": {"cu_seqlens": "cu"}}, pack="flat", max_tokens=64))
    assert np.isfinite(trainer.evaluate(numbered([5, 6]))["eval_loss"])
    assert trainer.model.evaluated == [[0]]
    with pytest.raises(varlen.RecipeError, match=r"a row for each sample.*cu_seqlens"):
        trainer.predict(SAMPLES)


@needs_shifted_count
def test_the_evaluation_loss_is_the_trainers_own(trainer_of, tokenizer, tmp_path):
    model, texts = tiny_llama(tokenizer), [{"ids": "varlen " * count} for count in range(1, 12)]
    ours = trainer_of(recipe({"targets": {}}, pack=99, batch_size=1), model=model, processing_class=tokenizer)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    theirs = transformers.Trainer(model, arguments(tmp_path), collator)
    expected = theirs.evaluate([tokenizer(text["ids"]) for text in texts])["eval_loss"]
    assert ours.evaluate(texts)["eval_loss"] == pytest.approx(expected, abs=1e-6)


def test_a_data_file_is_evaluated_as_it_is_trained_on(trainer_of, tmp_path):
    np.save(tmp_path / "first.npy", np.arange(3, 6))
    (tmp_path / "rows.csv").write_text("ids,x\n7 8,first.npy\n")
    cfg = recipe(batch_size=1)
    cfg["fields"]["x"] = {"kind": "array"}
    (batch,) = trainer_of(cfg).get_eval_dataloader(varlen.DataFile(tmp_path / "rows.csv"))
    assert (batch["input_ids"].tolist(), batch["x"].tolist()) == ([[7, 8]], [[3, 4, 5]])


@pytest.mark.parametrize(("tp", "cp"), [(2, 1), (1, 2)])
def test_the_processes_of_a_parallel_group_get_the_same_batches(trainer_of, monkeypatch, tp, cp):
    """Accelerate splits no model on CPUs, so its view of four processes is put in by hand."""
    cfg, trainer = recipe(batch_size=4), trainer_of(recipe(batch_size=4))
    for process in range(4):
        sizes = types.SimpleNamespace(tp_size=tp, cp_size=cp)
        view = types.SimpleNamespace(process_index=process, num_processes=4, parallelism_config=sizes, state=None)
        view.unwrap_model = lambda model, **options: model
        monkeypatch.setattr(trainer, "accelerator", view)
        loader = varlen.build_loader(cfg, SAMPLES, rank=process // 2, world_size=2)
        assert order(trainer) == [batch.indices for batch in loader]


@pytest.mark.skipif(not hasattr(transformers.Trainer, "get_resumed_dataloader"), reason="resumes by skipping batches")
@pytest.mark.parametrize("position_saved", [True, False])
@pytest.mark.parametrize("accumulation", [1, 2, 3])
def test_a_stream_of_seven_batches_resumes_at_every_step(trainer_of, tmp_path, accumulation, position_saved):
    cfg, samples = recipe(WINDOWS, batch_size=3), numbered([20] * 21)
    args = {"max_steps": 10, "gradient_accumulation_steps": accumulation}
    unbroken = trainer_of(cfg, Stream(samples), args={**args, "save_strategy": "steps", "save_steps": 1})
    unbroken.train()
    windows = 4 * [min(accumulation, 7 - start) for start in range(0, 7, accumulation)]
    for step in range(1, 10):
        if not position_saved:  # as in a checkpoint of 0.1.0
            (tmp_path / f"checkpoint-{step}" / "varlen_stream_0.json").unlink()
        resumed = trainer_of(cfg, Stream(samples), args=args)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.model.seen == unbroken.model.seen[sum(windows[:step]) :]
        assert resumed.model.result()["weights"] == unbroken.model.result()["weights"]


@pytest.mark.skipif(not hasattr(transformers.Trainer, "get_resumed_dataloader"), reason="resumes by skipping batches")
def test_a_stream_resumes_without_reading_its_earlier_passes_and_with_as_many_processes(trainer_of, tmp_path):
    cfg = recipe(batch_size=3)
    trainer_of(cfg, Stream(SAMPLES), args={"max_steps": 30, "save_strategy": "steps", "save_steps": 30}).train()
    stream = Stream(SAMPLES)
    trainer_of(cfg, stream, args={"max_steps": 31}).train(resume_from_checkpoint=True)
    assert stream.read == len(SAMPLES)
    file = tmp_path / "checkpoint-30" / "varlen_stream_0.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "processes": 4}))
    with pytest.raises(varlen.VarlenError, match="saved by 4 processes, and 1"):
        trainer_of(cfg, stream, args={"max_steps": 31}).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_packed_run_resumes_on_the_plan_that_it_began_with(trainer_of, tmp_path, version):
    """A checkpoint of 0.1.0 says nothing of its plan, which is that of version 1."""
    cfg, samples = recipe(pack=1024, batch_size=4), numbered(235 + np.arange(700) * 7919 % 235)
    plans = {}
    for each in (1, 2):
        loader = varlen.build_loader(cfg, samples)
        loader.load_state_dict({**loader.state_dict(), "version": each})
        plans[each] = [batch["input_ids"][:, 0].tolist() for batch in loader]
    assert plans[1][2:6] != plans[2][2:6]
    args = {"save_strategy": "steps", "save_steps": 2}
    trainer_of(cfg, samples, args={**args, "max_steps": 2}).train()
    if version == 1:
        (tmp_path / "checkpoint-2" / "varlen_plan.json").unlink()
    for step in (2, 4):
        resumed = trainer_of(cfg, samples, args={**args, "max_steps": step + 2})
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.model.seen == plans[version][step : step + 2]


SPLIT = {"length": {"policy": "split", "max": 8, "overlap": 1}}


def test_evaluation_scores_every_piece_of_a_split_sample_in_batches_of_bounded_size(trainer_of):
    def count(found):
        return {"targets": (found.label_ids[:, 1:] != -100).sum()}

    cfg = recipe({**SPLIT, "targets": {}}, pack=8, batch_size=2)
    trainer = trainer_of(cfg, args={"per_device_eval_batch_size": 3}, compute_metrics=count)
    assert trainer.evaluate(numbered([100, 2, 30]))["eval_targets"] == 99 + 1 + 29
    assert max(map(len, trainer.model.evaluated)) == 3


def test_predictions_for_pieces_are_refused(trainer_of):
    with pytest.raises(varlen.RecipeError, match=r"input_ids.length.policy.*Merger"):
        trainer_of(recipe({**SPLIT, "targets": {}}, batch_size=2)).predict(SAMPLES)
    with pytest.raises(varlen.RecipeError, match="Merger"):
        trainer_of(recipe(SPLIT, batch_size=2), compute_metrics=lambda found: {}).evaluate(SAMPLES)


def test_augment_is_passed_on_for_training_alone(trainer_of):
    cfg = {"fields": {"input_ids": {"kind": "array", "dtype": "int64"}}, "batching": {"batch_size": 1}}
    trainer = trainer_of(cfg, [np.arange(3)], loader_options={"augment": {"input_ids": lambda ids, rng: ids + 5}})
    trainer.train()
    trainer.evaluate([np.arange(3)])
    assert (trainer.model.seen[0], trainer.model.evaluated) == ([5], [[0]])


@pytest.mark.skipif(not hasattr(transformers.Trainer, "get_resumed_dataloader"), reason="resumes by skipping batches")
def test_split_samples_resume_and_another_batch_size_is_reported(trainer_of, tmp_path, recwarn):
    cfg, args = recipe(SPLIT, batch_size=4), {"num_train_epochs": 2, "gradient_accumulation_steps": 2}
    unbroken = trainer_of(cfg, args={**args, "save_strategy": "steps", "save_steps": 3})
    unbroken.train()
    resumed = trainer_of(cfg, args=args)
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert resumed.model.seen == unbroken.model.seen[6:]
    assert not [each for each in recwarn if "skip or repeat" in str(each.message)]
    with pytest.warns(UserWarning, match="batch 6 of .*skip or repeat"):
        trainer_of(recipe(SPLIT, batch_size=2), args=args).train(str(tmp_path / "checkpoint-3"))


def test_metrics_batch_by_batch_and_for_several_data_sets(trainer_of):
    rows = []

    def count(found, compute_result):
        rows.append(len(found.predictions))
        return {"rows": sum(rows)} if compute_result else None

    cfg, args = recipe({"targets": {}}, max_tokens=64), {"batch_eval_metrics": True}
    trainer = trainer_of(cfg, args=args, eval_dataset={"a": numbered([3] * 11)}, compute_metrics=count)
    assert (trainer.evaluate()["eval_a_rows"], rows) == (11, [8, 3])


def test_a_seq2seq_trainer_generates_for_each_sample(tmp_path):
    class Seq2SeqTrainer(RecipeMixin, transformers.Seq2SeqTrainer):
        pass

    config = transformers.T5Config(vocab_size=256, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    cfg = recipe({"tokenizer": "bytes"}, max_tokens=64)
    cfg["fields"]["labels"] = {"kind": "sequence_label", "tokenizer": "bytes", "outputs": "huggingface"}
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = Seq2SeqTrainer(transformers.T5ForConditionalGeneration(config), args, recipe=cfg)
    output = trainer.predict([{"ids": "a" * count, "labels": chr(65 + count)} for count in range(1, 12)], max_length=4)
    assert (len(output.predictions), bytes(output.label_ids[:, 0].tolist())) == (11, b"BCDEFGHIJKL")


def test_a_packed_recipe_with_seq_idx_predicts_unpacked(trainer_of):
    cfg = recipe(
        {"targets": {}, "outputs": {"preset": "huggingface", "seq_idx": "seq_idx"}}, pack="flat", max_tokens=64
    )
    assert len(trainer_of(cfg).predict(SAMPLES).predictions) == len(SAMPLES)
