"""Muon (Keller Jordan et al., 2024): momentum whose matrix is made orthogonal before each step.

torch.optim.Muon takes only 2-D weights and always iterates in bf16, which most CPUs emulate slowly.
"""

from functools import cache
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from classlab.recipe import Share

LINEAR_TERM = 3.4445
MOST_JOINED = 3  # iterations; joining them on the Gram matrix magnifies its rounding errors


class Muon(torch.optim.AdamW):
    """Muon for the groups marked `hidden_matrices`, and AdamW for the head and the biases.

    With `relative`, a step is `lr` times the matrix's own norm, and that norm stays fixed; with `equal_rows`, it is
    also shared equally among the rows. `smoothing` is how much of a filter's step spreads to each neighbouring tap.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: Share = 0.9,
        iterations: PositiveInt = 5,
        weight_decay: float = 0.0,
        relative: bool = False,
        equal_rows: bool = False,
        smoothing: Share = 0.0,
        fused: bool | None = None,
        bf16: bool = False,
    ) -> None:
        super().__init__(params, lr, betas=(0.9, 0.99), weight_decay=weight_decay, fused=fused)
        self.momentum, self.iterations, self.relative = momentum, iterations, relative
        self.equal_rows, self.smoothing = equal_rows, smoothing
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self._step_supports_amp_scaling = False  # so that an fp16 loss scaler unscales for us

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group.get("hidden_matrices") else []:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # AdamW then passes it by
        super().step()

    def _update(self, weight: Tensor, gradient: Tensor, lr: float | Tensor, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:  # Adam's loader expects a step count in every entry
            state.update(velocity=torch.zeros_like(weight), step=torch.zeros(()))
        state["velocity"].lerp_(gradient, 1 - self.momentum)
        ahead = gradient.lerp(state["velocity"], self.momentum).movedim(1, -1)  # channels-last: flattens in place
        matrix = orthogonalize(self._smoothed(ahead).flatten(1).to(self.dtype), self.iterations)
        update = self._smoothed(matrix.reshape(ahead.shape).to(weight.dtype)).movedim(-1, 1)
        update, rate = (update * lr, 1.0) if isinstance(lr, Tensor) else (update, lr)  # a CUDA graph's is a tensor
        if self.relative:
            norm = weight.norm()
            weight.addcmul_(update, norm / min(matrix.shape) ** 0.5, value=-rate)
            parts = torch.linalg.vector_norm(weight, dim=tuple(range(bool(self.equal_rows), weight.ndim)), keepdim=True)
            weight.mul_(norm / len(parts) ** 0.5 / (parts + 1e-12))
        else:  # this size matches a typical AdamW step (Liu et al., 2025), so that one rate serves both
            weight.mul_(1 - lr * weight_decay).sub_(update, alpha=rate * 0.2 * max(matrix.shape) ** 0.5)

    def _smoothed(self, filters: Tensor) -> Tensor:
        """Of (outputs, rows, columns, inputs), at the same norm. Other weights have no neighbouring taps."""
        if not self.smoothing or filters.ndim != 4:
            return filters
        spread = _spread(self.smoothing, filters.shape[1:3], filters.device).to(filters.dtype)
        smooth = torch.bmm(spread.expand(len(filters), -1, -1), filters.flatten(1, 2)).view(filters.shape)
        return smooth.mul_(filters.norm() / (smooth.norm() + 1e-12))


@cache
def _spread(smoothing: float, sides: torch.Size, device: torch.device) -> Tensor:
    """How much each tap of a filter takes from each other."""
    taps = torch.cartesian_prod(*(torch.arange(side, device=device) for side in sides))
    return smoothing ** (taps[:, None] - taps).abs().sum(2)


def orthogonalize(matrix: Tensor, iterations: int) -> Tensor:
    """Push every singular value towards 1, by Jordan's quintic Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, iterations).T
    matrix = matrix / (matrix.norm() + 1e-7)
    if iterations <= MOST_JOINED and matrix.dtype != torch.bfloat16:
        return _joined_iterations(matrix @ matrix.T, iterations) @ matrix
    for _ in range(iterations):
        matrix = torch.addmm(matrix, _higher_terms(matrix @ matrix.T), matrix, beta=LINEAR_TERM)
    return matrix


def _joined_iterations(gram: Tensor, count: int) -> Tensor:
    """Each iteration multiplies by a polynomial of the small Gram matrix, so their product needs only that."""
    polynomial = _higher_terms(gram)
    polynomial.diagonal().add_(LINEAR_TERM)
    return polynomial if count == 1 else _joined_iterations(polynomial @ gram @ polynomial, count - 1) @ polynomial


def _higher_terms(gram: Tensor) -> Tensor:
    return torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
