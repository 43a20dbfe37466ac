"""Pictures whose width varies."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import varlen
from tests.helpers import crop, many, one
from tests.media.media import collated, refused, voxels


def printed(text, height=40):
    """A generated line: black text on white."""
    picture = Image.new("L", (int(len(text) * height * 0.5) + 8, height), 255)
    ImageDraw.Draw(picture).text((4, 2), text, 0, font_size=height * 0.7)
    return picture


@pytest.mark.parametrize("form", ["L.png", "RGB.png", "P.png", "RGBA.png", "LA.png", "L.tif", "RGB.tif", "RGB.bmp"])
def test_any_colour_mode_gives_what_pillow_makes_of_it(tmp_path, form):
    line, mode = printed("minimum"), form.partition(".")[0]
    stored = line.convert("RGB").quantize(256) if mode == "P" else line.convert(mode)
    if mode.endswith("A"):  # black ink on a transparent background
        stored = Image.new(mode, line.size)
        stored.putalpha(line.point(lambda value: 255 - value))
    stored.save(tmp_path / form)
    expected = np.asarray(line.resize((round(line.width * 32 / 40), 32), Image.Resampling.BILINEAR))
    for value in (tmp_path / form, stored):
        assert np.allclose(collated("line_image", value, height=32), expected[None], atol=1.01)
    assert np.allclose(collated("line_image", stored, height=32, channels=3, dtype="uint8"), [expected] * 3, atol=1)


def test_colours_become_pillows_grey_and_one_bit_becomes_255():
    picture = Image.fromarray(voxels(6, 9, 3))
    assert np.allclose(collated("line_image", picture)[0], picture.convert("L"), atol=0.51)
    assert np.array_equal(
        collated("line_image", voxels(6, 9, 3), channels=3, channels_last=True), np.moveaxis(voxels(6, 9, 3), 2, 0)
    )
    assert np.array_equal(collated("line_image", picture.convert("1"))[0], picture.convert("1").convert("L"))


def test_columns_are_the_steps_for_policies_and_followers():
    collate = many(x={"kind": "line_image", "length": crop(4)}, y={"kind": "sequence_label", "follows": "x"})
    batch = collate([{"x": np.tile(np.arange(width), (3, 1)), "y": np.arange(width)} for width in (8, 2)])
    assert batch["x"].shape == (2, 1, 3, 4)
    assert batch["x_lengths"].tolist() == [4, 2]
    assert batch["x"][0, 0, 1].tolist() == batch["y"][0].tolist() == [2, 3, 4, 5]


def test_what_is_no_line():
    refused("line_image", voxels(6, 9, 3), "wrong_shape", "channels_last")
    refused("line_image", voxels(6), "wrong_shape", "one picture")
    with pytest.raises(varlen.SampleError, match=r"\(1, 5\).*\(1, 4\)"):
        one("line_image")([voxels(4, 9), voxels(4, 3), voxels(5, 9)])
