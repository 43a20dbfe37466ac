"""Pictures in chats, against the processor alone and a tiny model of its family."""

import copy
import io
import json
import pickle
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from PIL import Image, ImageFile
from torch.distributed.fsdp import fully_shard

import varlen
from tests.chat.models import SAMPLES, build_families, picture, recipe, sample
from tests.chat.templates import assistant, parts, user
from tests.helpers import FSDP_RUNS_ON_CPU, lists
from tests.loading.helpers import FRESH
from varlen.testing import check_batch


@pytest.fixture(scope="module")
def families():
    return build_families()


each_family = pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", "llava"])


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
        ("qwen2_vl", {"pad": {"side": "left"}}),
        ("qwen2_vl", {"batching": {"pack": 224}}),
    ],
)
def test_each_sample_gets_the_ids_and_the_loss_that_it_gets_alone(families, family, layout):
    processor, model = families[family]
    batch = varlen.build_collator(recipe(**layout), processor=processor)(SAMPLES)
    expected = [alone(processor, each) for each in SAMPLES]
    assert [ids.tolist() for ids in batch.unpad("input_ids")] == [each["input_ids"][0].tolist() for each in expected]
    with torch.no_grad():
        theirs = [model.eval()(**each).loss.item() for each in expected]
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


@pytest.mark.parametrize("pack", [224, "flat"])
@pytest.mark.parametrize("samples", [[*SAMPLES, SAMPLES[0]], [SAMPLES[1]] * 2], ids=["pictures", "none"])
def test_packed_qwen_chats_get_the_positions_and_the_logits_that_each_gets_alone(families, pack, samples):
    processor, model = families["qwen2_vl"]
    batch = varlen.build_collator(recipe({"pack": pack}), processor=processor)(samples)
    assert len(batch["input_ids"]) < len(samples)
    with torch.no_grad():
        logits = batch.unpad(model.eval()(**batch).logits, like="input_ids")
        all_positions = batch.unpad(batch["position_ids"].permute(1, 2, 0), like="input_ids")
        for each, own, positions in zip(samples, logits, all_positions, strict=True):
            inputs = alone(processor, each)
            torch.testing.assert_close(own, model(**inputs).logits[0], atol=1e-4, rtol=0)
            assert torch.equal(positions.T[1:], model.model.get_rope_index(**inputs)[0][:, 0])


def test_the_trainer_packs_qwen_chats_with_their_processor_only(families, tmp_path):
    from transformers import TrainingArguments

    from varlen.integrations.transformers import Trainer

    processor, model = families["qwen2_vl"]
    arguments = TrainingArguments(str(tmp_path), use_cpu=True, max_steps=2, learning_rate=0, save_strategy="no")
    options = {"recipe": recipe({"pack": 224, "batch_size": 1}), "args": arguments}
    assert Trainer(model, train_dataset=SAMPLES, processing_class=processor, **options).train().training_loss > 0
    trainer = Trainer(model, train_dataset=[SAMPLES[1]] * 4, processing_class=processor.tokenizer, **options)
    with pytest.raises(varlen.RecipeError, match="see each other"):
        trainer.train()


def test_another_model_that_makes_its_own_positions_is_not_packed(families):
    import transformers as hf

    qwen = families["qwen2_vl"][0]
    processor = hf.VideoLlama3Processor(
        hf.VideoLlama3ImageProcessor(), qwen.tokenizer, hf.VideoLlama3VideoProcessor(), qwen.chat_template
    )
    with pytest.raises(varlen.RecipeError, match=r"pack.*positions"):
        varlen.build_collator(recipe({"pack": 256}), processor=processor)


ON_RANKS = [[SAMPLES[2], SAMPLES[1]], [SAMPLES[1], sample(answer="Nothing at all!")]]


def in_one_process(families):
    cases = []
    for family, layout in [("smolvlm", None), ("llava", None), ("qwen2_vl", None), ("qwen2_vl", {"pack": "flat"})]:
        processor, model = families[family][0], copy.deepcopy(families[family][1])
        batches = list(map(varlen.build_collator(recipe(layout), processor=processor), ON_RANKS))
        losses = torch.stack([model(**batch).loss for batch in batches])
        gradients = torch.autograd.grad(losses.mean(), list(model.parameters()), allow_unused=True)
        for weight, gradient in zip(model.parameters(), gradients):  # no batch uses LLaVA's last norm
            weight.requires_grad_(gradient is not None)
        assert any(weight.requires_grad for name, weight in model.named_parameters() if "vis" in name)
        expected = [each for each in gradients if each is not None]
        cases.append((processor, model, layout, batches, losses.tolist(), expected))
    return cases


def train_on_rank(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = in_one_process(build_families())
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    for processor, model, layout, alone, losses, expected in cases:
        parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        batch = varlen.build_collator(recipe(layout), processor=processor)(ON_RANKS[rank])
        assert lists(batch, "input_ids") == lists(alone[rank], "input_ids")
        for _ in range(2):  # a rank that has left out some weights fails or hangs in its second step
            parallel.zero_grad()
            (loss := parallel(**batch).loss).backward()
        torch.testing.assert_close(loss.item(), losses[rank], atol=1e-5, rtol=0)
        found = [each.grad for each in parallel.parameters() if each.requires_grad]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    if FSDP_RUNS_ON_CPU:  # it gathers a module's weights from all ranks, so the vision tower must run on each
        for module in (model.model.visual, model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        model.zero_grad()
        model(**batch).loss.backward()
        found = [each.grad.full_tensor() for each in model.parameters()]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    dist.destroy_process_group()


def test_two_ranks_train_the_vision_tower_when_only_one_has_a_picture(tmp_path):
    """The loss and the gradient are those of the same samples in one process, which adds no blank picture."""
    # Not forked from here: autograd refuses to run in a fork of a process whose earlier tests started its threads.
    torch.multiprocessing.start_processes(
        train_on_rank, (tmp_path / "store",), 2, start_method=FRESH.get_start_method()
    )


@pytest.mark.parametrize("layout", ["padded", "flat", "rows", "global batches"])
def test_the_blank_picture_stays_within_the_budget(families, monkeypatch, layout):
    """The last chat fills a batch or a row alone, and so is the only one to pass the budget."""
    processor = families["qwen2_vl"][0]
    width = varlen.build_collator(recipe(), processor=processor)([sample(answer="x")])["input_ids"].shape[1]
    longest = 3 * width if layout == "rows" else 6 * width
    more = {"flat": {"pack": "flat"}, "rows": {"pack": longest}, "global batches": {"global_batch": {"samples": 25}}}
    cfg = recipe({"max_tokens": 6 * width, **more.get(layout, {})})
    samples = [sample(answer="x")] * 24 + [sample(answer="x" * (longest - width + 1))]
    monkeypatch.setenv("WORLD_SIZE", "2")
    batches = list(varlen.build_loader(cfg, samples, processor=processor, rank=0, world_size=1))
    assert sorted(at for batch in batches for at in batch.indices) == list(range(25))
    assert all("pixel_values" in batch for batch in batches)
    assert all(batch["input_ids"].numel() <= 6 * width for batch in batches if batch.indices != [24])


@each_family
def test_measuring_counts_the_pictures_tokens_and_decodes_none(families, family, tmp_path, monkeypatch):
    processor = families[family][0]
    sizes = [(20 + at, 90 - at) for at in range(0, 70, 3)]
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
        {"messages": [user("What is this?"), answer], "image": "a.png"},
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
    for most in range(20, len(whole) + 12, 12):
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


def test_a_listed_picture_of_the_answer_stays_out_of_the_prompt(families):
    chat = {"messages": [user("Draw."), assistant([{"type": "image"}])], "images": [picture(8, 8)]}
    batch = varlen.build_collator(recipe(generate=True), processor=families["qwen2_vl"][0])([chat])
    assert "pixel_values" not in batch


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_listed_pictures_are_found_beside_their_own_data_file(families, tmp_path, suffix):
    row = {"messages": [user("What is it?"), assistant("A colour.")], "images": ["a.png"]}
    for colour in "black", "white":
        (tmp_path / colour).mkdir()
        Image.new("RGB", (32, 32), colour).save(tmp_path / colour / "a.png")
        (tmp_path / colour / "rows.jsonl").write_text(json.dumps(row) + "\n")
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / colour / "rows.parquet")
    data = varlen.DataFile(tmp_path / "*" / f"rows.{suffix}")
    [batch] = varlen.build_loader("chat_pictures", data, processor=families["smolvlm"][0], train=False)
    assert batch["pixel_values"].flatten(1).mean(1).round().tolist() == [-1, 1]
