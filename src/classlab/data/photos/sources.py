"""`data=folder` and `data=csv`."""

from collections import Counter, defaultdict
from pathlib import Path

import torch

from classlab.data.cache import read_only_tensor
from classlab.data.photos.copies import drop_identical, drop_leaks
from classlab.data.photos.listing import Photo, list_folder
from classlab.data.photos.splitting import hold_out
from classlab.data.photos.store import Store, store_photos
from classlab.data.split import VAL_FRACTION, Dataset, Split, digest
from classlab.errors import ClasslabError
from classlab.recipe import Share

TEST_FRACTION = 0.15
TINY_CLASS, LOPSIDED, NAMED = 10, 5, 5


def folder(
    path: str,
    size: int,
    val_fraction: float | None,
    earlier: dict[str, str],
    only_earlier: bool,
    test_fraction: Share | None = None,
) -> Dataset:
    return _dataset(list_folder(Path(path)), Path(path), size, val_fraction, test_fraction, earlier, only_earlier)


def csv(
    path: str,
    size: int,
    val_fraction: float | None,
    earlier: dict[str, str],
    only_earlier: bool,
    test_fraction: Share | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    from classlab.data.photos.table import list_table

    photos = list_table(Path(path), {"path": path_column, "label": label_column, "split": split_column}, encoding)
    return _dataset(photos, Path(path), size, val_fraction, test_fraction, earlier, only_earlier)


def _dataset(
    photos: list[Photo],
    location: Path,
    size: int,
    val_fraction: float | None,
    test_fraction: float | None,
    earlier: dict[str, str],
    only_earlier: bool,
) -> Dataset:
    def usable() -> list[Photo]:
        return [photo for photo in photos if not photo.problem]

    store = store_photos(photos, location, size)
    if store is None:
        reason = f" ({photos[0].path}: {photos[0].problem})" if photos else ""
        raise ClasslabError(
            f"{location} gives no usable images{reason}. "
            "A folder needs one subfolder for each class; a table's paths are relative to the table."
        )
    fractions = _fractions({photo.split for photo in usable()}, val_fraction, test_fraction, location)
    for photo in usable():
        if only_earlier and photo.content not in earlier:
            photo.problem = "not part of the run"
        elif photo.split in ("val", "test") and earlier.get(photo.content) == "train":
            photo.problem = "trained on before"
    drop_identical(usable(), store)
    hold_out([photo for photo in usable() if photo.split in (None, "train")], fractions, location, earlier)
    drop_leaks(usable(), store)

    classes = sorted({photo.label for photo in usable() if photo.split == "train"})
    if strays := sorted({f"{photo.label} ({photo.split})" for photo in usable() if photo.label not in classes}):
        raise ClasslabError(
            f"These classes have no training images: {', '.join(strays)}. Add some, or correct the names."
        )
    splits = {
        name: _split([photo for photo in usable() if photo.split == name], store, classes)
        for name in ("train", "val", "test")
    }
    files = [
        {"path": str(photo.path), "label": photo.label, "content": photo.content}
        | ({"left_out": photo.problem} if photo.problem else {"split": str(photo.split)})
        for photo in photos
    ]
    notices = _file_notices(photos, location) + _class_notices(usable())
    return Dataset(classes, splits["train"], splits["val"] or None, splits["test"] or None, notices, files=files)


def _fractions(given: set[str | None], val: float | None, test: float | None, location: Path) -> dict[str, float]:
    """The shares of the training images to hold out."""
    for split, fraction in (("val", val), ("test", test)):
        if fraction and split in given:
            raise ClasslabError(f"{location} has its own {split} split. Set data.{split}_fraction=null.")
    fractions = {
        "test": test if test is not None else TEST_FRACTION * given.isdisjoint({"val", "test"}),
        "val": val if val is not None else VAL_FRACTION * ("val" not in given),
    }
    if sum(fractions.values()) >= 1:
        raise ClasslabError("data.val_fraction and data.test_fraction leave nothing to train on. Lower them.")
    return {split: fraction for split, fraction in fractions.items() if fraction}


def _split(photos: list[Photo], store: Store, classes: list[str]) -> Split:
    photos = sorted(photos, key=lambda photo: photo.content)  # so that names and row order change nothing
    index = {name: position for position, name in enumerate(classes)}
    labels = torch.tensor([index[photo.label] for photo in photos], dtype=torch.long)
    rows = torch.tensor([photo.row for photo in photos], dtype=torch.long)
    fingerprint = digest(*(photo.content for photo in photos), labels.numpy())
    return Split(read_only_tensor(store.pixels), rows, labels, fingerprint)


def _file_notices(photos: list[Photo], location: Path) -> list[str]:
    titles = {
        "a copy": "Copies",
        "one picture": "Files with conflicting labels",
        "trained on": "Held-out files that the starting weights know",
        "": "Unusable files",
    }
    kinds = defaultdict(list)
    base = f"{location if location.is_dir() else location.parent}/"
    for photo in photos:
        if photo.problem:
            kind = next(filter(photo.problem.startswith, titles))
            kinds[kind].append(f"{photo.path} ({photo.problem})".replace(base, ""))
    return [f"{titles[kind]} left out, {len(found)} of {len(photos)}: {_some(found)}" for kind, found in kinds.items()]


def _class_notices(photos: list[Photo]) -> list[str]:
    counts = Counter(photo.label for photo in photos if photo.split == "train").most_common()
    notices = []
    if tiny := [f"{name} ({count})" for name, count in counts if count < TINY_CLASS]:
        notices.append(f"Tiny classes, with under {TINY_CLASS} training images: {_some(tiny)}")
    if counts and counts[0][1] >= LOPSIDED * counts[-1][1]:
        notices.append(
            f"Lopsided classes: {counts[0][0]} has {counts[0][1]} training images and {counts[-1][0]} has "
            f"{counts[-1][1]}. Go by balanced accuracy; data.balance=true makes every class count the same."
        )
    spellings = Counter(name.casefold() for name, _ in counts)
    if alike := sorted(name for name, _ in counts if spellings[name.casefold()] > 1):
        notices.append(f"Classes that differ only in letter case: {_some(alike)}")
    return notices


def _some(items: list[str]) -> str:
    return "; ".join(items[:NAMED]) + (f"; and {len(items) - NAMED} more (see files.json)." if items[NAMED:] else ".")
