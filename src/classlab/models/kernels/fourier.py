"""A 3x3 convolution of small planes as a product of their spectra, for bf16 on a CPU.

On 7x7 planes it takes 94 multiplications for each pair of channels, where sliding the filter takes 441. Winograd's
transforms would amplify bf16's rounding errors; cosines hardly do.
"""

from functools import cache
from itertools import product

import torch
from torch import Tensor, nn

from classlab.models.kernels.precision import eager_cpu_dtype

MAX_PERIOD = 12  # the transforms grow with its fourth power
IMAGES_PER_PERIOD = 8  # a smaller batch does not repay transforming the filters


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        padding = int(self.padding[0])
        if eager_cpu_dtype(input) != torch.bfloat16 or not self._gains(input, padding):
            return super().forward(input)
        output = convolve(input, self.weight, padding)
        return output if self.bias is None else output + self.bias.to(output.dtype)[:, None, None]

    def _gains(self, input: Tensor, padding: int) -> bool:
        count, _, side, width = input.shape
        channels = min(self.in_channels, self.out_channels)
        return side == width and side + padding <= min(MAX_PERIOD, count / IMAGES_PER_PERIOD, channels**0.5)


def convolve(planes: Tensor, weight: Tensor, padding: int) -> Tensor:
    count, channels, side, _ = planes.shape
    to_spectrum, to_response, to_pixels = _transforms(side, padding, weight.dtype)
    waves, out_side = len(to_spectrum), side + 2 * padding - 2
    # Flattening first makes the gradient channels-last too, which BatchNorm needs to be fast.
    by_pixel = planes.permute(0, 2, 3, 1).flatten().view(count, side**2, channels).transpose(0, 1).flatten(1)
    spectra = (to_spectrum @ by_pixel).view(waves, count, channels)
    responses = (to_response @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(waves, channels, -1)
    pixels = to_pixels @ (spectra @ responses).view(waves, -1)
    return pixels.view(out_side, out_side, count, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
@torch.inference_mode(False)
def _transforms(side: int, padding: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices that take a plane to its spectrum, a filter to its response, and their product to a plane."""
    period = side + padding  # the plane wraps around, so one row of zeros pads both edges
    waves = []
    for frequency in product(range(period), repeat=2):
        mirrored = tuple(-part % period for part in frequency)
        if frequency == mirrored:
            waves.append((*frequency, 0.0, 1.0))
        elif frequency < mirrored:  # a complex product is three real ones, a third of a turn apart
            waves += [(*frequency, third / 3, 8 / 3) for third in range(3)]
    down, across, phase, share = torch.tensor(waves).T[..., None]

    def sampled(offsets: Tensor) -> Tensor:
        rows, columns = torch.cartesian_prod(offsets, offsets).T
        return torch.cos(2 * torch.pi * ((down * rows + across * columns) / period + phase))

    to_pixels = (sampled(torch.arange(side + 2 * padding - 2)) * share / period**2).T.contiguous()
    return sampled(-torch.arange(side)).to(dtype), sampled(torch.arange(3) - padding).to(dtype), to_pixels.to(dtype)
