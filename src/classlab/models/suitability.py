"""Whether a recipe's settings would do to this network what they say."""

import torch
from torch import Tensor, nn

from classlab.errors import ClasslabError, first_line
from classlab.models.classifier import Classifier
from classlab.recipe import Recipe
from classlab.terminal import warn

UNEQUAL_ROWS = 1.2  # as a ratio of norms; averaging the weights leaves equal ones a little apart


def require_trainable(model: Classifier, recipe: Recipe) -> None:
    for name, layer in model.backbone.named_modules():
        if name in recipe.strategy.freeze and isinstance(layer, nn.Identity):
            raise ClasslabError(f"strategy.freeze names {name}, which is the head or does nothing. Leave it out.")
    if recipe.optimizer.arguments.get("relative") and recipe.strategy.head_share < 1:
        matrices = _learning_matrices(model, recipe)
        if zero := next((name for name, weight in matrices.items() if not weight.any()), None):
            warn(f"{zero} starts at zero, where steps relative to its norm leave it. Set optimizer.relative=false.")
        if recipe.optimizer.arguments.get("equal_rows") and recipe.model.starts_trained:
            _require_equal_rows(matrices, recipe)
    if recipe.trainer.start_scale < 1:
        _require_any_size(model, round(model.preprocessing.size * recipe.trainer.start_scale))


def _learning_matrices(model: Classifier, recipe: Recipe) -> dict[str, Tensor]:
    whitening, frozen = model.whitening_layer(), tuple(f"{name}." for name in recipe.strategy.freeze)
    return {
        name: weight.detach()
        for name, weight in model.backbone.named_parameters()
        if weight.ndim > 1 and weight.requires_grad and not name.startswith(frozen)
        if not (whitening and weight is whitening.weight)
    }


def _require_equal_rows(matrices: dict[str, Tensor], recipe: Recipe) -> None:
    """Where BatchNorm follows the batches, it may make up for the change. So then this only warns."""
    norms = [weight.flatten(1).norm(dim=1) for weight in matrices.values()]
    if any(rows.max() > UNEQUAL_ROWS * rows.min() for rows in norms):
        problem = f"optimizer.equal_rows rescales the trained filters of {recipe.model.name}. Set it to false."
        if recipe.model.pretrained or recipe.strategy.freeze_statistics:
            raise ClasslabError(problem)
        warn(problem)


@torch.no_grad()
def _require_any_size(model: Classifier, smallest: int) -> None:
    try:
        model.head(model.backbone(torch.zeros(2, len(model.preprocessing.mean), smallest, smallest)))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise ClasslabError(
            f"{model.architecture.name} cannot start with {smallest} px images ({first_line(error)}). "
            "Raise trainer.start_scale; a network of fixed size needs 1."
        ) from error
