"""Train image classifiers fast, with numbers that you can trust."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from classlab.errors import ClasslabError, explained

if TYPE_CHECKING:  # imported late, so that the command starts without torch
    from classlab.predictor import Predictor
    from classlab.run import Run

__all__ = ["ClasslabError", "load", "train"]


def train(*overrides: str, config_dir: str | Path | None = None) -> Run:
    """Train one run. The overrides are the command line's: `train("model=lenet5", "optimizer.lr=1e-3")`."""
    from classlab.cli.train import train_one

    if not all(isinstance(override, str) for override in overrides):
        raise ClasslabError(
            'Give each override as a string, as in train("seed=1", "model=lenet5"). Unpack a list with *.'
        )
    with explained():
        run = train_one(list(overrides), _folders(config_dir))
    return replace(run, folder=run.folder.absolute())  # a notebook may change its working folder


def load(location: str | PathLike[str], device: str = "auto", config_dir: str | Path | None = None) -> Predictor:
    """The model in a run's folder, or in a model.safetensors file, ready to predict."""
    from classlab.predictor import Predictor

    with explained():
        return Predictor(Path(location), str(device), _folders(config_dir))


def _folders(config_dir: str | Path | None) -> list[Path]:
    return [Path(config_dir).expanduser()] if config_dir else []
