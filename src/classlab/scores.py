"""Figures that follow from a confusion matrix (true class by predicted class)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

LOPSIDED = 5  # from this ratio of the largest class to the smallest, plain accuracy misleads


@dataclass(frozen=True)
class ClassScore:
    name: str
    images: int
    precision: float | None  # each is None where it would be 0 of 0
    recall: float | None
    f1: float | None

    def cells(self) -> list[str]:
        """For a table."""
        shares = ("-" if share is None else f"{share:.1%}" for share in (self.precision, self.recall, self.f1))
        return [f"{self.images:,}", *shares]


def per_class(confusion: ArrayLike, classes: list[str]) -> list[ClassScore]:
    matrix = np.asarray(confusion)
    rows = zip(classes, matrix.diagonal().tolist(), matrix.sum(1).tolist(), matrix.sum(0).tolist(), strict=True)
    return [
        ClassScore(name, true, _share(right, said), _share(right, true), _share(2 * right, true + said))
        for name, right, true, said in rows
    ]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def balanced_accuracy(confusion: ArrayLike) -> float:
    """The mean recall of the classes that have images."""
    matrix = np.asarray(confusion)
    present = matrix.sum(1) > 0
    return float((matrix.diagonal()[present] / matrix.sum(1)[present]).mean())


def is_lopsided(class_counts: Iterable[int]) -> bool:
    present = [count for count in class_counts if count]
    return bool(present) and max(present) >= LOPSIDED * min(present)


def interval(accuracy: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval. It covers the choice of test images, not of the seed."""
    z = 1.959964
    centre = accuracy + z**2 / (2 * images)
    spread = z * math.sqrt(accuracy * (1 - accuracy) / images + z**2 / (4 * images**2))
    scale = 1 + z**2 / images
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
