"""`data=folder` and `data=csv`."""

from collections import Counter, defaultdict
from pathlib import Path

import torch

from classlab.data.cache import read_only_tensor
from classlab.data.notices import some
from classlab.data.photos.copies import drop_identical, drop_leaks
from classlab.data.photos.history import STRICT, Marks, Past, was_lenient
from classlab.data.photos.listing import Photo, list_folder, no_images
from classlab.data.photos.splitting import hold_out
from classlab.data.photos.store import Store, store_photos
from classlab.data.split import VAL_FRACTION, Dataset, Split, digest
from classlab.errors import ClasslabError
from classlab.recipe import Share
from classlab.run import FileRecord

TEST_FRACTION = 0.15


def folder(
    path: str,
    size: int,
    val_fraction: float | None,
    past: Past,
    test_fraction: Share | None = None,
) -> Dataset:
    photos = list_folder(Path(path), was_lenient(past.own), {file["label"] for file in past.own})
    return _dataset(photos, Path(path), size, val_fraction, test_fraction, past)


def csv(
    path: str,
    size: int,
    val_fraction: float | None,
    past: Past,
    test_fraction: Share | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    image_folder: str | None = None,
) -> Dataset:
    from classlab.data.photos.table import list_table

    columns = {"path": path_column, "label": label_column, "split": split_column}
    photos = list_table(Path(path), columns, encoding, image_folder or "", was_lenient(past.own), not past.own)
    return _dataset(photos, Path(path), size, val_fraction, test_fraction, past)


def _dataset(
    photos: list[Photo],
    location: Path,
    size: int,
    val_fraction: float | None,
    test_fraction: float | None,
    past: Past,
) -> Dataset:
    def usable() -> list[Photo]:
        return [photo for photo in photos if not photo.problem]

    store = store_photos(photos, location, size, past.shape)
    if store is None:
        raise no_images(location, photos)
    fractions = _fractions({photo.split for photo in usable()}, val_fraction, test_fraction, location)
    own = {file["content"]: file["split"] for file in past.own if "split" in file}
    left_out = {file["content"]: file["left_out"] for file in past.own if file["content"] not in own}
    inherited = {photo.content: past.inherited.split(_marks(photo, store)) for photo in usable() if past.inherited.runs}
    for photo in usable():
        photo.earlier = own.get(photo.content) or inherited.get(photo.content)
        if photo.content in left_out:
            photo.problem = left_out[photo.content]
        elif past.shape and photo.content not in own:
            photo.problem = "not part of the run"
        elif photo.split in ("val", "test") and photo.earlier == "train":
            photo.problem = "trained on before"
    drop_identical(usable(), store)
    hold_out([photo for photo in usable() if photo.split in (None, "train")], fractions, location)
    if any(photo.content not in own for photo in usable()):  # or the run has settled this already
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
    listing = {} if was_lenient(past.own) else STRICT
    files = [_record(photo, store) | listing for photo in photos]
    notices = _file_notices(photos, location) + _spelling_notices(classes)
    if kept := sum(photo.split == inherited.get(photo.content) for photo in usable()):
        notices.append(f"{kept:,} files keep the split that they had for model.weights, whatever the fractions.")
    val, test, paths = splits["val"] or None, splits["test"] or None, {photo.row: photo.path for photo in usable()}
    return Dataset(classes, splits["train"], val, test, notices, files=files, paths=paths)


def _record(photo: Photo, store: Store) -> FileRecord:
    record = {"path": str(photo.path), "label": photo.label, "content": photo.content}
    if photo.problem:
        return record | {"left_out": photo.problem}
    marks = _marks(photo, store)
    return record | {"split": str(photo.split), "pixels": marks.pixels, "thumbnail": marks.thumbnail.tobytes().hex()}


def _marks(photo: Photo, store: Store) -> Marks:
    return Marks(photo.path, photo.content, store.digests[photo.row], store.thumbnails[photo.row])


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
    return [
        f"{titles[kind]} left out, {len(found)} of {len(photos)}: {some(found, ' (see files.json)')}"
        for kind, found in kinds.items()
    ]


def _spelling_notices(classes: list[str]) -> list[str]:
    spellings = Counter(name.casefold() for name in classes)
    alike = [name for name in classes if spellings[name.casefold()] > 1]
    return [f"Classes that differ only in letter case: {some(alike)}"] if alike else []
