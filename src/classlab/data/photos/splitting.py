"""Held-out splits that are stratified, and that keep their photos as more are added."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from classlab.data.cache import entry_path, read_record, write_record
from classlab.data.photos.listing import Photo
from classlab.data.split import VAL_FRACTION


def hold_out(photos: list[Photo], fractions: dict[str, float], location: Path) -> None:
    """Give each photo a split: the one that it has had before, or else wherever its class is short.

    The cache remembers each content digest's split. `photo.earlier` outranks it for this call alone.
    """
    classes = defaultdict(list)
    for photo in sorted(photos, key=lambda photo: photo.content):
        photo.split = None
        classes[photo.label].append(photo)
    # The test photos are always those of the usual validation share, so that another share does not move them.
    usual = fractions | {"val": VAL_FRACTION} if "test" in fractions else fractions
    _draw(classes.values(), usual, location)
    if fractions != usual:
        _draw(classes.values(), fractions, location, settled="test")
    for members in classes.values():
        kept = [photo.earlier if photo.earlier in ("train", *fractions) else photo.split for photo in members]
        if "train" in kept:  # or else the weights have trained on none of the class, and any split is safe
            for photo, split in zip(members, kept, strict=True):
                photo.split = split


def _draw(classes: Iterable[list[Photo]], fractions: dict[str, float], location: Path, settled: str = "") -> None:
    """The `settled` split neither gains nor loses photos."""
    ledger = entry_path("splits", [str(location), fractions]).with_suffix(".json")
    with FileLock(ledger.with_suffix(".lock")):
        remembered = read_record(ledger) or {}
        drawn: dict[str, str | None] = {}
        for members in classes:
            free = [photo for photo in members if photo.split != settled]
            for photo in free:
                photo.split = None if (split := remembered.get(photo.content)) == settled else split
            if all(photo.split in fractions for photo in free):  # a class made of held-out photos alone
                for photo in free:
                    photo.split = None
            _fill(members, fractions, settled)
            drawn |= {photo.content: photo.split for photo in members}
        if remembered | drawn != remembered:
            write_record(ledger, remembered | drawn)


def _fill(members: list[Photo], fractions: dict[str, float], settled: str) -> None:
    new = [photo for photo in members if photo.split is None]
    if new and not any(photo.split == "train" for photo in members):
        new.pop(len(new) // 2).split = "train"
    for split, fraction in fractions.items():
        short = max(1, round(fraction * len(members))) - sum(photo.split == split for photo in members)
        for _ in range(0 if split == settled else min(short, len(new))):
            new.pop().split = split
        new.reverse()  # each split draws from its own end, so that a lost ledger is rebuilt much the same
    for photo in new:
        photo.split = "train"
