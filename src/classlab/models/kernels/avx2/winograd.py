"""Winograd's 3x3 convolution (Lavin and Gray, 2016).

A 7x7 tile takes 81 multiplications for each pair of channels, where sliding the filter takes 441.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.data.split import digest
from classlab.models.kernels.avx2.guards import can_take, or_pytorchs
from classlab.models.kernels.avx2.language import LANES
from classlab.models.kernels.avx2.product import products
from classlab.models.kernels.avx2.tiles import Transform, across, empty_points

TILES = range(2, 9)  # rounding errors reach 3e-5, and grow nearly threefold with each further pixel
MAX_CHUNK_TILES = 256

type Kept = dict[tuple[int, bool], Tensor]  # transformed filters, by tile and direction


class Conv2d(nn.Conv2d):
    _kept: tuple[str, Kept] | None = None  # while the weights do not learn, with their digest

    def train(self, mode: bool = True) -> Conv2d:
        self._kept = None
        return super().train(mode)

    def forward(self, input: Tensor) -> Tensor:
        if not (tile := self.best_tile(input)):
            return super().forward(input)
        output: Tensor = Convolution.apply(input, self.weight, tile, self.padding[0], self._kept_filters())
        return output if self.bias is None else output.add_(self.bias[:, None, None])

    def best_tile(self, input: Tensor) -> int | None:
        if not can_take(input, self):
            return None
        (count, inputs, rows, columns), (outputs, _, *size) = input.shape, self.weight.shape
        if rows != columns or inputs % LANES or outputs % LANES or size != [3, 3]:
            return None
        return _cheapest(count, rows + 2 * int(self.padding[0]) - 2, inputs, outputs, self._learns)

    @property
    def _learns(self) -> bool:
        return self.weight.requires_grad and torch.is_grad_enabled()

    def _kept_filters(self) -> Kept | None:
        if self._learns:
            return None
        # By value, because fused optimizers and writes to `.data` leave a tensor's version as it was.
        key = digest(self.weight.detach().permute(0, 2, 3, 1).flatten().numpy())
        if not self._kept or self._kept[0] != key:
            self._kept = key, {}
        return self._kept[1]


@cache
def _cheapest(count: int, side: int, inputs: int, outputs: int, learns: bool) -> int | None:
    """The best tile, if it beats sliding the filter. Costs are for a pair of channels, and fitted to timings."""
    per_tile = 1 + 100 / inputs + 100 / outputs
    for_weights = 40 if learns else 15
    costs = {tile: (tile + 2) ** 2 * (count * across(side, tile) ** 2 * per_tile + for_weights) for tile in TILES}
    best = min(costs, key=costs.__getitem__)
    for_calls = 3e6 / (inputs * outputs)
    return best if side > 0 and costs[best] + for_calls < 16 * count * side**2 else None


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, tile: int, padding: int, kept: Kept | None) -> Tensor:
        ctx.save_for_backward(images, weight)
        ctx.settings, ctx.plain = (tile, padding, kept), partial(F.conv2d, padding=padding)
        return _convolve(images, _filters(weight, tile, False, kept), tile, padding)

    @staticmethod
    @or_pytorchs
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (tile, padding, kept) = ctx.saved_tensors, ctx.settings
        to_images = to_weight = None
        if ctx.needs_input_grad[0]:
            to_images = _convolve(upstream, _filters(weight, tile, True, kept), tile, 2 - padding)
        if ctx.needs_input_grad[1]:
            to_weight = _weight_gradient(images, upstream, tile, padding)
        return to_images, to_weight, None, None, None


def _filters(weight: Tensor, tile: int, backward: bool, kept: Kept | None) -> Tensor:
    """As (points, inputs, outputs). Going backward swaps those two, and turns each filter half way round."""
    kept = {} if kept is None else kept
    if (tile, backward) not in kept:
        transforms, planes = _transforms(tile), weight.permute(0, 2, 3, 1)
        if not backward:  # as a plain transpose, which PyTorch copies fastest
            planes = planes.flatten(1).T.contiguous().view(3, 3, -1, len(weight)).permute(2, 0, 1, 3)
        kept[tile, backward] = (transforms.turned if backward else transforms.filters).to_points(planes, 3)
    return kept[tile, backward]


def _convolve(images: Tensor, filters: Tensor, tile: int, padding: int) -> Tensor:
    transforms, side, outputs = _transforms(tile), images.shape[2] + 2 * padding - 2, filters.shape[2]
    output = torch.empty(len(images), outputs, side, side, dtype=images.dtype, memory_format=torch.channels_last)
    for part, result in _chunks(images, output, tile):
        points = transforms.inputs.to_points(part, tile, padding)
        mixed = products(points, filters, empty_points(len(points), points.shape[1], outputs))
        transforms.outputs.to_pixels(mixed, result)
    return output


def _weight_gradient(images: Tensor, upstream: Tensor, tile: int, padding: int) -> Tensor:
    transforms, inputs, outputs = _transforms(tile), images.shape[1], upstream.shape[1]
    total, gradient = empty_points((tile + 2) ** 2, outputs, inputs), images.new_empty(outputs, 3, 3, inputs)
    for number, (part, above) in enumerate(_chunks(images, upstream, tile)):
        points = transforms.inputs.to_points(part, tile, padding)
        products(transforms.outputs.to_points(above, tile).mT, points, total, add=number > 0)
    transforms.filters.to_pixels(total, gradient)
    return gradient.permute(0, 3, 1, 2)


def _chunks(inputs: Tensor, outputs: Tensor, tile: int) -> Iterator[tuple[Tensor, ...]]:
    """A few images of each, channels last: few enough to stay in cache, and enough to pay for reading the weights."""
    tiles = min(inputs.shape[1] + outputs.shape[1], MAX_CHUNK_TILES)
    count = max(1, tiles // across(outputs.shape[2], tile) ** 2)
    return zip(*(each.permute(0, 2, 3, 1).split(count) for each in (inputs, outputs)), strict=True)


class Transforms(NamedTuple):
    inputs: Transform
    filters: Transform
    turned: Transform
    outputs: Transform


@cache
def _transforms(tile: int) -> Transforms:
    # Polynomials are evaluated at the tangents of evenly spaced angles, which keeps rounding errors small.
    angles = torch.arange(tile + 2, dtype=torch.float64)[:, None] * torch.pi / (tile + 2)

    def powers(count: int) -> Tensor:
        return angles.sin() ** torch.arange(count) * angles.cos() ** torch.arange(count).flip(0)

    return Transforms(*map(Transform, (powers(tile + 2).inverse().T, powers(3), powers(3).flip(1), powers(tile))))
