"""Refusals that come before any work: senseless combinations, and arguments that a target would reject."""

import inspect
import re
import typing
from numbers import Integral
from pathlib import Path
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from classlab.errors import ClasslabError, first_line
from classlab.recipe import Component, Recipe, unknown_setting


def check_recipe(recipe: Recipe) -> None:
    _check_combinations(recipe)  # first, because it needs no slow import
    for name, component in recipe.components().items():
        _check_arguments(name, component, recipe)
    _check_against_libraries(recipe)


def check_top_k(top_k: int) -> None:
    if not isinstance(top_k, Integral) or top_k < 1:
        raise ClasslabError(f"A top-k of {top_k!r} is no number of classes. Give a whole number, 1 or more.")


def _check_combinations(recipe: Recipe) -> None:
    strategy, trainer, data = recipe.strategy, recipe.trainer, recipe.data
    refusals = {
        f"This strategy would freeze the random weights of {recipe.model.name}. Use strategy=full, "
        "a pretrained model such as model=resnet18, or model.weights=RUN_DIR.": (
            (strategy.head_share or strategy.freeze or strategy.freeze_statistics) and not recipe.model.starts_trained
        ),
        f"There is no device {trainer.device}. Choose from: auto, cpu, cuda, cuda:N, mps.": (
            not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:\d+)?", trainer.device)
        ),
        "This strategy has two stages. Set trainer.epochs to 2 or more.": (
            0 < strategy.head_share < 1 and trainer.epochs < 2
        ),
        "trainer.keep=loss chooses on validation images. Set data.val_fraction above 0.": (
            trainer.keep == "loss" and data.val_fraction == 0
        ),
        "augment.alternate_flips mirrors half of the images. Set it to false, or augment.hflip=0.5.": (
            recipe.augment.alternate_flips and recipe.augment.hflip != 0.5
        ),
        f"model.whiten would overwrite the pretrained first layer of {recipe.model.name}. Set model.whiten=false.": (
            recipe.model.whiten and recipe.model.pretrained and not recipe.model.weights
        ),
        "trainer.start_scale applies while the backbone trains, and here it never does. Leave it out.": (
            trainer.start_scale < 1 and strategy.head_share == 1
        ),
        "Some images would never be seen. Raise trainer.epochs, or set trainer.focus=1.": (
            trainer.focus * trainer.epochs < 1
        ),
        "model.min_size is above model.max_size. Change one, or set data.image_size.": (
            recipe.model.min_size > recipe.model.max_size and not data.image_size
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise ClasslabError(message)


def _check_arguments(section: str, component: Component, recipe: Recipe) -> None:
    function, parameters = component.function(), component.parameters()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        hints = typing.get_type_hints(function.__init__ if inspect.isclass(function) else function, include_extras=True)
    except NameError:  # annotations that exist only for type checkers
        hints = {}
    for name, value in component.arguments.items():
        if name not in parameters and not takes_any:
            known = dict.fromkeys({*parameters, *type(component).model_fields} - {"target", "params"})
            remedy = f"If an experiment sets it, remove it with '~{section}.{name}'."
            raise ClasslabError(f"{unknown_setting(f'{section}.{name}', recipe.to_dict() | {section: known})} {remedy}")
        try:
            if value is not None:
                TypeAdapter(hints.get(name, Any), config={"arbitrary_types_allowed": True}).validate_python(value)
        except ValidationError as error:
            owner, reason = component.target.rpartition(".")[2], error.errors()[0]["msg"]
            raise ClasslabError(f"{section}.{name}={value} is not valid for {owner}. {reason}.") from None
        except PydanticSchemaGenerationError:
            pass  # a type that only the target itself can judge


def _check_against_libraries(recipe: Recipe) -> None:
    import torch

    from classlab.models.pretrained import timm_backbone, timm_config
    from classlab.models.store import model_file
    from classlab.training.stages import parameter_groups

    model, data = recipe.model, recipe.data
    if model.weights:
        model_file(model.weights)
    elif model.pretrained and not model.takes("pretrained"):
        raise ClasslabError(f"{model.name} has no pretrained weights. Try model=resnet18, or model.weights=RUN_DIR.")
    if model.function() is timm_backbone:
        timm_config(model.name)
    if data.takes("path") and not data.path:
        raise ClasslabError("data.path needs a value. Add data.path=... to the command.")
    if data.takes("path") and not Path(str(data.path)).exists():
        raise ClasslabError(f"There is no file or folder {data.path}. Check data.path.")
    if data.path and not data.takes("path"):
        raise ClasslabError(f"data={data.name} does not read data.path. Add data=folder or data=csv.")
    optimizer = recipe.optimizer
    groups = parameter_groups(torch.nn.ParameterList([torch.zeros(1, 1)]), optimizer.lr, optimizer)
    try:
        optimizer.build(groups)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ClasslabError(f"The optimizer's settings are not valid: {first_line(error)}.") from None
