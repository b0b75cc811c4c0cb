"""Image files as people have them, against the pixels that a viewer shows."""

import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import bentobelt
from bentobelt import image_files

GREY = np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8)
GREY[0, :2] = 0, 255


@pytest.fixture
def read(tmp_path):
    def read(image, kind="PNG", **options):
        image.save(tmp_path / "misnamed.gif", kind, **options)
        found = image_files.read_image(tmp_path / "misnamed.gif")
        assert found.mode == "RGB"
        return np.asarray(found)[..., 0].astype(int)

    return read


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("PNG", GREY.astype(np.uint16) * 257),
        ("TIFF", GREY.astype(np.uint16) * 257),
        ("TIFF", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("TIFF", GREY.astype(np.int32) * 257),
        ("TIFF", GREY.astype(np.int32) * 8 - 1024),
        ("TIFF", GREY.astype(np.float32)),
        ("TIFF", GREY.astype(np.float32) / 255),
        ("TIFF", GREY.astype(np.float32) / 250),
        ("TIFF", np.where(GREY, GREY.astype(np.float32) / 255, np.nan)),
    ],
)
def test_deep_greys_are_scaled_and_not_clipped(read, kind, values):
    assert np.array_equal(read(PIL.Image.fromarray(values), kind), GREY)


def test_a_dark_image_of_floats_stays_dark(read):
    assert read(PIL.Image.new("F", (4, 4), 0.2), "TIFF").max() == 51


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP")])
def test_transparency_is_laid_on_white(read, mode, kind):
    ink = PIL.Image.new(mode, (8, 6), "black")
    ink.putalpha(PIL.Image.fromarray(255 - GREY))
    assert np.abs(read(ink, kind, lossless=True) - GREY).max() <= 1


@pytest.mark.parametrize(("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("P", "GIF"), ("RGB", "PNG")])
def test_a_transparent_colour_is_white(read, mode, kind):
    image = PIL.Image.fromarray(GREY).convert(mode)
    found = read(image, kind, transparency=image.getpixel((0, 0)), optimize=False)
    assert np.array_equal(found, np.where(GREY, GREY, 255))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_as_its_exif_says(read, orientation, kind):
    image = PIL.Image.fromarray(GREY)
    exif = image.getexif()
    exif[0x0112] = orientation
    image.info["exif"] = exif.tobytes()
    assert np.array_equal(read(image, kind, exif=exif), PIL.ImageOps.exif_transpose(image))


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_odd_exif_is_followed_as_far_as_it_can_be_read(read):
    turned = struct.pack("<HHHIHHHHI4sI", 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72", 0)  # its resolution is text
    image = PIL.Image.fromarray(GREY)
    assert read(image, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + turned).shape == (8, 6)
    for damaged in (b"Exif\0\0no TIFF", b"Exif\0\0II*\0\xff\xff\0\0"):
        assert np.array_equal(read(image, exif=damaged), GREY)


def test_pixels_have_a_limit(read, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_PIXELS", 47)
    with pytest.raises(bentobelt.InvalidRequest, match="limit of 47 pixels"):
        read(PIL.Image.fromarray(GREY))
