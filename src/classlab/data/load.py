"""From a recipe to the training, validation and test images that a run uses."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from classlab.data.split import VAL_FRACTION, Dataset, Split
from classlab.errors import ClasslabError
from classlab.recipe import Data, Recipe
from classlab.run import Run


def load_data(recipe: Recipe, earlier: dict[str, str] | None = None) -> Dataset:
    """`earlier` is a run's record of its files' splits, for sources that draw their own."""
    config = recipe.data
    data: Dataset = config.call(
        name=config.name,
        root=config.root,
        path=config.path,
        size=config.image_size or recipe.model.max_size,
        val_fraction=config.val_fraction,
        earlier=_inherited_splits(recipe) | (earlier or {}),
    )
    if len(data.classes) < 2:
        raise ClasslabError(f"A classifier needs two classes or more, and the data has {data.classes}. Add some.")
    subsets = list(data.subsets)
    train = data.train.limited(config.limit)
    if len(train) < len(data.train):
        subsets.append(f"{len(train):,} of {len(data.train):,} training images")
    data = _with_validation(replace(data, train=train), config)
    test = data.test and data.test.limited(config.test_limit)
    if data.test and test and len(test) < len(data.test):
        subsets.append(f"{len(test):,} of {len(data.test):,} test images")
    data = replace(data, test=test, subsets=subsets)
    if recipe.trainer.dry_run:
        one_batch: dict[str, Any] = {name: split.limited(config.batch_size) for name, split in data.splits.items()}
        data = replace(data, **one_batch, subsets=["dry run: one batch"])
    return data


def _inherited_splits(recipe: Recipe) -> dict[str, str]:
    """What an earlier run trained on must not be held out from a run that starts from its weights."""
    if not recipe.model.weights:
        return {}
    path = Path(recipe.model.weights)
    splits = Run(path if path.is_dir() else path.parent).file_splits()
    return {content: split for content, split in splits.items() if split == "train"}


def _with_validation(data: Dataset, config: Data) -> Dataset:
    if config.val_from == "test" and (data.val or config.takes("val_fraction")):
        raise ClasslabError(f"{config.name} draws its own validation split. Leave data.val_from out.")
    if config.val_fraction == 0:
        return replace(data, val=None)
    if config.takes("val_fraction"):  # the source has drawn its own
        return data
    if data.val:
        if config.val_fraction is not None:
            raise ClasslabError(f"{config.name} has its own validation split. Leave data.val_fraction out.")
        return data
    source: Split | None = getattr(data, config.val_from)
    if source is None:
        raise ClasslabError(f"{config.name} has no test split to validate on. Set data.val_from=train.")
    count = max(1, round(len(source) * (config.val_fraction or VAL_FRACTION)))
    val, rest = source.divide(count)
    if not rest:
        raise ClasslabError("Validation leaves no other images. Lower data.val_fraction, or raise data.limit.")
    return replace(data, val=val, train=rest) if config.val_from == "train" else replace(data, val=val, test=rest)
