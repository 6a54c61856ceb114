"""A convolution layer that picks the cheapest method for each batch."""

from functools import cache
from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.data.split import digest
from classlab.models.kernels.avx2 import patches, winograd
from classlab.models.kernels.avx2.guards import can_take
from classlab.models.kernels.avx2.language import LANES
from classlab.models.kernels.avx2.tiles import across


def suits(layer: nn.Conv2d) -> bool:
    """Whether it is dense, and treats both axes alike."""
    dense = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
    pairs = layer.weight.shape[2:], layer.stride, layer.padding
    return dense and not isinstance(layer.padding, str) and all(len(set(pair)) == 1 for pair in pairs)


class Conv2d(nn.Conv2d):
    _kept: tuple[str, winograd.Kept] | None = None  # while the weights do not learn, with their digest

    def train(self, mode: bool = True) -> Conv2d:
        self._kept = None
        return super().train(mode)

    def forward(self, input: Tensor) -> Tensor:
        if not can_take(input, self) or not suits(self):
            return super().forward(input)
        stride, padding = self.stride[0], int(self.padding[0])
        if tile := self.best_tile(input):
            images, weight = _unstrided(input, stride, 0), _unstrided(self.weight, stride, self._lead)
            settings = tile, across(padding, stride), self._output_side(input), self._kept_filters()
            output: Tensor = winograd.Convolution.apply(images, weight, *settings)
        elif self._learns and patches.suits(input, self.weight, stride):
            output = patches.Convolution.apply(input, self.weight, stride, padding)
        else:
            return super().forward(input)
        return output if self.bias is None else output.add_(self.bias[:, None, None])

    def best_tile(self, input: Tensor, time_share: float = 1) -> int | None:
        """For Winograd's method, if that beats sliding the filter in `time_share` of oneDNN's time."""
        (outputs, inputs, size, _), stride, padding = self.weight.shape, self.stride[0], int(self.padding[0])
        if input.shape[2] != input.shape[3] or size <= stride or outputs % LANES:
            return None
        channels = stride * (stride * inputs + _spare(stride * inputs, stride))
        span = across(self._lead + size, stride)
        taps, side = time_share * inputs * size**2 / channels, self._output_side(input)
        whole = winograd.whole_plane_tile(across(input.shape[2], stride), span, across(padding, stride), side)
        return _cheapest(len(input), side, whole, channels, outputs, span, taps, stride, self._learns)

    def _output_side(self, input: Tensor) -> int:
        return (input.shape[2] + 2 * int(self.padding[0]) - self.weight.shape[2]) // self.stride[0] + 1

    @property
    def _lead(self) -> int:
        """Zeros to put before the filter, so that the image's padding is a whole number of strides."""
        return -int(self.padding[0]) % self.stride[0]

    @property
    def _learns(self) -> bool:
        return self.weight.requires_grad and torch.is_grad_enabled()

    def _kept_filters(self) -> winograd.Kept | None:
        if self._learns:
            return None
        # By value, because fused optimizers and writes to `.data` leave a tensor's version as it was.
        key = digest(str((self.stride, self.padding)), self.weight.detach().permute(0, 2, 3, 1).flatten().numpy())
        if not self._kept or self._kept[0] != key:
            self._kept = key, {}
        return self._kept[1]


def _unstrided(planes: Tensor, stride: int, before: int) -> Tensor:
    """Each square of `stride` pixels as the channels of one, for images and filters alike. The stride is then 1."""
    if stride == 1 and planes.shape[1] % LANES == 0:
        return planes
    pixels, after = planes.permute(0, 2, 3, 1), -(before + planes.shape[2]) % stride
    if before or after:
        pixels = F.pad(pixels, (0, 0, before, after, before, after))
    squares = pixels.unflatten(2, (-1, stride)).flatten(3).unflatten(1, (-1, stride)).transpose(2, 3)
    if spare := _spare(squares.shape[4], stride):
        squares = F.pad(squares, (0, spare))
    return squares.flatten(3).permute(0, 3, 1, 2)


def _spare(line: int, stride: int) -> int:
    """The zeros that each line of a square needs, for its channels to come to a multiple of LANES."""
    return -line % (LANES // gcd(stride, LANES))


@cache
def _cheapest(
    count: int,
    side: int,
    whole: int | None,
    inputs: int,
    outputs: int,
    size: int,
    taps: float,
    stride: int,
    learns: bool,
) -> int | None:
    """For the unstrided layer, where sliding the filter takes `taps` multiplications for a pixel.

    Costs are fitted to timings. Their unit is one of Winograd's multiplications, for every pair of channels.
    """
    per_point = 1 + 100 / inputs + 100 / outputs  # the multiplication, and the transforms on either side
    for_filters = (40 if learns else 10) * stride  # transforming and reading them, for each point
    for_calls = 1e7 / (inputs * outputs)
    costs: dict[int | None, float] = {None: (2.1 if learns else 1.5) * taps * count * side**2}
    for tile in range(stride + 1, winograd.MAX_POINTS + 2 - size):  # smaller ones save no multiplications
        points, tiles = (tile + size - 1 - (tile == whole)) ** 2, count * across(side, tile) ** 2
        costs[tile] = points * (tiles * per_point + for_filters) + for_calls
    return min(costs, key=costs.__getitem__) if side > 0 else None
