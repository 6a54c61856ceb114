"""Which files there are, and what a folder's layout says about them."""

import os
import re
import unicodedata
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from classlab.errors import ClasslabError

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin", "icon\r"}
SPLIT_WORDS = {
    "train": "train|training",
    "val": "val|valid|validate|validation|validating|dev|eval|evaluation",
    "test": "test|testing|holdout",
}
HELD_OUT_HINTS = "^(val|eval|dev|test|train)|public|private|held|holdout|unseen"  # too vague to name a split


@dataclass(slots=True)
class Photo:
    path: Path
    label: str
    split: str | None = None  # None until one is drawn
    problem: str | None = None  # why it is left out
    content: str = ""  # a digest of the file's bytes
    row: int = -1  # in the store of pixels
    earlier: str | None = None  # its split in this run, or in those behind the starting weights


def split_named(name: str) -> str | None:
    """The split that a name such as `Training`, `test_set` or `seg_train` stands for."""
    for split, words in SPLIT_WORDS.items():
        if re.fullmatch(
            rf"(seg_)?({words})([ _-]?(set|data|dataset|images|photos|pictures|\d+))?", name.strip().lower()
        ):
            return split
    return None


def no_images(location: Path, photos: list[Photo]) -> ClasslabError:
    reason = next((f" ({photo.path}: {photo.problem})" for photo in photos if photo.problem), "")
    remedy = (
        "It needs one subfolder for each class."
        if location.is_dir()
        else "Paths are relative to the table or, in training, to +data.image_folder=FOLDER."
    )
    return ClasslabError(f"{location} gives no usable images{reason}. {remedy}")


def as_label(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def walk(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Every file below `folder` in order of name, without what systems and editors leave behind."""
    real = os.path.realpath(folder)
    if real not in above:  # a link may lead back up
        for entry in _entries(folder):
            if entry.is_dir():
                yield from walk(folder / entry.name, above | {real})
            else:
                yield folder / entry.name


def list_folder(root: Path, lenient: bool = False, classes: Container[str] = ()) -> list[Photo]:
    """The files of ROOT/CLASS/..., ROOT/SPLIT/CLASS/... or ROOT/CLASS/SPLIT/...

    If `lenient`, the last makes no splits, and a folder that might be a split is taken for a class. So is one that
    is named in `classes`.
    """
    if not root.is_dir():
        hint = "For a table, use data=csv." if root.is_file() else "Check the path."
        raise ClasslabError(f"{root} is not a folder. {hint}")
    folders = [entry.name for entry in _entries(root) if entry.is_dir()]
    splits = {name: split for name in folders if (split := split_named(name))}
    # Beside `bus` and `car`, a lone `train` is a class.
    is_split = len(set(splits.values())) > 1 or len(splits) == len(folders)
    if not (is_split or lenient):
        worded = {name: split for name in folders if (split := _split_among_words(name))}
        for name in splits | worded if len(set(worded.values())) > 1 else splits:
            if as_label(name) not in classes:
                _refuse_ambiguous(root, name, folders)
    photos, depth = [], len(root.parts)
    for path in walk(root):
        *above, _ = path.parts[depth:]
        split = splits.get(above[0]) if is_split and above else None
        if split:
            above = above[2:] if above[1:2] == above[:1] and len(above) > 2 else above[1:]  # train/train/CLASS
        if above and (split or not is_split):
            photos.append(Photo(path, as_label(above[0]), split))
        else:
            photos.append(Photo(path, "", problem="not in a split's folder" if above else "not in a class's folder"))
    if not (is_split or lenient):
        _split_inside_classes([photo for photo in photos if not photo.problem], depth + 1)
    return photos


def _split_inside_classes(photos: list[Photo], depth: int) -> None:
    splits = [next(filter(None, map(split_named, photo.path.parts[depth:-1])), None) for photo in photos]
    found = {(photo.label, split) for photo, split in zip(photos, splits, strict=True) if split}
    # It takes two splits in one class: a lone `vehicle/train` is a kind of vehicle.
    if len(found) > len({label for label, _ in found}):
        for photo, split in zip(photos, splits, strict=True):
            photo.split, photo.problem = split, None if split else "not in a split's folder"


def _split_among_words(name: str) -> str | None:
    """As in `train_imgs` or `BirdsTest`."""
    return next(filter(None, map(split_named, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))), None)


def _refuse_ambiguous(root: Path, name: str, folders: list[str]) -> None:
    """`train/{cat,dog}` beside `unlabelled/` or `val_imgs/{cat,dog}` might be a split, or a class with two kinds."""
    below = {other: {entry.name.casefold() for entry in _entries(root / other) if entry.is_dir()} for other in folders}
    if len(kinds := below.pop(name)) < 2:
        return
    if any(other.casefold() in kinds for other in below):
        raise ClasslabError(
            f"Is {root / name} a split or a class? Its subfolders are named as the folders beside it. "
            "If a split, move those into one of their own, such as train; if a class, rename it."
        )
    alike = [other for other, theirs in below.items() if not all(map(split_named, kinds & theirs))]
    telling = [other for other in alike if _split_among_words(other) or re.search(HELD_OUT_HINTS, other.lower())]
    # Beside both `bus/{day,night}` and `car/{day,night}`, `train/{day,night}` is a class.
    if telling or len(alike) == 1 or (alike and _split_among_words(name) != "train"):
        raise ClasslabError(
            f"Is {root / name} a split or a class? {(telling or alike)[0]} has subfolders of the same names. "
            f"If they are splits, name them train, val or test; if classes, rename {name}."
        )
    if split_named(name) == "train" and min(map(len, below.values())) < 2:
        raise ClasslabError(
            f"Is {root / name} a split or a class? If a split, point data.path at it; if a class, rename it."
        )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    return sorted(kept, key=lambda entry: entry.name)
