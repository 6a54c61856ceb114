"""Wide linear layers on small batches, for fp32 with AVX2.

PyTorch gives matrix products to MKL. With ten rows and 8192x512 weights, oneDNN's take about half the time.
"""

from typing import Any

import torch
from torch import Tensor, nn

from classlab.models.kernels.precision import eager_cpu_dtype

MIN_WEIGHTS = 2**21  # on fewer, the call costs more than it saves
MAX_ROWS = 64  # on more, MKL catches up


def suits(layer: nn.Linear) -> bool:
    return layer.weight.numel() >= MIN_WEIGHTS and torch.backends.mkldnn.is_available()


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if eager_cpu_dtype(input) != torch.float32 or input.ndim != 2 or not 0 < len(input) <= MAX_ROWS:
            return super().forward(input)
        output: Tensor = Product.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


class Product(torch.autograd.Function):
    """PyTorch's public way to oneDNN, `to_mkldnn`, loses much of the gain by converting layouts."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (to_rows, to_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            Product.apply(upstream, weight.T) if to_rows else None,
            Product.apply(upstream.T, rows.T) if to_weight else None,
        )
