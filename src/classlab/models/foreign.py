"""Weights that other programs saved."""

import argparse
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from classlab.errors import ClasslabError

# Where checkpoints keep their weights. Averages come first, as in timm.
ENTRIES = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")


class Misfit(RuntimeError):
    """The weights were made for another network."""


type Loaded = tuple[nn.Module, list[str], list[str]]  # a network, the names that a file lacks, and those left over


def load_foreign(file: Path, load: Callable[[dict[str, Any]], Loaded]) -> nn.Module:
    """The network that `load` fills from the file."""
    failures: list[tuple[float, str]] = []
    for weights in _unwrappings(_read(file)):
        try:
            network, missing, surplus = load(weights)
        except Exception as error:  # timm's conversions raise all sorts on names that they do not expect
            failures.append((0 if "size mismatch" in str(error) else math.inf, str(error)))
            continue
        if not missing:
            _refuse_skipped_layers(list(network.state_dict()), surplus)
            return network
        failures.append((len(missing), f"it lacks {len(missing):,} of the backbone's tensors, such as {missing[0]}"))
    raise Misfit(min(failures, key=lambda failure: failure[0])[1])


def _refuse_skipped_layers(names: list[str], surplus: list[str]) -> None:
    """ResNet-18 finds all its tensors in ResNet-34's file. Only at a network's end may further layers go unused."""
    unnumbered = partial(re.sub, r"\d+", "")
    kinds = set(map(unnumbered, names))
    paths = [name.split(".") for name in names]
    further = [name for name in surplus if unnumbered(name) in kinds]
    ends_alike = bool(names) and unnumbered(paths[-1][0]) in {unnumbered(name.split(".")[0]) for name in further}
    for name in further:
        shared = [len(list(takewhile(bool, map(eq, name.split("."), path, strict=False)))) for path in paths]
        # Its nearest neighbours must be the network's last layers. Those of a flat `conv3` are `conv1` and `conv2`.
        if shared[-1] < max(shared) or not (max(shared) or ends_alike):
            raise Misfit(f"it is of a deeper network, with {name}")


def _read(file: Path) -> dict[str, Any]:
    remedy = "Save one with torch.save(model.state_dict(), FILE)."
    stored: Any
    try:
        if file.suffix == ".safetensors":
            stored = safetensors.torch.load_file(file)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # scripts keep their arguments beside it
                stored = torch.load(file, map_location="cpu", weights_only=True)
    except OSError, MemoryError:
        raise
    except Exception as error:
        raise ClasslabError(f"{file} is damaged, or holds more than a plain state dict. {remedy}") from error
    if not (isinstance(stored, dict) and stored):
        raise ClasslabError(f"{file} holds no state dict. {remedy}")
    if {"format", "origin"} <= stored.keys():
        raise ClasslabError(f"{file} only serves to resume its run. Give model.weights the run's folder.")
    entries = (stored[key] for key in ENTRIES if isinstance(stored.get(key), dict) and stored[key])
    return {str(name): value for name, value in next(entries, stored).items()}


def _unwrappings(weights: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """As they are, then without each prefix that most names share: it may be a wrapper's, or the network's own."""
    yield weights
    for prefix, count in Counter(name[: name.find(".") + 1] for name in weights).items():
        if prefix and count > len(weights) / 2:
            inner = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
            yield from _unwrappings(inner)
