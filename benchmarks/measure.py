"""Timing whole processes."""

import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from classlab.run import Run


@dataclass
class Measurement:
    seconds: float
    gigabytes: float  # the peak of private memory, over the process and its children
    train_seconds: float = 0
    accuracy: float = 0
    accuracy_without_tta: float = 0
    folder: Path | None = None


def measure(*command, code=0, **environment):
    """Run `python COMMAND`. A last line of JSON adds to the result."""
    started, peak, bound = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as output:
        words, variables = [sys.executable, *map(str, command)], os.environ | environment
        process = psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT, env=variables)
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.2)
                break
            with suppress(psutil.Error, OSError):
                family = [process, *process.children(recursive=True)]
                # The exact count holds a process up, so it is taken only when a quick one has risen.
                if (resident := sum(member.memory_info().rss for member in family)) > 1.01 * bound:
                    peak, bound = max(peak, sum(map(own_bytes, family))), resident
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if status != code:
        sys.exit(f"{' '.join(words)} failed:\n{text[-2000:]}")
    last = text.strip().rpartition("\n")[2]
    return Measurement(seconds, peak / 1e9, **(json.loads(last) if last.startswith("{") else {}))


def own_bytes(process):
    """Its memory that no file backs, on Linux. A page that forked processes share is divided among them."""
    found = re.search(r"Pss_Anon: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
    return 1024 * int(found[1]) if found else 0


def classlab(*arguments, **environment):
    return measure("-m", "classlab", *arguments, **environment)


def train(*overrides, **environment):
    folder = Path(f"run-{secrets.token_hex(4)}")
    result = classlab("train", *overrides, f"hydra.run.dir={folder}", **environment)
    summary = Run(folder).summary()
    result.train_seconds, result.folder = summary["seconds"]["train"], folder
    result.accuracy = (summary["test"] or summary["val"] or {}).get("accuracy", 0)
    result.accuracy_without_tta = summary.get("without_tta", {}).get("accuracy", 0)
    return result


def sweep(*overrides, **environment):
    return classlab("train", "-m", *overrides, f"hydra.sweep.dir=sweep-{secrets.token_hex(4)}", **environment)


def in_turn(contenders, repeats):
    """Each contender's medians. They take turns, so that a noisy minute touches all of them."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    fields = ("seconds", "gigabytes", "train_seconds", "accuracy", "accuracy_without_tta")
    return {
        name: Measurement(*(statistics.median(getattr(found[name], field) for found in rounds) for field in fields))
        for name in contenders
    }


def show(title, results, by="seconds"):
    """A Markdown table, with each row's time as a multiple of the first row's."""
    print(f"\n{title}\n\n| | Process | Training | Accuracy | Memory | Ratio |\n| --- |" + " ---: |" * 5)
    first = getattr(next(iter(results.values())), by)
    for name, found in results.items():
        training = f"{found.train_seconds:.1f} s" if found.train_seconds else ""
        accuracy = f"{found.accuracy:.2%}" if found.accuracy else ""
        accuracy += f" ({found.accuracy_without_tta:.2%} without TTA)" if found.accuracy_without_tta else ""
        cells = f"{found.seconds:.1f} s | {training} | {accuracy} | {found.gigabytes:.1f} GB"
        print(f"| {name} | {cells} | {getattr(found, by) / first:.2f} |", flush=True)
