"""A saved model, applied to image files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from classlab.checks import check_top_k
from classlab.crowding import giving_way
from classlab.data.decode import Unreadable, attempt, decode, in_parallel
from classlab.data.photos.listing import walk
from classlab.errors import ClasslabError, explained
from classlab.hardware import Hardware, choose_device
from classlab.models.store import load_model
from classlab.training.evaluate import inference_batch_size

Input = str | Path | Image.Image


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes for one image, best first, or the `error` that kept it from being read."""

    path: Path | None  # None for an image that was given in memory
    top: list[tuple[str, float]] = field(default_factory=list)
    error: str | None = None

    @property
    def label(self) -> str | None:
        return self.top[0][0] if self.top else None

    @property
    def confidence(self) -> float | None:
        return self.top[0][1] if self.top else None


class Seen(NamedTuple):
    pixels: np.ndarray
    logits: torch.Tensor


class Predictor:
    def __init__(self, location: str | Path, device: str = "auto", config_dirs: Sequence[Path] = ()) -> None:
        self.device = choose_device(device)
        self.model = load_model(location, config_dirs).to(self.device)
        self.classes = self.model.classes

    def predict(self, inputs: Input | Iterable[Input], top_k: int = 1) -> list[Prediction]:
        """A prediction for each file, each file below each folder, and each Pillow image."""
        return list(self.stream(inputs, top_k))

    def stream(self, inputs: Input | Iterable[Input], top_k: int = 1) -> Iterator[Prediction]:
        """The same as `predict`, one at a time and in constant memory."""
        check_top_k(top_k)
        with explained():
            for path, result in self.look(_expand(inputs)):
                if isinstance(result, Unreadable):
                    yield Prediction(path, error=str(result))
                else:
                    chances, places = result.logits.softmax(0).topk(min(top_k, len(self.classes)))
                    names = [self.classes[place] for place in places.tolist()]
                    yield Prediction(path, list(zip(names, chances.tolist(), strict=True)))

    def look(self, sources: Iterable[Path | Image.Image]) -> Iterator[tuple[Path | None, Seen | Unreadable]]:
        read = partial(decode, shape=self.model.preprocessing.stored_shape)
        # An image in memory cannot wait for a thread: the caller's generator may reuse or close it as it moves on.
        items = (source if isinstance(source, Path) else attempt(read, source) for source in sources)
        decoded = in_parallel(lambda item: read(item) if isinstance(item, Path) else item, items)
        with giving_way(self.device):  # also to the threads that decode
            for batch in batched(decoded, inference_batch_size(self.model, self.device), strict=False):
                readable = [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]
                rows = iter(self._logits(np.stack(readable)) if readable else torch.empty(0))
                for item, pixels in batch:
                    path = item if isinstance(item, Path) else None
                    yield path, pixels if isinstance(pixels, Unreadable) else Seen(pixels, next(rows))

    @torch.no_grad()
    def _logits(self, images: np.ndarray) -> torch.Tensor:
        with Hardware(self.device).autocast():  # fp32, whatever the caller's own autocast
            logits: torch.Tensor = self.model(torch.from_numpy(images).to(self.device))
        return logits.cpu()


def _expand(inputs: Input | Iterable[Input]) -> Iterator[Path | Image.Image]:
    for item in inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes) else [inputs]:
        if isinstance(item, Image.Image):
            yield item
        elif not isinstance(item, str | os.PathLike):
            raise ClasslabError(f"Cannot predict on {type(item).__name__}. Give paths or Pillow images.")
        elif item == "":  # as a path, it would be the whole working folder
            raise ClasslabError("Cannot predict on an empty path. Give a file or a folder.")
        else:
            path = Path(item).expanduser() if str(item).startswith("~/") else Path(item)
            yield from walk(path) if path.is_dir() else [path]
