"""Random changes to whole batches, as (count, height, width, channels) on a scale of 0 to 255.

Each image brings its own row of uniform draws, so the result is a pure function of its inputs.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from classlab.recipe import Augment

DRAWS = 17
CROP_RATIOS = (3 / 4, 4 / 3)
ERASE_AREAS, ERASE_RATIOS = (0.02, 0.33), (0.3, 3.3)


def draw(config: Augment, images: int, seed: int, epoch: int, visits: Tensor | None = None) -> Tensor:
    """A row of draws for each image. `visits` counts the earlier epochs that took it, if not all did."""
    draws = np.random.default_rng([seed, epoch, 1]).random((images, DRAWS), dtype=np.float32)
    if config.alternate_flips:  # airbench's idea: any two visits in a row show both sides of an image
        turns = epoch if visits is None else visits.numpy()
        draws[:, 0] = (np.random.default_rng([seed, 0, 2]).random(images) + turns / 2) % 1
    return torch.from_numpy(draws)


def augment(images: Tensor, draws: Tensor, config: Augment, size: int) -> Tensor:
    """Change each image by its draws. A crop comes out at `size`, unless the images are larger."""
    flips, shifts, box, colour, grey, erasing, patch = draws.split([2, 2, 4, 3, 1, 1, 4], dim=1)
    _, height, width, _ = images.shape
    if config.hflip or config.vflip or config.shift:
        down, right = (
            (shifts[:, axis] * (2 * most + 1)).long() - most
            for axis, most in enumerate(round(config.shift * side) for side in (height, width))
        )
        images = flip_and_shift(images, flips[:, 0] < config.hflip, flips[:, 1] < config.vflip, down, right)
    if config.crop_area < 1:
        images = resized_crop(images, _boxes(box, (config.crop_area, 1), CROP_RATIOS), max(size, height, width))
    if config.brightness or config.contrast or config.saturation:
        strengths = (config.brightness, config.contrast, config.saturation)
        images = jitter(images, *(1 + (2 * colour[:, i] - 1) * most for i, most in enumerate(strengths)))
    if config.greyscale:
        images = torch.where(_each(grey < config.greyscale), greyscale(images), images)
    if config.erase:
        images = erase(images, _boxes(patch, ERASE_AREAS, ERASE_RATIOS) * (erasing < config.erase))
    return images


def flip_and_shift(images: Tensor, hflip: Tensor, vflip: Tensor, down: Tensor, right: Tensor) -> Tensor:
    """Mirror, then move by whole pixels with reflected edges, in one look-up."""
    count, height, width, channels = images.shape

    def sources(side: int, flip: Tensor, shift: Tensor) -> Tensor:
        last = side - 1
        reflected = last - (last - (torch.arange(side, device=images.device) - shift[:, None]).abs()).abs()
        return torch.where(flip[:, None], last - reflected, reflected)

    first_rows = torch.arange(count, device=images.device)[:, None] * height
    pixels = (first_rows + sources(height, vflip, down))[:, :, None] * width + sources(width, hflip, right)[:, None]
    return images.reshape(-1, channels).gather(0, pixels.view(-1, 1).expand(-1, channels)).view(images.shape)


def resized_crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Enlarge each image's box (top, left, height, width, as shares of the sides) to a square."""
    centres = (torch.arange(size, device=images.device) + 0.5) / size

    def axis(start: Tensor, length: Tensor, side: int) -> Tensor:
        inside = (centres * length).clamp(min=0.5 / side).minimum(length - 0.5 / side)
        return 2 * (start + inside) - 1

    top, left, height, width = boxes.split(1, dim=1)
    ys, xs = axis(top, height, images.shape[1]), axis(left, width, images.shape[2])
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=-1)
    planes = images.permute(0, 3, 1, 2).float()
    return F.grid_sample(planes, grid, align_corners=False).permute(0, 2, 3, 1)


def greyscale(images: Tensor) -> Tensor:
    if images.shape[-1] != 3:
        return images.float().mean(-1, keepdim=True)
    red, green, blue = images.split(1, dim=-1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def jitter(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    images = (images * _each(brightness)).clamp(0, 255)
    images = greyscale(images).mean((1, 2, 3), keepdim=True).lerp(images, _each(contrast)).clamp(0, 255)
    return greyscale(images).lerp(images, _each(saturation)).clamp(0, 255)


def erase(images: Tensor, boxes: Tensor) -> Tensor:
    """Paint each image's box mid-grey."""

    def inside(start: Tensor, length: Tensor, side: int) -> Tensor:
        centres = (torch.arange(side, device=images.device) + 0.5) / side
        return (centres >= start) & (centres < start + length)

    top, left, height, width = boxes.split(1, dim=1)
    rows, columns = inside(top, height, images.shape[1]), inside(left, width, images.shape[2])
    return images.masked_fill(rows[:, :, None, None] & columns[:, None, :, None], 128)


def _boxes(draws: Tensor, areas: tuple[float, float], ratios: tuple[float, float]) -> Tensor:
    """Boxes of uniform area and log-uniform shape, among the shapes that fit at that area."""
    area = areas[0] + draws[:, 0] * (areas[1] - areas[0])
    narrowest, widest = (
        area.log().clamp(min=math.log(ratios[0])),
        (-area.log()).clamp(max=math.log(ratios[1])),
    )
    ratio = narrowest.lerp(widest, draws[:, 1]).exp()
    height, width = (area / ratio).sqrt(), (area * ratio).sqrt()
    return torch.stack([draws[:, 2] * (1 - height), draws[:, 3] * (1 - width), height, width], dim=1)


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)
