"""From a recipe to the training, validation and test images that a run uses."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from classlab.data.decode import Shape
from classlab.data.notices import class_notices
from classlab.data.photos.history import History, Past
from classlab.data.split import VAL_FRACTION, Dataset, Split
from classlab.errors import ClasslabError
from classlab.lineage import Lineage
from classlab.recipe import Data, Recipe
from classlab.run import FileRecord, Run
from classlab.seeds import same_draws

SPLIT_RULES = 2  # a stored run that records none left its source unseeded and could part copies
DRAW = ("limit", "val_fraction", "val_from")  # the settings that choose the validation images


def load_data(recipe: Recipe, size: int | None = None, begun: Run | None = None, shape: Shape | None = None) -> Dataset:
    """Images that need resizing are stored at `size`. A run that has `begun` keeps the splits that it recorded.

    With `shape`, which its model takes, photos that are not in its record are ignored.
    """
    config, lineage = recipe.data, Lineage.of(None if shape else recipe.model.weights)
    is_current = not begun or begun.summary().get("split_rules") == SPLIT_RULES
    config.function()  # imported first, since a module may seed the generators itself
    with same_draws() if is_current else nullcontext():  # a source may split at random
        data = config.call(
            name=config.name,
            root=config.root,
            path=config.path,
            size=config.image_size or size or recipe.model.max_size,
            val_fraction=config.val_fraction,
            past=Past(History(lineage.files()), begun.files() if begun else [], shape),
        )
    if not isinstance(data, Dataset):
        raise ClasslabError(f"{config.target} returns a {type(data).__name__}. Return a classlab.data.split.Dataset.")
    if data.flaw and not begun:
        raise ClasslabError(data.flaw)
    if len(data.classes) < 2:
        raise ClasslabError(f"A classifier needs two classes or more, and the data has {data.classes}. Add some.")
    subsets, notices, test_images = list(data.subsets), list(data.notices), len(data.test or ())
    train = data.train.limited(config.limit)
    if len(train) < len(data.train):
        subsets.append(f"{len(train):,} of {len(data.train):,} training images")
    if data.val and config.val_fraction == 0:
        notices.append(
            f"The data's {len(data.val):,} validation images are not used. To use them, set data.val_fraction=null."
        )
    data = _with_validation(replace(data, train=train), config, copies_together=is_current)
    if lineage.untraced and (data.val or data.test):
        notices.append(f"{lineage.untraced} has no run folder. Make sure that it never trained on the held-out images.")
    if data.val and not data.files and data.val.store is data.train.store and not begun:
        for ancestor in lineage.runs:
            _require_unseen(data.val, data, ancestor, config)
    test = data.test and data.test.limited(config.test_limit)
    if test and len(test) < test_images:
        subsets.append(f"{len(test):,} of {test_images:,} test images")
    if test and any(_validated_on_test(data, ancestor, config) for ancestor in lineage.runs):
        subsets.append("test images that the starting weights were validated on")
    data = replace(data, test=test, subsets=subsets)
    data = replace(data, notices=[*notices, *class_notices(data)])
    if recipe.trainer.dry_run:
        one_batch: dict[str, Any] = {name: split.limited(config.batch_size) for name, split in data.splits.items()}
        data = replace(data, **one_batch, subsets=["dry run: one batch"])
    # Starting weights may have trained on the rest, and this record must say so even if their run has gone.
    return data if lineage.runs else replace(data, files=_mark_unused(data))


def _mark_unused(data: Dataset) -> list[FileRecord]:
    """Training files outside the subset keep their split, from which a resumed run draws the same subset."""
    used = {str(data.paths[row]) for row in data.train.rows.tolist()} if data.paths else set()
    return [
        file | {"unused": "outside the subset"} if file.get("split") == "train" and file["path"] not in used else file
        for file in data.files
    ]


def _require_unseen(val: Split, data: Dataset, ancestor: Run, config: Data) -> None:
    before, summary = ancestor.recipe().data, ancestor.summary()
    same_data = _is_same_data(before, summary, config, data)
    overlaps = {before.name, config.name} == {"sample", "fashion_mnist"}
    if (same_data or overlaps) and summary["data"]["fingerprints"].get("val") != val.fingerprint:
        same_split = f"data.limit={before.limit or 'null'} data.val_fraction={before.val_fraction or 'null'}"
        same_split += " data.val_from=test" * (before.val_from == "test") + ", or "
        can_match = same_data and summary["classes"] == data.classes and summary["counts"]["val"]
        can_match = can_match and any(getattr(before, key) != getattr(config, key) for key in DRAW)
        raise ClasslabError(
            f"{ancestor.folder} may have trained on these validation images. "
            f"Set {same_split * bool(can_match)}data.val_fraction=0."
        )


def _validated_on_test(data: Dataset, ancestor: Run, config: Data) -> bool:
    """Whether it took its validation images from this test split, and this run does not set the same ones aside."""
    before, summary = ancestor.recipe().data, ancestor.summary()
    if before.val_from != "test" or not _is_same_data(before, summary, config, data):
        return False
    return summary["data"]["fingerprints"].get("val") not in (None, data.val and data.val.fingerprint)


def _is_same_data(before: Data, summary: dict[str, Any], config: Data, data: Dataset) -> bool:
    """The same images, also under another name or with another column's labels."""
    if data.train.checksum and data.train.checksum == summary.get("data", {}).get("checksum"):
        return True
    # Another revision or format has another checksum, and a stored run may have none.
    origins = [(each.arguments.get("repo"), each.arguments.get("subset")) for each in (before, config)]
    same_origin = origins[0][0] and origins[0] == origins[1] and "data" in summary
    return bool(same_origin) or (before.name == config.name and summary.get("classes") == data.classes)


def _with_validation(data: Dataset, config: Data, copies_together: bool) -> Dataset:
    if config.val_from == "test" and (data.val or config.takes("val_fraction")):
        raise ClasslabError(f"{config.name} draws its own validation split. Leave data.val_from out.")
    if config.val_fraction == 0:
        return replace(data, val=None)
    if config.takes("val_fraction"):  # the source has drawn its own
        return data
    if data.val:
        if config.val_fraction is not None:
            raise ClasslabError(f"{config.name} has its own validation split. Set data.val_fraction=null.")
        return data
    source: Split | None = getattr(data, config.val_from)
    if source is None:
        raise ClasslabError(f"{config.name} has no test split to validate on. Set data.val_from=train.")
    count = max(1, round(len(source) * (config.val_fraction or VAL_FRACTION)))
    val, rest = source.divide(count, copies_together and config.val_from == "train")
    if not rest:
        raise ClasslabError("Validation leaves no other images. Lower data.val_fraction, or raise data.limit.")
    if not val:
        raise ClasslabError("Too few images differ to hold some out. Raise data.val_fraction, or set it to 0.")
    return replace(data, val=val, train=rest) if config.val_from == "train" else replace(data, val=val, test=rest)
