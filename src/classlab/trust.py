"""Stored configs may come from anyone, so they may only name code that the user's own configs name."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from classlab.errors import ClasslabError
from classlab.files import CONF
from classlab.recipe import Component, flatten


def is_trusted(section: str, component: Component, config_dirs: Sequence[Path]) -> bool:
    """Whether a YAML file in conf/ or in `config_dirs` has this `_target_` for the same section."""
    return any(
        component.target in (settings.get("_target_"), settings.get(f"{section}._target_"))
        for settings in filter(None, map(_settings, _files(section, config_dirs)))
    )


def require_trusted(section: str, component: Component, config_dirs: Sequence[Path] = ()) -> None:
    if not is_trusted(section, component, config_dirs):
        broken = [path for path in _files(section, config_dirs) if _settings(path) is None]
        raise ClasslabError(
            f"The stored {section} would run {component.target}, which none of your configs names. "
            f"If you trust it, pass --config-dir with a folder whose {section}/ has a YAML file with that _target_."
            + "".join(f"\n{path} cannot be read as settings. Check its syntax." for path in broken)
        )


def _files(section: str, config_dirs: Sequence[Path]) -> Iterator[Path]:
    for folder, group in product((CONF, *config_dirs), (section, "experiment")):
        yield from folder.glob(f"{group}/**/*.yaml")


def _settings(path: Path) -> dict[str, Any] | None:
    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except OSError, ValueError, yaml.YAMLError:
        return None
    return dict(flatten(config)) if isinstance(config, dict) else None
