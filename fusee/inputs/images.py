"""An image as a viewer shows it: upright, in 8-bit RGB, on white."""

import math

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fusee.errors import RequestError, summary
from fusee.inputs.media_files import Encoded, opened

FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"  # of the others, some run outside programs
MOST_PIXELS = 2**26
TOO_LARGE = f"An image may have at most {MOST_PIXELS} pixels"


def read_image(source: object) -> Image.Image:
    """Of several frames, a file gives its first."""
    try:
        image = _open(source)
        if not 0 < image.width * image.height <= MOST_PIXELS:
            raise RequestError(f"{TOO_LARGE}, and at least one. This has {image.width} by {image.height}.")
        return _on_white(_in_8_bits(ImageOps.exif_transpose(image)))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"{TOO_LARGE}.") from None
    except UnidentifiedImageError:
        raise RequestError(f"The file is not an image in one of the formats {', '.join(FORMATS)}.") from None
    except Exception as error:  # the decoders raise anything from SyntaxError to struct.error
        raise RequestError(f"The image cannot be decoded: {summary(error)}") from error


def count_pixels(source: object) -> int:
    """From the header. An image that will be refused counts as none."""
    try:
        pixels = math.prod(_open(source).size)
    except Exception:
        return 0
    return pixels * (pixels <= MOST_PIXELS)


def _open(source: object) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, Encoded):
        return Image.open(opened(source), formats=FORMATS)
    pixels = np.asarray(source if hasattr(source, "__array__") else None)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        raise RequestError("An image must be a PIL image, an array of uint8, a file's bytes or a pathlib.Path.")
    if pixels.ndim == 3 and pixels.shape[2] > 4:  # channels first, as in torch
        pixels = pixels.transpose(1, 2, 0)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit gray at 255."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise RequestError("The image has 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")
    gray = (levels.astype(np.int32) + 128) // 257
    gray[levels == image.info.get("transparency", -1)] = 255
    return Image.fromarray(gray.astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
