"""A first layer that is computed from the data, not learnt: it decorrelates the pixels of each patch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.errors import ClasslabError
from classlab.models.classifier import Classifier

FLOOR = 5e-4  # added to each variance, so that noise is not blown up


@torch.no_grad()
def whiten(model: Classifier, images: Tensor) -> None:
    """Set the first filters to the patches' main components, at unit variance and with both signs."""
    conv = model.first_convolution()
    if conv is None or conv.in_channels != len(model.preprocessing.mean) or conv.groups > 1:
        raise ClasslabError(f"{model.architecture.name} does not start with a convolution. Set model.whiten=false.")
    if not isinstance(conv.weight, nn.Parameter):
        raise ClasslabError(
            f"The first convolution of {model.architecture.name} computes its weight, so it cannot be set. "
            "Set model.whiten=false."
        )
    patches = F.unfold(model.prepare(images), conv.kernel_size, stride=conv.kernel_size).mT.flatten(0, 1).double()
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    components = (directions / (variances + FLOOR).sqrt()).T.flip(0)
    filters = torch.stack([components, -components], dim=1).flatten(0, 1)[: conv.out_channels]
    conv.weight[: len(filters)] = filters.view(-1, *conv.weight.shape[1:])
