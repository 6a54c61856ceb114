"""Layers for fp32 on a processor with AVX2 and no AVX-512, on kernels that are compiled as they are needed."""

import torch
from torch import Tensor

from classlab.models.kernels.precision import eager_cpu_dtype


def can_take(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Kernels read raw memory. So whatever does not fit goes to PyTorch, which computes it or says what is wrong."""
    return (
        type(input) is Tensor
        and eager_cpu_dtype(input) == torch.float32
        and not torch.jit.is_tracing()
        and all(each.is_cpu and each.dtype == torch.float32 for each in (input, weight, bias) if each is not None)
        and input.ndim == weight.ndim
        and input.shape[1] == weight.shape[1]
        and input.numel() > 0
    )
