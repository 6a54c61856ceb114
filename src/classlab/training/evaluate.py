"""Running a model over a split, and scoring what it says."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from classlab.data.cache import cached_array
from classlab.data.decode import DECODER_VERSION
from classlab.data.split import Split, digest
from classlab.hardware import Hardware, threads
from classlab.models.classifier import Classifier, lead
from classlab.models.store import weights_digest
from classlab.scores import balanced_accuracy
from classlab.terminal import progress
from classlab.training.team import Team

ALONE = Team()
CLOSE_CALL = 0.05  # a lead below this share of an image's range of logits; 16-bit rounding moves them by about 0.01


def inference_batch_size(model: Classifier, device: torch.device) -> int:
    """On a CPU, a batch whose activations stay in its cache; elsewhere, one that keeps the device busy."""
    pixels = 2**20 if device.type == "cpu" else 2**22
    return min(max(pixels // model.preprocessing.size**2, 1), 256 if device.type == "cpu" else 4096)


def predict_logits(
    model: Classifier, split: Split, hardware: Hardware, team: Team = ALONE, description: str = "Evaluating"
) -> Tensor:
    """Logits, on the CPU, for a split of images or of cached features. Each item is computed exactly once."""
    network = model.head if split.store.ndim == 2 else model
    logits = torch.zeros(len(split), len(model.classes))
    if len(mine := team.share(split.rows)):
        outputs = _outputs(model, network, replace(split, rows=mine), hardware, description)
        team.share(logits).copy_(torch.cat(list(outputs)))
    return team.total(logits)


def settled_logits(model: Classifier, split: Split, hardware: Hardware, team: Team = ALONE) -> Tensor:
    """Logits whose best class is the one that fp32 gives, at little more than the cost of `hardware.precision`."""
    logits = predict_logits(model, split, hardware, team, "Testing")
    if hardware.precision != "fp32":
        clear = lead(logits) > CLOSE_CALL * (logits.amax(1) - logits.amin(1)).clamp(min=4)
        close = (~clear).nonzero()[:, 0]
        exact = replace(hardware, precision="fp32")
        logits[close] = predict_logits(model, split.subset(close), exact, team, "Checking close calls")
    return logits


def cached_features(model: Classifier, split: Split, hardware: Hardware) -> Split:
    """The backbone's output for each image, computed once for all epochs, runs and sweep jobs."""

    def compute() -> Iterator[Tensor]:
        with threads(hardware.feature_threads or torch.get_num_threads()):
            yield from _outputs(model, model.features, split, hardware, "Computing features")

    # A user may have edited the network's code, which only its output shows. More threads would round it otherwise.
    with torch.no_grad(), threads(1):
        sample = model.eval().features(hardware.send(next(split.batches(2))))
    architecture = model.architecture
    key = [
        [architecture.target, architecture.name, architecture.arguments, weights_digest(model.backbone)],
        digest(sample.cpu().contiguous().numpy()),
        [
            model.preprocessing.model_dump(exclude={"views"}),
            split.fingerprint,
            DECODER_VERSION,
            hardware.precision,
            hardware.device.type,
        ],
    ]
    features = cached_array("features", key, lambda: (batch.cpu().numpy() for batch in compute()))
    return Split.whole(features.array, split.labels.cpu(), features.checksum)


def confusion_matrix(logits: Tensor, labels: Tensor) -> Tensor:
    classes = logits.shape[1]
    return (labels.cpu() * classes + logits.argmax(1)).bincount(minlength=classes**2).view(classes, classes)


def surest_mistakes(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """Their positions, the most confident first."""
    confidence, predicted = logits.softmax(1).max(1)
    wrong = predicted != labels
    return (confidence * wrong).argsort(descending=True)[: min(count, int(wrong.sum()))]


def score(logits: Tensor, labels: Tensor) -> dict[str, float]:
    confusion = confusion_matrix(logits, labels)
    return {
        "accuracy": confusion.trace().item() / len(labels),
        "loss": F.cross_entropy(logits, labels.cpu()).item(),
        "balanced_accuracy": balanced_accuracy(confusion.numpy()),
    }


def _outputs(
    model: Classifier, network: Callable[[Tensor], Tensor], split: Split, hardware: Hardware, description: str
) -> Iterator[Tensor]:
    model.eval()
    size = 4096 if split.store.ndim == 2 else inference_batch_size(model, hardware.device)
    with progress(description, len(split)) as advance:
        for inputs in split.batches(size):
            with torch.no_grad(), hardware.autocast():
                output = network(hardware.send(inputs)).float()
            yield output
            advance(len(inputs))
