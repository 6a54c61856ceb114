"""Where a run came from: its command, code and machine."""

import platform
import shlex
import subprocess
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from classlab.files import CONF


@dataclass(frozen=True)
class Launch:
    """How a run was asked for."""

    program: str = "classlab train"
    overrides: list[str] = field(default_factory=list)
    config_dirs: list[Path] = field(default_factory=list)
    group: str | None = None  # a sweep's name
    name: str | None = None  # for W&B; the folder's name if None

    def command(self, *overrides: str) -> str:
        options = [word for folder in self.config_dirs for word in ("--config-dir", str(folder))]
        return f"{self.program} {shlex.join([*options, *overrides])}".strip()


def versions() -> dict[str, str]:
    packages = ("classlab", "torch", "torchvision", "timm", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def git_commit() -> str | None:
    """The checkout's commit, ending in -dirty if it has changes; None for an installed package."""
    if not (CONF.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=CONF.parent, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
