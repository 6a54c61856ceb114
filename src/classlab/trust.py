"""Stored configs may come from anyone, so they may only name code that the user's own configs name."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from classlab.errors import ClasslabError
from classlab.files import CONF
from classlab.recipe import Component, flatten


def require_trusted(section: str, component: Component, config_dirs: Sequence[Path] = ()) -> None:
    """Refuse a `_target_` unless a YAML file in conf/ or in `config_dirs` has it for the same section."""
    for folder in (CONF, *config_dirs):
        for path in [*folder.glob(f"{section}/**/*.yaml"), *folder.glob("experiment/**/*.yaml")]:
            settings = dict(flatten(yaml.safe_load(path.read_bytes()) or {}))
            if component.target in (settings.get("_target_"), settings.get(f"{section}._target_")):
                return
    raise ClasslabError(
        f"The stored {section} would run {component.target}, which none of your configs names. "
        f"If you trust it, pass --config-dir with the folder that holds its YAML file under {section}/."
    )
