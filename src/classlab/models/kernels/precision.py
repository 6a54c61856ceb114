import torch
from torch import Tensor


def eager_cpu_dtype(input: Tensor) -> torch.dtype | None:
    """The type that a layer would compute in, if on a CPU and neither compiled nor exported."""
    if torch.compiler.is_compiling() or not input.is_cpu:
        return None
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
