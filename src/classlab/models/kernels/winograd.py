"""Winograd's 3x3 convolution (Lavin and Gray, 2016), as matrix products that autograd can follow.

It takes up to a quarter of the multiplications. PyTorch's CPU kernels do them all, so on wide layers in fp32
this is up to twice as fast with AVX2, and agrees to about 1e-5. With AVX-512 those kernels win.
"""

from functools import cache

import torch
from torch import Tensor, nn

from classlab.models.kernels.precision import eager_cpu_dtype

MIN_CHANNELS = 128  # below this the transforms cost more than they save
MIN_PIXELS = 256  # in a batch; below this, reading the enlarged weights does
MIN_PIXELS_TO_LEARN = 1024  # and below this, computing their gradient does
CHUNK_FLOATS = 2**21  # keeps the intermediate tensors in the processor's cache
POINTS = (0, 1, -1, 2, -0.5)  # where the polynomials are evaluated, chosen for small rounding errors


def suits(layer: nn.Conv2d) -> bool:
    return layer.padding == (1, 1) and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS


class Conv2d(nn.Conv2d):
    _kept: tuple[tuple[int, int], Tensor] | None = None  # the transformed weights, while they do not learn

    def train(self, mode: bool = True) -> "Conv2d":
        self._kept = None
        return super().train(mode)

    def forward(self, input: Tensor) -> Tensor:
        min_pixels = MIN_PIXELS_TO_LEARN if self._learns else MIN_PIXELS
        if eager_cpu_dtype(input) != torch.float32 or not _gains(input, min_pixels):
            return super().forward(input)
        side = input.shape[-1]
        tile = 3 if side % 3 == 0 and side % 4 else 4
        spread, _, gather = _transforms(tile, side)
        weights = self._transformed(tile)
        chunk = max(CHUNK_FLOATS // (len(spread) ** 2 * self.in_channels), MIN_PIXELS_TO_LEARN // side**2)
        parts = [_convolve(part, weights, spread, gather, tile) for part in input.permute(0, 2, 3, 1).split(chunk)]
        output = parts[0] if len(parts) == 1 else torch.cat(parts)
        return (output if self.bias is None else output + self.bias).permute(0, 3, 1, 2)

    @property
    def _learns(self) -> bool:
        return self.weight.requires_grad and torch.is_grad_enabled()

    def _transformed(self, tile: int) -> Tensor:
        """The weights as (points, inputs, outputs)."""
        learns, key = self._learns, (tile, self.weight._version)
        if not learns and self._kept and self._kept[0] == key:
            return self._kept[1]
        taps = self.weight.permute(2, 3, 0, 1).reshape(9, -1)
        weights = (_transforms(tile, tile)[1] @ taps).view(-1, self.out_channels, self.in_channels).mT
        self._kept = None if learns else (key, weights)
        return weights


def _gains(input: Tensor, min_pixels: int) -> bool:
    count, _, height, width = input.shape
    return 3 < height == width <= 32 and count * height * width >= min_pixels


def _convolve(images: Tensor, weights: Tensor, spread: Tensor, gather: Tensor, tile: int) -> Tensor:
    count, side, _, channels = images.shape
    points, length = tile + 2, len(spread)  # along one axis: in a tile, and in all tiles
    tiles = length // points
    values = _along(spread, _along(spread, images.reshape(count, side, -1)).view(-1, side, channels))
    values = values.view(count, points, tiles, points, -1).permute(1, 3, 0, 2, 4)
    products = values.reshape(points**2, -1, channels) @ weights
    products = products.view(points, points, count, tiles, -1).permute(2, 0, 3, 1, 4)
    rows = _along(gather, products.reshape(count, length, -1))
    return _along(gather, rows.view(count * side, length, -1)).view(count, side, side, -1)


def _along(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


@cache
@torch.inference_mode(False)
def _transforms(tile: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices that take a padded row to all its tiles' points, a filter to its points, and points to a row."""
    points, tiles = tile + 2, -(-side // tile)

    def powers(count: int) -> Tensor:
        finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(count)
        return torch.cat([finite, torch.eye(count, dtype=torch.float64)[-1:]])  # and the point at infinity

    spread, gather = torch.zeros(points, tiles, tiles * tile + 2), torch.zeros(tiles * tile, points, tiles)
    for number, start in enumerate(range(0, side, tile)):
        spread[:, number, start : start + points] = powers(points).inverse().T
        gather[start : start + tile, :, number] = powers(tile).T
    filters = torch.kron(powers(3), powers(3)).float()
    return spread.flatten(0, 1)[:, 1 : side + 1].contiguous(), filters, gather[:side].flatten(1)
