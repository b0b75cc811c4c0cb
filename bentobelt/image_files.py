"""An image file as the pixels that a viewer shows."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from bentobelt.errors import InvalidRequest

FORMATS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
MAX_PIXELS = 50_000_000
MAX_ASPECT = 50  # a processor scales the short side up, and the long one with it
ORIENTATION = 0x0112  # its tag in EXIF
TURNS = {  # that undo each orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
USUAL_WHITES = (1, 255, 65535)


def read_image(file: Path | bytes) -> Any:
    """Upright, in 8-bit RGB, and on white where it is transparent. Its content tells its format, and not its name."""
    import PIL.Image

    try:
        # Given a path, Pillow maps a TIFF file, and scrambles one that is turned.
        with (
            io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as data,
            PIL.Image.open(data, formats=FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            image.load()
            turn = _turn(image)
            pixels = _on_white(_in_8_bits(image))
    except PIL.Image.DecompressionBombError:
        raise InvalidRequest(f"an image has more than the limit of {MAX_PIXELS} pixels") from None
    except (OSError, SyntaxError, ValueError):
        raise InvalidRequest(f"an upload is damaged, or is no {' or '.join(FORMATS)} image") from None
    if max(pixels.size) > MAX_ASPECT * min(pixels.size):
        raise InvalidRequest(f"an image's one side is more than {MAX_ASPECT} times the other")
    return pixels.transpose(PIL.Image.Transpose[turn]) if turn else pixels


def _turn(image: Any) -> str | None:
    """Pillow's own function also writes the other tags again, and raises for one that is odd."""
    with suppress(Exception):  # viewers pass over EXIF that they cannot read
        return TURNS.get(image.getexif().get(ORIENTATION))
    return None


def _in_8_bits(image: Any) -> Any:
    """Pillow would clip deeper greys, and not scale them."""
    import numpy as np
    import PIL.Image

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    black, white = (0, 65535) if image.mode.startswith("I;16") else _range(levels)
    levels -= black
    levels *= 255 / (white - black)
    grey = PIL.Image.fromarray(levels.round(out=levels).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(PIL.Image.fromarray(values != image.info["transparency"]))
    return grey


def _range(levels: Any) -> tuple[float, float]:
    """Floats and 32-bit integers state none. Unless a usual one fits them well, they are stretched."""
    low, high = float(levels.min()), float(levels.max())
    for white in USUAL_WHITES:
        if low >= 0 and high <= white and (white == 1 or high > white / 16):
            return 0, white
    return min(low, 0), max(high, 0)


def _on_white(image: Any) -> Any:
    import PIL.Image

    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    white = PIL.Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
