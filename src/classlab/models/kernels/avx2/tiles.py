"""Tiles of square images, taken to Winograd's points and back: one small matrix, applied along both axes."""

import torch
from torch import Tensor

from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import (
    LANES,
    REGISTER,
    Array,
    Index,
    Number,
    at_most,
    loop,
    scratch,
    where,
    zeros,
)

BLOCK = 64  # channels at a time, so that a half-done tile stays in the nearest cache


class Transform:
    """Images are (images, rows, columns, channels), and points are (points, tiles, channels)."""

    def __init__(self, matrix: Tensor) -> None:
        """It takes a line of a window to its points. Its rows `k` and `-k` differ only in every other sign."""
        self.points, self.window = matrix.shape
        pairs = torch.eye(self.points, dtype=matrix.dtype)
        for low in range(1, (self.points + 1) // 2):
            pairs[low, -low], pairs[-low, low], pairs[-low, -low] = 1, 1, -1
        # Half of the first factor is zeros, and the second takes sums and differences: together, half the work.
        self.factors = (pairs.inverse() @ matrix).round(decimals=12), pairs

    def to_points(self, images: Tensor, tile: int, padding: int = 0) -> Tensor:
        """For windows that are `tile` pixels apart."""
        count, side, _, channels = images.shape
        tiles = across(side + 2 * padding - self.window + tile, tile)
        points = empty_points(self.points**2, count * tiles**2, channels)
        images = images if images.stride(3) == 1 else images.contiguous()
        run(_tile, points.shape[1], images, points, tiles, tile, padding, transform=self, back=False)
        return points

    def to_pixels(self, points: Tensor, images: Tensor) -> None:
        """By the transposed matrix, fill `images`, whose channels are contiguous."""
        tiles = across(images.shape[1], self.window)
        run(_tile, points.shape[1], images, points, tiles, self.window, 0, transform=self, back=True)


def across(side: int, tile: int) -> int:
    return -(-side // tile)


def empty_points(points: int, tiles: int, channels: int) -> Tensor:
    """With gaps, because strides that are powers of two would crowd into a few sets of the processor's cache."""
    row = channels + LANES
    return torch.empty_strided(
        (points, tiles, channels), ((tiles * row // LANES | 1) * LANES, row, 1), dtype=torch.float32
    )


def _tile(
    job: Number,
    images: Array,
    points: Array,
    tiles: Number,
    tile: Number,
    padding: Number,
    transform: Transform,
    back: bool,
) -> None:
    image, (_, side, _, channels), size = images[job // tiles // tiles], images.shape, transform.points
    top, left = (index % tiles * tile - padding for index in (job // tiles, job))
    half, outside = scratch(size, size, BLOCK), zeros(BLOCK)

    def pixel(row: Index, column: Index, channel: Number) -> Array:
        y, x = top + row, left + column
        return where(y.within(side) & x.within(side), image[y, x].after(channel), outside)

    def point(row: Index, column: Index, channel: Number) -> Array:
        return points[row * size + column, job].after(channel)

    source, old, target, new = (
        (point, size, pixel, transform.window) if back else (pixel, transform.window, point, size)
    )
    factors = [each.T for each in reversed(transform.factors)] if back else list(transform.factors)
    for first in loop(channels, BLOCK):
        width = at_most(channels - first, BLOCK)
        for x in loop(old):
            _apply(factors, [source(y, x, first) for y in range(old)], [half[y, x] for y in range(new)], width)
        for y in loop(new):
            _apply(factors, [half[y, x] for x in range(old)], [target(y, x, first) for x in range(new)], width)


def _apply(factors: list[Tensor], sources: list[Array], targets: list[Array], width: Number) -> None:
    for lane in loop(width, REGISTER):
        vectors = [source.after(lane).load(REGISTER) for source in sources]
        for matrix in factors:
            rows = [[vector * by for vector, by in zip(vectors, row, strict=True) if by] for row in matrix.tolist()]
            vectors = [sum(terms[1:], terms[0]) for terms in rows]
        for target, vector in zip(targets, vectors, strict=True):
            target.after(lane).store(vector)
