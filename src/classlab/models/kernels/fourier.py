"""A 3x3 convolution of small planes as a product of their spectra, for bf16 on a CPU.

On 7x7 planes it takes 94 multiplications for each pair of channels, where sliding the filter takes 441. Winograd's
transforms would amplify bf16's rounding errors; cosines hardly do.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from classlab.models.kernels.precision import eager_cpu_dtype

MAX_PERIOD = 16
MAX_PERIOD_AT_ONCE = 11  # one matrix for both axes grows with its fourth power, so larger planes take an axis at a time


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        padding = int(self.padding[0])
        if eager_cpu_dtype(input) != torch.bfloat16 or not self._gains(input, padding):
            return super().forward(input)
        output = convolve(input.bfloat16(), self.weight.bfloat16(), padding)
        return output if self.bias is None else output + self.bias.bfloat16()[:, None, None]

    def _gains(self, input: Tensor, padding: int) -> bool:
        """Spectra are larger than planes and filters, so each number must be used often. The curve fits timings."""
        if input.ndim != 4 or not len(input):
            return False
        count, _, side, width = input.shape
        uses = 1 / (1 / count + 1 / self.in_channels + 1 / self.out_channels)
        return side == width and side + padding <= min(MAX_PERIOD, (uses / 10) ** 2)


class Band(NamedTuple):
    """Some of the frequencies, as the matrices that lead to them from pixels and filters, and back."""

    to_spectra: Tensor
    to_responses: Tensor
    to_pixels: Tensor

    def convolve(self, pixels: Tensor, taps: Tensor) -> Tensor:
        waves, (_, inputs, outputs) = len(self.to_spectra), taps.shape
        spectra = (self.to_spectra @ pixels.view(self.to_spectra.shape[1], -1)).view(waves, -1, inputs)
        responses = (self.to_responses @ taps.flatten(1)).view(waves, inputs, outputs)
        return self.to_pixels @ (spectra @ responses).flatten(1)


def convolve(planes: Tensor, weight: Tensor, padding: int) -> Tensor:
    count, channels, side, _ = planes.shape
    period, out_side = side + padding, side + 2 * padding - 2  # the plane wraps, so one row of zeros pads both edges
    # Flattening first makes the gradients channels-last too, which BatchNorm and the optimizer need to be fast.
    pixels = planes.permute(0, 2, 3, 1).flatten().view(count, side**2, channels).transpose(0, 1).contiguous()
    taps = weight.permute(0, 2, 3, 1).flatten().view(len(weight), -1).T.contiguous().view(9, channels, -1)
    if period <= MAX_PERIOD_AT_ONCE:
        pixels = _band(range(period // 2 + 1), side, padding, planes.dtype).convolve(pixels, taps)
    else:
        to_rows, heights, bands, from_rows = _by_rows(side, padding, planes.dtype)
        rows = (to_rows @ pixels.view(side, -1)).split(heights)
        parts = [band.convolve(part, taps) for band, part in zip(bands, rows, strict=True)]
        pixels = from_rows @ torch.cat(parts).view(period, -1)
    return pixels.view(out_side, out_side, count, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
@torch.inference_mode(False)
def _by_rows(side: int, padding: int, dtype: torch.dtype) -> tuple[Tensor, list[int], list[Band], Tensor]:
    """A band for each vertical frequency. Its rows are the plane's cosine and, unless it is zero, its sine."""
    period = side + padding
    quarters = {down: (0.0, 0.25) if 2 * down % period else (0.0,) for down in range(period // 2 + 1)}
    downs, phases = torch.tensor([(down, turn) for down, turns in quarters.items() for turn in turns]).T[..., None]
    to_rows, from_rows = (
        _cos(downs * offsets / period - phases).to(dtype)
        for offsets in (-torch.arange(side), torch.arange(side + 2 * padding - 2))
    )
    bands = [_band((down,), side, padding, dtype, turns) for down, turns in quarters.items()]
    return to_rows, list(map(len, quarters.values())), bands, from_rows.T.contiguous()


@cache
@torch.inference_mode(False)
def _band(downs: Sequence[int], side: int, padding: int, dtype: torch.dtype, row_turns: Sequence[float] = ()) -> Band:
    """These vertical frequencies. With `row_turns`, the rows are no pixels, but waves of those phases."""
    period, waves = side + padding, []
    for frequency in product(downs, range(period)):
        mirrored = tuple(-part % period for part in frequency)
        if frequency == mirrored:
            waves.append((*frequency, 0.0, 1.0))
        elif frequency < mirrored:  # a complex product is three real ones, a third of a turn apart
            waves += [(*frequency, third / 3, 8 / 3) for third in range(3)]
    down, across, phase, share = torch.tensor(waves).T[..., None]

    def sampled(offsets: Tensor, turns: Sequence[float] = ()) -> Tensor:
        rows = torch.tensor([turns]) if turns else down * offsets / period
        return _cos(rows[:, :, None] + (across * offsets / period + phase)[:, None]).flatten(1)

    to_pixels = sampled(torch.arange(side + 2 * padding - 2), row_turns) * share / period**2
    matrices = sampled(-torch.arange(side), row_turns), sampled(torch.arange(3) - padding), to_pixels.T
    return Band(*(matrix.to(dtype).contiguous() for matrix in matrices))


def _cos(turns: Tensor) -> Tensor:
    return torch.cos(2 * torch.pi * turns)
