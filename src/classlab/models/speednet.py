"""A network that learns small images in a few epochs. Its layout is airbench's (Keller Jordan, 2024)."""

import math
from collections import OrderedDict
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from classlab.recipe import Count, Positive


class SpeedNet(nn.Sequential):
    """A layer for `model.whiten`, then a block for each of `widths`, which halves the sides."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        widths: Annotated[list[Count], Field(min_length=1)],
        scale: Positive,
        softness: NonNegativeFloat = 0.0,
    ) -> None:
        patch = 4 * in_channels
        layers = OrderedDict[str, nn.Module](
            stem=nn.Sequential(nn.Conv2d(in_channels, 2 * patch, 2, bias=False), nn.GELU())
        )
        for number, (inputs, width) in enumerate(zip([2 * patch, *widths], widths, strict=False), 1):
            layers[f"block{number}"] = nn.Sequential(
                PadForPooling(),
                *(_identity_conv(inputs, width, padding=0), nn.MaxPool2d(2), _norm(width), nn.GELU()),
                *(_identity_conv(width, width, padding=1), _norm(width), nn.GELU()),
            )
        layers |= {"pool": Strongest(scale, softness), "out": nn.Linear(widths[-1], num_classes, bias=False)}
        super().__init__(layers)


class PadForPooling(nn.Module):
    """A 3x3 convolution's padding, less what feeds only the odd row and column that pooling drops."""

    def forward(self, planes: Tensor) -> Tensor:
        far = 1 - planes.shape[-1] % 2
        return F.pad(planes, (1, far, 1, far))


class Strongest(nn.Module):
    """Each channel's maximum, scaled down so that the head can bear the filters' high rate.

    With `softness`, places within about that much of the maximum count too, and so they all learn from each image.
    """

    def __init__(self, scale: float, softness: float) -> None:
        super().__init__()
        self.scale, self.softness = scale, softness

    def forward(self, planes: Tensor) -> Tensor:
        if self.softness:
            places = planes.flatten(2).float() / self.softness
            return (places.logsumexp(2) - math.log(places.shape[2])) * (self.softness * self.scale)
        return F.max_pool2d(planes, planes.shape[-2:]).flatten(1) * self.scale


def _identity_conv(inputs: int, outputs: int, padding: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False)
    nn.init.dirac_(conv.weight.data[:inputs])
    return conv


def _norm(channels: int) -> nn.BatchNorm2d:
    """With statistics that keep up with fast-moving weights, and a scale fixed at 1."""
    norm = nn.BatchNorm2d(channels, momentum=0.2)
    del norm.weight
    norm.register_buffer("weight", torch.ones(channels))
    return norm
