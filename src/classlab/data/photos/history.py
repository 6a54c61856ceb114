"""The splits that earlier runs gave to photos."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from classlab.data.decode import Shape
from classlab.data.photos.copies import THUMBNAIL_TOLERANCE
from classlab.run import FileRecord


class History:
    """Knows a photo by its bytes or, once it has been tagged, resized or converted, by its thumbnail."""

    def __init__(self, files: Iterable[FileRecord] = ()) -> None:
        """`files` go from the oldest run to the newest."""
        self.splits: dict[str, str] = {}
        self._by_thumbnail: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for file in files:
            if "split" in file and self.splits.get(content := file["content"]) != "train":
                self.splits[content] = file["split"]
            if "thumbnail" in file:
                self._by_thumbnail[file["thumbnail"]].append(file["content"])
                self._by_name[Path(file["path"]).stem].append((file["thumbnail"], file["content"]))

    def split(self, content: str, path: Path, thumbnail: np.ndarray) -> str | None:
        """The photo's latest split, or `train` if any of the runs trained on it."""
        if content in self.splits:
            return self.splits[content]
        # Many shots of a fixed camera have close thumbnails, so a close one needs the same name as well.
        namesakes = [known for other, known in self._by_name.get(path.stem, []) if _close(thumbnail, other)]
        found = [self.splits[known] for known in namesakes + self._by_thumbnail.get(thumbnail.tobytes().hex(), [])]
        return "train" if "train" in found else next(reversed(found), None)


@dataclass(frozen=True)
class Past:
    """What a source of photos must respect."""

    inherited: History  # from the runs behind the starting weights
    own: list[FileRecord]  # the run's files.json, once it has begun
    shape: Shape | None  # given to load a run's own photos and no others, as its model takes them


def _close(thumbnail: np.ndarray, other: str) -> bool:
    pixels = np.frombuffer(bytes.fromhex(other), np.uint8).reshape(16, -1)  # grey spreads over colour's channels
    return bool(np.square(thumbnail.reshape(16, -1) - pixels.astype(float)).mean() <= THUMBNAIL_TOLERANCE**2)
