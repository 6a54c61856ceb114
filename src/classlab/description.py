"""A run's set-up as plain data: what the plan, the summary and the report all show."""

from dataclasses import asdict
from typing import Any

import torch

from classlab.data.split import Dataset
from classlab.hardware import Hardware
from classlab.models.classifier import Classifier
from classlab.recipe import Recipe
from classlab.training.stages import plan_stages


def describe(
    recipe: Recipe, model: Classifier, data: Dataset, hardware: Hardware, processes: int = 1
) -> dict[str, Any]:
    splits = data.splits
    start = "pretrained weights" if recipe.model.starts_trained else "random weights"
    optimizer, schedule = (component.target.rpartition(".")[2] for component in (recipe.optimizer, recipe.schedule))
    trainer = recipe.trainer
    options = {
        "relative rates": recipe.optimizer.arguments.get("relative"),
        f"bias rates x{recipe.optimizer.bias_lr_scale:g}": recipe.optimizer.bias_lr_scale != 1,
        f"images grow from {trainer.start_scale:.0%}": trainer.start_scale < 1,
        f"epochs take {trainer.focus:.0%} of the images, hard ones more often": trainer.focus < 1,
        "loss weighted by class": recipe.data.balance,
        "averaged weights": trainer.average,
        "fixed first layer": recipe.model.whiten,
        f"frozen: {' '.join(recipe.strategy.freeze)}": recipe.strategy.freeze,
    }
    training = [optimizer, f"{schedule} schedule", f"batch {recipe.data.batch_size}", *filter(options.get, options)]
    return {
        "classes": data.classes,
        "counts": {name: len(splits[name]) if name in splits else None for name in ("train", "val", "test")},
        "data": {
            "name": recipe.data.name,
            "fingerprints": data.fingerprints(),
            "checksum": data.train.checksum,
            "class_counts": data.class_counts(),
        },
        "model": {
            "name": recipe.model.name,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "image_size": model.preprocessing.size,
            "start": start,
        },
        "training": ", ".join(training),
        "stages": [asdict(stage) for stage in plan_stages(recipe)],
        "notices": data.notices + _idle_settings(recipe),
        "caveats": [start] * recipe.model.starts_trained + ["test-time augmentation"] * recipe.data.tta + data.subsets,
        "hardware": {
            "device": str(hardware.device),
            "name": hardware.name,
            "precision": hardware.precision,
            "threads": torch.get_num_threads(),
            "processes": processes,
        },
    }


def _idle_settings(recipe: Recipe) -> list[str]:
    """They are not refused, because a sweep's grid may well pass through them."""
    arguments, is_muon = recipe.optimizer.arguments, recipe.optimizer.target == "classlab.training.muon.Muon"
    notices = {
        "optimizer.equal_rows has no effect without optimizer.relative=true.": (
            arguments.get("equal_rows") and not arguments.get("relative")
        ),
        "Muon updates only a backbone, and this one is frozen: AdamW trains the head.": recipe.strategy.head_share == 1,
    }
    return [notice for notice, applies in notices.items() if applies and is_muon]
