"""Pictures of any size: padded, in buckets and as patches."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as vision
from transformers import Siglip2ImageProcessor, Siglip2VisionConfig, Siglip2VisionModel, ViTImageProcessor

import varlen
from tests.helpers import many, one
from tests.media.media import collated, refused, voxels

SIZES = [(40, 64), (97, 33), (20, 20), (300, 210), (9, 400)]
BUCKETS = {"buckets": [[32, 32], [24, 40], [40, 24]]}


@pytest.fixture(autouse=True)
def _torchvision_scales_bytes_as_bytes(monkeypatch):
    """Older releases go through floats, and round otherwise, unless the processor's best instructions are AVX2."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


def photo(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8))


def with_mask(height, width):
    """A picture of four plain quarters, and the mask whose class is each one's red over 80."""
    mask = (np.arange(height)[:, None] >= height // 2) * 2 + (np.arange(width) >= width // 2)
    return {
        "x": Image.fromarray(np.dstack([mask * 80] * 3).astype(np.uint8)),
        "y": Image.fromarray(mask.astype(np.uint8)),
    }


def flip(array, rng):
    return np.flip(array, [axis for axis in (-2, -1) if rng.random() < 0.5])


def test_padded_pictures_have_a_mask_and_their_sizes():
    photos, collate = [photo(16, 128), photo(128, 16)], one("picture")
    batch = pickle.loads(pickle.dumps(collate(photos)))
    assert list(batch) == ["x", "pixel_mask", "x_sizes"]
    assert (batch["x"].shape, batch["x_sizes"].tolist()) == ((2, 3, 128, 128), [[16, 128], [128, 16]])
    assert torch.equal(batch["pixel_mask"].sum((1, 2)), torch.tensor([2048, 2048]))
    assert not batch["x"].movedim(1, -1)[~batch["pixel_mask"]].any()
    for found, each in zip(batch.unpad("x"), photos):
        assert torch.equal(found, vision.pil_to_tensor(each) / 255)
    assert collate.stats().fields["x"].padding_rate == 0.875


def test_stacks_count_the_padding_of_all_axes():
    collate = one("image")
    collate([voxels(2, 16, 128), voxels(1, 128, 16)])
    assert collate.stats().fields["x"].padding_rate == 1 - 3 * 2048 / (4 * 128 * 128)


@pytest.mark.parametrize("size", [*SIZES, (3, 5000)])
def test_max_pixels_only_shrinks(size):
    batch = one("picture", size={"max_pixels": 3000, "multiple_of": 8}, dtype="uint8")([photo(*size)])
    [found], plane = batch.unpad("x"), np.array(batch["x"].shape[2:])
    assert plane.prod() <= 3000
    assert not (plane % 8).any()
    scale = min(1, (3000 / np.prod(size)) ** 0.5)
    assert all(
        side <= own and (abs(side - own * scale) < 8 or min(size) * scale < 8)
        for side, own in zip(found.shape[1:], size)
    )
    assert torch.equal(found, vision.resize(vision.pil_to_tensor(photo(*size)), list(found.shape[1:])))


def test_a_bucket_is_covered_and_cropped_as_its_outputs_say():
    torch.manual_seed(0)
    collate = one("picture", size=BUCKETS, plane={"policy": "window"}, dtype="uint8")
    batch, covered = collate([photo(48, 100)] * 30), vision.resize(vision.pil_to_tensor(photo(48, 100)), [24, 50])
    assert list(batch) == ["x", "x_original_sizes", "x_offsets"]
    assert batch["x_original_sizes"].tolist() == [[48, 100]] * 30
    assert len(batch["x_offsets"].unique(dim=0)) > 5
    for found, (top, left) in zip(batch["x"], batch["x_offsets"].tolist()):
        assert torch.equal(found, covered[:, top : top + 24, left : left + 40])
    assert collate.stats().fields["x"].padding_rate == 0
    with pytest.raises(varlen.VarlenError, match="build_loader"):
        collate([photo(48, 100), photo(100, 48)])


def test_an_area_gives_the_usual_buckets():
    field = varlen.load_recipe({"fields": {"x": {"kind": "picture", "size": {"area": 1024**2, "multiple_of": 64}}}})
    buckets = field.fields["x"].size.buckets
    assert {(1024, 1024), (832, 1216), (1344, 768), (512, 2048)} <= set(buckets)
    assert all(0.9 * 1024**2 < height * width <= 1024**2 for height, width in buckets)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"size": {"max_pixels": 900}},
        {"size": BUCKETS, "plane": {"policy": "window"}},
        {"crop_or_pad": [50, 50], "plane": {"policy": "window"}, "foreground": {"of": "y"}},
        {"patches": 4, "length": {"max": 50}},
    ],
)
def test_a_mask_gets_the_geometry_and_the_augmentation_of_its_picture(layout):
    mask = {"kind": "picture", "follows": "x", "classes": ["a", "b", "c", "d"], "optional": True}
    leader = {"kind": "picture", "normalize": {"std": 80 / 255}, **layout}
    collate = many(x=leader, y=mask, options={"augment": {"x": flip, "y": flip}})
    batch = collate([with_mask(40, 64), with_mask(60, 110)] * 4 + [{"x": photo(40, 64)}])
    assert batch["y"].dtype == torch.int64
    assert (batch["y"][-1] == -100).all()
    for picture, classes in list(zip(batch.unpad("x"), batch.unpad("y")))[:-1]:
        red = picture[:, ::3] if "patches" in layout else picture[0]
        assert ((red - classes).abs() < 0.01).float().mean() > 0.8  # edges are blurred in the picture alone
    assert len({int(classes.ravel()[0]) for classes in batch.unpad("y")[:-1]}) > 1
    with pytest.raises(varlen.SampleError, match="height and width"):
        collate([with_mask(40, 64) | {"y": with_mask(80, 128)["y"]}])


def test_predictions_go_back_to_the_pictures_own_size():
    mask = {"kind": "picture", "follows": "x", "classes": ["a", "b", "c", "d"]}
    samples = [with_mask(40, 64), with_mask(80, 32)]
    batch = many(x={"kind": "picture", "size": {"max_pixels": 640}}, y=mask)(samples)
    scores, merger = torch.nn.functional.one_hot(batch["y"].clamp(0)).movedim(-1, 1).float(), varlen.Merger("x")
    merger.add(batch, scores)
    for at, sample in enumerate(samples):
        assert np.array_equal(batch.unpad("y", original=True)[at], sample["y"])
        assert np.array_equal(batch.unpad(scores, like="x", original=True)[at].argmax(-1), sample["y"])
        assert np.array_equal(merger.result(original=True)[at].argmax(-1), sample["y"])


def test_normalize_equals_torchvisions_and_comes_after_augment_and_before_the_padding():
    moments, picture = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}, photo(8, 9)
    unit = vision.pil_to_tensor(picture) / 255
    for kind, field in [
        ("picture", {}),
        ("image", {"intensity": [0, 255]}),
        ("line_image", {"intensity": "full_range"}),
    ]:
        for factor, augment in ((1, None), (0.5, {"x": lambda array, rng: array / 2})):
            collate = one(kind, channels=3, normalize=moments, options={"augment": augment}, **field)
            found = collate([picture, photo(8, 12)])["x"][0].reshape(3, 8, 12)
            assert torch.allclose(found[..., :9], vision.normalize(unit * factor, **moments), atol=1e-6)
            assert not found[..., 9:].any()
    refused("image", voxels(2, 5, 5), "wrong_shape", "normalize has numbers for 3", normalize=moments)


def test_a_transform_gets_one_picture_and_a_depth_map_can_keep_its_numbers():
    batch = one("picture", size={"max_pixels": 16}, options={"transforms": {"x": lambda x: x[:, :8, :8]}})(
        [photo(9, 40)]
    )
    assert batch["x"].shape == (1, 3, 4, 4)
    depth = Image.fromarray(np.full((8, 8), 1234, np.uint16))
    assert (collated("picture", depth, channels=1, intensity="stored", size={"max_pixels": 16}) == 1234).all()


@pytest.mark.parametrize("settings", [{}, {"max_num_patches": 60, "patch_size": 8, "image_mean": [0.4, 0.5, 0.6]}])
def test_patches_masks_and_grids_equal_siglip2s(tmp_path, settings):
    processor, photos = Siglip2ImageProcessor(**settings), [photo(*size) for size in SIZES]
    processor.save_pretrained(tmp_path)
    field = {"kind": "picture", "outputs": "huggingface"}
    expected = processor(photos, return_tensors="pt")
    passed = many(pixel_values=field, options={"processor": processor})
    for collate in (passed, many(pixel_values=field | {"processor": str(tmp_path)})):
        torch.testing.assert_close(dict(collate(photos)), dict(expected), atol=1e-6, rtol=0)


def test_a_small_siglip2_gives_each_picture_what_it_gets_alone():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, photos = Siglip2VisionModel(Siglip2VisionConfig(**sizes)).eval(), [photo(*size) for size in SIZES]
    processor = Siglip2ImageProcessor()
    field = {"kind": "picture", "outputs": "huggingface"}
    pooled = model(**many(pixel_values=field, options={"processor": processor})(photos)).pooler_output
    alone = torch.cat([model(**processor(each, return_tensors="pt")).pooler_output for each in photos])
    torch.testing.assert_close(pooled, alone, atol=1e-5, rtol=0)
    native = many(pixel_values=field | {"patches": 16, "length": {"max": 64}})
    alone = torch.cat([model(**native([each])).pooler_output for each in photos])
    torch.testing.assert_close(model(**native(photos)).pooler_output, alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("pad", "batching"), [({"side": "left"}, {}), ({}, {"pack": 64}), ({}, {"pack": "flat"})])
def test_patches_are_a_sequence_like_any_other(pad, batching):
    field, photos = {"patches": 8, "length": {"max": 40}}, [photo(*size) for size in SIZES]
    batch = one("picture", pad=pad, top={"batching": batching}, **field)(photos)
    assert batch["x_grid"].tolist()[::2] == [[5, 8], [3, 3], [1, 40]]
    for found, each in zip(batch.unpad("x"), photos):
        assert np.array_equal(found, collated("picture", each, **field))


@pytest.mark.parametrize(
    ("leader", "follower", "words"),
    [
        ({"size": {"max_pixels": 9, "area": 9}}, {}, "x.size"),
        ({"size": {"area": 999}}, {}, "x.size.multiple_of"),
        ({"size": {"max_pixels": 9, "multiple_of": 4}}, {}, "x.size.multiple_of"),
        ({"size": {"buckets": [[4]]}}, {}, "x.size.buckets"),
        ({"size": BUCKETS, "crop_or_pad": [4, 4]}, {}, "x.crop_or_pad"),
        ({"size": BUCKETS, "patches": 4}, {}, "x.size"),
        ({"length": {"max": 4}}, {}, "x.length"),
        ({"patches": 4, "length": {"max": 4, "policy": "split"}}, {}, "x.length.policy"),
        ({"normalize": {"mean": [0, 0]}}, {}, "x.normalize.mean"),
        ({"normalize": {"std": 0}}, {}, "x.normalize.std"),
        ({"normalize": {"std": 2}, "dtype": "uint8"}, {}, "x.normalize"),
        ({}, {"size": BUCKETS}, "y.size"),
        ({}, {"kind": "array"}, "y.follows"),
        ({"kind": "image"}, {}, "y.follows"),
    ],
)
def test_options_that_cannot_work(leader, follower, words):
    with pytest.raises(varlen.RecipeError, match=f"fields.{words}"):
        many(x={"kind": "picture", **leader}, y={"kind": "picture", "follows": "x", **follower})


def test_a_processor_is_followed_or_refused():
    for processor, field, words in [
        (ViTImageProcessor(), {}, "ViTImageProcessor"),
        (Siglip2ImageProcessor(), {"patches": 14}, "x.patches"),
        (Siglip2ImageProcessor(max_num_patches=99), {"length": {"max": 64}, "outputs": "huggingface"}, "x.length.max"),
        (Siglip2ImageProcessor(), {"normalize": {"mean": 0.1}}, "x.normalize"),
    ]:
        with pytest.raises(varlen.RecipeError, match=words):
            one("picture", options={"processor": processor}, **field)
    with pytest.raises(varlen.RecipeError, match=r"x\.patches"):
        one("picture", top={"batching": {"pack": 8}})


def test_a_mask_in_colour_is_refused():
    refused("picture", photo(5, 6), "wrong_shape", "3 channels.*palette", classes=["a", "b"])
