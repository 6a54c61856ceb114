"""What trains when, in which batches, and at which rates."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from classlab.errors import ClasslabError, did_you_mean
from classlab.models.classifier import Classifier
from classlab.recipe import Optimizer, Recipe


@dataclass(frozen=True)
class Stage:
    name: str  # "head" or "full"
    first_epoch: int  # counted from 0
    epochs: int
    head_lr: float
    backbone_lr: float | None  # None where the backbone is frozen
    augmented: bool

    @property
    def end(self) -> int:
        return self.first_epoch + self.epochs

    @property
    def on_features(self) -> bool:
        """Whether the backbone would give the same output in every epoch."""
        return self.backbone_lr is None and not self.augmented


def plan_stages(recipe: Recipe) -> list[Stage]:
    strategy, lr, total = recipe.strategy, recipe.optimizer.lr, recipe.trainer.epochs
    head = round(strategy.head_share * total)
    if 0 < strategy.head_share < 1:
        head = min(max(head, 1), total - 1)
    full = total - head
    if recipe.trainer.dry_run:
        head, full = min(head, 1), min(full, 1)
    full_lr = lr * strategy.full_lr_scale
    backbone_lr = full_lr * (recipe.model.pretrained_lr_scale if recipe.model.starts_trained else 1)
    random = recipe.augment.is_random
    stages = [
        Stage("head", 0, head, lr * strategy.head_lr_scale, None, random and strategy.head_augment),
        Stage("full", head, full, full_lr, backbone_lr, random),
    ]
    return [stage for stage in stages if stage.epochs]


def epoch_length(recipe: Recipe, images: int) -> int:
    """How many of the training images an epoch takes: at least a batch."""
    return min(max(math.ceil(recipe.trainer.focus * images), recipe.data.batch_size), images)


def batch_sizes(images: int, batch_size: int, processes: int = 1) -> list[int]:
    """An epoch's batches. A remainder too small for BatchNorm on every process joins the batch before it."""
    whole, rest = divmod(images, batch_size)
    sizes = [batch_size] * whole
    if sizes and rest < 2 * processes:
        return [*sizes[:-1], batch_size + rest]
    return [*sizes, rest]


def frozen_layers(model: Classifier, stage: Stage, recipe: Recipe) -> list[nn.Module]:
    layers = dict(model.backbone.named_modules())
    for name in recipe.strategy.freeze:
        if name not in layers:
            hint = did_you_mean(name, dict(model.backbone.named_children()))
            raise ClasslabError(f"strategy.freeze names {name}, which {recipe.model.name} does not have. {hint}")
    if stage.backbone_lr is None:
        return [model.backbone]
    whitening = model.whitening_layer()
    return [layers[name] for name in recipe.strategy.freeze] + ([whitening] if whitening else [])


def training_size(recipe: Recipe, size: int, progress: float) -> int:
    """The images' side, `progress` of the way through the full stage. It grows in eighths of `size`."""
    start, share = recipe.trainer.start_scale, recipe.trainer.grow_share
    if progress >= share or start == 1 or recipe.trainer.dry_run:
        return size
    scales = torch.arange(start, 1, 1 / 8).tolist()
    return round(size * scales[int(progress / share * len(scales))])


def build_optimizer(model: Classifier, stage: Stage, recipe: Recipe, precision: str) -> torch.optim.Optimizer:
    """An optimizer for the parameters that want gradients. Each group keeps its `peak_lr`."""
    config = recipe.optimizer
    groups = parameter_groups(model.head, stage.head_lr, config)
    if stage.backbone_lr:
        groups += parameter_groups(model.backbone, stage.backbone_lr, config, hidden=True)
    if not groups:
        raise ClasslabError(f"{recipe.model.name} has no linear head to train alone. Use strategy=full.")
    # fp16 may skip the first step, which would leave fused SGD's momentum uninitialised.
    fused = precision != "fp16" and not config.arguments.get("foreach")
    optimizer = config.build(groups, fused, bf16=precision == "bf16")
    for group in optimizer.param_groups:  # only now, since a user's optimizer may change the groups or their rates
        group["peak_lr"] = float(group["lr"])
    return optimizer


def parameter_groups(part: nn.Module, lr: float, config: Optimizer, hidden: bool = False) -> list[dict[str, Any]]:
    return [
        {
            "params": chosen,
            "lr": lr if matrices else lr * config.bias_lr_scale,
            "weight_decay": config.weight_decay if matrices or config.decay_biases else 0.0,
            "hidden_matrices": matrices and hidden,
        }
        for matrices in (True, False)
        if (chosen := [p for p in part.parameters() if p.requires_grad and (p.ndim > 1) == matrices])
    ]
