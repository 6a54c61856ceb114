"""What a network ends in, which only running it shows."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from classlab.errors import ClasslabError
from classlab.recipe import Model


class Ending(NamedTuple):
    head: nn.Module
    flaw: str | None = None  # why a new run should not use this network, with the remedy


@torch.no_grad()
def take_head(network: nn.Module, run: Callable[[], Tensor], architecture: Model, classes: int) -> Ending:
    """Split off the linear layer that ends the network, or add one to a network that ends in features."""
    outputs: dict[str, tuple[Tensor, Tensor]] = {}  # each as it is now, and as its layer left it
    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: (output, output.clone())}))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    result = run()
    for hook in hooks:
        hook.remove()
    if not isinstance(result, Tensor) or result.ndim != 2:
        raise ClasslabError(f"{architecture.name} must return one row of numbers an image. Flatten it.")

    flaw = None
    if result.min() >= 0 and torch.allclose(result.sum(1), torch.ones(())):
        flaw = "ends in a softmax, which the loss would apply again. Remove it."
    last = next((name for name, (output, _) in outputs.items() if output is result), None)
    if last and not hasattr(network, "reset_classifier") and not _is_shared(network, last):  # timm removes its own
        if not torch.equal(*outputs[last]):
            flaw = f"changes the output of its last linear layer ({last}) in place. Use inplace=False there."
        head = network.get_submodule(last)
        network.set_submodule(last, gap := nn.Identity())
        gap.in_features, gap.out_features = head.in_features, head.out_features  # which the network may read
        if result.shape[1] == classes:
            return Ending(head, flaw)
        result = run()
    elif architecture.takes("num_classes") and result.shape[1] == classes:  # logits, from some other kind of layer
        return Ending(nn.Identity(), flaw)
    return Ending(nn.Linear(result.shape[1], classes), flaw)


def _is_shared(network: nn.Module, layer: str) -> bool:
    """Whether all its weights have a second name, so that it cannot be taken out."""
    names = Counter(weight for _, weight in network.named_parameters(remove_duplicate=False))
    return all(names[weight] > 1 for weight in network.get_submodule(layer).parameters())
