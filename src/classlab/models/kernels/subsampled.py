"""A strided 1x1 convolution of few channels, as RepVGG starts with.

Channels last, oneDNN writes past its workspace for the weights' gradient, and crashes, hangs or gets it wrong
(https://github.com/uxlfoundation/oneDNN/issues/6035). Picking the pixels first avoids that path.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK = 16  # channels, at most, in oneDNN's vectors


def suits(layer: nn.Conv2d) -> bool:
    unpadded_point = layer.kernel_size == (1, 1) and layer.padding == (0, 0)
    return unpadded_point and layer.stride != (1, 1) and layer.weight.shape[1] < BLOCK


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or not self.weight.is_cpu:
            return super().forward(input)
        pixels = input[..., :: self.stride[0], :: self.stride[1]]
        return F.conv2d(pixels, self.weight, self.bias, groups=self.groups)
