"""The processes that torchrun started for one run. A process on its own is a team of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from classlab.cores import team_size


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Tensor) -> Tensor:
        return items[self.rank :: self.size]

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def any(self, *flags: int) -> list[int]:
        """The largest of each flag over all processes. It runs on the CPU, so no GPU waits for it."""
        if self.size == 1:
            return list(flags)
        values = torch.tensor(flags)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def leaders[T](self, value: T) -> T:
        """The leader's `value`."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, device=torch.device("cpu"))
        return box[0]

    def wrap(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def align_buffers(self, module: nn.Module) -> None:
        """Give every process the leader's BatchNorm statistics, which are the ones that are saved."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)


@contextmanager
def join_team(device: torch.device) -> Iterator[Team]:
    if team_size() == 1:
        yield Team()
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    yield Team(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not after a failure, when it could wait for a rank that is gone
