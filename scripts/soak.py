"""Kill a two-stage run with SIGKILL at random moments, resume it each time, and compare it with one left in peace.

Usage: python scripts/soak.py [--kills 50] [--epochs 60] [--seed 0]
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import classlab
from classlab.run import Run
from classlab.terminal import console

COMMON = ["logger=none", "report=false", "data.limit=600", "data.test_limit=100", "trainer.threads=1"]


def train(*overrides: str) -> None:
    console.quiet = True
    classlab.train(*overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 50), ("epochs", 60), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    processes = multiprocessing.get_context("forkserver")  # real processes, without the imports each time
    processes.set_forkserver_preload(["classlab.job", "classlab.cli.train", "torch._dynamo"])

    with tempfile.TemporaryDirectory() as scratch:
        start, whole, killed = (Run(Path(scratch, name)) for name in ("start", "whole", "killed"))
        train(*COMMON, "trainer.epochs=1", f"hydra.run.dir={start.folder}")
        recipe = [*COMMON, f"model.weights={start.folder}", "strategy=finetune", "strategy.head_augment=true"]
        recipe += ["augment=strong", f"trainer.epochs={options.epochs}", "trainer.checkpoint_minutes=0.0003"]
        recipe += ["trainer.focus=0.7", "trainer.average=0.1"]
        train(*recipe, f"hydra.run.dir={whole.folder}")
        epoch_seconds = whole.summary()["seconds"]["total"] / options.epochs

        kills = 0
        for epoch in sorted(chance.randrange(options.epochs * 5 // 6) for _ in range(options.kills)):
            begun = killed.config_path.exists()
            overrides = [f"resume={killed.folder}"] if begun else [*recipe, f"hydra.run.dir={killed.folder}"]
            (process := processes.Process(target=train, args=overrides)).start()
            while process.is_alive() and killed.summary().get("epochs_done", 0) < epoch:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 1.5 * epoch_seconds))  # in start-up, if that epoch is already past
            process.kill()
            process.join()
            kills += process.exitcode == -9
        train(f"resume={killed.folder}")

        torch.testing.assert_close(load_file(killed.model_path), load_file(whole.model_path), rtol=0, atol=0)
        last = [torch.load(run.checkpoint_path, weights_only=True)["model"] for run in (killed, whole)]
        torch.testing.assert_close(*last, rtol=0, atol=0)
        if [row["epoch"] for row in killed.rows() if "epoch" in row] != list(range(1, options.epochs + 1)):
            sys.exit("The log does not have one row for each epoch.")
        if kills != options.kills:
            sys.exit(f"Only {kills} of {options.kills} processes lived to be killed. Raise --epochs.")
        print(f"After {kills} kills the weights are identical, and each of {options.epochs} epochs has one row.")


if __name__ == "__main__":
    main()
