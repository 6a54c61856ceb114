"""A network with all that makes training hard to repeat, BatchNorm and dropout, that trains in a blink."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from helpers import noise
from torch import nn

from classlab.data.split import Dataset, Split

if TYPE_CHECKING:
    from numbers import Real


class TinyNet(nn.Sequential):
    def __init__(self, in_channels, num_classes, pretrained, batch_norm: bool, dropout: float):
        if pretrained:  # stands in for trained weights: the same for every seed
            torch.manual_seed(1234)
        super().__init__(
            nn.Conv2d(in_channels, 8, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(128, 32),
            nn.BatchNorm1d(32) if batch_norm else nn.Identity(),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(32, num_classes),
        )


def with_a_spare(in_channels, num_classes, pretrained, batch_norm, dropout):
    network = TinyNet(in_channels, num_classes, pretrained, batch_norm, dropout)
    network.spare = nn.Parameter(torch.ones(1))
    return network


def data_by_rank():
    return Dataset(["a", "b"], Split.whole(noise(40, 16, 16, 3, seed=int(os.environ["RANK"])), torch.arange(40) % 2))


def spying_schedule(epoch, epochs):
    """A constant rate that notes which GPU its process was given."""
    Path(f"device-of-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    return 1.0


def hinted_schedule(epoch: Real, epochs: Real, share: Real):
    """Its annotations cannot be evaluated."""
    return share
