"""Labelled images, and the subsets that are drawn from them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike
from torch import Tensor

from classlab.errors import ClasslabError
from classlab.run import FileRecord

VAL_FRACTION = 0.1
SENT_AT_ONCE = 1024  # items; a whole split may fit the device, and not the memory that a job is allowed


@dataclass(frozen=True)
class Split:
    """Item `i` is `store[rows[i]]` with `labels[i]`. Subsets share the store, which may be memory-mapped."""

    store: Tensor  # uint8 images as (count, height, width, channels), or features as (count, width)
    rows: Tensor
    labels: Tensor
    fingerprint: str  # of the items, their labels and their order; the same at any stored size
    checksum: str | None = None  # of the whole store's images, under any labels

    @classmethod
    def whole(cls, store: Tensor | ArrayLike, labels: Tensor | ArrayLike, checksum: str | None = None) -> Split:
        """Every item of `store`. Give its `checksum` where that is known, to save reading it."""
        # Torch takes no array with a reversed axis, as `images[..., ::-1]` has.
        store, labels = (
            each if isinstance(each, Tensor) else torch.as_tensor(np.ascontiguousarray(each))
            for each in (store, labels)
        )
        labels = labels.long().contiguous()
        checksum = checksum or digest(store.contiguous().numpy())
        return cls(store, torch.arange(len(store)), labels, digest(checksum, labels.numpy()), checksum)

    def __len__(self) -> int:
        return len(self.rows)

    def inputs(self, positions: Tensor) -> Tensor:
        return self.store.index_select(0, self.rows[positions])

    def batches(self, size: int) -> Iterator[Tensor]:
        return map(self.inputs, torch.arange(len(self), device=self.rows.device).split(size))

    def subset(self, positions: Tensor) -> Split:
        fingerprint = digest(self.fingerprint, positions.contiguous().numpy())
        return replace(self, rows=self.rows[positions], labels=self.labels[positions], fingerprint=fingerprint)

    def divide(self, count: int, copies_together: bool = False) -> tuple[Split, Split]:
        """A stratified `count` items, and the rest. The choice is the same in every run.

        With `copies_together`, equal images go where the first of them does, so the count may be a little off.
        """
        # RandomState's stream is frozen, so the choice also outlasts library upgrades.
        shuffled = np.random.RandomState(0).permutation(len(self))
        labels = self.labels.numpy()[shuffled]
        # Spread each class evenly over [0, 1); any prefix of that order is then stratified.
        place = np.empty(len(self))
        for label in np.unique(labels):
            members = labels == label
            place[members] = (np.arange(members.sum()) + 0.5) / members.sum()
        chosen = torch.zeros(len(self), dtype=torch.bool)
        chosen[shuffled[place.argsort(kind="stable")][:count]] = True
        if copies_together:
            chosen = chosen[self._first_copies()]
        return self.subset(chosen.argwhere()[:, 0]), self.subset((~chosen).argwhere()[:, 0])

    def _first_copies(self) -> list[int]:
        images, first = self.store.numpy(), dict[int, int]()
        contents = (xxhash.xxh3_64_intdigest(images[row].tobytes()) for row in self.rows.tolist())
        return [first.setdefault(content, position) for position, content in enumerate(contents)]

    def limited(self, count: int | None) -> Split:
        return self if count is None or count >= len(self) else self.divide(count)[0]

    def to(self, device: torch.device) -> Split:
        """On `device` if it fits there with room left to train, and otherwise where it is."""
        if device.type == "cpu" or len(self) * self.store[0].nbytes > _free_memory(device) / 4:
            return self
        store = self.store.new_empty(len(self), *self.store.shape[1:], device=device)
        for part, batch in zip(store.split(SENT_AT_ONCE), self.batches(SENT_AT_ONCE), strict=True):
            part.copy_(batch)
        rows = torch.arange(len(self), device=device)
        return replace(self, store=store, rows=rows, labels=self.labels.to(device))


@dataclass(frozen=True)
class Dataset:
    """What a data source returns."""

    classes: list[str]
    train: Split
    val: Split | None = None
    test: Split | None = None
    notices: list[str] = field(default_factory=list)  # what the user should know before training
    subsets: list[str] = field(default_factory=list)  # named beside every accuracy
    files: list[FileRecord] = field(default_factory=list)  # each file with its split, or why it is left out
    paths: dict[int, Path] = field(default_factory=dict)  # of the files that are used, by their row of the store
    flaw: str | None = None  # why a new run must not use it; one that has begun may go on

    def __post_init__(self) -> None:
        if not isinstance(self.classes, Iterable) or not all(isinstance(name, str) for name in self.classes):
            raise ClasslabError(f"The classes are {self.classes!r:.60}. Give their names, as a list of strings.")
        object.__setattr__(self, "classes", list(self.classes))  # a tuple would never equal a stored run's list
        for name, split in self.splits.items():
            images, labels = split.store, split.labels
            if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] <= 3 < images.shape[3]:
                raise ClasslabError(
                    f"The {name} images are {images.dtype}, as {tuple(images.shape)}. "
                    "Give uint8, as (count, height, width, channels)."
                )
            if labels.shape != split.rows.shape or not 0 <= labels.min() <= labels.max() < len(self.classes):
                raise ClasslabError(f"Give each {name} image one label, from 0 to {len(self.classes) - 1}.")

    @property
    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split}

    def fingerprints(self) -> dict[str, str]:
        return {name: split.fingerprint for name, split in self.splits.items()}

    def class_counts(self) -> dict[str, list[int]]:
        return {
            name: split.labels.bincount(minlength=len(self.classes)).tolist() for name, split in self.splits.items()
        }


def channel_statistics(split: Split) -> tuple[list[float], list[float]]:
    """The exact mean and deviation of each channel, on a scale of 0 to 1."""
    channels = split.store.shape[-1]
    counts = sum(
        torch.stack([images[..., channel].flatten().bincount(minlength=256) for channel in range(channels)])
        for images in split.batches(256)
    )
    levels = torch.linspace(0, 1, 256, dtype=torch.float64)
    shares = torch.as_tensor(counts).double() / (len(split) * split.store[0, ..., 0].numel())
    mean = shares @ levels
    return mean.tolist(), (shares @ levels**2 - mean**2).clamp(min=0).sqrt().tolist()


def digest(*parts: str | np.ndarray) -> str:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part.data)
    return hasher.hexdigest()


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 4 * 2**30
