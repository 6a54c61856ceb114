"""The device, precision and threads that suit this machine."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from classlab.cores import usable_cores
from classlab.errors import ClasslabError
from classlab.seeds import generators_restored

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str = "fp32"
    feature_threads: int | None = None  # more than usual, where other jobs wait for the same features

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> Hardware:
        chosen = choose_device(device)
        if precision == "auto":
            precision = "bf16" if _has_fast_bf16(chosen) else "fp32"
        return cls(chosen, precision)

    def send(self, batch: torch.Tensor) -> torch.Tensor:
        # Only CUDA takes its copy before the call returns; MPS might read the batch after it is freed.
        return batch.to(self.device, non_blocking=self.device.type == "cuda")

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        # Inside any other autocast, even one that is off, a cache would keep the first step's weights for all steps.
        return torch.autocast(
            self.device.type, DTYPES[self.precision] if enabled else None, enabled, cache_enabled=False
        )

    def selected(self) -> AbstractContextManager[object]:
        """Make a CUDA device the current one, which is the one that seeds and NCCL act on."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def apart_from_caller(self) -> Iterator[None]:
        """A calling program's modes stay out. Our seeds stay in, or its random search would repeat one trial."""
        with (
            generators_restored(self.device),
            torch.inference_mode(False),
            torch.enable_grad(),
            Hardware(self.device).autocast(),
        ):
            yield

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return _cpu_info("model name") or platform.processor() or platform.machine()


def choose_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name = accelerator.type if accelerator else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator else 0
    present = [f"{accelerator.type}:{number}" for number in range(count)] if accelerator else []
    device = f"{kind}:{index or os.environ.get('LOCAL_RANK', 0)}"
    if device not in present:
        raise ClasslabError(f"There is no device {name} here. Choose from: {', '.join(['auto', 'cpu', *present])}.")
    return torch.device(device)


def default_threads() -> int:
    """torch's own choice (physical cores, or OMP_NUM_THREADS), within this process's share of the quota."""
    share = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(torch.get_num_threads(), share))


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Other CPUs emulate bf16, many times slower than fp32.
    return device.type == "cpu" and bool({"avx512_bf16", "amx_bf16"} & cpu_flags())


def cpu_flags() -> set[str]:
    return set(_cpu_info("flags").split())


def _cpu_info(field: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return ""
