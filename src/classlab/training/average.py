"""A running average of the weights, which is scored and saved in their place."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from classlab.models.store import Weights


class Average:
    """Over about the last `steps` steps, BatchNorm's statistics included. With no steps it does nothing."""

    def __init__(self, module: nn.Module, steps: float, saved: Weights) -> None:
        self.module, self.steps = module, steps
        self._trained: Weights = {}
        self.weights = {
            name: live.clone().copy_(saved.get(name, live))
            for name, live in (module.state_dict() if steps > 1 else {}).items()
            if live.is_floating_point() and live.isfinite().all()
        }

    def update(self, step: int) -> None:
        if self.weights:
            share = 1 / min(step + 1, self.steps)  # a plain mean at first, or the random start would outweigh the steps
            torch._foreach_lerp_(list(self.weights.values()), list(self._live().values()), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._trained = {name: live.clone() for name, live in self._live().items()}
        try:
            self._set(self.weights)
            yield
        finally:
            self.restore()

    def restore(self) -> None:
        """Put the trained weights back. Call it again if a signal may have cut it short."""
        self._set(self._trained)
        self._trained = {}

    def _set(self, weights: Weights) -> None:
        live = self._live()
        for name, tensor in weights.items():
            live[name].copy_(tensor)

    def _live(self) -> Weights:
        """Looked up each time, because an optimizer or a layer may replace a tensor instead of changing it."""
        tensors = self.module.state_dict() if self.weights else {}
        return {name: tensors[name] for name in self.weights}
