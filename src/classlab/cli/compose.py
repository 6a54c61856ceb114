"""From overrides on the command line to a checked recipe, through Hydra."""

import argparse
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from threading import Lock
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from classlab.errors import ClasslabError, did_you_mean, first_line
from classlab.files import CONF
from classlab.recipe import LATER_ARGUMENTS, Recipe, flatten, unknown_setting
from classlab.run import Run
from classlab.trust import require_trusted

GROUPS = ("model", "data", "augment", "optimizer", "schedule", "strategy", "logger", "experiment")
PATH_KEYS = ("data.path", "data.root", "data.image_folder", "model.weights", "hydra.run.dir", "hydra.sweep.dir")

_hydra_lock = Lock()


def to_recipe(config: DictConfig) -> Recipe:
    settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        values: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
        return Recipe.parse({name: _without_unset(section) for name, section in values.items()})
    except OmegaConfBaseException as error:
        if found := re.search(r"Missing mandatory value: (\S+)", str(error)):
            key = error.full_key if isinstance(error, MissingMandatoryValue) else found[1]
            raise ClasslabError(f"{key} needs a value. Add {key}=... to the command.") from None
        raise ClasslabError(f"{error.full_key} is not valid: {first_line(error)}.") from None


def _without_unset(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    later = LATER_ARGUMENTS.get(str(section.get("_target_")), {})
    return {name: value for name, value in section.items() if value is not None or name not in later}


def _label(*, _root_: DictConfig) -> str:
    recipe = to_recipe(_root_)
    return re.sub(r"[^\w-]+", "-", f"{recipe.model.name.partition('.')[0]}_{recipe.data.name}")


OmegaConf.register_new_resolver("label", _label, replace=True)
OmegaConf.register_new_resolver("job_id", lambda *, _root_: to_recipe(_root_).identity(), replace=True)
OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(3), use_cache=True, replace=True)


@contextmanager
def unchecked_help() -> Iterator[None]:
    """Hydra 1.3 gives one of its flags a help text that is no string, which argparse refuses from Python 3.14."""
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del argparse.ArgumentParser._check_help  # type: ignore[attr-defined]


@contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra's state is global, and a calling program may have its own."""
    with _hydra_lock:
        theirs = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
        GlobalHydra.instance().clear()
        try:
            yield
        finally:
            GlobalHydra.instance().hydra, HydraConfig.instance().cfg = theirs


def split_arguments(arguments: list[str]) -> tuple[list[str], list[Path], list[str]]:
    """Overrides, the user's config folder, and the flags that are Hydra's to handle."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    known, rest = parser.parse_known_args(arguments)
    overrides = [item for item in rest if not item.startswith("-") and ("=" in item or item.startswith("~"))]
    flags = [item for item in rest if item not in overrides]
    with unchecked_help():
        stray = flags if flags and not flags[0].startswith("-") else get_args_parser().parse_known_args(flags)[1]
    if stray:
        raise ClasslabError(f"Cannot read {stray[0]}. Write settings as KEY=VALUE, such as trainer.epochs=3.")
    return overrides, _existing([known.config_dir] if known.config_dir else []), flags


def _existing(config_dirs: Sequence[Path]) -> list[Path]:
    for folder in config_dirs:
        if not folder.is_dir():
            raise ClasslabError(f"There is no folder {folder}. Check --config-dir.")
    return list(config_dirs)


def quote_paths(overrides: Sequence[str], sweep: bool = False) -> list[str]:
    """Let a path be typed as it is. Hydra's grammar would trip on brackets, commas and most of the world's letters."""

    def quoted(override: str) -> str:
        key, _, value = override.partition("=")
        if key.lstrip("+") not in PATH_KEYS or re.fullmatch(r"['\"].*|.*\$\{.*|choice\(.*\)", value):
            return override
        paths = value.split(",") if sweep and not key.startswith("hydra.") else [value]
        return f"{key}=" + ",".join(map(_quoted_path, paths))

    return [quoted(override) for override in overrides]


def _quoted_path(path: str) -> str:
    if re.fullmatch(r"(?![\d.-]+$)[\w/.-]*", path, re.ASCII):  # `null` too
        return path
    return '"{}"'.format(path.rstrip("\\").replace('"', '\\"'))


def compose_config(overrides: Sequence[str], config_dirs: Sequence[Path] = ()) -> DictConfig:
    """The whole config, with Hydra's own part."""
    refuse_overruled_groups(overrides, config_dirs)
    with plain_errors(overrides, config_dirs):
        config = _compose(overrides, config_dirs)
    refuse_hidden_options(config.hydra, config_dirs)
    HydraConfig.instance().set_config(config)
    return config


def refuse_hidden_options(hydra_config: DictConfig, config_dirs: Sequence[Path]) -> None:
    """Hydra looks in the package first, and would silently pass over a user's edited copy of a file."""
    for (group, option), folder in product(hydra_config.runtime.choices.items(), config_dirs):
        ours, theirs = (base / f"{group}/{option}.yaml" for base in (CONF, folder))
        if ours.is_file() and theirs.is_file() and ours.read_bytes() != theirs.read_bytes():
            raise ClasslabError(f"classlab's own {group}={option} hides {theirs}. Give your file a new name.")


def refuse_overruled_groups(overrides: Sequence[str], config_dirs: Sequence[Path]) -> None:
    """An experiment's own settings are merged last, and would silently undo `augment=none` or `strategy=frozen`."""
    typed = {key: value for key, _, value in (item.partition("=") for item in overrides)}
    for name in typed.get("experiment", "").split(","):
        for settings in _experiment_files(name.strip("'\""), config_dirs):
            for group in {"augment", "strategy"} & typed.keys() & settings.keys():
                keys = ", ".join(f"{group}.{key}" for key in settings[group])
                raise ClasslabError(f"experiment={name} would overrule {group}={typed[group]}. Set {keys} instead.")


def _experiment_files(name: str, config_dirs: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """An experiment's settings, and those of the experiments that it builds on."""
    for path in filter(Path.is_file, (folder / "experiment" / f"{name}.yaml" for folder in (CONF, *config_dirs))):
        yield (settings := yaml.safe_load(path.read_bytes()) or {})
        for base in settings.get("defaults", []):
            if isinstance(base, str) and base != name:
                yield from _experiment_files(base, config_dirs)


def resumed_recipe(run: Run, overrides: Sequence[str], config_dirs: Sequence[Path] = ()) -> Recipe:
    """The stored recipe with what the user has typed now on top, so that a change is noticed, not ignored."""
    stored = run.local_recipe()
    for name, component in stored.components().items():
        require_trusted(name, component, config_dirs)
    with plain_errors(overrides, config_dirs):
        typed = OverridesParser.create().parse_overrides(list(overrides))
    if {override.key_or_group for override in typed} & (set(GROUPS) - {"logger"}):
        return to_recipe(compose_config(overrides, config_dirs))  # a whole command, with resume= added
    config: dict[str, Any] = stored.to_dict()
    for override in typed:
        key = override.key_or_group
        section, _, name = key.rpartition(".")
        if key == "logger":
            with plain_errors(overrides, config_dirs):
                config[key] = to_recipe(_compose([str(override.input_line)], config_dirs)).logger.model_dump()
        elif key in dict(flatten(config)):
            config.get(section, config)[name] = override.value()
        elif not key.startswith("hydra"):
            raise unknown_setting(key, config)
    return Recipe.parse(config)


@contextmanager
def plain_errors(overrides: Sequence[str], config_dirs: Sequence[Path]) -> Iterator[None]:
    """Reword Hydra's errors, which are long and advise adding a mistyped key with +."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
            group, _, option = error.missing_cfg_file.rpartition("/")
            raise ClasslabError(f"There is no {group}={option}. {did_you_mean(option, error.options)}") from None
        if isinstance(error, OverrideParseException):
            raise ClasslabError(
                f"Cannot read {error.override}. Write KEY=VALUE, and quote unusual values: 'KEY=\"VALUE\"'."
            ) from None
        if found := re.match(r"Could not override '([^']+)'", str(error)):
            groups = [item for item in overrides if item.partition("=")[0] in GROUPS]
            known: Any = OmegaConf.to_container(_compose([item.partition(",")[0] for item in groups], config_dirs))
            raise _unlisted_setting(found[1], known) from None
        if found := re.match(r"Could not append to config\. An item is already at '([^']+)'", str(error)):
            raise ClasslabError(f"{found[1]} has a value already. To change it, leave out the +.") from None
        if found := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
            raise ClasslabError(f"{found[1]} has several values. Give one, or sweep over them with train -m.") from None
        raise ClasslabError(" ".join(first_line(part) for part in (error, error.__cause__) if part)) from None


def _unlisted_setting(key: str, config: dict[str, Any]) -> ClasslabError:
    """A target that is not ours may take more than its YAML file lists."""
    problem = unknown_setting(key, config)
    section = config.get(key.rpartition(".")[0])
    target = str(section.get("_target_", "")) if isinstance(section, dict) else ""
    if not target or target.startswith("classlab.") or "Did you mean" in str(problem):
        return problem
    return ClasslabError(f"{problem} If {target} takes it, write +{key}.")


def _compose(overrides: Sequence[str], config_dirs: Sequence[Path]) -> DictConfig:
    search = ",".join(f'"file://{folder.resolve()}"' for folder in _existing(config_dirs))
    with initialize_config_dir(str(CONF), "train", version_base="1.3"):
        return compose("config", [*overrides, *[f"hydra.searchpath=[{search}]"] * bool(search)], True)
