"""What the classes' sizes mean for a run's scores."""

from collections.abc import Iterator

from classlab.data.split import Dataset
from classlab.display import SPLIT_TITLES
from classlab.scores import is_lopsided

TINY_CLASS, NAMED = 10, 5


def class_notices(data: Dataset) -> Iterator[str]:
    counts = {split: dict(zip(data.classes, found, strict=True)) for split, found in data.class_counts().items()}
    sizes = sorted(((name, count) for name, count in counts["train"].items() if count), key=lambda item: -item[1])
    if data.files and (tiny := [f"{name} ({count})" for name, count in sizes if count < TINY_CLASS]):
        yield f"Tiny classes, with under {TINY_CLASS} training images: {some(tiny)}"
    if is_lopsided(count for _, count in sizes):
        yield (
            f"Lopsided classes: {sizes[0][0]} has {sizes[0][1]} training images and {sizes[-1][0]} has "
            f"{sizes[-1][1]}. Go by balanced accuracy; data.balance=true makes every class count the same."
        )
    for split, found in counts.items():
        if absent := [name for name, count in found.items() if not count]:
            effect = "the model cannot learn" if split == "train" else "that score leaves out"
            yield f"Classes with no {SPLIT_TITLES[split]} images, which {effect}: {some(absent)}"


def some(items: list[str], where: str = "") -> str:
    return "; ".join(items[:NAMED]) + f"; and {len(items) - NAMED} more{where}" * (len(items) > NAMED) + "."
