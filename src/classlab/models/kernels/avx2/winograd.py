"""Winograd's convolution (Lavin and Gray, 2016).

With a 3x3 filter, a 7x7 tile takes 81 multiplications for each pair of channels, where sliding the filter takes 441.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from classlab.models.kernels.avx2.guards import or_pytorchs
from classlab.models.kernels.avx2.product import products
from classlab.models.kernels.avx2.tiles import Transform, across, empty_points

MAX_POINTS = 10  # along a tile; rounding errors reach 6e-5 in norm, and grow nearly threefold with each further point
MAX_CHUNK_TILES = 256

type Kept = dict[tuple[int, bool], Tensor]  # transformed filters, by tile and direction


class Convolution(torch.autograd.Function):
    """Of square planes, with channels in multiples of LANES. `padding` goes before, and `side` is the output's."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, tile: int, padding: int, side: int, kept: Kept | None
    ) -> Tensor:
        ctx.save_for_backward(images, weight)
        transforms = _transforms(tile, weight.shape[2])
        ctx.settings = transforms, padding, kept
        after = side + weight.shape[2] - 1 - padding - images.shape[2]
        ctx.plain = lambda images, weight: F.conv2d(F.pad(images, (padding, after) * 2), weight)
        return _convolve(images, _filters(weight, transforms, False, kept), transforms, padding, side)

    @staticmethod
    @or_pytorchs
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (transforms, padding, kept) = ctx.saved_tensors, ctx.settings
        to_images = to_weight = None
        if ctx.needs_input_grad[0]:
            # Unpadded images are wider than the output, so their tiles grow rather than leave a row nearly empty.
            side, size = images.shape[2], weight.shape[2]
            tiles = max(across(upstream.shape[2], transforms.outputs.tile), across(side, MAX_POINTS + 1 - size))
            back = _transforms(across(side, tiles), size)
            to_images = _convolve(upstream, _filters(weight, back, True, kept), back, size - 1 - padding, side)
        if ctx.needs_input_grad[1]:
            to_weight = _weight_gradient(images, upstream, transforms, padding)
        return to_images, to_weight, None, None, None, None


class Transforms(NamedTuple):
    inputs: Transform
    filters: Transform
    turned: Transform
    outputs: Transform


@cache
def _transforms(tile: int, size: int) -> Transforms:
    # Polynomials are evaluated at the tangents of evenly spaced angles, which keeps rounding errors small.
    points = tile + size - 1
    angles = torch.arange(points, dtype=torch.float64, device="cpu")[:, None] * torch.pi / points

    def powers(count: int) -> Tensor:
        degrees = torch.arange(count, device="cpu")
        return angles.sin() ** degrees * angles.cos() ** degrees.flip(0)

    matrices = powers(points).inverse().T, powers(size), powers(size).flip(1), powers(tile)
    return Transforms(*(Transform(matrix, tile) for matrix in matrices))


def _filters(weight: Tensor, transforms: Transforms, backward: bool, kept: Kept | None) -> Tensor:
    """As (points, inputs, outputs). Going backward swaps those two, and turns each filter half way round."""
    kept, key = {} if kept is None else kept, (transforms.outputs.tile, backward)
    if key not in kept:
        planes = weight.permute(0, 2, 3, 1)
        if not backward:  # as a plain transpose, which PyTorch copies fastest
            planes = planes.flatten(1).T.contiguous().unflatten(0, planes.shape[1:]).permute(2, 0, 1, 3)
        kept[key] = (transforms.turned if backward else transforms.filters).to_points(planes, packed=True)
    return kept[key]


def _convolve(images: Tensor, filters: Tensor, transforms: Transforms, padding: int, side: int) -> Tensor:
    outputs, tiles = filters.shape[2:].numel(), across(side, transforms.outputs.tile)
    shape = len(images), outputs, side, side
    output = torch.empty(shape, dtype=images.dtype, device="cpu", memory_format=torch.channels_last)
    for part, result in _chunks(images, output, tiles):
        points = transforms.inputs.to_points(part, tiles, padding)
        mixed = empty_points(len(points), points.shape[1], outputs)
        products(points.flatten(2), filters, mixed.flatten(2))
        transforms.outputs.to_pixels(mixed, result, tiles)
    return output


def _weight_gradient(images: Tensor, upstream: Tensor, transforms: Transforms, padding: int) -> Tensor:
    inputs, (_, outputs, side, _), size = images.shape[1], upstream.shape, transforms.filters.window
    total = empty_points(transforms.filters.points**2, outputs, inputs)
    gradient, tiles = images.new_empty(outputs, size, size, inputs), across(side, transforms.outputs.tile)
    for number, (part, above) in enumerate(_chunks(images, upstream, tiles)):
        points = transforms.inputs.to_points(part, tiles, padding, packed=True)
        products(transforms.outputs.to_points(above, tiles).flatten(2).mT, points, total.flatten(2), add=number > 0)
    transforms.filters.to_pixels(total, gradient)
    return gradient.permute(0, 3, 1, 2)


def _chunks(inputs: Tensor, outputs: Tensor, tiles: int) -> Iterator[tuple[Tensor, ...]]:
    """A few images of each, channels last: few enough to stay in cache, and enough to pay for reading the weights."""
    count = max(1, min(inputs.shape[1] + outputs.shape[1], MAX_CHUNK_TILES) // tiles**2)
    return zip(*(each.permute(0, 2, 3, 1).split(count) for each in (inputs, outputs)), strict=True)
