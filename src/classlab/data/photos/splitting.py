"""Held-out splits that are stratified, and that keep their photos as more are added."""

from collections import defaultdict
from pathlib import Path

from filelock import FileLock

from classlab.data.cache import entry_path, read_record, write_record
from classlab.data.photos.listing import Photo


def hold_out(photos: list[Photo], fractions: dict[str, float], location: Path) -> None:
    """Give each photo a split: the one that it has had before, or else wherever its class is short.

    The cache remembers each content digest's split. `photo.earlier` outranks it for this call alone.
    """
    ledger = entry_path("splits", [str(location), fractions]).with_suffix(".json")
    with FileLock(ledger.with_suffix(".lock")):
        remembered = read_record(ledger) or {}
        classes = defaultdict(list)
        for photo in sorted(photos, key=lambda photo: photo.content):
            photo.split = remembered.get(photo.content)
            classes[photo.label].append(photo)
        for members in classes.values():
            _fill(members, fractions)
        if (updated := {photo.content: photo.split for photo in photos} | remembered) != remembered:
            write_record(ledger, updated)
    for photo in photos:
        if photo.earlier in ("train", *fractions):
            photo.split = photo.earlier


def _fill(members: list[Photo], fractions: dict[str, float]) -> None:
    new = [photo for photo in members if photo.split is None]
    if new and not any(photo.split == "train" for photo in members):
        new.pop(len(new) // 2).split = "train"
    for split, fraction in fractions.items():
        short = max(1, round(fraction * len(members))) - sum(photo.split == split for photo in members)
        for _ in range(min(short, len(new))):
            new.pop().split = split
        new.reverse()  # each split draws from its own end, so that a lost ledger is rebuilt much the same
    for photo in new:
        photo.split = "train"
