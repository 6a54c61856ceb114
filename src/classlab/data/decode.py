"""From an image file to the uint8 pixels that a model is given, the same in training and in prediction."""

import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps

from classlab.cores import usable_cores
from classlab.errors import first_line

Shape = tuple[int, int, int]  # height, width, channels
Source = Path | BinaryIO | Image.Image

DECODER_VERSION = 2  # raise it when a file's pixels change, or caches would keep the old ones
LARGEST_KEPT = 256
OVERSHOOT = 1.1  # resampling and sharpening leave values a little above white
SLOW_FILE_SECONDS = 0.0004  # on quicker files, threads lose more in waiting for the interpreter than they gain
MAX_PIXELS = 500_000_000  # the largest cameras reach 400 million, by joining several exposures
# Named, because some of Pillow's other readers start outside programs.
FORMATS = ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO"]

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `_opened` refuses those files


class Unreadable(OSError):
    """A file that gives no picture. The message is the reason."""


def probe(file: Path | BinaryIO) -> Shape:
    """An image's shape, from its header."""
    with _opened(file) as image:
        return image.height, image.width, 1 if Image.getmodebase(image.mode) == "L" else 3


def stored_shape(shapes: Collection[Shape], size: int) -> Shape:
    """Small images of one size are stored as they are; any others are resized to a square of `size`."""
    sides = {shape[:2] for shape in shapes}
    height, width = next(iter(sides))
    if len(sides) > 1 or max(height, width) > LARGEST_KEPT:
        height = width = size
    return height, width, max(shape[2] for shape in shapes)


def decode(source: Source, shape: Shape) -> np.ndarray:
    """The whole picture, as a viewer shows it, resized to `shape`."""
    height, width, channels = shape
    with _opened(source) as image:
        # JPEG can decode straight to as little as an eighth of its size, several times faster.
        image.draft(None, (max(height, width) * 3 // 2,) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        shown = _as_shown(image).convert("L" if channels == 1 else "RGB")
        return np.asarray(shown.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def attempt[T, R](function: Callable[[T], R], item: T) -> R | Unreadable:
    try:
        return function(item)
    except OSError as error:
        return Unreadable(error.strerror or first_line(error))


def in_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R | Unreadable]]:
    """Each item with its result or its reason for having none, in order and in bounded memory.

    All cores join in once three items in a row have been slow.
    """

    def paired(item: T) -> tuple[T, R | Unreadable]:
        return item, attempt(function, item)

    items, slow = iter(items), 0
    for item in items:
        started = time.perf_counter()
        outcome = paired(item)
        slow = slow + 1 if time.perf_counter() - started > SLOW_FILE_SECONDS else 0
        yield outcome
        if slow == 3:
            break
    cores = usable_cores()
    with ThreadPoolExecutor(cores) as pool:  # Pillow lets go of the interpreter while it decodes
        yield from pool.map(paired, items, buffersize=32 * cores)


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    too_large = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with source.copy() if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Unreadable(too_large)
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(too_large) from None
    except Image.UnidentifiedImageError:
        raise Unreadable("not an image in a known format") from None
    except AssertionError as error:
        raise Unreadable("damaged, or closed before it was read") from error
    except MemoryError:
        raise
    except Exception as error:  # decoders raise all kinds on damaged files
        raise Unreadable(getattr(error, "strerror", None) or first_line(error)) from error


def _as_shown(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        white = _white_level(image, float(levels.max()))
        return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _white_level(image: Image.Image, peak: float) -> int:
    """32-bit files do not say what is white. A lower level is taken only where the higher would leave a black image."""
    if image.mode == "F":
        return 1 if peak <= OVERSHOOT else 255
    return 255 if image.mode == "I" and image.format != "PPM" and peak <= 255 else 65535
