"""Finding the convolutions of an `nn.Sequential` that are pooled at once, with or without a ReLU on either side."""

from typing import Any

from torch import nn

from classlab.models.kernels.avx2 import convolution
from classlab.models.kernels.avx2.guards import can_take
from classlab.models.kernels.avx2.pooled import MAX_IMAGE, MAX_PATCH, TIME_SHARE, Pooled


def suits(layers: nn.Sequential) -> bool:
    return any(map(_halves, layers))


class Sequential(nn.Sequential):
    def forward(self, input: Any) -> Any:
        waiting = list(self)
        while waiting:
            layer = waiting.pop(0)
            relu = any(type(each) is nn.ReLU and not _is_watched(each) for each in waiting[:2])
            after = waiting[: 1 + relu]
            pools = any(map(_halves, after)) and not any(map(_is_watched, [layer, *after]))
            if pools and _can_fuse(layer, input):
                input = Pooled.apply(input, layer.weight, layer.bias, layer.padding[0], relu)  # type: ignore[index]
                del waiting[: len(after)]
            else:
                input = layer(input)
        return input


def _halves(pool: nn.Module) -> bool:
    return (
        type(pool) is nn.MaxPool2d
        and all(setting in (2, (2, 2)) for setting in (pool.kernel_size, pool.stride))
        and (pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices) == (0, 1, False, False)
    )


def _can_fuse(conv: Any, input: Any) -> bool:
    if type(conv) is not convolution.Conv2d or not can_take(input, conv) or not convolution.suits(conv):
        return False
    (_, channels, size, _), padding = conv.weight.shape, int(conv.padding[0])
    rows, columns = (side + 2 * padding for side in input.shape[2:])
    fits = min(rows, columns) > size and 1 < channels * size**2 <= MAX_PATCH and channels * rows * columns <= MAX_IMAGE
    return fits and conv.stride == (1, 1) and not conv.best_tile(input, TIME_SHARE)


def _is_watched(layer: nn.Module) -> bool:
    """A hook or a replaced `forward` expects to be called, and on the same values as ever."""
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return any(hooks) or "forward" in vars(layer)
