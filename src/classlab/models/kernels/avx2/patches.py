"""oneDNN's convolution, with the gradient of its weights as a product with the patches: up to twice as fast."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from classlab.models.kernels.avx2.guards import or_pytorchs

CHUNK = 2**21  # values of patches at a time, to stay in cache; an image must fit
MIN_PATCH, MIN_FILTERS = 256, 64  # on fewer, oneDNN is faster


def suits(images: Tensor, weight: Tensor, stride: int) -> bool:
    patch = weight.shape[1:].numel()
    return patch >= MIN_PATCH and len(weight) >= MIN_FILTERS and patch * images.shape[2:].numel() <= CHUNK * stride**2


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(images, weight)
        ctx.settings, ctx.plain = (stride, padding), partial(F.conv2d, stride=stride, padding=padding)
        return F.conv2d(images, weight, None, stride, padding)

    @staticmethod
    @or_pytorchs
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (stride, padding) = ctx.saved_tensors, ctx.settings
        to_images = None
        if ctx.needs_input_grad[0]:
            geometry, wanted = ([stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1), [True, False, False]
            to_images = torch.ops.aten.convolution_backward(upstream, images, weight, None, *geometry, wanted)[0]
        outputs, inputs, size, _ = weight.shape
        total = weight.new_zeros(outputs, size * size * inputs)
        count = max(1, CHUNK // (upstream.shape[2:].numel() * total.shape[1]))
        for part, above in zip(*(each.permute(0, 2, 3, 1).split(count) for each in (images, upstream)), strict=True):
            padded = F.pad(part, (0, 0, *[padding] * 4)) if padding else part
            patches = padded.unfold(1, size, stride).unfold(2, size, stride).movedim(3, -1)
            total.addmm_(above.flatten(0, 2).T, patches.reshape(-1, total.shape[1]))
        return to_images, total.view(outputs, size, size, inputs).permute(0, 3, 1, 2), None, None
