"""model.safetensors: the weights, and all that is needed to use them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from classlab.data.split import digest
from classlab.errors import ClasslabError, first_line
from classlab.files import atomic_file
from classlab.models.classifier import Classifier, Preprocessing, build_network
from classlab.recipe import Model
from classlab.run import FORMAT, Run, check_format
from classlab.seeds import generators_restored, same_draws
from classlab.trust import require_trusted

Weights = dict[str, torch.Tensor]
FAITHFUL = 0.01  # of the outputs' norm; well above a GPU's rounding


@dataclass(frozen=True)
class StoredModel:
    architecture: Model
    preprocessing: Preprocessing
    classes: list[str]
    weights: Weights


def save_model(model: Classifier, path: Path) -> None:
    start = {"weights": None, "pretrained": model.architecture.starts_trained}  # the path is the author's business
    described = {
        "format": FORMAT,
        "classes": model.classes,
        "architecture": model.architecture.model_dump(by_alias=True) | start,
        "preprocessing": model.preprocessing.model_dump(),
    }
    weights = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(weights, {key: json.dumps(value) for key, value in described.items()}))


def model_file(location: str | Path) -> Path:
    """The model file that `location`, a run folder or the file itself, stands for."""
    path = Path(location).expanduser()
    file = Run(path).model_path if path.is_dir() else path
    if not file.is_file():
        raise ClasslabError(f"There is no model at {file}. Give a finished run's folder, or a model file.")
    return file


def is_ours(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    with _readable(path), safe_open(path, "pt") as file:
        return "architecture" in (file.metadata() or {})


def read_model(path: Path) -> StoredModel:
    with _readable(path), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        check_format(json.loads(metadata["format"]), path)
        return StoredModel(
            Model.model_validate_json(metadata["architecture"]),
            Preprocessing.model_validate_json(metadata["preprocessing"]),
            json.loads(metadata["classes"]),
            {name: file.get_tensor(name) for name in file.keys()},  # noqa: SIM118 (not a dict)
        )


def load_model(location: str | Path, config_dirs: Sequence[Path] = (), trusted_target: str | None = None) -> Classifier:
    """The model in a run folder or a file, on the CPU, ready to predict. Needs no network."""
    path = model_file(location)
    stored = read_model(path)
    if stored.architecture.target != trusted_target:
        require_trusted("model", stored.architecture, config_dirs)
    shape = len(stored.preprocessing.mean), stored.preprocessing.size, len(stored.classes)
    with _readable(path), generators_restored():  # building draws numbers that a calling program may count on
        network = build_network(stored.architecture, *shape, pretrained=False)
        model = Classifier(stored.architecture, network, stored.preprocessing, stored.classes)
        load_weights(model, stored.weights)
    return model.eval()


@torch.no_grad()
def require_faithful(trained: Classifier, reloaded: Classifier, images: torch.Tensor) -> None:
    """A network may keep values outside its state dict, which building it again does not bring back."""
    outputs = []
    for model in (trained, reloaded):
        with same_draws(images.device):
            outputs.append(model.eval().head(model.features(images)))
    if torch.dist(*outputs) > FAITHFUL * outputs[0].norm():
        raise ClasslabError(
            f"Read back from its file, {trained.architecture.name} gives other outputs than it did in training. "
            "Keep its random or learnt values in parameters or persistent buffers, and then resume this run."
        )


def load_weights(module: torch.nn.Module, weights: Weights, strict: bool = True) -> tuple[list[str], list[str]]:
    """`load_state_dict`, also for layers that insist on the version marks which only their own state dict carries."""
    marked = module.state_dict()
    marked.clear()
    marked.update(weights)
    return module.load_state_dict(marked, strict)


def weights_digest(module: torch.nn.Module) -> str:
    tensors = (tensor.cpu().flatten().view(torch.uint8) for tensor in module.state_dict().values())
    return digest(*(digest(tensor.numpy()) for tensor in tensors))


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ClasslabError(
            f"{path} is damaged, or not a classlab model ({first_line(error)}). Use a run's model.safetensors."
        ) from error
