"""The splits that earlier runs gave to photos, which may since have been tagged, renamed, resized or converted."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from classlab.data.decode import Shape
from classlab.run import FileRecord

CLOSE, APART = 3.0, 6.0  # between thumbnails, in grey levels, root mean square
STRICT = {"listing": "strict"}  # in each of a run's records


def was_lenient(files: list[FileRecord]) -> bool:
    """Early releases found fewer splits and refused less, and their runs must go on reading their files that way."""
    return bool(files) and "listing" not in files[0]


class Marks(NamedTuple):
    """What a photo is known by."""

    path: Path
    content: str
    pixels: str  # a digest of them, as stored
    thumbnail: np.ndarray


class History:
    def __init__(self, runs: Iterable[list[FileRecord]]) -> None:
        """The files.json of each run, the newest first."""
        used = ([file for file in files if "split" in file and "unused" not in file] for files in runs)
        self.runs = [_Album(files) for files in used if files]

    def split(self, photo: Marks) -> str | None:
        """`train` if any of the runs trained on the photo, and otherwise its latest split."""
        splits = [file["split"] for run in self.runs if (file := run.find(photo))]
        return "train" if "train" in splits else next(iter(splits), None)


@dataclass(frozen=True)
class Past:
    """What a source of photos must respect."""

    inherited: History  # from the runs behind the starting weights
    own: list[FileRecord]  # the run's files.json, once it has begun
    shape: Shape | None  # given to load a run's own photos and no others, as its model takes them


class _Album:
    """One run's photos. Those of early releases have no pixels or thumbnail."""

    def __init__(self, files: list[FileRecord]) -> None:
        self.files = [file for file in files if "thumbnail" in file]
        self.exact = {file[key]: file for file in files for key in ("content", "pixels") if key in file}

    def find(self, photo: Marks) -> FileRecord | None:
        if (found := self.exact.get(photo.content) or self.exact.get(photo.pixels)) or not self.files:
            return found
        order, brightness, points = self._by_brightness
        point = _point(photo.thumbnail)
        start, end = brightness.searchsorted(point.mean() + np.float32([-APART, APART]))
        distances = np.linalg.norm(points[start:end] - point, axis=1) / len(point) ** 0.5
        if distances.min(initial=APART) > CLOSE:
            return None
        nearest = self.files[order[start + distances.argmin()]]
        # Among many that look alike, as a fixed camera's shots do, the nearest may be so by chance.
        stands_out = (distances < APART).sum() == 1
        return nearest if stands_out or Path(nearest["path"]).stem == photo.path.stem else None

    @cached_property
    def _by_brightness(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Close thumbnails are about equally bright, which spares comparing with them all."""
        points = np.stack([_point(np.frombuffer(bytes.fromhex(file["thumbnail"]), np.uint8)) for file in self.files])
        order = points.mean(1).argsort(kind="stable")
        return order, points.mean(1)[order], points[order]


def _point(thumbnail: np.ndarray) -> np.ndarray:
    return thumbnail.repeat(48 // len(thumbnail)).astype(np.float32)  # grey spreads over three channels
