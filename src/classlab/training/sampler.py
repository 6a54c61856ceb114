"""Which images an epoch trains on, in which order, and augmented how."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from classlab.data.augment import augment, draw
from classlab.data.split import Split
from classlab.hardware import Hardware
from classlab.recipe import Recipe
from classlab.training.stages import batch_sizes, epoch_length
from classlab.training.team import Team

EASIEST = 0.1  # added to each image's rank, so that the easiest comes back about a tenth as often as the hardest
GROUP_VALUES = 2**19  # small batches are augmented together, up to this many pixel values
GROUP_VALUES_FOR_GRAPHS = 2**24  # or launching the augmentation would take longer than the steps


class Batch(NamedTuple):
    positions: Tensor  # in the training split
    inputs: Tensor
    labels: Tensor


@dataclass
class Sampler:
    """With `trainer.focus` below 1, an epoch takes the images that are hardest and have waited longest."""

    images: int
    recipe: Recipe
    hardware: Hardware
    team: Team
    history: dict[str, Tensor]  # of each image; it changes in place, and is part of the checkpoint

    def __post_init__(self) -> None:
        self.length = epoch_length(self.recipe, self.images)
        self.sizes = batch_sizes(self.length, self.recipe.data.batch_size, self.team.size)
        if self.length < self.images and not self.history:
            self.history |= {name: torch.zeros(self.images) for name in ("visits", "waited", "loss", "new_loss")}

    def order(self, epoch: int) -> Tensor:
        shuffled = torch.from_numpy(np.random.default_rng([self.recipe.seed, epoch, 0]).permutation(self.images))
        if not self.history:
            return shuffled
        visits, waited, loss = (self.history[name][shuffled] for name in ("visits", "waited", "loss"))
        rank = loss.argsort(stable=True).argsort() / self.images
        urgency = ((rank + EASIEST) * (waited + 1)).masked_fill(visits == 0, torch.inf)
        return shuffled[urgency.argsort(descending=True, stable=True)[: self.length].sort().values]

    def batches(
        self, train: Split, epoch: int, first_step: int, crop: int | None, for_graphs: bool = False
    ) -> Iterator[Batch]:
        """This process's part of each remaining batch. With a `crop` size, the images are augmented."""
        parts = [self.team.share(batch) for batch in self.order(epoch).split(self.sizes)]
        values = GROUP_VALUES_FOR_GRAPHS if for_graphs else GROUP_VALUES
        together = max(values // (len(parts[0]) * max(train.store[0].numel(), 3 * (crop or 0) ** 2)), 1)
        skipped = first_step % together  # a resume forms the same groups
        groups = [parts[start : start + together] for start in range(first_step - skipped, len(parts), together)]
        labels = train.labels.to(device := self.hardware.device)
        if crop:
            draws = draw(self.recipe.augment, self.images, self.recipe.seed, epoch, self.history.get("visits"))
            draws = draws.to(device)
        for group in groups:
            positions = self.hardware.send(on_host := torch.cat(group))
            inputs = self.hardware.send(train.inputs(on_host if train.rows.is_cpu else positions))
            if crop:
                inputs = augment(inputs, draws[positions], self.recipe.augment, crop)
            lengths = list(map(len, group))
            batches = map(Batch, group, inputs.split(lengths), labels[positions].split(lengths), strict=True)
            yield from islice(batches, skipped, None)
            skipped = 0

    def note(self, positions: Tensor, logits: Tensor, labels: Tensor) -> None:
        if self.history:
            losses = F.cross_entropy(logits, labels, reduction="none").cpu()
            self.history["new_loss"] += self.team.total(torch.zeros(self.images).index_copy(0, positions, losses))

    def end_epoch(self, epoch: int) -> None:
        if self.history:
            seen = self.order(epoch)
            visits, waited, loss, new = (self.history[name] for name in ("visits", "waited", "loss", "new_loss"))
            # One augmented view is a noisy measure, so half of the old one stays.
            loss[seen] = torch.where(visits == 0, new, (loss + new) / 2)[seen]
            visits[seen] += 1
            waited.add_(1)[seen] = 0
            new.zero_()
