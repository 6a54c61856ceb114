"""From an image file to the uint8 pixels that a model is given, the same in training and in prediction."""

from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

Shape = tuple[int, int, int]  # height, width, channels

LARGEST_KEPT = 256


def probe(file: Path | BinaryIO) -> Shape:
    """An image's shape, from its header."""
    with Image.open(file) as image:
        return image.height, image.width, 1 if Image.getmodebase(image.mode) == "L" else 3


def stored_shape(shapes: Collection[Shape], size: int) -> Shape:
    """Small images of one size are stored as they are; any others are resized to a square of `size`."""
    sides = {shape[:2] for shape in shapes}
    height, width = next(iter(sides))
    if len(sides) > 1 or max(height, width) > LARGEST_KEPT:
        height = width = size
    return height, width, max(shape[2] for shape in shapes)


def decode(file: Path | BinaryIO, shape: Shape) -> np.ndarray:
    """The whole picture, resized to `shape`."""
    height, width, channels = shape
    with Image.open(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        converted = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(converted.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)
