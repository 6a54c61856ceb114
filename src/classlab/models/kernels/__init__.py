"""Faster ways for a CPU to compute common layers. Parameters, and so the saved weights, stay as they are."""

import torch
from torch import nn

from classlab.hardware import cpu_flags
from classlab.models.kernels import fourier, linear, wide, winograd


def use_fast_kernels(network: nn.Module) -> None:
    """Switch the layers, by instruction set. The gains were measured on AMD processors."""
    vectors, flags = torch.backends.cpu.get_cpu_capability(), cpu_flags()
    for layer in network.modules():
        if type(layer) is nn.Linear and vectors == "AVX512":
            layer.__class__ = linear.Linear
        elif type(layer) is nn.Linear and vectors == "AVX2" and wide.suits(layer):
            layer.__class__ = wide.Linear
        elif type(layer) is nn.Conv2d and _is_plain_3x3(layer):
            if vectors == "AVX2":
                layer.__class__ = winograd.Conv2d
            elif "avx512_bf16" in flags and "amx_bf16" not in flags:
                layer.__class__ = fourier.Conv2d


def _is_plain_3x3(layer: nn.Conv2d) -> bool:
    geometry = (layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.padding in ((0, 0), (1, 1))
