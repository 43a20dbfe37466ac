"""Pictures in chats, against the processor alone and a tiny model of its family."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageFile

import varlen
from tests.chat.templates import assistant, byte_tokenizer, parts, source, user
from varlen.testing import check_batch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "start": "<|vision_start|>"}


def smolvlm():
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    config = AutoConfig.from_pretrained(SMOLVLM)
    config.scale_factor = 2
    config.text_config.update({**TEXT, "num_key_value_heads": 2, "head_dim": 8})
    config.vision_config.update({**TEXT, "image_size": 32, "patch_size": 8})
    model = AutoModelForImageTextToText.from_config(config).float()
    return AutoProcessor.from_pretrained(SMOLVLM, **sizes), model


def qwen2_vl():
    """Patches of all pictures in one list, and positions that the model works out from their grids."""
    import transformers as hf

    template = source("qwen2_5_vl")
    tokenizer = byte_tokenizer(template, *QWEN_TOKENS.values())
    pictures = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    processor = hf.Qwen2VLProcessor(pictures, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template)
    image, video, start = tokenizer.convert_tokens_to_ids(list(QWEN_TOKENS.values()))
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10000.0}
    config = hf.Qwen2VLConfig(
        text_config={**TEXT, "num_key_value_heads": 2, "vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
    )
    return processor, hf.Qwen2VLForConditionalGeneration(config)


def llava():
    """A fixed number of tokens for each picture, and a BOS that the processor adds and the template does not."""
    import transformers as hf

    template = source("llava_next")
    tokenizer = byte_tokenizer(template, "<image>")
    tokenizer.add_bos_token = True
    pictures = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = hf.LlavaProcessor(pictures, tokenizer, 8, "default", template, num_additional_image_tokens=1)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**TEXT, image_size=16, patch_size=8),
        text_config=hf.LlamaConfig(**TEXT, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    return processor, hf.LlavaForConditionalGeneration(config)


@pytest.fixture(scope="module")
def families():
    torch.manual_seed(0)
    built = {build.__name__: build() for build in (smolvlm, qwen2_vl, llava)}
    for _, model in built.values():  # weights large enough for every picture to matter to the loss
        for weight in (each for each in model.parameters() if each.ndim > 1):
            torch.nn.init.normal_(weight, std=0.3)
    return built


each_family = pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", "llava"])


def picture(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8))


def sample(*pictures, answer="A ship."):
    question = [{"type": "image"}] * len(pictures) + parts("What is this?")
    return {"messages": [user(question), assistant(parts(answer))], "images": list(pictures)}


SAMPLES = [sample(picture(40, 30), picture(20, 70)), sample(answer="Nothing at all."), sample(picture(50, 50))]


def recipe(batching=None, **field):
    text = {"kind": "text", "key": "messages", "chat": True, "targets": {}, "outputs": "huggingface", **field}
    return {"fields": {"input_ids": text}, "batching": batching or {}}


def alone(processor, each):
    """The processor's own inputs for one sample. What the generation prompt does not cover is learned."""
    pictures = iter(each["images"])
    question, answer = each["messages"]
    content = [{**part, "image": next(pictures)} if part["type"] == "image" else part for part in question["content"]]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([user(content), answer], **options)
    labels = inputs["input_ids"].clone()
    labels[
        :, : processor.apply_chat_template([user(content)], add_generation_prompt=True, **options)["input_ids"].shape[1]
    ] = -100
    labels[:, -1] = -100  # white space after the stop token
    return {**inputs, "labels": labels}


def losses(model, batch):
    """Each sample's mean loss."""
    with torch.no_grad():
        logits = model.eval()(**batch).logits
    each = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
    each = torch.nn.functional.pad(each, (1, 0))
    return [(own.sum() / (own != 0).sum()).item() for own in batch.unpad(each, like="input_ids")]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *[(family, {}) for family in ("smolvlm", "qwen2_vl", "llava")],
        ("smolvlm", {"pad": {"side": "left"}}),
        ("smolvlm", {"batching": {"pack": 160}}),
        ("llava", {"batching": {"pack": "flat"}}),
    ],
)
def test_each_sample_gets_the_ids_and_the_loss_that_it_gets_alone(families, family, layout):
    processor, model = families[family]
    batch = varlen.build_collator(recipe(**layout), processor=processor)(SAMPLES)
    expected = [alone(processor, each) for each in SAMPLES]
    assert [ids.tolist() for ids in batch.unpad("input_ids")] == [each["input_ids"][0].tolist() for each in expected]
    with torch.no_grad():
        theirs = [model.eval()(**each).loss.item() for each in expected]
    print(family, layout, losses(model, batch), theirs)
    assert losses(model, batch) == pytest.approx(theirs, abs=1e-5)
    other = varlen.build_collator(recipe(**layout), processor=processor)([*SAMPLES[:2], sample(picture(51, 50))])
    assert losses(model, other)[2] != pytest.approx(theirs[2], abs=1e-3)
    check_batch(recipe(**layout), SAMPLES, batch, processor=processor)


@each_family
def test_a_batch_with_no_picture_has_no_picture_keys(families, family):
    batch = varlen.build_collator(recipe(), processor=families[family][0])(
        [SAMPLES[1], {"messages": SAMPLES[1]["messages"]}]
    )
    assert set(batch) == {"input_ids", "attention_mask", "labels"}


@pytest.mark.parametrize(
    ("layout", "key"), [({"batching": {"pack": 256}}, "pack"), ({"pad": {"side": "left"}}, "side")]
)
def test_a_model_that_makes_its_own_positions_is_given_none(families, layout, key):
    with pytest.raises(varlen.RecipeError, match=f"{key}.*positions"):
        varlen.build_collator(recipe(**layout), processor=families["qwen2_vl"][0])


@each_family
def test_measuring_counts_the_pictures_tokens_and_decodes_none(families, family, tmp_path, monkeypatch):
    processor = families[family][0]
    sizes = [(20 + at, 90 - at) for at in range(0, 70, 2)]
    for at, size in enumerate(sizes):
        picture(*size).save(tmp_path / f"{at}.png")
    samples = [sample(f"{at}.png") for at in range(len(sizes))]
    expected = [alone(processor, sample(picture(*size)))["input_ids"].shape[1] for size in sizes]
    with monkeypatch.context() as patch:
        processed, preprocess = [], type(processor.image_processor).preprocess
        patch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("a picture was decoded"))
        patch.setattr(
            type(processor.image_processor), "preprocess", lambda *a, **k: processed.append(1) or preprocess(*a, **k)
        )
        loader = varlen.build_loader(recipe({"max_tokens": 400}), samples, processor=processor, root=tmp_path)
        len(loader)
    assert len(processed) <= 2 * len(set(expected)) + 1
    found = {}
    for batch in loader:
        assert batch["input_ids"].numel() <= 400
        found.update(zip(batch.indices, batch["attention_mask"].sum(1).tolist()))
    assert [found[at] for at in range(len(sizes))] == expected


def test_pictures_are_taken_as_people_store_them(families, tmp_path):
    photo, file = picture(40, 30), io.BytesIO()
    photo.save(file, "PNG")
    photo.save(tmp_path / "a.png")
    exif = Image.Exif()
    exif[274] = 6  # stored on its side
    photo.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    collate = varlen.build_collator(recipe(), processor=families["smolvlm"][0], root=tmp_path)
    answer = assistant("A ship.")
    stored = [
        *(sample(each) for each in ("a.png", "turned.png", {"bytes": file.getvalue(), "path": None}, np.array(photo))),
        {"messages": [user("What is this?"), answer], "images": photo},
        {"messages": [{"from": "human", "value": "<image>What is this?"}, answer], "images": [photo]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}, *parts("What is this?")]), answer]},
    ]
    expected = collate([sample(photo)])
    for batch in (collate([each]) for each in stored):
        assert all(torch.equal(batch[key], expected[key]) for key in expected)


@pytest.mark.parametrize(
    ("images", "reason"),
    [([], "wrong_shape"), (["absent.png"], "missing_file"), ([b"text"], "corrupt_file"), ([3], "wrong_type")],
)
def test_a_bad_picture_is_named(families, images, reason):
    with pytest.raises(varlen.SampleError, match="sample 1 of") as caught:
        varlen.build_collator(recipe(), processor=families["llava"][0])([SAMPLES[0], {**SAMPLES[2], "images": images}])
    assert caught.value.reason == reason


def test_a_picture_whose_pixels_are_damaged_is_rejected_alone(families):
    file = io.BytesIO()
    picture(40, 30).save(file, "PNG")
    collate = varlen.build_collator({**recipe(), "on_error": "reject"}, processor=families["llava"][0])
    batch = collate([sample(file.getvalue()[:200]), SAMPLES[2]])
    assert (batch.kept, len(batch["pixel_values"]), collate.stats().reasons) == ([1], 1, {"corrupt_file": 1})


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_a_cut_keeps_a_picture_whole_or_drops_it_with_its_pixels(families, family):
    processor, model = families[family]
    token = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
    whole = alone(processor, SAMPLES[0])["input_ids"][0]
    last = int((alone(processor, sample(SAMPLES[0]["images"][1]))["input_ids"] == token).sum())
    counts = set()
    for most in range(20, len(whole) + 4, 4):
        cfg = recipe(length={"source": "outlier", "policy": "crop", "anchor": "tail", "max": most})
        batch = varlen.build_collator(cfg, processor=processor)(SAMPLES[:1])
        counts.add(int((batch["input_ids"] == token).sum()))
        assert np.isfinite(losses(model, batch)).all()  # the model refuses tokens and pixels that disagree
        check_batch(cfg, SAMPLES[:1], batch, processor=processor)
    assert counts == {0, last, int((whole == token).sum())}


@pytest.mark.parametrize("policy", ["window", "split", "subsample"])
def test_a_policy_that_would_cut_anywhere_is_refused(families, policy):
    cfg = recipe(length={"source": "outlier", "policy": policy, "max": 64}, targets={"if_none": "keep"})
    with pytest.raises(varlen.RecipeError, match=r"length\.policy"):
        varlen.build_collator(cfg, processor=families["llava"][0])


def test_a_worker_gives_the_same_batch(families):
    collate = pickle.loads(pickle.dumps(varlen.build_collator(recipe(), processor=families["qwen2_vl"][0])))
    [batch] = torch.utils.data.DataLoader(SAMPLES, batch_size=3, num_workers=1, collate_fn=collate, timeout=120)
    expected = pickle.loads(pickle.dumps(collate))(SAMPLES)
    assert list(batch) == list(expected) and all(torch.equal(batch[key], expected[key]) for key in expected)


def test_a_picture_in_an_answer_is_not_learned(families):
    processor = families["qwen2_vl"][0]
    messages = [user("Draw."), assistant([*parts("Here: "), {"type": "image", "image": picture(8, 8)}])]
    labels = varlen.build_collator(recipe(), processor=processor)([{"messages": messages}])["labels"]
    learned = processor.tokenizer.decode(labels[labels != -100])
    assert learned.startswith("Here: ") and processor.image_token not in learned


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_listed_pictures_are_found_beside_their_own_data_file(tmp_path, suffix):
    row = {"messages": [user("What is it?"), assistant("A colour.")], "images": ["a.png"]}
    for colour in "black", "white":
        (tmp_path / colour).mkdir()
        Image.new("RGB", (32, 32), colour).save(tmp_path / colour / "a.png")
        (tmp_path / colour / "rows.jsonl").write_text(json.dumps(row) + "\n")
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / colour / "rows.parquet")
    data = varlen.DataFile(tmp_path / "*" / f"rows.{suffix}")
    [batch] = varlen.build_loader("chat_pictures", data, processor=smolvlm()[0], train=False)
    assert batch["pixel_values"].flatten(1).mean(1).round().tolist() == [-1, 1]
