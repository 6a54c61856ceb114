"""Training steps replayed as CUDA graphs. A small network's kernels take less time than Python does to launch them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from classlab.training.muon import Muon

DEVICE_TYPE = "cuda"
WARM_STEPS = 2  # of each shape, in which libraries choose their kernels and the optimizer creates its state
OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, Muon)  # which take their rate as a tensor

type Learn = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    labels: Tensor
    results: tuple[Tensor, Tensor]


def can_record(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    is_fused = type(optimizer) in OPTIMIZERS and all(group["fused"] for group in optimizer.param_groups)
    return is_fused and device.type == DEVICE_TYPE


class Graphs:
    """One for each shape of batch, from the forward pass to the optimizer's step."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self.optimizer, self.pool = optimizer, torch.cuda.graph_pool_handle()
        self.base_rates = torch.tensor([group["peak_lr"] for group in optimizer.param_groups], device=device)
        self.rates = self.base_rates.clone()
        self.seen = Counter[Hashable]()
        self.recordings: dict[Hashable, Recording] = {}

    def replay(
        self, learn: Learn, inputs: Tensor, labels: Tensor, rate_share: float, size: int
    ) -> tuple[Tensor, Tensor] | None:
        """What `learn` gives, or None if the caller must take this step. `size` is what the images are resized to."""
        torch.mul(self.base_rates, rate_share, out=self.rates)
        if (key := (inputs.shape, size)) not in self.recordings:
            self.seen[key] += 1
            # A graph keeps its own memory, beside that of the steps and validation that run without it.
            if self.seen[key] != WARM_STEPS + 1 or torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
                return None
            self.recordings[key] = self._record(learn, inputs.clone(), labels.clone())
        recording = self.recordings[key]
        recording.inputs.copy_(inputs)
        recording.labels.copy_(labels)
        recording.graph.replay()
        loss, logits = recording.results
        return loss.clone(), logits.clone()

    def _record(self, learn: Learn, inputs: Tensor, labels: Tensor) -> Recording:
        graph = torch.cuda.CUDAGraph()
        with self._rates_on_device(), torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            results = learn(inputs, labels, len(labels))
        return Recording(graph, inputs, labels, results)

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """Only while recording, so that a checkpoint holds plain settings, which a CPU can resume."""
        plain = self.optimizer.param_groups
        self.optimizer.param_groups = [
            group | {"lr": rate, "capturable": True} for group, rate in zip(plain, self.rates, strict=True)
        ]
        try:
            yield
        finally:
            self.optimizer.param_groups = plain
