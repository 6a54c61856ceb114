"""The classifier that a run starts from, fitted to its data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from classlab.data.split import Dataset, channel_statistics
from classlab.errors import ClasslabError, first_line
from classlab.models.classifier import Classifier, Preprocessing, build_network
from classlab.models.foreign import Loaded, load_foreign
from classlab.models.store import StoredModel, is_ours, load_weights, model_file, read_model
from classlab.models.suitability import require_trainable
from classlab.models.whitening import whiten
from classlab.recipe import Recipe
from classlab.seeds import seed_generators
from classlab.terminal import warn

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
STATISTICS_IMAGES = 5000  # enough for a mean and deviation to two or three digits
WHITENING_PIXELS = 2**20


def stored_size(recipe: Recipe) -> int:
    """The side to keep photos at, which must not be below what the network will see."""
    earlier = _earlier_model(recipe)
    return max(recipe.model.max_size, earlier.preprocessing.size if earlier else 0)


def build_classifier(recipe: Recipe, data: Dataset, begun: bool = False) -> Classifier:
    config = recipe.model
    file = model_file(config.weights) if config.weights else None
    earlier = _earlier_model(recipe)
    # torchvision's `weights` names a download, never a file.
    loads_itself = config.takes("weights") and not config.target.startswith("torchvision.")
    foreign = str(file) if file and loads_itself and not earlier else None
    height, width, channels = data.train.store.shape[1:]
    size = recipe.data.image_size or min(max(height, width, config.min_size), config.max_size)
    if earlier:
        size = recipe.data.image_size or earlier.preprocessing.size
        channels = len(earlier.preprocessing.mean)
    elif config.pretrained:
        channels = 3
    if channels < data.train.store.shape[-1]:
        raise ClasslabError(f"{file} takes grey images, and these have colour. Choose other model.weights.")

    seed_generators(recipe.seed)
    with _fitting(file, recipe):
        pretrained = config.pretrained and not file
        network = build_network(config, channels, size, len(data.classes), pretrained, foreign)
        names = set(network.state_dict())  # while it still has its head
        mean, std = _normalization(recipe, data, network, earlier)
        preprocessing = Preprocessing(
            stored_shape=(height, width, data.train.store.shape[-1]),
            size=size,
            interpolation=recipe.data.interpolation,
            eval_crop=recipe.data.eval_crop,
            mean=mean * (channels // len(mean)),
            std=std * (channels // len(std)),
            views=_views(recipe, min(height, width)),
        )
        model = Classifier(config, network, preprocessing, data.classes)
        if model.flaw and not (begun or earlier):  # weights that exist must keep their network
            raise ClasslabError(f"{config.name} {model.flaw}")
        if config.starts_trained:  # a random head would send noise into the trained layers
            for name, parameter in model.head.named_parameters():
                if name in ("weight", "bias"):  # a parametrized weight may be divided by its norm
                    nn.init.zeros_(parameter)
        elif config.whiten and not begun:
            sample = data.train.limited(max(WHITENING_PIXELS // size**2, 1))
            whiten(model, sample.inputs(torch.arange(len(sample))))
        if earlier:
            new_head = {} if earlier.classes == data.classes else model.head.state_dict(prefix="head.")
            load_weights(model, earlier.weights | new_head)
            _warn_of_changes(earlier, model)
        elif file and not loads_itself:
            load_foreign(file, partial(_load, network, names, begun))
    if not begun:
        require_trainable(model, recipe)
    return model


def _earlier_model(recipe: Recipe) -> StoredModel | None:
    file = model_file(recipe.model.weights) if recipe.model.weights else None
    return read_model(file) if file and is_ours(file) else None


def _load(network: nn.Module, names: set[str], begun: bool, weights: dict[str, Any]) -> Loaded:
    missing, surplus = load_weights(network, weights, strict=False)
    missing = [name for name in missing if not name.endswith("num_batches_tracked")]  # older files have none
    # A run that has begun may go on, whatever it left over.
    return network, missing, [name for name in surplus if name not in names and not begun]


def _warn_of_changes(earlier: StoredModel, model: Classifier) -> None:
    """Weights may fit a network that computes something else with them."""
    before, now = (
        {f"model.{key}": value for key, value in (each.architecture.arguments | each.architecture.implied).items()}
        | {"data.interpolation": each.preprocessing.interpolation, "data.eval_crop": each.preprocessing.eval_crop}
        for each in (earlier, model)
    )
    if changed := [f"{key}={value}" for key, value in before.items() if now.get(key) != value]:
        warn(f"The starting weights were trained with other settings. To keep them, add: {' '.join(changed)}")


def _views(recipe: Recipe, side: int) -> tuple[tuple[bool, int], ...]:
    step = max(round(side / 32), 1)
    views = product((False, True) if recipe.augment.hflip else (False,), (0, -step, step))
    return tuple(views)[1:] if recipe.data.tta else ()  # the first is the image itself


def _normalization(
    recipe: Recipe, data: Dataset, network: nn.Module, earlier: StoredModel | None
) -> tuple[list[float], list[float]]:
    if recipe.data.normalize == "half":
        return [0.5], [0.5]
    if recipe.data.normalize == "auto" and earlier:
        return earlier.preprocessing.mean, earlier.preprocessing.std
    if recipe.data.normalize == "auto" and recipe.model.pretrained:
        expected = IMAGENET | getattr(network, "pretrained_cfg", {})
        return list(expected["mean"]), list(expected["std"])
    mean, std = channel_statistics(data.train.limited(STATISTICS_IMAGES))
    return mean, [max(deviation, 1 / 255) for deviation in std]


@contextmanager
def _fitting(file: Path | None, recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if file is None:
            raise
        misfit = re.search(r"size mismatch for [\w.]+", str(error))
        raise ClasslabError(
            f"{file} does not hold plain weights that fit {recipe.model.name} "
            f"({misfit[0] if misfit else first_line(error)}). "
            "Choose the model and data.image_size that it was made with; a run's config.yaml has them."
        ) from error
