"""`classlab export`."""

from pathlib import Path

from classlab.cli.options import model_parser, prepare_output
from classlab.terminal import say


def main(arguments: list[str]) -> None:
    parser = model_parser("export", "Write one ONNX file with the resize rule, normalisation and labels inside.")
    parser.add_argument("--output", "-o", type=Path, default=Path("model.onnx"), help="default: model.onnx")
    options = parser.parse_args(arguments)
    prepare_output(options.output, (".onnx",))
    from classlab.export import export_onnx
    from classlab.models.store import load_model

    difference = export_onnx(load_model(options.run, options.config_dir), options.output)
    say("Saved", f"{options.output} ({options.output.stat().st_size / 1e6:.1f} MB)")
    say("Input", "images: uint8 RGB as (batch, height, width, 3), of any size")
    say("Output", "probabilities: (batch, classes), in the order of the metadata's labels")
    say("Checked", f"ONNX Runtime's probabilities are within {difference:.1e} of PyTorch's")
