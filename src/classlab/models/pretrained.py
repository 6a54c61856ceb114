"""Backbones from timm."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from classlab import hub
from classlab.errors import ClasslabError, did_you_mean
from classlab.models.foreign import Loaded, load_foreign


def timm_config(name: str) -> Any:
    """timm's record of a model and its weights. Only names in its own registry count, never paths or URLs."""
    import timm  # takes seconds, which the small networks should not pay

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        known = timm.list_models()
    elif name == architecture or name in (known := timm.list_pretrained(f"{architecture}.*")):
        return timm.get_pretrained_cfg(name)
    raise ClasslabError(f"timm has no model {name}. {did_you_mean(name, known)}")


def timm_backbone(
    name: str, in_channels: int, image_size: int, pretrained: bool, weights: str | None = None
) -> nn.Module:
    import timm

    config = timm_config(name)
    sized: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    create = partial(timm.create_model, name, in_chans=in_channels, num_classes=0, **sized)
    if weights:
        return load_foreign(Path(weights), partial(_create_from, create))
    if not pretrained:
        return create()
    if not (config and config.hf_hub_id):
        raise ClasslabError(f"{name} has no weights on the hub. Set model.weights or model.pretrained=false.")
    file = hub.download(config.hf_hub_id, "model.safetensors", "pass model.weights=FILE")
    # custom_load would hand the file to a reader of the weights' original format.
    return create(pretrained=True, pretrained_cfg_overlay={"file": str(file), "custom_load": False})


def _create_from(create: Callable[..., nn.Module], weights: dict[str, Any]) -> Loaded:
    """timm converts and loads weights as it creates a network, and does not return what failed to match."""
    outcomes: dict[nn.Module, Any] = {}

    def watch(parent: nn.Module, *_: object) -> None:
        stack.enter_context(parent.register_load_state_dict_post_hook(outcomes.__setitem__))

    with ExitStack() as stack, register_module_module_registration_hook(watch):
        logger = logging.getLogger("timm")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # it would list every name of an attempt that fails
        # timm passes over a file's head only if its record of the weights has some classes.
        network: Any = create(pretrained=True, pretrained_cfg_overlay={"state_dict": weights, "num_classes": 1})
    del network.pretrained_cfg["state_dict"]  # a second copy of the weights
    # Parts of timm's head, such as its norm, stay in the network, and a file need not have them.
    missing, surplus = ([name for name in names if not name.startswith("head.")] for names in outcomes[network])
    return network, missing, surplus
