"""Hydra's own entry point, for sweeps, launchers, --help and --cfg."""

import os
import sys
from dataclasses import replace
from functools import partial, update_wrapper
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from classlab.checks import check_recipe
from classlab.cli.compose import plain_errors, to_recipe
from classlab.files import CONF
from classlab.provenance import Launch


def run_hydra(flags: list[str], overrides: list[str], launch: Launch) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, so that we can word them
    folders = [f"--config-dir={folder}" for folder in launch.config_dirs]
    sys.argv[1:] = [*overrides, *folders, *flags]
    task = update_wrapper(partial(run_job, launch=launch), run_job)
    with plain_errors(overrides, launch.config_dirs):
        hydra.main(str(CONF), "config", version_base="1.3")(task)()


def run_job(config: DictConfig, launch: Launch) -> float | None:
    """One job of a sweep. Returns its validation accuracy, for sweepers that optimise."""
    from classlab.job import train

    recipe, job = to_recipe(config), HydraConfig.get()
    check_recipe(recipe)
    folder = Path(job.runtime.output_dir)
    launch = replace(launch, overrides=list(job.overrides.task), group=folder.parent.name)
    return (train(recipe, folder, launch).summary()["val"] or {}).get("accuracy")
