"""The typed form of a config. conf/config.yaml holds the defaults and says what each setting does."""

import inspect
import json
import pkgutil
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import xxhash
import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from classlab.errors import ClasslabError, did_you_mean
from classlab.files import CONF

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(gt=0)]
# Absolute, so that a run resumes from any working directory.
Location = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().resolve()))]

# Settings that have no bearing on the result, and so are no part of a job's identity.
INCIDENTAL = (
    "resume",
    "mark",
    "report",
    "logger",
    "data.root",
    "trainer.threads",
    "trainer.checkpoint_minutes",
)
# Arguments that targets gained after a release, with their defaults. Their YAML files hold null, which leaves them
# out of a recipe, so that stored sweeps still know their jobs.
LATER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "classlab.data.photos.sources.csv": {"image_folder": None},
    "classlab.models.speednet.SpeedNet": {"softness": 0},
    "classlab.training.muon.Muon": {"equal_rows": False, "smoothing": 0},
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Component(Section):
    """A section that names a callable. Keys beyond the declared ones are that callable's arguments."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def implied(self) -> dict[str, Any]:
        """The later arguments that it leaves out, at their defaults."""
        return {
            name: value for name, value in LATER_ARGUMENTS.get(self.target, {}).items() if name not in self.arguments
        }

    def function(self) -> Callable[..., Any]:
        try:
            found = pkgutil.resolve_name(self.target)
            if inspect.ismodule(found):  # as torchvision's `googlenet` is, beside the function of that name
                found = pkgutil.resolve_name(":".join(self.target.rsplit(".", 1)))
            return found
        except (ImportError, AttributeError, ValueError) as error:
            raise ClasslabError(
                f"Cannot import _target_ {self.target}: {error}. Check the name, and that PYTHONPATH reaches it."
            ) from error

    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The target's annotations may name what only a type checker imports, so they stay unevaluated."""
        return inspect.signature(self.function(), annotation_format=Format.FORWARDREF).parameters

    def takes(self, name: str) -> bool:
        return name in self.parameters()

    def call(self, *positional: Any, **offered: Any) -> Any:
        """Call the target with its arguments, and with those of `offered` that its signature names."""
        wanted = {name: offered[name] for name in self.parameters() if name in offered}
        return self.function()(*positional, **(wanted | self.arguments))


class Data(Component):
    name: str = "custom"
    root: Location
    path: Location | None
    batch_size: Count
    image_size: Count | None
    interpolation: Literal["bilinear", "bicubic"]
    eval_crop: Annotated[float, Field(gt=0, le=1)]
    normalize: Literal["auto", "data", "half"]
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None
    val_from: Literal["train", "test"]
    limit: Count | None
    test_limit: Count | None
    balance: bool
    tta: bool = False


class Model(Component):
    name: str = "custom"
    pretrained: bool
    weights: Location | None
    pretrained_lr_scale: Positive
    min_size: Count
    max_size: Count
    whiten: bool = False

    @property
    def starts_trained(self) -> bool:
        return self.pretrained or self.weights is not None


class Augment(Section):
    hflip: Share
    vflip: Share
    greyscale: Share
    erase: Share
    alternate_flips: bool
    shift: Annotated[float, Field(ge=0, le=0.5)]
    crop_area: Annotated[float, Field(gt=0, le=1)]
    brightness: Share
    contrast: Share
    saturation: Share

    @property
    def is_random(self) -> bool:
        return self.crop_area < 1 or any(self.model_dump(exclude={"crop_area"}).values())


class Optimizer(Component):
    lr: Positive
    weight_decay: NonNegative
    decay_biases: bool
    bias_lr_scale: Positive

    def build(self, groups: list[dict[str, Any]], fused: bool = False, bf16: bool = False) -> Any:
        return self.call(groups, lr=self.lr, weight_decay=self.weight_decay, fused=fused, bf16=bf16)


class Schedule(Component):
    warmup: Share


class Strategy(Section):
    head_share: Share
    head_lr_scale: Positive
    head_augment: bool
    full_lr_scale: Positive
    freeze: list[str]
    freeze_statistics: bool = False


class Trainer(Section):
    epochs: Count
    device: str
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    compile: bool
    threads: Count | None
    label_smoothing: Annotated[float, Field(ge=0, lt=1)]
    loss_reduction: Literal["mean", "sum"]
    keep: Literal["accuracy", "loss", "last"]
    track_test: bool
    checkpoint_minutes: NonNegative
    dry_run: bool
    start_scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    grow_share: Annotated[float, Field(gt=0, lt=1)] = 0.7
    average: Share = 0.0
    focus: Annotated[float, Field(gt=0, le=1)] = 1.0
    graphs: bool = False


class Logger(Section):
    enabled: bool
    project: str = "classlab"
    entity: str | None = None
    group: str | None = None
    tags: list[str] = []
    upload_images: bool = False


class Recipe(Section):
    """All that defines a run. A setting added later needs a default here, so that stored runs still open."""

    seed: Annotated[int, Field(ge=0, lt=2**63)]
    resume: str | None
    mark: Share | None
    report: bool
    data: Data
    model: Model
    augment: Augment
    optimizer: Optimizer
    schedule: Schedule
    strategy: Strategy
    trainer: Trainer
    logger: Logger

    @classmethod
    def parse(cls, config: Any) -> Recipe:
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                raise unknown_setting(key, config) from None
            if problem["type"] == "missing":
                raise ClasslabError(f"The setting {key} is missing. Add it to the config.") from None
            raise ClasslabError(f"{key}={problem['input']} is not valid. {problem['msg']}.") from None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def components(self) -> dict[str, Component]:
        return {name: section for name, section in self if isinstance(section, Component)}

    def settings(self) -> dict[str, Any]:
        """The settings that bear on the result, by dotted key."""
        return {
            key: value
            for key, value in flatten(self.to_dict())
            if key not in INCIDENTAL and key.partition(".")[0] not in INCIDENTAL
        }

    def identity(self) -> str:
        """A hash of the settings. A setting that is added later leaves it alone, while it holds its default."""
        given = dict(flatten(self.model_dump(by_alias=True, exclude_defaults=True)))
        settings = {key: value for key, value in self.settings().items() if key in given}
        return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())[:10]


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def unknown_setting(key: str, config: Mapping[str, Any]) -> ClasslabError:
    """The error for a mistyped key, with the nearest one that `config` has."""
    section, _, name = key.rpartition(".")
    known = {other for other, _ in flatten(config) if not other.startswith((key, "hydra."))}
    if section in config and (owners := _options_with(section, name)):
        hint = f"It belongs to {' or '.join(owners)}."
    elif elsewhere := sorted(other for other in known if other.endswith(f".{name}")):
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    elif isinstance(config.get(section), Mapping):
        siblings = set(config[section]) - {name, "_target_"}
        hint = did_you_mean(name, siblings).replace("mean ", f"mean {section}.")
    else:
        sections = {*config, "experiment"} - {key.partition(".")[0], "hydra"}
        hint = did_you_mean(key, known if section else sections)
    return ClasslabError(f"There is no setting {key}. {hint}")


def _options_with(group: str, name: str) -> list[str]:
    options = {path.stem: yaml.safe_load(path.read_bytes()) or {} for path in sorted((CONF / group).glob("*.yaml"))}
    return [f"{group}={option}" for option, settings in options.items() if name in (settings.get(group) or settings)]
