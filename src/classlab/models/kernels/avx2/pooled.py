"""A convolution and its 2x2 max-pooling as one layer.

Only one pixel in four wins its pool, and the others pass no gradient. Going backward through the winners alone is
a quarter of the work, and the convolution's own output, the largest tensor of a small network, is never stored.
"""

from collections.abc import Iterator
from functools import partial
from itertools import batched, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from classlab.models.kernels.avx2.guards import or_pytorchs
from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import (
    INTEGER,
    LANES,
    REGISTER,
    Array,
    Number,
    at_most,
    bits,
    filled,
    loop,
    scratch,
    variable,
    zeros,
)
from classlab.models.kernels.avx2.winners import NOBODY, find_winners

TIME_SHARE = 0.6  # about what it takes of the time of PyTorch's two layers
MAX_PATCH = 1024  # values; on more, the filters outgrow the cache
MAX_IMAGE = 2**24  # values; a winner is stored as the place of its patch in its image, in a float
MAX_PIECES = 10  # registers that a loop over pools keeps to itself
MAX_LISTED = 256  # pools at a time
MASK_FILTERS = 48  # at a time, as the bits of an integer
JOB_FILTERS = 32  # at most; an image serves them all while it is in the cache


class Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, padding: int, relu: bool) -> Tensor:
        images, filters = input.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1).contiguous()
        images = (F.pad(images, (0, 0, *[padding] * 4)) if padding else images).contiguous()
        output, winners = find_winners(images, filters, bias, relu)
        ctx.padding, ctx.sizes = padding, {"size": filters.shape[1], "channels": filters.shape[3]}
        ctx.save_for_backward(input, weight, bias, images, filters, winners.view(torch.int32))  # so no hook rounds them
        ctx.plain = partial(_plain, padding=padding, relu=relu)
        has_spare = output.shape[1] > len(weight)
        return output[:, : len(weight)].clone(memory_format=torch.channels_last) if has_spare else output

    @staticmethod
    @or_pytorchs
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *_, images, filters, winners = ctx.saved_tensors
        upstream, winners = upstream.flatten(2).mT, winners.flatten(1, 2)  # as (images, pools, filters)
        to_input = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            padded, inside = images.new_empty(images.shape), slice(ctx.padding, -ctx.padding or None)
            run(_to_images, len(images), upstream, winners, filters, padded, **ctx.sizes)
            to_input = padded[:, inside, inside].permute(0, 3, 1, 2)
        if any(ctx.needs_input_grad[1:3]):
            to_filters, to_bias = filters.new_empty(filters.shape), filters.new_empty(len(filters))
            jobs = max(torch.get_num_threads(), -(-len(filters) // JOB_FILTERS))
            run(_to_filters, jobs, upstream, winners, images, to_filters, to_bias, jobs, **ctx.sizes)
            to_weight = to_filters.permute(0, 3, 1, 2)
        return to_input, to_weight, to_bias if ctx.needs_input_grad[2] else None, None, None


def _plain(input: Tensor, weight: Tensor, bias: Tensor | None, *_: Tensor, padding: int, relu: bool) -> Tensor:
    output = F.max_pool2d(F.conv2d(input, weight, bias, padding=padding), 2)
    return output.relu() if relu else output


def _to_images(
    image: Number, upstream: Array, winners: Array, filters: Array, out: Array, size: int, channels: int
) -> None:
    """Each patch's gradient is summed in registers, over the filters for which it won."""
    out[image].clear(out.strides[0])  # here, so that it is in this core's cache
    (rows, columns), length = ((side - size + 1) // 2 for side in out.shape[1:3]), size * channels
    for first in loop(filters.shape[0], MASK_FILTERS):
        for y in loop(2 * rows):
            for x in loop(2 * columns):
                pool, patch = y // 2 * columns + x // 2, y * out.strides[1] + x * channels
                won = _won(winners[image, pool, first], at_most(filters.shape[0] - first, MASK_FILTERS), patch)
                for pieces in _pieces(size, length):
                    sums = [(line, at, variable(filled(0, min(REGISTER, length - at)))) for line, at in pieces]
                    for output in bits(won):
                        gradient, weights = upstream[image, pool, first + output].load(), filters[first + output]
                        for line, at, total in sums:
                            total.add(weights[line].after(at).load(min(REGISTER, length - at)) * gradient)
                    for line, at, total in sums:
                        out[image, line].after(patch + at).add(total.load(min(REGISTER, length - at)))


def _won(winners: Array, count: Number, patch: Number) -> Number:
    """A bit for each of `count` filters whose winner is `patch`. Spare filters may follow those."""
    mask = variable(Number(INTEGER(0)))
    for at in loop(count, LANES):
        mask.add(winners.after(at).load(LANES).matches(patch) << at)
    return mask.load_integer() & ((Number(INTEGER(1)) << count) - 1)


def _to_filters(
    job: Number,
    upstream: Array,
    winners: Array,
    images: Array,
    out: Array,
    biases: Array,
    jobs: Number,
    size: int,
    channels: int,
) -> None:
    first, length = job * out.shape[0] // jobs, size * channels
    count, lanes = (job + 1) * out.shape[0] // jobs - first, min(REGISTER, length)
    # A line's last piece overlaps the one before it, because a part of a register is slow to load.
    starts = {at: min(at, length - lanes) for at in range(0, length, REGISTER)}
    totals = zeros(JOB_FILTERS, size, len(starts) * REGISTER)
    bias_totals = zeros(JOB_FILTERS)
    for image in loop(images.shape[0]):
        for output in loop(count):
            for pools in _live_pools(upstream[image], winners[image], first + output):
                bias_total = variable(filled(0, 1))
                for gradient, _ in _winners(pools, images[image]):
                    bias_total.add(gradient)
                bias_totals[output].add(bias_total.load())
                for pieces in _pieces(size, length):
                    sums = [variable(filled(0, lanes)) for _ in pieces]
                    for gradient, patch in _winners(pools, images[image]):
                        for (line, at), total in zip(pieces, sums, strict=True):
                            total.add(patch[line].after(starts[at]).load(lanes) * gradient)
                    for (line, at), total in zip(pieces, sums, strict=True):
                        totals[output, line, at].add(total.load(lanes))
    for output in loop(count):
        biases[first + output].store(bias_totals[output].load())
        for line in loop(size):
            for at, start in starts.items():
                out[first + output, line].after(start).store(totals[output, line, at].load(lanes))


def _pieces(size: int, length: int) -> Iterator[list[tuple[Number, int]]]:
    """A patch, as the lines and offsets of as many registers as a loop can keep."""
    offsets = range(0, length, REGISTER)
    together = size if size * len(offsets) <= MAX_PIECES else 1
    for line in loop(size, together):
        for group in batched(product(range(together), offsets), MAX_PIECES, strict=False):
            yield [(line + below, at) for below, at in group]


def _live_pools(upstream: Array, winners: Array, output: Number) -> Iterator[Array]:
    """Lists of a filter's pools in an image, as gradients and winners, without those that a ReLU has silenced."""
    pools, listed = upstream.shape[0], scratch(MAX_LISTED, 2)
    for first in loop(pools, MAX_LISTED):
        count = variable(Number(INTEGER(0)))
        for pool in loop(at_most(pools - first, MAX_LISTED)):
            # A silent pool is overwritten by the next, because a branch here could not be foreseen.
            winner, place = winners[first + pool, output].load(), listed[count.load_integer()]
            place[0].store(upstream[first + pool, output].load())
            place[1].store(winner)
            count.add(at_most(winner.integer() - NOBODY, 1))
        yield Array(listed.value, [count.load_integer(), 2], listed.strides)


def _winners(pools: Array, image: Array) -> Iterator[tuple[Number, Array]]:
    """For each pool, its gradient and the patch that won it."""
    for pool in loop(pools.shape[0]):
        yield pools[pool, 0].load(), image.after(pools[pool, 1].load().integer())
