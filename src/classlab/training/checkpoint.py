"""checkpoint.pt: plain data that says exactly where training stands."""

import io
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from classlab.errors import ClasslabError, first_line
from classlab.files import atomic_file
from classlab.models.store import Weights
from classlab.run import FORMAT, Row, Run, check_format

ORIGINS = {
    "run": "it belongs to another run",
    "classes": "the class names have changed",
    "train": "the training images or their labels have changed",
    "val": "the validation images or their labels have changed",
    "test": "the test images or their labels have changed",
    "weights": "the weights that the model starts from have changed",
}


class Mismatch(ClasslabError):
    """The run is sound, but cannot continue on what is here now."""


@dataclass
class State:
    origin: dict[str, str]  # the run, its data and its first weights, which a resume must match
    epoch: int = 0  # epochs completed
    losses: list[float] = field(default_factory=list)  # one for each step done in the current epoch
    correct: int = 0  # in those steps
    seconds: float = 0.0  # spent on those steps
    rows: list[Row] = field(default_factory=list)
    # While the backbone is frozen these two hold the head alone, which keeps checkpoints small.
    model: Weights = field(default_factory=dict)
    best: Weights = field(default_factory=dict)
    best_epoch: int = 0
    optimizer: dict[str, Any] | None = None  # None between stages
    scaler: dict[str, Any] | None = None
    average: Weights = field(default_factory=dict)  # the stage's running average, if it keeps one
    history: dict[str, torch.Tensor] = field(default_factory=dict)  # the sampler's, with `trainer.focus`

    def epoch_rows(self) -> list[Row]:
        return [row for row in self.rows if "epoch" in row]

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()  # torch's own writer hides why a write failed
        optimizer = tree_map_only(np.generic, np.generic.item, self.optimizer)  # `load` takes no NumPy numbers
        torch.save({"format": FORMAT, **vars(self), "optimizer": optimizer}, buffer)
        with atomic_file(path) as file:
            file.write(buffer.getbuffer())

    @classmethod
    def load(cls, path: Path) -> State:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load checks no checksums
                    raise ValueError("wrong checksum")
            stored = dict(torch.load(path, map_location="cpu", weights_only=True))
            if "format" in stored:
                check_format(stored.pop("format"), path)
            return cls(**stored)
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, TypeError) as error:
            cause = "it holds more than plain data" if isinstance(error, pickle.UnpicklingError) else error
            raise ClasslabError(
                f"{path} is damaged, or not a classlab checkpoint ({first_line(Exception(cause))}). "
                "Restore it, or delete it to train this run again from the start."
            ) from error


def load_state(run: Run, origin: dict[str, str], alike: dict[str, str]) -> State:
    """The checkpoint's state, or a fresh one where there is no checkpoint yet. `alike` serves for `origin`."""
    if not run.checkpoint_path.exists():
        return State(origin)
    state = State.load(run.checkpoint_path)
    for key, change in ORIGINS.items():
        if state.origin.get(key) not in (origin.get(key), alike.get(key)):
            raise Mismatch(
                f"Cannot continue from {run.checkpoint_path}: {change}. Put back what was there, or start a new run."
            )
    return state
