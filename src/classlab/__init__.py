"""Train image classifiers fast, with numbers that you can trust."""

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

    with explained():
        return train_one(list(overrides), [Path(config_dir)] if config_dir else [])


def load(location: str | Path, device: str = "auto", config_dir: str | Path | None = None) -> Predictor:
    """The model in a run's folder, or in a model.safetensors file, ready to predict."""
    from classlab.predictor import Predictor

    with explained():
        return Predictor(location, device, [Path(config_dir)] if config_dir else [])
