"""Tiles of square images, taken to Winograd's points and back: one small matrix, applied along both axes."""

from typing import Any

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
    """Images are (images, rows, columns, channels), and points are (points, tiles, channels), `in_strips`."""

    def __init__(self, matrix: Tensor, tile: int) -> None:
        """It takes a line of a window to its points. Its rows `k` and `-k` differ only in every other sign."""
        (self.points, self.window), self.tile = matrix.shape, tile
        pairs = torch.eye(self.points, dtype=matrix.dtype, device="cpu")
        for low in range(1, (self.points + 1) // 2):
            pairs[low, -low], pairs[-low, low], pairs[-low, -low] = 1, 1, -1
        # Half of the first factor is zeros, and the second takes sums and differences: together, half the work.
        self.factors = (pairs.inverse() @ matrix).round(decimals=12), pairs

    def to_points(self, images: Tensor, tiles: int = 1, padding: int = 0, packed: bool = False) -> Tensor:
        """With `tiles` windows along each side of an image."""
        points = empty_points(self.points**2, len(images) * tiles**2, images.shape[3], packed)
        images = images if images.stride(3) == 1 else images.contiguous()
        run(_row, len(images) * tiles, images, points, tiles, padding, 0, 1, transform=self, back=False, add=False)
        return points

    def to_pixels(self, points: Tensor, images: Tensor, tiles: int = 1, padding: int = 0) -> None:
        """The transpose of `to_points`. It fills `images`, whose channels are contiguous."""
        turns = min(across(self.window, self.tile), tiles)  # rows of windows that overlap must not run at once
        if add := turns > 1 or (tiles - 1) * self.tile + self.window < padding + images.shape[1]:
            images.zero_()
        for turn in range(turns):
            jobs = len(images) * across(tiles - turn, turns)
            run(_row, jobs, images, points, tiles, padding, turn, turns, transform=self, back=True, add=add)


def across(side: int, tile: int) -> int:
    return -(-side // tile)


def empty_points(points: int, tiles: int, channels: int, packed: bool = False) -> Tensor:
    """`packed` suits the right side of a product."""
    strips = channels // LANES
    # In odd numbers of lines, because strides that are powers of two would crowd into a few sets of the cache.
    lines = (strips * (tiles | 1) | 1, 1, tiles | 1) if packed else (tiles * (strips | 1) | 1, strips | 1, 1)
    strides = [*(each * LANES for each in lines), 1]
    return torch.empty_strided((points, tiles, strips, LANES), strides, dtype=torch.float32, device="cpu")


def _row(
    job: Number, images: Array, points: Array, tiles: Number, padding: Number, turn: Number, turns: Number, **how: Any
) -> None:
    """A job is a row of tiles. In each image, it takes those of `range(turn, tiles, turns)`."""
    rows = (tiles - turn + turns - 1) // turns
    first = (job // rows * tiles + job % rows * turns + turn) * tiles
    for column in loop(tiles):
        _tile(first + column, images, points, tiles, padding, **how)


def _tile(
    at: Number,
    images: Array,
    points: Array,
    tiles: Number,
    padding: Number,
    transform: Transform,
    back: bool,
    add: bool,
) -> None:
    image, (_, side, _, channels), size = images[at // tiles // tiles], images.shape, transform.points
    top, left = (index % tiles * transform.tile - padding for index in (at // tiles, at))
    half, outside = scratch(size, size, 1, BLOCK // LANES, LANES), zeros(BLOCK)

    # `place[0, strip]` is then a strip of channels, and `place[1, strip]` the same strip in the next tile.
    def pixel(row: Index, column: Index, channel: Number) -> Array:
        y, x = top + row, left + column
        place = where(y.within(side) & x.within(side), image[y, x].after(channel), outside)
        return Array(place.value, strides=(transform.tile * images.strides[2], LANES))

    def point(row: Index, column: Index, channel: Number) -> Array:
        return Array(points[row * size + column, at, channel // LANES].value, strides=points.strides[1:3])

    source, old, target, new = (
        (point, size, pixel, transform.window) if back else (pixel, transform.window, point, size)
    )
    factors = [each.T for each in reversed(transform.factors)] if back else list(transform.factors)
    for first in loop(channels, BLOCK):
        strips = at_most(channels - first, BLOCK) // LANES
        for x in loop(old):
            sources = [source(y, x, first) for y in range(old)]
            _apply(factors, sources, [half[y, x] for y in range(new)], strips, distant=sources, add=False)
        for y in loop(new):
            targets = [target(y, x, first) for x in range(new)]
            _apply(factors, [half[y, x] for x in range(old)], targets, strips, distant=targets, add=add)


def _apply(
    factors: list[Tensor], sources: list[Array], targets: list[Array], strips: Number, distant: list[Array], add: bool
) -> None:
    for strip in loop(strips):
        for place in distant:  # too scattered for the processor to foresee
            place[1, strip].prefetch()
        for lane in loop(LANES, REGISTER):
            vectors = [source[0, strip].after(lane).load(REGISTER) for source in sources]
            for matrix in factors:
                rows = [[vector * by for vector, by in zip(vectors, row, strict=True) if by] for row in matrix.tolist()]
                vectors = [sum(terms[1:], terms[0]) for terms in rows]
            for target, vector in zip(targets, vectors, strict=True):
                (Array.add if add else Array.store)(target[0, strip].after(lane), vector)
