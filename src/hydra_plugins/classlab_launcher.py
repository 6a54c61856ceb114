"""Hydra only accepts launchers from this namespace, and imports all of it at start-up. The work is in classlab.cli."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class ClasslabLauncher(Launcher):
    def __init__(self, function: str, **settings: Any) -> None:
        self.function, self.settings = function, settings

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.task_function, self.config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return pkgutil.resolve_name(self.function)(self, job_overrides, initial_job_idx, **self.settings)
