"""What a run tells the user: the plan, a line an epoch, and the result."""

from typing import Any

from classlab.run import Row, Run
from classlab.scores import interval, per_class
from classlab.terminal import console, say, show_table

SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}
EPOCH_COLUMNS = {
    "epoch": ("epoch", "d"),
    "stage": ("stage", "s"),
    "train_loss": ("train loss", ".4f"),
    "train_accuracy": ("train acc", ".2%"),
    "val_loss": ("val loss", ".4f"),
    "val_accuracy": ("val acc", ".2%"),
    "val_balanced_accuracy": ("val balanced", ".2%"),
    "test_accuracy": ("test acc", ".2%"),
    "seconds": ("seconds", ".1f"),
}


def show_plan(summary: dict[str, Any], run: Run) -> None:
    counts = ", ".join(f"{count:,} {SPLIT_TITLES[name]}" for name, count in summary["counts"].items() if count)
    model, hardware = summary["model"], summary["hardware"]
    say("Data", f"{summary['data']['name']}: {len(summary['classes'])} classes; {counts} images")
    say("Classes", ", ".join(summary["classes"][:10]) + ", ..." * (len(summary["classes"]) > 10))
    say(
        "Model",
        f"{model['name']}: {model['parameters']:,} parameters, {model['image_size']} px, {model['start']}",
    )
    processes = f", {hardware['processes']} processes" * (hardware["processes"] > 1)
    threads = f"{hardware['threads']} thread{'s' * (hardware['threads'] > 1)}"
    say("Device", f"{hardware['device']} ({hardware['name']}), {hardware['precision']}, {threads}{processes}")
    say("Training", summary["training"])
    for stage in summary["stages"]:
        backbone = f"{stage['backbone_lr']:.3g}" if stage["backbone_lr"] else "frozen"
        epochs = f"{stage['epochs']} epoch{'s' * (stage['epochs'] > 1)}"
        say(
            "Stage",
            f"{stage['name']}: {epochs}; base rates: head {stage['head_lr']:.3g}, backbone {backbone}",
        )
    say("Folder", str(run.folder))
    for notice in summary["notices"]:
        say("Note", notice, "yellow")
    console.print()


def show_epoch(row: Row, with_header: bool, balanced: bool) -> None:
    shown = row.keys() if balanced else row.keys() - {"val_balanced_accuracy"}
    columns = [(title, format(row[key], spec)) for key, (title, spec) in EPOCH_COLUMNS.items() if key in shown]
    if with_header:
        console.print("  ".join(title for title, _ in columns), style="bold")
    console.print("  ".join(cell.rjust(len(title)) for title, cell in columns))


def show_result(summary: dict[str, Any]) -> None:
    console.print()
    for name in ("val", "test"):
        if found := summary[name]:
            text = accuracy_text(found, summary["counts"][name])
            if abs(found["balanced_accuracy"] - found["accuracy"]) > 5e-5:
                text += f", balanced {found['balanced_accuracy']:.2%}"
            say(name.title(), text, "bold green" if name == "test" or not summary["test"] else "")
    if summary["caveats"]:
        say("With", "; ".join(summary["caveats"]))
    if plain := summary.get("without_tta"):
        say("Without", f"test-time augmentation: {plain['accuracy']:.2%}")
    if summary["mark"] is not None and summary["test"]:
        passed = summary["test"]["accuracy"] > summary["mark"]
        mark = f"over {mark_text(summary['mark'])} on {summary['data']['name']}"
        say("Mark", f"{mark}: {'passed' if passed else 'missed'}", "" if passed else "red")
    seconds = summary["seconds"]
    say("Time", f"{seconds['total']:.1f} s, of which {seconds['train']:.1f} s in training steps")


def mark_text(mark: float) -> str:
    return f"{100 * mark:g}%"


def accuracy_text(scores: dict[str, float], images: int) -> str:
    low, high = interval(scores["accuracy"], images)
    return f"{scores['accuracy']:.2%} (95% interval {low:.1%} to {high:.1%})"


def show_classes(confusion: list[list[int]], classes: list[str]) -> None:
    rows = [[found.name, *found.cells()] for found in per_class(confusion, classes)]
    show_table(["Class", "Images", "Precision", "Recall", "F1"], rows)
