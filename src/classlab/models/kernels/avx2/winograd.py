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
# How `_whole_plane` weighs a line's pixels for each of its points, by the plane's side.
# For 4 px, a numerical search found no rows that round well.
WHOLE_PLANES = {
    2: [[1, 0], [1, 3**0.5], [1, -(3**0.5)]],
    3: [[1, 2, 1], [1, 2**0.5, -1], [1, -2, 1], [1, -(2**0.5), -1]],
}

type Kept = dict[tuple[Transform, bool], Tensor]  # transformed filters, by transform and direction


class Convolution(torch.autograd.Function):
    """Of square planes, with channels in multiples of LANES. `padding` goes before, and `side` is the output's."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, tile: int, padding: int, side: int, kept: Kept | None
    ) -> Tensor:
        ctx.save_for_backward(images, weight)
        margins = padding, side + weight.shape[2] - 1 - padding - images.shape[2]
        ctx.plain = lambda images, weight: F.conv2d(F.pad(images, margins * 2), weight)
        if tile == whole_plane_tile(images.shape[2], weight.shape[2], padding, side):
            transforms, padding = _whole_plane(side), 0
        else:
            transforms = _transforms(tile, weight.shape[2])
        ctx.settings = transforms, padding, kept
        filters, tiles = _filters(weight, transforms, False, kept), across(side, tile)
        output = _empty_planes(len(images), len(weight), side, side)
        for part, result in _chunks(tiles, images, output):
            points = transforms.inputs.to_points(part, tiles, padding).flatten(2)
            transforms.outputs.to_pixels(_mixed(points, filters), result, tiles)
        return output

    @staticmethod
    @or_pytorchs
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (transforms, padding, kept) = ctx.saved_tensors, ctx.settings
        (outputs, inputs, size, _), tiles = weight.shape, across(upstream.shape[2], transforms.outputs.tile)
        for_images, for_weight = ctx.needs_input_grad[:2]
        to_images, to_weight = _empty_planes(*images.shape), _empty_planes(outputs, inputs, size, size)
        filters = _filters(weight, transforms, True, kept) if for_images else None
        total = empty_points(transforms.filters.points**2, outputs, inputs)
        for number, (part, above, below) in enumerate(_chunks(tiles, images, upstream, to_images)):
            gradients = transforms.outputs.to_points(above, tiles).flatten(2)
            if filters is not None:
                transforms.inputs.to_pixels(_mixed(gradients, filters), below, tiles, padding)
            if for_weight:
                points = transforms.inputs.to_points(part, tiles, padding, packed=True)
                products(gradients.mT, points, total.flatten(2), add=number > 0)
        if for_weight:
            transforms.filters.to_pixels(total, to_weight.permute(0, 2, 3, 1))
        return to_images if for_images else None, to_weight if for_weight else None, None, None, None, None


class Transforms(NamedTuple):
    inputs: Transform
    filters: Transform
    outputs: Transform


@cache
def _transforms(tile: int, size: int) -> Transforms:
    # Polynomials are evaluated at the tangents of evenly spaced angles, which keeps rounding errors small.
    points = tile + size - 1
    angles = torch.arange(points, dtype=torch.float64, device="cpu")[:, None] * torch.pi / points

    def powers(count: int) -> Tensor:
        degrees = torch.arange(count, device="cpu")
        return angles.sin() ** degrees * angles.cos() ** degrees.flip(0)

    matrices = powers(points).inverse().T, powers(size), powers(tile)
    return Transforms(*(Transform(matrix, tile) for matrix in matrices))


def whole_plane_tile(input_side: int, size: int, padding: int, side: int) -> int | None:
    """The tile for which `_whole_plane` serves this convolution, if any."""
    return side if (input_side, size, padding) == (side, 3, 1) and side in WHOLE_PLANES else None


@cache
def _whole_plane(side: int) -> Transforms:
    """Where one tile has the padding's zeros on both sides, it needs one point less along each."""
    outputs = torch.tensor(WHOLE_PLANES[side], dtype=torch.float64, device="cpu")
    inputs = outputs.flip(1)
    # Each of a filter's taps shifts the line, and each shift is a weighted sum of the points' outer products.
    outer = (outputs[:, :, None] * inputs[:, None]).flatten(1)
    shifts = torch.stack([outputs.new_ones(side - abs(by)).diag(by).flatten() for by in (-1, 0, 1)])
    return Transforms(*(Transform(matrix, side) for matrix in (inputs, (shifts @ outer.pinverse()).T, outputs)))


def _filters(weight: Tensor, transforms: Transforms, backward: bool, kept: Kept | None) -> Tensor:
    """As (points, inputs, outputs). Going backward swaps those two."""
    kept, key = {} if kept is None else kept, (transforms.filters, backward)
    if key not in kept:
        planes = weight.permute(0, 2, 3, 1)
        if not backward:  # as a plain transpose, which PyTorch copies fastest
            planes = planes.flatten(1).T.contiguous().unflatten(0, planes.shape[1:]).permute(2, 0, 1, 3)
        kept[key] = transforms.filters.to_points(planes, packed=True)
    return kept[key]


def _mixed(points: Tensor, filters: Tensor) -> Tensor:
    mixed = empty_points(len(points), points.shape[1], filters.shape[2:].numel())
    products(points, filters, mixed.flatten(2))
    return mixed


def _empty_planes(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def _chunks(tiles: int, *planes: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few images of each, channels last: few enough to stay in cache, and enough to pay for reading the weights."""
    count = max(1, min(planes[0].shape[1] + planes[1].shape[1], MAX_CHUNK_TILES) // tiles**2)
    return zip(*(each.permute(0, 2, 3, 1).split(count) for each in planes), strict=True)
