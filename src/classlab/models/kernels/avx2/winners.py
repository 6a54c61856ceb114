"""The forward pass of a pooled convolution: each 2x2 pool's greatest value, and the patch that gave it.

A pool's two rows share most of their products, by Winograd's F(2, 3) and F(2, 2): five rows of a filter take seven
products, not ten. The factors are only ones and halves, so pixels that tie in a flat region still tie.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import (
    LANES,
    REGISTER,
    Array,
    Number,
    at_most,
    filled,
    loop,
    scratch,
    variable,
    where,
)

NOBODY = -1  # the winner of a pool that a ReLU silences
TOGETHER = 3  # pools, whose sums fill the registers

# For one to three rows of a filter: which of four sums a product joins, and its mixes of image rows and of filter rows.
# The pool's upper row is then sums 0 + 1 + 2, and its lower row 1 - 2 + 3.
SCHEMES: dict[int, list[tuple[int, list[float], list[float]]]] = {
    1: [(0, [1, 0], [1]), (3, [0, 1], [1])],
    2: [(0, [1, -1, 0], [1, 0]), (1, [0, 1, 0], [1, 1]), (3, [0, -1, 1], [0, 1])],
    3: [
        (0, [1, 0, -1, 0], [1, 0, 0]),
        (1, [0, 1, 1, 0], [0.5, 0.5, 0.5]),
        (2, [0, -1, 1, 0], [0.5, -0.5, 0.5]),
        (3, [0, -1, 0, 1], [0, 0, 1]),
    ],
}


def find_winners(images: Tensor, filters: Tensor, bias: Tensor | None, relu: bool) -> tuple[Tensor, Tensor]:
    """All are channels-last and contiguous. The results have spare filters, up to a multiple of LANES."""
    (count, height, width, channels), (outputs, size, _, _) = images.shape, filters.shape
    spare, mixed = -outputs % LANES, _products(size).filter_mixes @ filters.flatten(2)
    rows = torch.column_stack([mixed.flatten(1), filters.new_zeros(outputs) if bias is None else bias])
    strips = (F.pad(rows, (0, 0, 0, spare)) if spare else rows).view(-1, LANES, rows.shape[1]).mT.contiguous()
    shape = count, outputs + spare, (height - size + 1) // 2, (width - size + 1) // 2
    output = torch.empty(shape, dtype=images.dtype, device="cpu", memory_format=torch.channels_last)
    winners = images.new_empty((best := output.permute(0, 2, 3, 1)).shape)
    constants = {"size": size, "channels": channels, "relu": relu, "rest": shape[3] % TOGETHER}
    run(_forward, count * shape[2], images, strips, best, winners, **constants)
    return output, winners


class Products(NamedTuple):
    totals: tuple[int, ...]
    image_mixes: tuple[list[float], ...]
    filter_mixes: Tensor


@cache
def _products(size: int) -> Products:
    """SCHEMES for a whole filter, in the order of the sums."""
    found = sorted(
        (total, [0] * first + of_image, [0] * first + of_filter + [0] * (size - first - len(of_filter)))
        for first in range(0, size, 3)
        for total, of_image, of_filter in SCHEMES[min(size - first, 3)]
    )
    totals, image_mixes, filter_mixes = zip(*found, strict=True)
    return Products(totals, image_mixes, torch.tensor(filter_mixes, dtype=torch.float32, device="cpu"))


def _forward(
    job: Number,
    images: Array,
    strips: Array,
    best: Array,
    winners: Array,
    size: int,
    channels: int,
    relu: bool,
    rest: int,
) -> None:
    """A job is one row of pools. A strip is the mixed weights of LANES filters, and then their biases."""
    image, row, pitch = job // best.shape[1], job % best.shape[1], images.strides[1]

    def fill(first: Number, pools: int) -> None:
        start = 2 * (row * pitch + first * channels)
        lines = _mixed_rows(images[image].after(start), size, (2 * pools + size - 1) * channels)
        for strip in loop(strips.shape[0]):
            sums = _sums(lines, strips[strip], 2 * pools, size, channels)
            for pool in loop(pools):
                rivals = [(filled(0, LANES), filled(NOBODY, LANES))] * relu  # a ReLU wins its ties
                bias = strips[strip, strips.shape[1] - 1].load(LANES)
                for y, x in product(range(2), repeat=2):
                    own, both, opposed = (sums[at, 2 * pool + x].load(LANES) for at in (3 * y, 1, 2))
                    value = own + (both - opposed if y else both + opposed) + bias
                    rivals.append((value, filled(0, LANES) + (start + y * pitch + (2 * pool + x) * channels)))
                (most, winner), *others = rivals
                for value, place in others:
                    wins = value.beats(most)
                    most, winner = where(wins, value, most), where(wins, place, winner)
                best[image, row, first + pool].after(strip * LANES).store(most)
                winners[image, row, first + pool].after(strip * LANES).store(winner)

    for first in loop(best.shape[2] - rest, TOGETHER):
        fill(first, TOGETHER)
    if rest:
        fill(best.shape[2] - rest, rest)


def _mixed_rows(window: Array, size: int, width: int) -> Array:
    mixes, lanes = _products(size).image_mixes, min(REGISTER, width)
    lines = scratch(len(mixes), width + -width % REGISTER)
    for piece in loop(width, lanes):
        at = at_most(piece, width - lanes)  # the last piece overlaps, so that it stays inside the image
        vectors = [window[line].after(at).load(lanes) for line in range(size + 1)]
        for number, mix in enumerate(mixes):
            terms = [vector * by for vector, by in zip(vectors, mix, strict=False) if by]
            lines[number, at].store(sum(terms[1:], terms[0]))
    return lines


def _sums(lines: Array, weights: Array, columns: int, size: int, channels: int) -> Array:
    totals, length, sums = _products(size).totals, size * channels, scratch(4, columns, LANES)
    for total in range(4):
        running = [variable(filled(0, LANES)) for _ in range(columns)]
        for further in loop(totals.count(total)):
            line = further + sum(each < total for each in totals)
            for at in loop(length):
                vector = weights.after((line * length + at) * LANES).load(LANES)
                for column, each in enumerate(running):
                    each.add(vector * lines[line, at + column * channels].load())
        for column, each in enumerate(running):
            sums[total, column].store(each.load(LANES))
    return sums
