"""One stage's optimisation step. Nothing in it waits for the device."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.hardware import Hardware
from classlab.models.classifier import Classifier
from classlab.models.kernels import early_updates
from classlab.recipe import Recipe
from classlab.training.graphs import Graphs, can_record
from classlab.training.stages import Stage, build_optimizer, frozen_layers
from classlab.training.team import Team


class Stepper:
    def __init__(
        self,
        model: Classifier,
        stage: Stage,
        recipe: Recipe,
        hardware: Hardware,
        team: Team,
        class_weights: Tensor | None = None,
    ) -> None:
        self.model, self.stage, self.recipe, self.hardware, self.team = model, stage, recipe, hardware, team
        self.class_weights = class_weights
        self.frozen = frozen_layers(model, stage, recipe)
        model.requires_grad_(True)
        for layer in self.frozen:
            layer.requires_grad_(False)
        self.optimizer = build_optimizer(model, stage, recipe, hardware.precision)
        # Fixed by the network's author. The optimizer still lists them, as stored checkpoints do, and passes them by.
        for name in model.fixed:
            model.backbone.get_parameter(name).requires_grad_(False)
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        plain = team.size == 1 and not self.scaler.is_enabled()  # otherwise gradients change before the step
        self.early_updates = early_updates(model, self.optimizer) if plain else nullcontext
        # Wrappers stay out of `model`, so saved weights never carry their prefixes.
        network: nn.Module = team.wrap(model.head if stage.on_features else model)
        self.network = torch.compile(network) if recipe.trainer.compile else network
        possible = plain and not recipe.trainer.compile and can_record(self.optimizer, hardware.device)
        self.graphs = Graphs(self.optimizer, hardware.device) if recipe.trainer.graphs and possible else None

    def begin_epoch(self) -> None:
        self.model.train()
        for layer in self.frozen:
            layer.eval()  # frozen includes BatchNorm's statistics
        for layer in self.model.modules() if self.recipe.strategy.freeze_statistics else []:
            if hasattr(layer, "running_mean"):
                layer.eval()

    def __call__(self, inputs: Tensor, labels: Tensor, rate_share: float, batch_size: int) -> tuple[Tensor, Tensor]:
        """Learn from this process's part of a batch. Returns the sum of its losses, and its logits."""
        size = self.model.training_size
        if self.graphs and (replayed := self.graphs.replay(self._learn, inputs, labels, rate_share, size)):
            return replayed
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_share
        return self._learn(inputs, labels, batch_size)

    def _learn(self, inputs: Tensor, labels: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        config = self.recipe.trainer
        with self.hardware.autocast():
            logits = self.network(inputs)
        loss = F.cross_entropy(
            logits.float(),
            labels,
            self.class_weights,
            reduction="sum",
            label_smoothing=config.label_smoothing,
        )
        # DDP averages over processes, whose parts may differ in size.
        weight = self.team.size / (batch_size if config.loss_reduction == "mean" else 1)
        with self.early_updates():  # code that reads or clips gradients would miss the weights that this updates
            self.scaler.scale(loss * weight).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach(), logits.detach()
