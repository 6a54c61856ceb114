"""Wide linear layers on small batches, where the time goes to reading and writing the weights."""

from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.models.kernels.avx2.guards import can_take, or_pytorchs
from classlab.models.kernels.avx2.language import LANES
from classlab.models.kernels.avx2.product import in_strips, pack, products

MIN_WEIGHTS = 2**21  # on fewer, the call costs more than it saves
BATCHES = range(2, 33)  # on others, MKL is faster
# The rows of the weights that one job takes, in each of the three products; chosen by timing.
FOR_OUTPUT, FOR_INPUT_GRADIENT, FOR_WEIGHT_GRADIENT = 16, 32, 4

# These weights' gradients are not computed. Their factors, the upstream gradient and the input, are listed instead.
postponed: ContextVar[dict[Tensor, list[tuple[Tensor, Tensor]]]] = ContextVar("postponed")


def suits(layer: nn.Linear) -> bool:
    outputs, inputs = layer.weight.shape
    return outputs * inputs >= MIN_WEIGHTS and outputs % FOR_INPUT_GRADIENT == 0 and inputs % LANES == 0


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not can_take(input, self) or not suits(self) or len(input) not in BATCHES:
            return super().forward(input)
        output: Tensor = Product.apply(input.contiguous(), self.weight.contiguous())
        return output if self.bias is None else output + self.bias


class Product(torch.autograd.Function):
    """Each product goes through the weights once, in the order in which they are stored."""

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
            shares, bands = (each.unflatten(0, (-1, FOR_INPUT_GRADIENT)) for each in (upstream.T, weight))
            to_rows = products(shares.mT, in_strips(bands), rows.new_empty(len(bands), *rows.shape)).sum(0)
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
