"""`batching.static_shapes`: how often a model is compiled, and that filler rows change nothing."""

import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from tests.sampling.helpers import flat, long_tailed, recipe
from varlen import RecipeError, VarlenError, build_collator, build_loader

LENGTHS = long_tailed(70, most=512) // 8 + 2
SAMPLES = [{"ids": [3 + (at + step) % 29 for step in range(n)], "label": at % 3} for at, n in enumerate(LENGTHS)]
CAUSAL = {"kind": "text", "key": "ids", "targets": {"objective": "causal"}, "outputs": "huggingface"}
WIDTHS = {"length": {"max": 72}, "pad": {"to": [16, 32, 72]}}
PACKED = [{"pack": 72, "batch_size": 4}, {"pack": "flat", "max_tokens": 200}]


def causal(batching, static=True):
    field = CAUSAL if "pack" in batching else {**CAUSAL, **WIDTHS}
    return {"fields": {"input_ids": field}, "batching": {**batching, "static_shapes": static}}


def compilations(loader):
    graphs = []

    def every_key(**batch):
        return sum(value.float().mean() if isinstance(value, torch.Tensor) else value for value in batch.values())

    torch.compiler.reset()
    compiled = torch.compile(every_key, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    for batch in loader:
        compiled(**batch)
    return len(graphs)


@pytest.mark.parametrize("more", [{}, {"global_batch": {"samples": 32}}])
@pytest.mark.parametrize("batching", [*PACKED, {"max_tokens": 200}, {"batch_size": 8}])
def test_a_packed_epoch_compiles_once_and_a_padded_one_once_for_each_width(batching, more):
    batches = list(build_loader(causal({**batching, **more}), SAMPLES))
    widths = {batch["input_ids"].shape[1] for batch in batches}
    assert compilations(batches) == len(widths) == (1 if "pack" in batching else 3)
    assert sorted(flat(batch.indices for batch in batches)) == list(range(70))


def test_without_it_packed_batches_compile_again_and_again():
    assert compilations(build_loader(causal(PACKED[0], static=False), SAMPLES)) > 2


@pytest.mark.parametrize("batching", [*PACKED, {"max_tokens": 400}])
def test_filler_rows_change_neither_loss_nor_gradient(batching):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model, results = transformers.LlamaForCausalLM(config), []
    for static in (False, True):
        batch = build_collator(causal(batching, static))(SAMPLES[:5])
        output = model(**batch)
        gradients = torch.autograd.grad(output.loss, model.parameters())
        results.append((batch.size, output.loss, gradients, batch.unpad(output.logits, like="input_ids")))
    torch.testing.assert_close(*results)


def test_a_classifier_with_mean_pooling_gets_no_nan_from_filler_rows():
    text = {"kind": "text", "outputs": {"padding_mask": "padding"}, **WIDTHS}
    cfg = {"fields": {"ids": text, "label": {"kind": "label"}}, "batching": {"batch_size": 8}}
    embed, attend = nn.Embedding(32, 4), nn.MultiheadAttention(4, 1, batch_first=True)

    def gradient(batch):
        states = embed(batch["ids"])
        states = attend(states, states, states, key_padding_mask=batch["padding"])[0]
        pooled = (states * batch["ids_mask"][..., None]).sum(1) / batch["ids_lengths"][:, None]
        return torch.autograd.grad(nn.functional.cross_entropy(pooled, batch["label"]), embed.weight)

    collator = build_collator({**cfg, "batching": {"batch_size": 8, "static_shapes": True}})
    batch = collator(SAMPLES[:3])
    torch.testing.assert_close(gradient(batch), gradient(build_collator(cfg)(SAMPLES[:3])))
    assert (len(batch["ids"]), batch.size) == (8, 3)
    assert collator.stats().fields["ids"].padding_rate == pytest.approx(1 - sum(LENGTHS[:3]) / batch["ids"].numel())


def test_the_boundaries_cover_filler_rows_and_then_repeat():
    outputs = {"outputs": {"cu_seqlens": "bounds", "max_seqlen": "longest"}}
    collator = build_collator(recipe(outputs, pack=4, batch_size=3, static_shapes=4))
    batch = collator([{"ids": [1, 2]}, {"ids": [3]}])
    assert (batch["bounds"].tolist(), batch["longest"]) == ([0, 2, 3, 4, 8, 12, 12, 12], 4)
    with pytest.raises(VarlenError, match="has 5 samples, and there is room for 4"):
        collator([{"ids": [1]}] * 5)
    with pytest.raises(VarlenError, match="need 4 rows"):
        collator([{"ids": [1, 2, 3]}] * 4)


def test_time_first_and_left_padded_fields_and_their_followers():
    x = {"kind": "array", "out_axis": 0, "length": {"max": 4}, "pad": {"side": "left", "to": [4], "value": 9}}
    fields = {"x": x, "y": {"kind": "sequence_label", "follows": "x"}}
    batch = build_collator({"fields": fields, "batching": {"max_tokens": 9, "static_shapes": True}})([([1, 2], [0, 1])])
    assert batch["x"].T.tolist() == [[9, 9, 1, 2], [9] * 4]
    assert batch["y"].tolist() == [[-100, -100, 0, 1], [-100] * 4]
    assert [each.tolist() for each in batch.unpad("x")] == [[1, 2]]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"kind": "text"}, r"pad: \{to: "),
        ({"kind": "text", "key": {"each": "more"}, **WIDTHS}, "each"),
        ({"kind": "label", "dtype": "float32"}, "optional: true"),
        ({"kind": "sequence_label", "ctc": {"input": "ids"}, **WIDTHS}, "CTC"),
        ({"kind": "image", **WIDTHS}, "crop_or_pad"),
    ],
)
def test_fields_that_cannot_be_static(field, message):
    fields = {"ids": {"kind": "text", **WIDTHS}, "more": field}
    with pytest.raises(RecipeError, match=rf"^fields\.more: batching\.static_shapes .*{message}"):
        build_collator({"fields": fields, "batching": {"batch_size": 2, "static_shapes": True}})


@pytest.mark.parametrize(
    ("field", "batching"),
    [
        ({"crop_or_pad": [8, 8]}, {"batch_size": 4}),
        ({"patches": 4, "length": {"max": 9}, "pad": {"to": "max"}}, {"batch_size": 4}),
        ({"patches": 4, "length": {"max": 9}}, {"pack": 16, "batch_size": 2}),
    ],
)
def test_pictures(field, batching):
    fields = {"image": {"kind": "picture", **field}, "label": {"kind": "label"}}
    collator = build_collator({"fields": fields, "batching": {**batching, "static_shapes": True}})
    samples = [(Image.new("RGB", (4 * side, 8)), 1) for side in (1, 2, 3)]
    one, three = collator(samples[:1]), collator(samples)
    assert {key: value.shape for key, value in one.items()} == {key: value.shape for key, value in three.items()}
    assert (len(one.unpad("image")), int((one["label"] != -100).sum())) == (1, 1)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its compiler traces no subclass of dict")
def test_a_compiled_model_can_take_the_batch_itself():
    def forward(batch):
        return batch.to("cpu")["ids"].sum() + sum(value.sum() for _, value in batch.items()) + dict(**batch)["ids"]

    batch = build_collator(recipe())(SAMPLES[:2])
    assert torch.equal(torch.compile(forward, backend="eager", fullgraph=True)(batch), forward(batch))
