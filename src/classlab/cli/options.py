"""Arguments that several commands share."""

import argparse
from pathlib import Path

from classlab.errors import ClasslabError


def model_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"classlab {command}", description=description)
    parser.add_argument("run", metavar="RUN_DIR", type=Path, help="a run's folder, or a model.safetensors file")
    parser.add_argument(
        "--config-dir", type=Path, action="append", default=[], help="your YAML files, if the model is your own"
    )
    return parser


def prepare_output(path: Path, suffixes: tuple[str, ...]) -> None:
    """The suffix is checked so that a slip cannot overwrite a photo or a model."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ClasslabError(f"Cannot write {path}. Give --output a file that ends in {' or '.join(suffixes)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
