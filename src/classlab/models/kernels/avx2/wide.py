"""Wide linear layers on small batches, where the time goes to reading and writing the weights."""

from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.models.kernels.avx2.guards import can_take, or_pytorchs
from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import LANES, Array, Number, at_most, loop, zeros
from classlab.models.kernels.avx2.product import pack, products
from classlab.models.kernels.avx2.tiles import across

MIN_WEIGHTS = 2**21  # on fewer, the call costs more than it saves
BATCHES = range(2, 33)  # on others, MKL is faster
# All chosen by timing.
FOR_OUTPUT, FOR_WEIGHT_GRADIENT = 16, 4  # the rows of the weights that one job takes
BAND, COLUMNS = 8, 512  # the piece of the weights that the input's gradient takes at a time

# These weights' gradients are not computed. Their factors, the upstream gradient and the input, are listed instead.
postponed: ContextVar[dict[Tensor, list[tuple[Tensor, Tensor]]]] = ContextVar("postponed")


def suits(layer: nn.Linear) -> bool:
    outputs, inputs = layer.weight.shape
    return outputs * inputs >= MIN_WEIGHTS and outputs % FOR_OUTPUT == 0 and inputs % LANES == 0


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not can_take(input, self) or not suits(self) or len(input) not in BATCHES:
            return super().forward(input)
        output: Tensor = Product.apply(input.contiguous(), self.weight.contiguous())
        return output if self.bias is None else output + self.bias


class Product(torch.autograd.Function):
    """Each product goes through the weights once, along their rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.plain = F.linear
        columns = F.pad(rows.T, (0, -len(rows) % LANES)).contiguous()
        return _in_bands(weight, columns, FOR_OUTPUT)[:, : len(rows)].T.clone(memory_format=torch.contiguous_format)

    @staticmethod
    @or_pytorchs
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        to_rows = to_weight = None
        if ctx.needs_input_grad[0]:
            to_rows = rows.new_empty(rows.shape)
            run(_to_rows, across(rows.shape[1], COLUMNS), upstream.contiguous(), weight, to_rows)
        if ctx.needs_input_grad[1] and weight in postponed.get({}):
            postponed.get()[weight].append((upstream, rows))
        elif ctx.needs_input_grad[1]:
            to_weight = _in_bands(upstream.T, rows, FOR_WEIGHT_GRADIENT)
        return to_rows, to_weight


def _in_bands(left: Tensor, right: Tensor, height: int) -> Tensor:
    """`left @ right`, with a job for each band of `left`."""
    bands = left.unflatten(0, (-1, height))
    out = left.new_empty(len(bands), height, right.shape[1])
    return products(bands, pack(right).expand(len(bands), -1, -1, -1), out).flatten(0, 1)


def _to_rows(job: Number, upstream: Array, weight: Array, out: Array) -> None:
    """A job is a block of COLUMNS, whose sums stay in the nearest cache."""
    start, images = job * COLUMNS, out.shape[0]
    width, sums = at_most(weight.shape[1] - start, COLUMNS), zeros(BATCHES[-1], COLUMNS + LANES)
    for first in loop(weight.shape[0], BAND):
        for at in loop(width, LANES):
            for below in range(BAND):
                weight[first + below + BAND, start + at].prefetch()
            vectors = [weight[first + below, start + at].load(LANES) for below in range(BAND)]
            for image in loop(images):
                terms = [vector * upstream[image, first + below].load() for below, vector in enumerate(vectors)]
                sums[image, at].store(sum(terms, sums[image, at].load(LANES)))
    for image in loop(images):
        for at in loop(width, LANES):
            out[image, start + at].store(sums[image, at].load(LANES))
