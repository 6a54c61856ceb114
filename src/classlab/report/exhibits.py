"""What the report shows of the model and the images, gathered while they are at hand and kept as plain data."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from classlab.data.augment import augment, draw
from classlab.data.split import Dataset, Split, channel_statistics
from classlab.models.classifier import Classifier
from classlab.recipe import Recipe
from classlab.training.evaluate import surest_mistakes
from classlab.training.schedules import rate_shares
from classlab.training.stages import batch_sizes, epoch_length, plan_stages

TILES, TILE_SIDE, FILTERS, RATE_POINTS = 16, 128, 64, 400

Tile = dict[str, Any]


def setup_exhibits(model: Classifier, data: Dataset, recipe: Recipe, statistics_images: int | None) -> dict[str, Any]:
    """All that can be shown without training."""
    samples = data.train.limited(TILES)
    order = samples.labels.argsort(stable=True)
    images, names = samples.inputs(order), [[data.classes[label]] for label in samples.labels[order].tolist()]
    galleries = {"samples": list(map(_tile, images, names, strict=True))}
    if any(stage.augmented for stage in plan_stages(recipe)):
        draws = draw(recipe.augment, len(images), recipe.seed, 0)
        changed = augment(images, draws, recipe.augment, model.preprocessing.size)
        galleries["augmented"] = list(map(_tile, changed, names, strict=True))
    if filters := _filters(model):
        galleries["filters"] = filters
    measured = data.train.limited(statistics_images)
    mean, std = channel_statistics(measured)
    return {
        "galleries": galleries,
        "channels": {"mean": mean, "std": std, "images": len(measured)},
        "layers": _layers(model),
        "rates": _rates(recipe, len(data.train)),
    }


def prediction_galleries(split: Split, logits: Tensor, data: Dataset) -> dict[str, list[Tile]]:
    confidence, predicted = logits.softmax(1).max(1)
    classes, wrong = data.classes, predicted != split.labels

    def tiles(positions: Tensor) -> list[Tile]:
        return [
            _tile(image, [classes[split.labels[at]], f"→ {classes[predicted[at]]}", f"{confidence[at]:.0%}"])
            | {"wrong": bool(wrong[at]), "file": data.paths.get(int(split.rows[at]), Path()).name}
            for at, image in zip(positions.tolist(), split.inputs(positions), strict=True)
        ]

    anywhere = torch.from_numpy(np.random.RandomState(0).permutation(len(split))[:TILES])
    return {"predictions": tiles(anywhere), "mistakes": tiles(surest_mistakes(logits, split.labels, TILES))}


def _tile(pixels: Tensor, caption: list[str]) -> Tile:
    image = Image.fromarray(pixels.byte().expand(-1, -1, 3).contiguous().numpy())
    kind = "png" if max(image.size) <= TILE_SIDE / 2 else "jpeg"
    image.thumbnail((TILE_SIDE, TILE_SIDE))
    image.save(file := io.BytesIO(), kind, quality=85)
    return {"kind": kind, "data": base64.b64encode(file.getvalue()).decode(), "caption": caption}


def _filters(model: Classifier) -> list[Tile]:
    first = model.first_convolution()
    if first is None or first.weight.shape[1] not in (1, 3):
        return []
    filters = first.weight.detach().cpu()[:FILTERS].permute(0, 2, 3, 1)
    return [_tile(127.5 + 127.5 * weights / weights.abs().max().clamp(min=1e-12), []) for weights in filters]


@torch.no_grad()
def _layers(model: Classifier) -> list[dict[str, Any]]:
    """Each layer in the order that it runs, with its output for one image and its own parameters."""
    rows: dict[str, dict[str, Any]] = {}

    def note(name: str, layer: nn.Module, output: Any) -> None:
        shape = list(output.shape[1:]) if isinstance(output, Tensor) else []
        parameters = sum(parameter.numel() for parameter in layer.parameters(recurse=False))
        if parameters or not (any(layer.children()) or isinstance(layer, nn.Identity)):
            row = {"name": name.removeprefix("backbone."), "kind": type(layer).__name__}
            rows.setdefault(name, row | {"output": " x ".join(map(str, shape)), "parameters": parameters})

    hooks = [
        layer.register_forward_hook(lambda layer, _, output, name=name: note(name, layer, output))
        for name, layer in model.named_modules()
    ]
    model.eval()(model.example(1))
    for hook in hooks:
        hook.remove()
    return list(rows.values())


def _rates(recipe: Recipe, images: int) -> dict[str, list[tuple[float, float]]]:
    """The learning rate against the epoch, for the head and, where it differs, the backbone."""
    steps = len(batch_sizes(epoch_length(recipe, images), recipe.data.batch_size))
    curves: dict[str, list[tuple[float, float]]] = {"head": [], "backbone": []}
    for stage in plan_stages(recipe):
        shares = rate_shares(recipe.schedule, stage.epochs, steps)
        for step in np.unique(np.linspace(0, len(shares) - 1, RATE_POINTS).astype(int)).tolist():
            for part, peak in (("head", stage.head_lr), ("backbone", stage.backbone_lr or 0)):
                curves[part].append((stage.first_epoch + step / steps, peak * shares[step]))
    return {"all layers": curves["head"]} if curves["head"] == curves["backbone"] else curves
