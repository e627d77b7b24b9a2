import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_folders import picture
from PIL import Image, ImageOps

from gcu_zoo.data.decoding import read_image, square_pixels
from gcu_zoo.data.preprocess import Preprocess
from gcu_zoo.errors import InputError

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
GREY_AS_RGB = np.repeat(GREY[..., None], 3, axis=-1)


def round_trip(path, image, **options):
    image.save(path, **options)
    return np.array(read_image(path))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("grey_alpha.png", Image.fromarray(GREY).convert("LA")),
        ("palette.png", Image.fromarray(GREY).convert("P")),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("opaque.png", Image.fromarray(GREY).convert("RGBA")),
        ("cmyk.tif", Image.fromarray(GREY_AS_RGB).convert("CMYK")),
        ("sixteen.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("sixteen.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("big_endian.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255)),
    ],
)
def test_every_mode_gives_the_same_picture(tmp_path, name, image):
    assert np.array_equal(round_trip(tmp_path / name, image), GREY_AS_RGB)


def test_cmyk_jpeg_keeps_its_colour(tmp_path):
    pixels = round_trip(tmp_path / "a.jpg", Image.new("RGB", (16, 16), (200, 40, 40)).convert("CMYK"))
    assert np.abs(pixels.astype(int) - (200, 40, 40)).max() <= 2


def test_what_is_transparent_is_white(tmp_path):
    assert (round_trip(tmp_path / "a.png", Image.new("RGBA", (4, 4), (9, 9, 9, 0))) == 255).all()
    assert (round_trip(tmp_path / "b.png", Image.new("P", (4, 4), 0), transparency=0) == 255).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_orientation_is_applied_once(tmp_path, suffix):
    upright, exif, path = picture("cat", size=(12, 20)), Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    assert np.array_equal(round_trip(path, sideways, exif=exif, lossless=True), upright)
    preprocess = Preprocess(8, (0, 0, 0), (1, 1, 1))
    with Image.open(path) as opened:
        assert torch.equal(preprocess(opened), preprocess(upright))
    assert torch.equal(preprocess(read_image(path)), preprocess(upright))


def test_floats_of_unknown_scale_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"depth\.tif.*scale"):
        round_trip(tmp_path / "depth.tif", Image.fromarray(GREY.astype(np.float32) * 40))


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    picture("cat").save(path := tmp_path / "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png is past the limit of 150,000,000 pixels"):
        read_image(path)


@given(kind=st.sampled_from(["png", "jpeg", "bmp", "webp"]), share=st.floats(0, 0.9))
def test_a_file_cut_short_is_named(tmp_path_factory, kind, share):
    picture("cat").save(whole := io.BytesIO(), kind)
    path = tmp_path_factory.getbasetemp() / f"cut.{kind}"
    path.write_bytes(whole.getvalue()[: int(whole.tell() * share)])
    with pytest.raises(InputError, match=rf"cut\.{kind}"):
        read_image(path)


def test_the_centre_square_is_kept():
    wide = Image.new("RGB", (30, 10), "red")
    wide.paste("blue", (10, 0, 20, 10))
    assert (square_pixels(wide, 10) == (0, 0, 255)).all()


def test_preprocess_normalises():
    image = Preprocess(4, (0.5, 0.5, 0.5), (0.5, 0.25, 1))(Image.new("RGB", (9, 7), (255, 0, 255)))
    assert image.shape == (3, 4, 4)
    assert image[:, 0, 0].tolist() == [1, -2, 0.5]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_every_orientation_of_a_grey_image(tmp_path, suffix, orientation):
    image = Image.fromarray(GREY[:8])
    image.getexif()[274] = orientation
    expected = np.array(ImageOps.exif_transpose(image).convert("RGB"))
    assert np.array_equal(
        round_trip(tmp_path / f"a.{suffix}", Image.fromarray(GREY[:8]), exif=image.getexif()), expected
    )


def test_damaged_metadata_does_not_lose_the_picture(tmp_path):
    assert np.array_equal(
        round_trip(tmp_path / "a.png", Image.fromarray(GREY), exif=b"junk" * 4), GREY_AS_RGB
    )
