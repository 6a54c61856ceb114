"""`classlab train`: one run, a resumed run, or whatever else Hydra's command line asks for."""

import argparse
import sys
from pathlib import Path

from omegaconf import DictConfig

from classlab.checks import check_recipe
from classlab.cli.compose import compose_config, quote_paths, resumed_recipe, to_recipe
from classlab.cli.hydra_app import run_hydra
from classlab.errors import ClasslabError
from classlab.provenance import Launch
from classlab.recipe import Recipe
from classlab.run import Run


def main(arguments: list[str]) -> None:
    overrides, config_dirs, flags = split_arguments(arguments)
    program = f"python {sys.argv[0]}" if Path(sys.argv[0]).name == "train.py" else "classlab train"
    launch = Launch(program, [item for item in overrides if not item.startswith("hydra.")], config_dirs)
    resume = next((item.partition("=")[2] for item in overrides if item.startswith("resume=")), "null")
    if flags:
        run_hydra(flags, overrides, launch)
    elif resume != "null":
        run = Run.open(resume.strip("'\"").replace('\\"', '"'))
        typed = [item for item in overrides if not item.startswith("resume=")]
        start(resumed_recipe(run, typed, config_dirs), run.folder, launch)
    elif _needs_launcher(config := compose_config(overrides, config_dirs), overrides):
        run_hydra(["--multirun"], overrides, launch)
    else:
        recipe = to_recipe(config)
        start(recipe, Path(config.hydra.run.dir).expanduser(), launch)


def split_arguments(arguments: list[str]) -> tuple[list[str], list[Path], list[str]]:
    """Overrides, the user's config folder, and the flags that are Hydra's to handle."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    known, rest = parser.parse_known_args(arguments)
    overrides = [item for item in rest if not item.startswith("-") and ("=" in item or item.startswith("~"))]
    flags = [item for item in rest if item not in overrides]
    if flags and not flags[0].startswith("-"):
        raise ClasslabError(f"Cannot read {flags[0]}. Write settings as KEY=VALUE, such as model=lenet5.")
    sweep = bool({"-m", "--multirun"} & set(flags))
    return quote_paths(overrides, sweep), [known.config_dir] if known.config_dir else [], flags


def start(recipe: Recipe, folder: Path, launch: Launch) -> Run:
    check_recipe(recipe)
    from classlab.job import train  # brings in torch, which a refusal should not wait for

    return train(recipe, folder, launch)


def _needs_launcher(config: DictConfig, overrides: list[str]) -> bool:
    return "MULTIRUN" in str(config.hydra.mode) or any(item.startswith("hydra/launcher=") for item in overrides)
