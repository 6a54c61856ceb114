"""`classlab predict`."""

import csv
import io
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from classlab.cells import for_spreadsheet, for_terminal
from classlab.checks import check_top_k
from classlab.cli.options import model_parser, prepare_output
from classlab.cli.receipts import PREDICTIONS
from classlab.errors import ClasslabError
from classlab.files import atomic_file
from classlab.run import Run
from classlab.terminal import progress, say, warn

if TYPE_CHECKING:
    from classlab.predictor import Prediction


def main(arguments: list[str]) -> None:
    parser = model_parser("predict", "Label images. Exits with 1, after doing the rest, if any file is unreadable.")
    parser.add_argument("inputs", metavar="FILE_OR_DIR", type=Path, nargs="+")
    parser.add_argument("--output", "-o", type=Path, help="a .csv or .json file; default: the terminal")
    parser.add_argument("--top-k", "-k", type=int, default=1, help="classes for each image; default: 1")
    parser.add_argument("--device", default="auto")
    options = parser.parse_intermixed_args(arguments)
    check_top_k(options.top_k)
    if missing := [path for path in options.inputs if not path.exists()]:
        raise ClasslabError(f"There is no file or folder {missing[0]}. Check the path.")
    if options.output:
        prepare_output(options.output, (".csv", ".json"))
        _spare_labels(options.output, Run.around(options.run))
    from classlab.predictor import Predictor

    predictor = Predictor(options.run, options.device, options.config_dir)
    counts: Counter[str] = Counter()

    def readable() -> Iterator[Prediction]:
        for prediction in predictor.stream(options.inputs, options.top_k):
            if not prediction.error:
                counts["labelled"] += 1
                yield prediction
            elif not (options.output and prediction.path and prediction.path.resolve() == options.output.resolve()):
                counts["unreadable"] += 1
                warn(f"Skipped {prediction.path}: {prediction.error}.")
        if not counts["labelled"]:
            raise ClasslabError("No readable images were found. Give image files, or folders that hold some.")

    if options.output:
        _save(readable(), options.output)
        say("Saved", f"{options.output}: {counts['labelled']:,} images")
    else:
        for prediction in readable():
            ranking = "  ".join(f"{label} {chance:.1%}" for label, chance in prediction.top)
            print(for_terminal(f"{prediction.path}  {ranking}"))
    if counts["unreadable"]:
        warn(f"{counts['unreadable']:,} of {counts.total():,} files could not be read.")
        sys.exit(1)


def _spare_labels(output: Path, run: Run) -> None:
    """Earlier predictions may be overwritten, but never someone's labels or corrections."""
    if run.summary() and run.recipe().data.path == str(output.resolve()):
        raise ClasslabError(f"{output} holds the labels that this run trained on. Choose another --output.")
    PREDICTIONS.require_replaceable(output)


def _save(predictions: Iterator[Prediction], path: Path) -> None:
    write = _write_csv if path.suffix.lower() == ".csv" else _write_json
    with atomic_file(path) as file, progress("Predicting", None) as advance:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        write((advance(1) or prediction for prediction in predictions), text)
        text.detach()
        PREDICTIONS.require_replaceable(path)  # again, since predicting may have taken long
    PREDICTIONS.keep(path)


def _write_csv(predictions: Iterator[Prediction], file: TextIO) -> None:
    writer = csv.writer(file)
    for number, prediction in enumerate(predictions):
        if number == 0:
            ranks = ["", *(f"_{rank + 1}" for rank in range(1, len(prediction.top)))]
            writer.writerow(["path", *(name + rank for rank in ranks for name in ("label", "confidence"))])
        cells = [cell for label, chance in prediction.top for cell in (label, f"{chance:.6f}")]
        writer.writerow(map(for_spreadsheet, [str(prediction.path), *cells]))


def _write_json(predictions: Iterator[Prediction], file: TextIO) -> None:
    for number, prediction in enumerate(predictions):
        top = [{"label": label, "confidence": round(chance, 6)} for label, chance in prediction.top]
        record = {"path": str(prediction.path), **top[0], "top": top}
        file.write(("," if number else "[") + "\n" + json.dumps(record, ensure_ascii=False))
    file.write("\n]\n")
