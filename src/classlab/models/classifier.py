"""A classifier is preprocessing, a backbone and a head. Training, prediction and export all run this one."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.data.augment import flip_and_shift
from classlab.errors import ClasslabError, first_line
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
        self.head = self._take_head()
        use_fast_kernels(self.backbone)
        self.to(memory_format=torch.channels_last)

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
        offset, scale = (part.repeat(images.shape[2], 1) for part in (self.offset, self.scale))
        planes = torch.addcmul(offset, images.float(), scale).permute(0, 3, 1, 2)
        count, channels, height, width = planes.shape
        if not height == width == side == size:
            # As two matrix products, which is many times faster than `interpolate` on three channels.
            rows = (planes @ self._resampling(width, side, size).T).permute(0, 2, 3, 1).reshape(count, height, -1)
            pixels = torch.bmm(self._resampling(height, side, size).expand(count, -1, -1), rows)
            planes = pixels.view(count, size, size, channels).permute(0, 3, 1, 2)
        return planes.contiguous(memory_format=torch.channels_last)

    def first_convolution(self) -> nn.Conv2d | None:
        return next((layer for layer in self.backbone.modules() if isinstance(layer, nn.Conv2d)), None)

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

    @torch.no_grad()
    def _take_head(self) -> nn.Module:
        """Split off the linear layer that ends the network, or add one to a network that ends in features."""
        outputs: dict[str, Tensor] = {}
        hooks = [
            layer.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
            for name, layer in self.backbone.named_modules()
            if isinstance(layer, nn.Linear)
        ]
        try:
            result = self.features(self.example())
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ClasslabError(
                f"{self.architecture.name} cannot take {self.preprocessing.size} px images "
                f"({first_line(error)}). Change data.image_size."
            ) from error
        for hook in hooks:
            hook.remove()
        if not isinstance(result, Tensor) or result.ndim != 2:
            raise ClasslabError(f"{self.architecture.name} must return one row of numbers an image. Flatten it.")
        last = next((name for name, output in outputs.items() if output is result), None)
        if last and not hasattr(self.backbone, "reset_classifier"):  # timm has removed its own head
            head = self.backbone.get_submodule(last)
            self.backbone.set_submodule(last, nn.Identity())
            if result.shape[1] == len(self.classes):
                return head
            result = self.features(self.example())
        elif self.architecture.takes("num_classes"):  # logits already, from some other kind of layer
            return nn.Identity()
        return nn.Linear(result.shape[1], len(self.classes))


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
