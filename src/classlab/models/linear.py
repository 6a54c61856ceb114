"""Linear layers as 1x1 convolutions, for inference in fp32 with AVX-512.

PyTorch gives matrix products to MKL, which uses only half of an AMD processor's vector width, and convolutions
to oneDNN, which uses all of it. A vision transformer's linear layers then take half the time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.models.winograd import is_eager_fp32

MIN_TOKENS = 64  # in a batch; the gain is unmeasured on fewer


def use_convolution_kernels(network: nn.Module) -> None:
    """Switch the layers. Their parameters, and so the saved weights, stay as they are."""
    for layer in network.modules() if torch.backends.cpu.get_cpu_capability() == "AVX512" else []:
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            torch.is_grad_enabled()
            or input.ndim < 3
            or not is_eager_fp32(input)
            or input.shape[:-1].numel() < MIN_TOKENS
        ):
            return super().forward(input)
        planes = input.reshape(len(input), -1, 1, self.in_features).permute(0, 3, 1, 2)
        output = F.conv2d(planes, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
