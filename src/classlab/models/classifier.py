"""A classifier is preprocessing, a backbone and a head. Training, prediction and export all run this one."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.data.augment import flip_and_shift
from classlab.errors import ClasslabError, first_line
from classlab.models.head import take_head
from classlab.models.kernels import use_fast_kernels
from classlab.recipe import Count, Model, Section

SURE_MARGIN = 2.0  # a class that leads by this much, in logits, seldom loses to further views


class Preprocessing(Section):
    stored_shape: tuple[Count, Count, Count]  # height, width and channels that files are decoded to
    size: Count  # the side that the network sees
    interpolation: Literal["bilinear", "bicubic"]
    eval_crop: float
    mean: list[float]  # for each channel of the network, on a scale of 0 to 1
    std: list[float]
    views: tuple[tuple[bool, int], ...] = ()  # for test-time augmentation: mirrored or not, and a diagonal shift


class Classifier(nn.Module):
    """From images as (count, height, width, channels), on a scale of 0 to 255, to logits."""

    scale: Tensor
    offset: Tensor
    layout: torch.memory_format

    def __init__(
        self, architecture: Model, network: nn.Module, preprocessing: Preprocessing, classes: list[str]
    ) -> None:
        super().__init__()
        self.architecture, self.preprocessing, self.classes = architecture, preprocessing, classes
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("offset", -mean / std, persistent=False)
        self.backbone = network
        self.views, self.training_size = preprocessing.views, preprocessing.size
        self.eval()
        self.head, self.flaw = take_head(network, self._try_network, architecture, len(classes))
        self.fixed = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
        if self.layout == torch.channels_last:
            use_fast_kernels(network)
            self.to(memory_format=self.layout)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.head(self.features(images))
        return self._reconsider(images, logits) if self.views and not self.training else logits

    def features(self, images: Tensor) -> Tensor:
        return self.backbone(self.prepare(images))

    def prepare(self, images: Tensor) -> Tensor:
        """Normalise and resize. Grey images spread over the network's channels."""
        size = self.training_size if self.training else self.preprocessing.size
        side = size if self.training else round(size / self.preprocessing.eval_crop)
        # As whole rows: a loop over a pixel's three channels would be too short for vector instructions.
        offset, scale = (part.expand(images.shape[2], -1).contiguous() for part in (self.offset, self.scale))
        planes = torch.addcmul(offset, images.float(), scale).permute(0, 3, 1, 2)
        count, channels, height, width = planes.shape
        if not height == width == side == size:
            # As two matrix products, which is many times faster than `interpolate` on three channels.
            rows = (planes @ self._resampling(width, side, size).T).permute(0, 2, 3, 1).reshape(count, height, -1)
            pixels = torch.bmm(self._resampling(height, side, size).expand(count, -1, -1), rows)
            planes = pixels.view(count, size, size, channels).permute(0, 3, 1, 2)
        return planes.to(memory_format=self.layout)

    def first_convolution(self) -> nn.Conv2d | None:
        return next((layer for layer in self.backbone.modules() if isinstance(layer, nn.Conv2d)), None)

    def whitening_layer(self) -> nn.Conv2d | None:
        return self.first_convolution() if self.architecture.whiten else None

    def _reconsider(self, images: Tensor, logits: Tensor) -> Tensor:
        """The mean over all views, for the images whose two best classes are close."""
        unsure = is_unsure(logits)
        if torch.compiler.is_exporting():  # a graph has one path, so it computes what it will not use
            return torch.where(unsure[:, None], self._mean_over_views(images, logits), logits)
        if unsure.any():
            logits[unsure] = self._mean_over_views(images[unsure], logits[unsure])
        return logits

    def _mean_over_views(self, images: Tensor, total: Tensor) -> Tensor:
        for mirror, pixels in self.views:
            no, shift = torch.zeros_like(total[:, 0], dtype=torch.bool), torch.full_like(total[:, 0], pixels).long()
            total = total + self.head(self.features(flip_and_shift(images, ~no if mirror else no, no, shift, shift)))
        return total / (1 + len(self.views))

    def _resampling(self, length: int, side: int, size: int) -> Tensor:
        """The matrix that resizes a line of pixels to `side`, and keeps the central `size`."""
        identity = torch.eye(length, device=self.scale.device)[None, None]
        matrix = F.interpolate(identity, (side, length), mode=self.preprocessing.interpolation, antialias=length > side)
        return matrix[0, 0, (side - size) // 2 :][:size]

    def example(self, count: int = 2) -> Tensor:
        """Blank input of the right shape."""
        return torch.zeros(count, *self.preprocessing.stored_shape, dtype=torch.uint8, device=self.scale.device)

    def _try_network(self) -> Tensor:
        """Its output for blank images. One that calls `view` on its planes cannot have the faster layout."""
        for self.layout in (torch.channels_last, torch.contiguous_format):
            for layer in self.backbone.modules():
                if type(layer) is nn.Conv2d:  # its output follows its weights' layout; a lazy one has none yet
                    layer.to(memory_format=self.layout)
            try:
                return self.features(self.example())
            except (RuntimeError, AssertionError, ValueError) as error:
                failure = error
        kind = "grey" if len(self.preprocessing.mean) == 1 else "colour"
        raise ClasslabError(
            f"{self.architecture.name} cannot take {kind} images of {self.preprocessing.size} px "
            f"({first_line(failure)}). Change data.image_size, the data or the network."
        ) from failure


def lead(logits: Tensor) -> Tensor:
    """How far each image's best class is ahead of its second."""
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1]


def is_unsure(logits: Tensor) -> Tensor:
    return lead(logits) < SURE_MARGIN


def build_network(
    architecture: Model, channels: int, size: int, classes: int, pretrained: bool, weights: str | None = None
) -> nn.Module:
    return architecture.call(
        name=architecture.name,
        in_channels=channels,
        image_size=size,
        num_classes=classes,
        pretrained=pretrained,
        weights=weights,
    )
