"""`classlab milestones`: run recipes, each in its own process, and check them against their marks."""

import argparse
import secrets
import subprocess
import sys
import time
from pathlib import Path

from classlab.display import mark_text
from classlab.run import Run
from classlab.terminal import console, show_table

QUICK = ["lenet5_cifar10", "resnet18_cifar10", "frozen_cifar10"]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("classlab milestones", description="Exits with 1 if any recipe misses its mark.")
    parser.add_argument("words", nargs="*", metavar="NAME|KEY=VALUE", help=f"default: {' '.join(QUICK)}")
    words = parser.parse_args(arguments).words
    overrides = [word for word in words if "=" in word]
    rows, results = [], []
    for name in [word for word in words if "=" not in word] or QUICK:
        console.print(f"\n{name}", style="bold underline")
        result, cells = _attempt(name, overrides)
        rows.append([name, *cells, result])
        results.append(result)
    show_table(["Recipe", "Data", "With", "Mark", "Test accuracy", "Time", "Result"], rows, left=3)
    sys.exit(1 if {"miss", "failed"} & set(results) else 0)


def _attempt(name: str, overrides: list[str]) -> tuple[str, list[str]]:
    fresh = Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{name}_{secrets.token_hex(3)}")
    folder = dict(item.split("=", 1) for item in overrides).get("hydra.run.dir", str(fresh))
    command = [
        sys.executable,
        "-m",
        "classlab",
        "train",
        f"experiment={name}",
        *overrides,
        f"hydra.run.dir={folder}",
    ]
    started = time.monotonic()
    with subprocess.Popen(command) as process:
        try:
            process.wait()
        except KeyboardInterrupt:  # the run got the same Ctrl-C, and is saving its checkpoint
            process.wait()
            raise
    seconds = f"{time.monotonic() - started:.1f} s"
    summary = Run(Path(folder)).summary()
    if process.returncode or not summary.get("test"):
        return "failed", ["", "", "", "", seconds]
    mark, accuracy = summary["mark"], summary["test"]["accuracy"]
    result = "done" if mark is None else "pass" if accuracy > mark else "miss"
    scored_on = summary["data"]["name"], "; ".join(summary["caveats"])
    return result, [*scored_on, "none" if mark is None else mark_text(mark), f"{accuracy:.2%}", seconds]
