"""PyTorch gives GELU to oneDNN, which takes about half the time, only if the tensor is contiguous."""

import torch
from torch import Tensor, nn

from classlab.models.kernels.precision import eager_cpu_dtype


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        if eager_cpu_dtype(input) == torch.float32 and input.is_contiguous(memory_format=torch.channels_last):
            return super().forward(input.movedim(1, -1)).movedim(-1, 1)
        return super().forward(input)
