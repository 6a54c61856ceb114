"""Faster ways for a CPU to compute common layers. Parameters, and so the saved weights, stay as they are."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn

from classlab.hardware import cpu_flags
from classlab.models.kernels import fourier, gelu, linear, subsampled


def use_fast_kernels(network: nn.Module) -> None:
    """Switch the layers of a channels-last network, by instruction set. The gains were measured on AMD processors."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and subsampled.suits(layer):
            layer.__class__ = subsampled.Conv2d
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        _switch_for_avx512(network)
    elif _has_avx2():
        _switch_for_avx2(network)


def early_updates(network: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], AbstractContextManager[None]]:
    """A context for each backward pass of a lone process, which may do part of the optimizer's next step."""
    if type(optimizer) is not torch.optim.SGD or not _has_avx2():
        return nullcontext
    from classlab.models.kernels.avx2 import descent, wide

    wanted = any(type(layer) is wide.Linear for layer in network.modules())
    return partial(descent.descending, optimizer) if wanted else nullcontext


def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and sys.platform == "linux"


def _switch_for_avx512(network: nn.Module) -> None:
    flags = cpu_flags()
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = linear.Linear
        elif _is_plain_3x3(layer) and "avx512_bf16" in flags and "amx_bf16" not in flags:
            layer.__class__ = fourier.Conv2d


def _switch_for_avx2(network: nn.Module) -> None:
    from classlab.models.kernels.avx2 import convolution, fused, wide  # only these need the compiler loaded

    for layer in network.modules():
        if type(layer) is nn.Sequential and fused.suits(layer):
            layer.__class__ = fused.Sequential
        elif type(layer) is nn.Linear and wide.suits(layer):
            layer.__class__ = wide.Linear
        elif type(layer) is nn.Conv2d and convolution.suits(layer):
            layer.__class__ = convolution.Conv2d
        elif type(layer) is nn.GELU:
            layer.__class__ = gelu.GELU


def _is_plain_3x3(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    geometry = (layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.padding in ((0, 0), (1, 1))
