"""Hydra's own entry point, for sweeps, launchers and --cfg."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from classlab.checks import check_recipe
from classlab.cli.compose import plain_errors, refuse_hidden_options, refuse_overruled_groups, to_recipe, unchecked_help
from classlab.cli.receipts import COMPARISONS
from classlab.errors import ClasslabError
from classlab.files import CONF, write_text
from classlab.provenance import Launch
from classlab.resume import discard_other_dry_run, require_same_photos, require_same_recipe
from classlab.sweep import tables
from classlab.sweep.board import SweepJob
from classlab.sweep.results import compare
from classlab.terminal import console, say, warn


def run_hydra(flags: list[str], overrides: list[str], launch: Launch) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, so that we can word them
    sys.argv[1:] = [*overrides, *(f"--config-dir={folder.resolve()}" for folder in launch.config_dirs), *flags]
    sweep = Sweep(launch, overrides)
    try:
        with plain_errors(overrides, launch.config_dirs), unchecked_help():
            hydra.main(str(CONF), "config", version_base="1.3")(sweep.run_job)()
    except KeyboardInterrupt:
        if sweep.jobs:
            console.print(f"Interrupted. Continue with:\n{sweep.command()}")
        raise
    if sweep.jobs:
        sweep.conclude()


@dataclass
class Sweep:
    """What a sweep's jobs have in common, whichever launcher runs them."""

    launch: Launch
    overrides: list[str]
    jobs: dict[Path, SweepJob] = field(default_factory=dict)  # by folder, which a job's config decides
    folder: Path = Path()
    checked_data: set[str] = field(default_factory=set)

    def add(self, config: DictConfig, hydra_config: DictConfig) -> SweepJob:
        """The job for a composed config. Two spellings of one config are one job."""
        refuse_hidden_options(hydra_config, self.launch.config_dirs)
        recipe, self.folder = to_recipe(config), Path(hydra_config.sweep.dir)
        folder = self.folder / str(hydra_config.sweep.subdir)
        overrides = list(map(str, OmegaConf.to_container(hydra_config.overrides.task) or []))
        refuse_overruled_groups(overrides, self.launch.config_dirs)  # now that choice() and glob() are spelled out
        name = " ".join(filter(self._is_swept, overrides)) or folder.name
        launch = replace(self.launch, overrides=overrides, group=self.folder.resolve().name, name=name)
        job = self.jobs.setdefault(folder, SweepJob(recipe, folder, launch))
        if job.recipe.identity() != recipe.identity():
            raise ClasslabError(
                f"Several jobs would share {folder}. For a sweep, add -m and give only hydra.sweep.dir."
            )
        discard_other_dry_run(job.run, recipe)
        require_same_recipe(job.run, recipe)
        require_same_photos(job.run, recipe, "hydra.sweep.dir", self.checked_data)
        return job

    def run_job(self, config: DictConfig) -> float:
        """Hydra's task. Returns the validation accuracy, for sweepers that optimise."""
        from classlab.job import train

        whole = HydraConfig.instance().cfg
        assert whole is not None
        job = self.add(config, whole.hydra)  # type: ignore[attr-defined]
        check_recipe(job.recipe)
        try:
            train(job.recipe, job.folder, job.launch)
        except ClasslabError as error:
            warn(str(error))
            job.run.record_failure(job.recipe, str(error))
        return validation_accuracy(job)

    def command(self) -> str:
        kept = [item for item in self.overrides if not item.startswith("hydra.sweep.dir=")]
        return self.launch.command("-m", *kept, f"hydra.sweep.dir={self.folder}")

    def conclude(self) -> None:
        from classlab.sweep.page import as_html

        runs = [job.run for job in self.jobs.values()]
        comparison = compare(run for run in runs if run.config_path.exists())
        tables.show(comparison)
        with suppress(OSError):
            write_text(page := self.folder / "comparison.html", as_html(comparison))
            COMPARISONS.keep(page)
            say("Page", str(page))
        if unfinished := sum(run.summary().get("status") != "finished" for run in runs):
            raise ClasslabError(
                f"{unfinished} of {len(runs)} jobs did not finish. Try them again with:\n{self.command()}"
            )

    def _is_swept(self, override: str) -> bool:
        key = override.partition("=")[0]
        typed: Sequence[str] = [item for item in self.overrides if item.partition("=")[0] == key]
        return not any(
            item.replace('"', "'") == override.replace('"', "'") or not {",", "("} & set(item) for item in typed
        )


def validation_accuracy(job: SweepJob) -> float:
    return (job.run.summary().get("val") or {}).get("accuracy", float("nan"))
