"""One ONNX file that goes from RGB pixels of any size to class probabilities."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from classlab.data.augment import greyscale
from classlab.errors import ClasslabError, first_line
from classlab.files import atomic_file
from classlab.models.classifier import Classifier

TOLERANCE = 0.01  # in a log-probability


class FromPixels(nn.Module):
    """A classifier behind the resizing that `decode` does for it in training."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        height, width, channels = self.model.preprocessing.stored_shape
        pixels = greyscale(images.float()) if channels == 1 else images.float()
        planes = F.interpolate(pixels.permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True)
        return self.model(planes.permute(0, 2, 3, 1)).softmax(1)


def export_onnx(model: Classifier, path: Path) -> float:
    """Write the file once ONNX Runtime agrees with PyTorch on it. Returns their largest difference."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ImportError as error:
        raise ClasslabError(
            f"Export needs {error.name}. In the checkout, with Python 3.14, run: pip install -e '.[onnx]'"
        ) from None

    network = FromPixels(model).eval()
    proto = _trace(network)
    about = {"labels": model.classes, "preprocessing": model.preprocessing.model_dump()}
    for key, value in about.items():
        proto.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    content = proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    height, width, _ = model.preprocessing.stored_shape
    worst = 0.0
    for images in (_probe(1, height, width), _probe(3, 2 * height + 7, 3 * width), _probe(2, height // 2 + 1, width)):
        with torch.no_grad():
            expected = network(images)
        found = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        difference = ((found + 1e-6).log() - (expected + 1e-6).log()).abs().max().item()
        if not difference <= TOLERANCE:
            raise ClasslabError(
                f"ONNX Runtime and PyTorch disagree on this model (log-probabilities differ by {difference:.3g}), "
                "so nothing was written. Use classlab predict, or choose another architecture."
            )
        worst = max(worst, (found - expected).abs().max().item())
    with atomic_file(path) as file:
        file.write(content)
    return worst


def _trace(network: FromPixels) -> Any:
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                (_probe(2, 61, 47),),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=[{0: "batch", 1: "height", 2: "width"}],
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise ClasslabError(f"PyTorch cannot export this model: {cause}. Use classlab predict.") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return proto


def _probe(count: int, height: int, width: int) -> Tensor:
    """Smooth random pictures, which move a network's output more than noise does."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return (255 * F.interpolate(coarse, (height, width), mode="bilinear")).byte().permute(0, 2, 3, 1).contiguous()
