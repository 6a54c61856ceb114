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
    precision: float
    recall: float
    f1: float

    def cells(self) -> list[str]:
        """For a table. A class with no images has no score, which is not a score of 0."""
        shares = (f"{share:.1%}" if self.images else "-" for share in (self.precision, self.recall, self.f1))
        return [f"{self.images:,}", *shares]


def per_class(confusion: ArrayLike, classes: list[str]) -> list[ClassScore]:
    matrix = np.asarray(confusion)
    right, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    columns = (true, right / predicted.clip(1), right / true.clip(1), 2 * right / (true + predicted).clip(1))
    return [ClassScore(*row) for row in zip(classes, *(column.tolist() for column in columns), strict=True)]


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
