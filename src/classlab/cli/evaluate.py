"""`classlab evaluate`."""

from pathlib import Path

from classlab.cli.options import model_parser
from classlab.display import accuracy_text, show_classes
from classlab.errors import ClasslabError
from classlab.run import Run
from classlab.terminal import say

MISTAKES = 10


def main(arguments: list[str]) -> None:
    parser = model_parser("evaluate", "Score a saved model on its own test set, or on other labelled images.")
    parser.add_argument("--data", type=Path, help="a folder with one subfolder for each class, or a CSV table")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    from classlab.assess import assess_files, assess_own
    from classlab.predictor import Predictor
    from classlab.training.evaluate import confusion_matrix, score, surest_mistakes

    predictor = Predictor(options.run, options.device, options.config_dir)
    run = Run.that_made(options.run)
    if options.data:
        found = assess_files(predictor, options.data, run)
    elif run:
        found = assess_own(predictor, run, options.config_dir)
    else:
        raise ClasslabError(f"{options.run} is not with its run, so its test set is unknown. Add --data DIR.")
    scores, classes = score(found.logits, found.labels), predictor.classes
    show_classes(confusion_matrix(found.logits, found.labels).tolist(), classes)
    for at in surest_mistakes(found.logits, found.labels, MISTAKES).tolist() if found.paths else []:
        chance, said = found.logits[at].softmax(0).max(0)
        say("Mistake", f"{found.paths[at]}: {classes[found.labels[at]]}, taken for {classes[said]} ({chance:.0%})")
    say("Images", f"{len(found.labels):,}: {found.description}")
    say("Accuracy", accuracy_text(scores, len(found.labels)), "bold green")
    say("Balanced", f"{scores['balanced_accuracy']:.2%}")
    say("Loss", f"{scores['loss']:.4f}")
    unfinished = run is not None and run.summary().get("status") != "finished"
    if caveats := found.caveats + ["a run that has not finished"] * unfinished:
        say("With", "; ".join(caveats))
