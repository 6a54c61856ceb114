"""Faster ways for a CPU to compute common layers. Parameters, and so the saved weights, stay as they are."""

import sys

import torch
from torch import nn

from classlab.hardware import cpu_flags
from classlab.models.kernels import fourier, linear


def use_fast_kernels(network: nn.Module) -> None:
    """Switch the layers, by instruction set. The gains were measured on AMD processors."""
    vectors, flags = torch.backends.cpu.get_cpu_capability(), cpu_flags()
    faster: dict[type, type] = {}
    if vectors == "AVX2" and sys.platform == "linux":
        from classlab.models.kernels.avx2 import fused, wide, winograd  # only these need the compiler loaded

        faster = {nn.Sequential: fused.Sequential, nn.Linear: wide.Linear, nn.Conv2d: winograd.Conv2d}
    elif vectors == "AVX512":
        faster = {nn.Linear: linear.Linear}
        if "avx512_bf16" in flags and "amx_bf16" not in flags:
            faster[nn.Conv2d] = fourier.Conv2d
    for layer in network.modules():
        if type(layer) in faster and (not isinstance(layer, nn.Conv2d) or _is_plain_3x3(layer)):
            layer.__class__ = faster[type(layer)]


def _is_plain_3x3(layer: nn.Conv2d) -> bool:
    geometry = (layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.padding in ((0, 0), (1, 1))
