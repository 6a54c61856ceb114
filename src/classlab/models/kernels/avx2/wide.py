"""Wide linear layers on small batches, where the time goes to reading and writing the weights."""

from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.models.kernels.avx2.guards import can_take, or_pytorchs
from classlab.models.kernels.avx2.jit import run
from classlab.models.kernels.avx2.language import LANES, REGISTER, Array, Number, at_most, filled, loop, variable, zeros
from classlab.models.kernels.avx2.product import pack, products
from classlab.models.kernels.avx2.tiles import across

MIN_WEIGHTS = 2**21  # on fewer, the call costs more than it saves
BATCHES = range(2, 33)  # on others, MKL is faster
# All chosen by timing.
BAND = 4  # rows of the weights at a time
IMAGES = 3  # at a time, for the output; their sums with a band fill the registers
COLUMNS = 512  # of the weights at a time, for the input's gradient

# These weights' gradients are not computed. Their factors, the upstream gradient and the input, are listed instead.
postponed: ContextVar[dict[Tensor, list[tuple[Tensor, Tensor]]]] = ContextVar("postponed")


def suits(layer: nn.Linear) -> bool:
    outputs, inputs = layer.weight.shape
    return outputs * inputs >= MIN_WEIGHTS and outputs % BAND == 0 and inputs % LANES == 0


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
        run(_forward, len(weight) // BAND, rows, weight, output := rows.new_empty(len(rows), len(weight)))
        return output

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
            bands, to_weight = upstream.T.unflatten(0, (-1, BAND)), weight.new_empty(weight.shape)
            products(bands, pack(rows).expand(len(bands), -1, -1, -1), to_weight.unflatten(0, (-1, BAND)))
        return to_rows, to_weight


def _forward(job: Number, rows: Array, weight: Array, out: Array) -> None:
    """A job is a band. Each turn through it fetches one row of the next."""
    band = [job * BAND + below for below in range(BAND)]
    for first in loop(rows.shape[0], IMAGES):
        images = [at_most(first + further, rows.shape[0] - 1) for further in range(IMAGES)]  # the last may repeat
        sums = [[variable(filled(0, REGISTER)) for _ in images] for _ in band]
        coming, lines = weight[band[0] + BAND + first // IMAGES % BAND], [rows[image] for image in images]
        for at in loop(rows.shape[1], REGISTER):
            coming[at].prefetch()
            vectors = [line[at].load(REGISTER) for line in lines]
            for row, totals in zip(band, sums, strict=True):
                weights = weight[row, at].load(REGISTER)
                for vector, total in zip(vectors, totals, strict=True):
                    total.add(weights * vector)
        for row, totals in zip(band, sums, strict=True):
            for image, total in zip(images, totals, strict=True):
                out[image, row].store(total.load(REGISTER).total())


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
