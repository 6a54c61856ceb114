"""Backbones from timm."""

from typing import Any

from torch import nn

from classlab import hub
from classlab.errors import ClasslabError, did_you_mean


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
    if pretrained and not weights:
        if not (config and config.hf_hub_id):
            raise ClasslabError(f"{name} has no weights on the hub. Set model.weights or model.pretrained=false.")
        weights = str(hub.download(config.hf_hub_id, "model.safetensors", "pass model.weights=FILE"))
    sized: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    return timm.create_model(
        name,
        pretrained=bool(weights),
        # custom_load would hand the file to a reader of the weights' original format.
        pretrained_cfg_overlay={"file": weights, "custom_load": False},
        in_chans=in_channels,
        num_classes=0,
        **sized,
    )
