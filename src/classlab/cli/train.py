"""`classlab train`: one run, a resumed run, or whatever else Hydra's command line asks for."""

import os
import sys
from pathlib import Path

from classlab.checks import check_recipe
from classlab.cli.compose import (
    compose_config,
    own_hydra,
    quote_paths,
    refuse_overruled_groups,
    resumed_recipe,
    split_arguments,
    to_recipe,
)
from classlab.cli.hydra_app import run_hydra
from classlab.cli.usage import usage
from classlab.cores import team_size
from classlab.errors import ClasslabError
from classlab.provenance import Launch
from classlab.recipe import Recipe
from classlab.resume import has_recipe, require_same_photos
from classlab.run import Run
from classlab.terminal import warn


def main(arguments: list[str]) -> None:
    overrides, config_dirs, flags = split_arguments(arguments)
    if {"-h", "--help"} & set(flags):
        return print(usage(config_dirs))
    program = _program()
    if not flags and _wants_launcher(overrides):
        flags = ["--multirun"]  # Hydra uses a launcher only for sweeps, so this is a sweep of one
        if any(item.startswith("hydra.run.dir=") for item in overrides):
            overrides = [item.replace("hydra.run.dir=", "hydra.sweep.dir=") for item in overrides]
            overrides.append("hydra.sweep.subdir=.")
    if not flags:
        train_one(overrides, config_dirs, program)
    elif _resumed(overrides):
        raise ClasslabError("resume= continues one run, here. To continue a sweep, repeat it with its hydra.sweep.dir.")
    else:
        sweep = bool({"-m", "--multirun"} & set(flags))
        if sweep and team_size() > 1:
            raise ClasslabError("torchrun is for one run. Start a sweep without it: its jobs share out the GPUs.")
        if sweep and any(item.startswith("hydra.run.dir=") for item in overrides):
            warn("hydra.run.dir has no effect on a sweep, whose folder is hydra.sweep.dir.")
        refuse_overruled_groups(overrides, config_dirs)
        run_hydra(flags, quote_paths(overrides, sweep), Launch(program, config_dirs=config_dirs))


def train_one(overrides: list[str], config_dirs: list[Path], program: str = "classlab train") -> Run:
    typed = quote_paths([item for item in overrides if not item.startswith("resume=")])
    location = _resumed(overrides)
    with own_hydra():
        recipe, run = _resumed_run(location, typed, config_dirs) if location else _new_run(typed, config_dirs)
    check_recipe(recipe)
    if not location and has_recipe(run, recipe):  # `train` refuses any other
        require_same_photos(run, recipe, "hydra.run.dir", set())
    from classlab.job import train  # brings in torch, which a refusal should not wait for

    launch = Launch(program, [item for item in typed if not item.startswith("hydra")], config_dirs)
    return train(recipe, run.folder, launch)


def _resumed_run(location: str, overrides: list[str], config_dirs: list[Path]) -> tuple[Recipe, Run]:
    if not Path(location, "config.yaml").exists() and any(Path(location).glob("*/summary.json")):
        raise ClasslabError(f"{location} holds several runs. Give one, or repeat a sweep with its hydra.sweep.dir.")
    run = Run.open(location)
    return resumed_recipe(run, overrides, config_dirs), run


def _new_run(overrides: list[str], config_dirs: list[Path]) -> tuple[Recipe, Run]:
    config = compose_config(overrides, config_dirs)
    if config.hydra.sweeper.get("params") or _wants_launcher(overrides):
        raise ClasslabError("This config describes a sweep. Run it from the command line, with -m.")
    return to_recipe(config), Run(Path(config.hydra.run.dir).expanduser())


def _wants_launcher(overrides: list[str]) -> bool:
    return any(item.startswith(("hydra/launcher=", "hydra.mode=MULTIRUN")) for item in overrides)


def _program() -> str:
    """The start of a command that would run as this one does."""
    script = sys.argv[0] if Path(sys.argv[0]).name == "train.py" else None
    if (processes := team_size()) == 1:
        return f"python {script}" if script else "classlab train"
    here = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
    meeting = f"--rdzv-backend c10d --rdzv-endpoint {os.environ.get('MASTER_ADDR')}"
    nodes = f" --nnodes {processes // here} {meeting}" * (here < processes)
    return f"torchrun{nodes} --nproc-per-node {here} {script or '-m classlab train'}"


def _resumed(overrides: list[str]) -> str | None:
    typed = next((item.partition("=")[2] for item in overrides if item.startswith("resume=")), "null")
    if not (location := typed.strip("'\"")):
        raise ClasslabError("resume= has no folder after it. Give a run's folder, or leave it out.")
    return None if typed == "null" else location
