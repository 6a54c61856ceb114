"""Linear layers as 1x1 convolutions, for inference in fp32 with AVX-512.

PyTorch gives matrix products to MKL, which uses only half of an AMD processor's vector width, and convolutions
to oneDNN, which uses all of it. A vision transformer's linear layers then take half the time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.models.kernels.precision import eager_cpu_dtype

MIN_TOKENS = 64  # in a batch; the gain is unmeasured on fewer


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            torch.is_grad_enabled()
            or input.ndim < 3
            or eager_cpu_dtype(input) != torch.float32
            or input.shape[:-1].numel() < MIN_TOKENS
        ):
            return super().forward(input)
        planes = input.reshape(len(input), -1, 1, self.in_features).permute(0, 3, 1, 2)
        output = F.conv2d(planes, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).contiguous().view(*input.shape[:-1], -1)
