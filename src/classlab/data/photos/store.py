"""Decoded photos, kept by content: a file is decoded once, however the folder grows or is rearranged."""

import stat
from collections.abc import Callable
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from classlab.data.cache import entry_path, read_record, write_record
from classlab.data.decode import DECODER_VERSION, Shape, Unreadable, decode, in_parallel, probe, stored_shape
from classlab.data.photos.listing import Photo
from classlab.data.split import digest
from classlab.files import content_digest
from classlab.terminal import progress, warn


@dataclass(frozen=True)
class Store:
    pixels: np.ndarray  # memory-mapped
    digests: list[str]  # of each row's pixels
    thumbnails: np.ndarray  # each row at 4 by 4 pixels, flattened


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    # Pillow's box filter takes whole pixels, so a quarter must have a whole number of them.
    even = image.resize((lcm(image.width, 4), lcm(image.height, 4)), Image.Resampling.NEAREST)
    return np.asarray(even.resize((4, 4), Image.Resampling.BOX)).flatten()


def store_photos(photos: list[Photo], location: Path, size: int, shape: Shape | None = None) -> Store | None:
    """Give each photo its `content` and `row`, or a `problem`. None if no photo can be read."""
    index = entry_path("photos", str(location))
    with FileLock(index.with_suffix(".lock")):
        shapes = _identify([photo for photo in photos if not photo.problem], index.with_suffix(".json"))
        if not shapes:
            return None
        shape = shape or stored_shape(shapes, size)
        path = entry_path("photos", [str(location), shape, DECODER_VERSION])
        return _decode([photo for photo in photos if not photo.problem], path, shape)


def _identify(photos: list[Photo], index: Path) -> set[Shape]:
    """Read the digest and header of each file that is new or has changed. Returns the shapes found."""
    before, now = read_record(index) or {}, {}
    stamps = {}
    for photo in photos:
        try:
            about = photo.path.stat()
        except (OSError, ValueError) as error:
            photo.problem = getattr(error, "strerror", str(error))
            continue
        if not stat.S_ISREG(about.st_mode):
            photo.problem = "not a file"
        # A copy can keep the size and the modification time, but never the change time.
        stamp = stamps[photo.path] = f"{photo.path}|{about.st_size}|{about.st_mtime_ns}|{about.st_ctime_ns}"
        if stamp in before:
            now[stamp] = before[stamp]

    def keep(photo: Photo, found: Any) -> None:
        now[stamps[photo.path]] = found

    new = [photo for photo in photos if not photo.problem and stamps[photo.path] not in now]
    _each(new, "Checking images", lambda path: (probe(path), content_digest(path)), keep)
    if now != before:
        write_record(index, now)
    for photo in photos:
        if not photo.problem:
            photo.content = now[stamps[photo.path]][1]
    return {tuple(shape) for shape, _ in now.values()}


def _decode(photos: list[Photo], path: Path, shape: Shape) -> Store | None:
    # One [content, digest of the pixels, thumbnail] for each row of the file, which only ever grows.
    index, row_bytes = path.with_suffix(".rows"), int(np.prod(shape))
    entries: list[list[str]] = read_record(index) or []
    wanted = {photo.content for photo in photos}
    if len(entries) > 2 * len(wanted):  # mostly photos that are gone; a running job keeps its own mapping
        entries = []
    if not entries:
        path.unlink(missing_ok=True)
    path.touch()

    with path.open("r+b") as file:
        rows = {}
        for row, (content, expected, _) in enumerate(entries):
            if digest(np.frombuffer(file.read(row_bytes), np.uint8)) == expected:
                rows[content] = row
        if len(rows) < len({content for content, *_ in entries}):
            warn(f"The cache entry {path} is damaged. Decoding those images again.")

        def append(photo: Photo, pixels: np.ndarray) -> None:
            if photo.content not in rows:
                file.write(pixels.data)
                rows[photo.content] = len(entries)
                entries.append([photo.content, digest(pixels), thumbnail(pixels).tobytes().hex()])

        known = len(entries)
        file.seek(known * row_bytes)
        try:
            new = [photo for photo in photos if photo.content not in rows]
            _each(new, "Decoding images", lambda source: decode(source, shape), append)
        finally:  # an interrupted pass is not done over
            if len(entries) > known:
                file.flush()
                write_record(index, entries)

    if not rows:
        return None
    for photo in photos:
        photo.row = rows.get(photo.content, -1)
    thumbnails = np.frombuffer(bytes.fromhex("".join(entry[2] for entry in entries)), np.uint8)
    pixels = np.memmap(path, np.uint8, "r", shape=(len(entries), *shape))
    return Store(pixels, [entry[1] for entry in entries], thumbnails.reshape(len(entries), -1))


def _each(photos: list[Photo], title: str, read: Callable[[Path], Any], keep: Callable[[Photo, Any], None]) -> None:
    with progress(title, len(photos)) as advance:
        for photo, result in in_parallel(lambda photo: read(photo.path), photos):
            if isinstance(result, Unreadable):
                photo.problem = str(result)
            else:
                keep(photo, result)
            advance(1)
