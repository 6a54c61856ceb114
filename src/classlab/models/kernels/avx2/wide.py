"""Wide linear layers on small batches, where the time goes to reading and writing the weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from classlab.models.kernels.avx2 import can_take
from classlab.models.kernels.avx2.language import LANES
from classlab.models.kernels.avx2.product import products

MIN_WEIGHTS = 2**21  # on fewer, the call costs more than it saves
MAX_ROWS = 64  # on more, MKL catches up
BAND = 64  # rows of the weights that a job of the backward pass reads


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
        suits = outputs * inputs >= MIN_WEIGHTS and outputs % BAND == inputs % LANES == 0
        if not suits or not can_take(input, self.weight, self.bias) or len(input) > MAX_ROWS:
            return super().forward(input)
        output: Tensor = Product.apply(input.contiguous(), self.weight.contiguous())
        return output if self.bias is None else output + self.bias


class Product(torch.autograd.Function):
    """Each product goes through the weights once, in the order in which they are stored."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        columns = F.pad(rows.T, (0, -len(rows) % LANES)).contiguous()
        return _in_bands(weight, columns, 16)[:, : len(rows)].T.clone(memory_format=torch.contiguous_format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), to_rows, to_weight = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            shares, bands = upstream.unflatten(1, (-1, BAND)).transpose(0, 1), weight.unflatten(0, (-1, BAND))
            to_rows = products(shares, bands, rows.new_empty(len(bands), *rows.shape)).sum(0)
        if ctx.needs_input_grad[1]:
            to_weight = _in_bands(upstream.T, rows, 4)
        return to_rows, to_weight


def _in_bands(left: Tensor, right: Tensor, rows: int) -> Tensor:
    """`left @ right`, with a job for so many rows."""
    bands = left.unflatten(0, (-1, rows))
    out = left.new_empty(len(bands), rows, right.shape[1])
    return products(bands, right.expand(len(bands), -1, -1), out).flatten(0, 1)
