"""The transformers Trainer in one process: its tokenizer, its loaders, evaluation and prediction."""

import types

import numpy as np
import pytest
import transformers

import varlen
from tests.integrations.conftest import byte_tokenizer
from tests.integrations.helpers import Echo, arguments, recipe, tiny_llama
from tests.sampling.helpers import Stream, flat, numbered, small_set
from varlen.integrations.transformers import Trainer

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
    with pytest.raises(varlen.RecipeError, match=r"input_ids.tokenizer.*another vocabulary.*processing_class"):
        trainer_of(cfg, processing_class=tokenizer, loader_options=options)
    trainer = trainer_of(recipe(batch_size=1), processing_class=tokenizer)
    assert trainer.data_collator([{"ids": "abc"}])["input_ids"].tolist() == [tokenizer.encode("abc")]


def test_the_trainers_tokenizer_wins_over_a_shipped_recipes(trainer_of, tokenizer):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    batch = trainer_of("chat", processing_class=tokenizer).data_collator([{"messages": messages}])
    assert (
        tokenizer.decode(batch["input_ids"][0]).strip()
        == tokenizer.apply_chat_template(messages, tokenize=False).strip()
    )


def test_the_trainers_processor_sets_the_language_and_the_mels_of_the_whisper_recipe(trainer_of):
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny", language="de")
    processor.feature_extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    batch = trainer_of("whisper", processing_class=processor).data_collator([{"audio": np.zeros(800), "text": "Tag"}])
    assert batch["input_features"].shape[1] == 128
    assert processor.tokenizer.decode(batch["labels"][0]).startswith("<|de|>")


def test_one_side_of_an_encoder_decoder_keeps_its_own_vocabulary(trainer_of, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    cfg = recipe({"tokenizer": "bytes"}, batch_size=1)
    cfg["fields"]["labels"] = {"kind": "sequence_label", "tokenizer": str(tmp_path)}
    batch = trainer_of(cfg, processing_class=tokenizer).data_collator([{"ids": "a", "labels": "a"}])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[97]], [tokenizer.encode("a")])


def test_added_tokens_are_no_other_vocabulary_but_another_chat_template_is_refused(trainer_of, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template += " "
    with pytest.raises(varlen.RecipeError, match="chat template"):
        trainer_of(recipe({"tokenizer": str(tmp_path), "chat": True}, batch_size=1), processing_class=tokenizer)


def test_a_recipe_whose_fields_the_model_does_not_take_is_refused_and_the_remedy_works(trainer_of, tokenizer):
    model, samples = tiny_llama(tokenizer, transformers.LlamaForSequenceClassification), [{"text": [1, 2], "label": 1}]
    with pytest.raises(varlen.RecipeError, match=r"takes none of text, label.*input_ids.*labels"):
        trainer_of({"fields": {"text": {"kind": "text"}, "label": {"kind": "label"}}}, samples, model).train()
    cfg = recipe({"key": "text"})
    cfg["fields"]["labels"] = {"kind": "label", "key": "label"}
    assert trainer_of(cfg, samples, model).train().training_loss > 0


def test_a_classifier_on_a_decoder_gets_its_own_pad_id(trainer_of, tokenizer):
    model = tiny_llama(tokenizer, transformers.LlamaForSequenceClassification, pad_token_id=7)
    samples = [{"ids": [1, 2, 3, 4]}, {"ids": [5, 6]}]
    trainer = trainer_of(recipe(batch_size=2), model=model)
    alone = np.concatenate([trainer.predict([sample]).predictions for sample in samples])
    np.testing.assert_allclose(trainer.predict(samples).predictions, alone, atol=1e-5)


def test_drop_last_is_followed_in_training_alone(trainer_of):
    trainer = trainer_of(recipe({"targets": {"if_none": "keep"}}, batch_size=4), args={"dataloader_drop_last": True})
    assert len(flat(order(trainer))) == 20
    assert len(trainer.predict(SAMPLES).predictions) == 21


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
    assert trainer.evaluate(NO_ANSWER)["eval_rejected_samples"] == 1
    assert bytes(flat(trainer.model.evaluated)) == b"af"
    with pytest.raises(varlen.VarlenError, match=r"every sample.*'no_targets': 1"):
        trainer.evaluate(NO_ANSWER[1:2])


def test_predict_refuses_to_leave_a_sample_out(trainer_of):
    trainer = trainer_of(answers(length={"source": "outlier", "policy": "reject", "max": 3}))
    with pytest.raises(varlen.VarlenError, match=r"'too_long': 1.*varlen check"):
        trainer.predict(NO_ANSWER)


def test_a_file_that_fails_after_measuring_stops_no_training_and_gives_no_short_prediction(trainer_of, tmp_path):
    np.save(tmp_path / "whole.npy", np.ones(3))
    np.save(tmp_path / "damaged.npy", np.array([1, 0.5, 1]))  # its header is sound
    field = {"kind": "array", "key": "ids", "dtype": "int64"}
    cfg = {"fields": {"input_ids": field}, "batching": {"batch_size": 1}, "on_error": "reject"}
    samples = [{"ids": tmp_path / name} for name in ("whole.npy", "damaged.npy")]
    trainer = trainer_of(cfg, samples)
    assert np.isfinite(trainer.train().training_loss)
    assert trainer.callback_handler.train_dataloader.stats().reasons == {"lossy_cast": 3}
    with pytest.raises(varlen.VarlenError, match=r"a row for each sample.*'lossy_cast': 1"):
        trainer.predict(samples)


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


def test_documents_laid_end_to_end_are_evaluated_in_batches_of_the_arguments_size(trainer_of):
    trainer = trainer_of(recipe({"targets": {}}, pack=4, packing="concat"), args={"per_device_eval_batch_size": 2})
    trainer.evaluate(numbered([9, 7]))
    assert list(map(len, trainer.model.evaluated)) == [2, 2]


def test_labels_that_the_model_would_shift_again_are_refused(trainer_of, tokenizer):
    cfg = {"fields": {"input_ids": {"kind": "text", "key": "ids", "targets": {"shift": True}}}}
    with pytest.raises(varlen.RecipeError, match=r"targets.shift: LlamaForCausalLM .* two steps ahead"):
        trainer_of(cfg, model=tiny_llama(tokenizer))
    trainer_of(cfg, model=tiny_llama(tokenizer), compute_loss_func=lambda outputs, labels, **_: outputs.logits.mean())


def test_an_absent_score_is_predicted_but_not_learned_as_zero(trainer_of):
    cfg, samples = recipe(batch_size=2), [{"ids": [1, 2], "labels": 0.5}, {"ids": [3], "labels": None}]
    cfg["fields"]["labels"] = {"kind": "label", "dtype": "float32", "optional": True}
    trainer = trainer_of(cfg, samples)
    assert len(trainer.predict(samples).predictions) == 2
    for run in (trainer.train, lambda: trainer.evaluate(samples)):
        with pytest.raises(varlen.VarlenError, match="a sample has no labels"):
            run()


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
        sizes = types.SimpleNamespace(tp_size=tp, cp_size=cp, sp_size=1)
        view = types.SimpleNamespace(process_index=process, num_processes=4, parallelism_config=sizes, state=None)
        view.unwrap_model = lambda model, **options: model
        monkeypatch.setattr(trainer, "accelerator", view)
        loader = varlen.build_loader(cfg, SAMPLES, rank=process // 2, world_size=2)
        assert order(trainer) == [batch.indices for batch in loader]


def test_augment_is_passed_on_for_training_alone(trainer_of):
    cfg = {"fields": {"input_ids": {"kind": "array", "dtype": "int64"}}, "batching": {"batch_size": 1}}
    trainer = trainer_of(cfg, [np.arange(3)], loader_options={"augment": {"input_ids": lambda ids, rng: ids + 5}})
    trainer.train()
    trainer.evaluate([np.arange(3)])
    assert (trainer.model.seen[0], trainer.model.evaluated) == ([5], [[0]])


def test_metrics_batch_by_batch_and_for_several_data_sets(trainer_of):
    rows = []

    def count(found, compute_result):
        rows.append(len(found.predictions))
        return {"rows": sum(rows)} if compute_result else None

    cfg, args = recipe({"targets": {}}, max_tokens=64), {"batch_eval_metrics": True}
    trainer = trainer_of(cfg, args=args, eval_dataset={"a": numbered([3] * 11)}, compute_metrics=count)
    assert (trainer.evaluate()["eval_a_rows"], rows) == (11, [8, 3])


def test_a_packed_recipe_with_seq_idx_predicts_unpacked(trainer_of):
    cfg = recipe(
        {"targets": {}, "outputs": {"preset": "huggingface", "seq_idx": "seq_idx"}}, pack="flat", max_tokens=64
    )
    assert len(trainer_of(cfg).predict(SAMPLES).predictions) == len(SAMPLES)
