"""Winograd's 3x3 convolution (Lavin and Gray, 2016), for fp32 on a CPU.

A 7x7 tile takes 81 multiplications for each pair of channels, where sliding the filter takes 441. PyTorch's CPU kernels
do them all, so with AVX2 this is up to four times as fast. With AVX-512 those kernels win.
"""

from functools import cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.data.split import digest
from classlab.models.kernels.precision import eager_cpu_dtype

TILES = range(2, 9)  # rounding errors reach 3e-5, and grow nearly threefold with each further pixel
MAX_CHUNK_TILES = 256


class Conv2d(nn.Conv2d):
    _kept: tuple[tuple[str, int, bool], Tensor] | None = None  # the transformed weights, while they do not learn

    def train(self, mode: bool = True) -> Conv2d:
        self._kept = None
        return super().train(mode)

    def forward(self, input: Tensor) -> Tensor:
        if eager_cpu_dtype(input) != torch.float32 or not (tile := self._best_tile(input)):
            return super().forward(input)
        output: Tensor = Convolution.apply(input.permute(0, 2, 3, 1), self._transformed(tile), tile, self.padding[0])
        return output if self.bias is None else output.add_(self.bias[:, None, None])

    @property
    def _learns(self) -> bool:
        return self.weight.requires_grad and torch.is_grad_enabled()

    def _best_tile(self, input: Tensor) -> int | None:
        """The cheapest, if it beats sliding the filter. Costs are for a pair of channels, and fitted to timings."""
        if input.shape[2:] != (input.shape[-1],) * 2:
            return None
        count, side = len(input), input.shape[-1] + 2 * int(self.padding[0]) - 2
        per_tile = 1 + 100 / self.in_channels + 100 / self.out_channels
        for_weights, sliding = (30, 12) if self._learns else (10, 9)
        costs = {tile: (tile + 2) ** 2 * (count * _across(side, tile) ** 2 * per_tile + for_weights) for tile in TILES}
        best = min(costs, key=costs.__getitem__)
        for_calls = 1e7 / (self.in_channels * self.out_channels)
        return best if costs[best] + for_calls < sliding * count * side**2 else None

    def _transformed(self, tile: int) -> Tensor:
        if self._learns:
            return transform_filters(self.weight, tile)
        # By value, because fused optimizers and writes to `.data` leave a tensor's version as it was.
        key = (
            digest(self.weight.detach().permute(0, 2, 3, 1).flatten().numpy()),
            tile,
            torch.is_inference_mode_enabled(),
        )
        if not self._kept or self._kept[0] != key:
            self._kept = key, transform_filters(self.weight, tile)
        return self._kept[1]


def transform_filters(weight: Tensor, tile: int) -> Tensor:
    """As (points, outputs, inputs)."""
    return (_transforms(tile)[1] @ weight.permute(0, 2, 3, 1).flatten(1, 2)).transpose(0, 1)


class Convolution(torch.autograd.Function):
    """A few images at a time, there and back. Autograd would keep every chunk's points, and copy to join them."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weights: Tensor, tile: int, padding: int) -> Tensor:
        count, side = len(images), images.shape[1] + 2 * padding - 2
        spread, _, gather = _transforms(tile)
        output = torch.empty(count, weights.shape[1], side, side, dtype=images.dtype, memory_format=torch.channels_last)
        # Few enough to stay in the processor's cache, and enough to pay for reading the weights.
        chunk = max(1, min(sum(weights.shape[1:]), MAX_CHUNK_TILES) // _across(side, tile) ** 2)
        for part, result in zip(images.split(chunk), output.permute(0, 2, 3, 1).split(chunk), strict=True):
            _to_pixels(_to_points(part, spread, tile, padding), weights.mT, gather, tile, 0, result)
        ctx.save_for_backward(images, weights)
        ctx.sizes = tile, padding, chunk
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (images, weights), (tile, padding, chunk) = ctx.saved_tensors, ctx.sizes
        spread, _, gather = _transforms(tile)
        to_images = images.new_empty(images.shape) if ctx.needs_input_grad[0] else None
        to_weights = weights.new_empty(weights.shape) if ctx.needs_input_grad[1] else None
        for start in range(0, len(images), chunk):
            rows = slice(start, start + chunk)
            points = _to_points(upstream[rows].permute(0, 2, 3, 1), gather.T, tile, 0)
            if to_images is not None:
                _to_pixels(points, weights, spread.T, tile, padding, to_images[rows])
            if to_weights is not None:
                to_weights.baddbmm_(points.mT, _to_points(images[rows], spread, tile, padding), beta=bool(start))
        return to_images, to_weights, None, None


def _to_points(images: Tensor, matrix: Tensor, tile: int, padding: int) -> Tensor:
    """From (images, rows, columns, channels) to (points, tiles, channels)."""
    size = matrix.shape[1]
    far = padding + (size - images.shape[1] - 2 * padding) % tile
    canvas = F.pad(images, (0, 0, padding, far, padding, far)) if far else images
    squares = _windows(canvas, size, tile).transpose(0, 1).contiguous()
    return _along_both_axes(matrix, squares).view(len(matrix) ** 2, -1, images.shape[-1])


def _to_pixels(points: Tensor, weights: Tensor, matrix: Tensor, tile: int, padding: int, images: Tensor) -> None:
    """Mix the channels at each point, and write the transpose of `_to_points` into `images`."""
    size, (count, side, _, channels) = len(matrix), images.shape
    length = side + 2 * padding + (size - side - 2 * padding) % tile
    canvas = images if length == side else images.new_empty(count, length, length, channels)
    windows = _windows(canvas, size, tile)
    values = _along_both_axes(matrix, torch.bmm(points, weights)).view(windows.shape).transpose(0, 1)
    if size in (tile, length):
        windows.copy_(values)
    else:  # the windows overlap, but none of these four parts of them does
        canvas.zero_()
        for rows, columns in product((slice(tile), slice(tile, None)), repeat=2):
            windows[rows, columns].add_(values[rows, columns])
    if canvas is not images:
        images.copy_(canvas[:, padding : padding + side, padding : padding + side])


def _windows(canvas: Tensor, size: int, tile: int) -> Tensor:
    """As (rows, columns, images, windows down, windows across, channels)."""
    return canvas.unfold(1, size, tile).unfold(2, size, tile).movedim((4, 5), (0, 1))


def _along_both_axes(matrix: Tensor, squares: Tensor) -> Tensor:
    """Transform the two leading axes, which swaps them."""
    side = matrix.shape[1]
    return matrix @ (matrix @ squares.view(side, side, -1)).transpose(0, 1)


def _across(side: int, tile: int) -> int:
    return -(-side // tile)


@cache
@torch.inference_mode(False)
def _transforms(tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices that take a row of a window to its points, a filter to its points, and points to a tile's row."""
    # Polynomials are evaluated at the tangents of evenly spaced angles, which keeps rounding errors small.
    angles = torch.arange(tile + 2, dtype=torch.float64)[:, None] * torch.pi / (tile + 2)

    def powers(count: int) -> Tensor:
        return angles.sin() ** torch.arange(count) * angles.cos() ** torch.arange(count).flip(0)

    matrices = powers(tile + 2).inverse().T, torch.kron(powers(3), powers(3)), powers(tile).T
    spread, filters, gather = (matrix.float().contiguous() for matrix in matrices)
    return spread, filters, gather
