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
    config, parent = recipe.data, _parent(recipe)
    inherited = parent.file_splits() if parent else {}  # what the weights trained on must not be held out
    data: Dataset = config.call(
        name=config.name,
        root=config.root,
        path=config.path,
        size=config.image_size or recipe.model.max_size,
        val_fraction=config.val_fraction,
        earlier=inherited | (earlier or {}),
    )
    if len(data.classes) < 2:
        raise ClasslabError(f"A classifier needs two classes or more, and the data has {data.classes}. Add some.")
    subsets = list(data.subsets)
    train = data.train.limited(config.limit)
    if len(train) < len(data.train):
        subsets.append(f"{len(train):,} of {len(data.train):,} training images")
    data = _with_validation(replace(data, train=train), config)
    if kept := sum(file["content"] in inherited for file in data.files):
        notice = f"{kept:,} files keep the split that they had in {recipe.model.weights}, whatever the fractions."
        data = replace(data, notices=[*data.notices, notice])
    if parent and data.val and not data.files and data.val.store is data.train.store:
        _require_unseen(data.val, data.classes, parent, config)
    test = data.test and data.test.limited(config.test_limit)
    if data.test and test and len(test) < len(data.test):
        subsets.append(f"{len(test):,} of {len(data.test):,} test images")
    data = replace(data, test=test, subsets=subsets)
    if recipe.trainer.dry_run:
        one_batch: dict[str, Any] = {name: split.limited(config.batch_size) for name, split in data.splits.items()}
        data = replace(data, **one_batch, subsets=["dry run: one batch"])
    return data


def _parent(recipe: Recipe) -> Run | None:
    """The run whose weights this one starts from."""
    if not recipe.model.weights:
        return None
    path = Path(recipe.model.weights)
    run = Run(path if path.is_dir() else path.parent)
    return run if run.config_path.exists() and run.summary_path.exists() else None


def _require_unseen(val: Split, classes: list[str], parent: Run, config: Data) -> None:
    before, summary = parent.recipe().data, parent.summary()
    same_data = before.name == config.name and summary.get("classes") == classes
    if same_data and summary["data"]["fingerprints"].get("val") != val.fingerprint:
        same_split = f"data.limit={before.limit or 'null'} data.val_fraction={before.val_fraction or 'null'}, or "
        raise ClasslabError(
            f"{parent.folder} may have trained on these validation images. "
            f"Set {same_split * bool(summary['counts']['val'])}data.val_fraction=0."
        )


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
