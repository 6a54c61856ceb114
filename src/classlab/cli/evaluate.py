"""`classlab evaluate`."""

from pathlib import Path

from classlab.cli.options import model_parser
from classlab.display import accuracy_text, show_classes
from classlab.terminal import say


def main(arguments: list[str]) -> None:
    parser = model_parser("evaluate", "Score a saved model on its own test set, or on other labelled images.")
    parser.add_argument("--data", type=Path, help="a folder with one subfolder for each class, or a CSV table")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    from classlab.assess import assess_files, assess_own
    from classlab.predictor import Predictor
    from classlab.training.evaluate import confusion_matrix, score

    predictor = Predictor(options.run, options.device, options.config_dir)
    folder = options.run if options.run.is_dir() else options.run.parent
    if options.data:
        found = assess_files(predictor, options.data, folder)
    else:
        found = assess_own(predictor, folder, options.config_dir)
    scores = score(found.logits, found.labels)
    show_classes(confusion_matrix(found.logits, found.labels).tolist(), predictor.classes)
    say("Images", f"{len(found.labels):,}: {found.description}")
    say("Accuracy", accuracy_text(scores, len(found.labels)), "bold green")
    say("Balanced", f"{scores['balanced_accuracy']:.2%}")
    say("Loss", f"{scores['loss']:.4f}")
    if found.caveats:
        say("With", "; ".join(found.caveats))
