"""Kernels read raw memory. So whatever does not fit goes to PyTorch, which computes it or says what is wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from classlab.models.kernels.precision import eager_cpu_dtype

type Backward = Callable[[Any, Tensor], tuple[Tensor | None, ...]]


def can_take(input: Any, layer: nn.Conv2d | nn.Linear) -> bool:
    return (
        type(input) is Tensor
        and eager_cpu_dtype(input) == torch.float32
        and not _is_observed()
        and all(_is_plain(each) for each in (input, layer.weight, layer.bias) if each is not None)
        and input.ndim == layer.weight.ndim
        and input.shape[1] == layer.weight.shape[1]
    )


def or_pytorchs(backward: Backward) -> Backward:
    """For second derivatives and unusual gradients, differentiate `ctx.plain` of the first saved tensors instead."""

    def either(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not (again := torch.is_grad_enabled()) and _is_plain(upstream):
            return backward(ctx, upstream)
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # As views, or a layer that is used twice would count its earlier use here too.
            saved: list[Any] = [each if each is None else each.view_as(each) for each in ctx.saved_tensors]
            wanted = [each for each, needed in zip(saved, ctx.needs_input_grad, strict=False) if needed]
            found = iter(torch.autograd.grad(ctx.plain(*saved), wanted, upstream, create_graph=again))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)

    return either


def _is_observed() -> bool:
    """Whether a tool transforms or records PyTorch's operations, and so would miss a kernel."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.autograd.forward_ad._current_level >= 0
        or nn.modules.module._has_any_global_hook()
    )


def _is_plain(tensor: Tensor) -> bool:
    """Empty tensors have no address, and nor do PyTorch's stand-ins, such as that for a gradient of zeros."""
    in_memory = type(tensor) in (Tensor, nn.Parameter) and torch._C._has_storage(tensor) and tensor.data_ptr() != 0
    return in_memory and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0 and not tensor.is_neg()
