"""A run's folder. Everything after training reads only this."""

import filecmp
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from classlab.errors import ClasslabError, first_line
from classlab.files import write_json, write_text
from classlab.recipe import Recipe

FORMAT = 1  # of the folder, the checkpoint and the model file alike
GALLERIES = ("samples", "augmented", "filters", "predictions", "mistakes")
FIGURES = ("accuracy", "loss", "step_loss", "learning_rate", "seconds", "class_counts", "confusion", *GALLERIES)

Row = dict[str, Any]
FileRecord = dict[str, str]  # path, label, content, listing; then split, pixels, thumbnail, unused, or left_out


def check_format(found: object, path: Path) -> None:
    if not isinstance(found, int):
        raise ClasslabError(f"{path} was not written by classlab. Give the folder of a classlab run.")
    if found > FORMAT:
        raise ClasslabError(f"{path} has format {found}, and this version reads up to {FORMAT}. Upgrade classlab.")


@dataclass(frozen=True)
class Run:
    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @classmethod
    def open(cls, folder: str | Path) -> Run:
        run = cls(Path(folder).expanduser())
        if not run.config_path.is_file():
            raise ClasslabError(f"{folder} is not a run: it has no config.yaml. Give a folder from outputs/.")
        if link := next((path for path in run.folder.iterdir() if path.is_symlink()), None):
            raise ClasslabError(f"{link} is a link, which could lead outside the run. Replace it with a copy.")
        run.summary()
        return run

    @classmethod
    def around(cls, path: Path) -> Run:
        """The run, if it is one, that is this folder or holds this file."""
        return cls(path if path.is_dir() else path.parent)

    @classmethod
    def that_made(cls, model: Path) -> Run | None:
        """Of a folder or a model file. A file may have been put among a stranger's files, or into another run."""
        run = cls.around(model)
        if not run.exists():
            return None
        has_rival = model.is_file() and run.model_path.exists() and not model.samefile(run.model_path)
        return run if not has_rival or filecmp.cmp(model, run.model_path, shallow=False) else None

    def exists(self) -> bool:
        """A config.yaml alone may be another program's."""
        return self.config_path.exists() and self.summary_path.exists()

    @property
    def config_path(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def summary_path(self) -> Path:
        return self.folder / "summary.json"

    @property
    def metrics_path(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def evaluation_path(self) -> Path:
        return self.folder / "evaluation.json"

    @property
    def files_path(self) -> Path:
        return self.folder / "files.json"

    @property
    def exhibits_path(self) -> Path:
        return self.folder / "exhibits.json"

    @property
    def model_path(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def report_path(self) -> Path:
        return self.folder / "report.html"

    @property
    def log_path(self) -> Path:
        return self.folder / "train.log"

    @property
    def figures_folder(self) -> Path:
        return self.folder / "figures"

    def figures(self) -> dict[str, Path]:
        return {name: self.figures_folder / f"{name}.svg" for name in FIGURES}

    def recipe(self) -> Recipe:
        # Plain YAML: a stored config must never have its interpolations resolved.
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        with _readable(self.config_path):
            return Recipe.parse(yaml.load(self.config_path.read_bytes(), loader))

    def local_recipe(self) -> Recipe:
        """The recipe, with public data looked for where this machine keeps it."""
        config = self.recipe().to_dict()
        config["data"]["root"] = os.environ.get("CLASSLAB_DATA", config["data"]["root"])
        return Recipe.parse(config)

    def write_recipe(self, recipe: Recipe) -> None:
        write_text(self.config_path, yaml.safe_dump(recipe.to_dict(), sort_keys=False, allow_unicode=True))

    def summary(self) -> dict[str, Any]:
        """summary.json, or an empty dict before it is first written."""
        if not self.summary_path.exists():
            return {}
        with _readable(self.summary_path):
            summary = dict(json.loads(self.summary_path.read_bytes()))
        check_format(summary.get("format"), self.summary_path)
        return summary

    def update_summary(self, **fields: Any) -> None:
        write_json(self.summary_path, {"format": FORMAT} | self.summary() | fields, indent=2)

    def record_failure(self, recipe: Recipe, error: str) -> None:
        """Say why a run ended, for one that could not say so itself. A live or finished run is left alone."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.status() not in ("running", "finished"):
            if not self.config_path.exists():
                self.write_recipe(recipe)
            self.update_summary(status="failed", error=error)
            self.log(f"Error: {error}")

    def results(self) -> list[Path]:
        results = [self.checkpoint_path, self.model_path, self.metrics_path, self.evaluation_path, self.exhibits_path]
        return [*results, self.files_path, self.report_path, *self.figures().values(), self.summary_path]

    def discard(self) -> None:
        """Delete the run's results, and nothing else that the folder holds."""
        with self.claim():
            for path in [*self.results(), self.config_path]:  # last, since results without it are refused
                path.unlink(missing_ok=True)

    def status(self) -> str:
        """The summary's status, except that a run whose process was killed outright is `interrupted`."""
        status = self.summary().get("status", "running")
        if status != "running":
            return status
        try:
            with FileLock(self.folder / ".lock", timeout=0):
                return self.summary().get("status", "running").replace("running", "interrupted")
        except OSError:  # held by the run, or in a folder that is not ours to lock
            return status

    def rows(self) -> list[Row]:
        """Step rows and epoch rows, in order. Only epoch rows have `epoch`."""
        if not self.metrics_path.exists():
            return []
        with _readable(self.metrics_path):
            return [json.loads(line) for line in self.metrics_path.read_bytes().splitlines()]

    def write_rows(self, rows: list[Row]) -> None:
        write_text(self.metrics_path, "".join(json.dumps(row) + "\n" for row in rows))

    def evaluation(self) -> dict[str, Any] | None:
        """The saved model's `confusion` matrix (true class by predicted), and the `split` that it is from."""
        return _read_json(self.evaluation_path)

    def exhibits(self) -> dict[str, Any]:
        """The pictures and tables that the report cannot derive from the other files."""
        return _read_json(self.exhibits_path) or {}

    def files(self) -> list[FileRecord]:
        """For a user's own images, what became of each file."""
        return _read_json(self.files_path) or []

    def log(self, text: str) -> None:
        with self.log_path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text.rstrip("\n") + "\n")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the only process that writes this run."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(timeout=0.5)  # `status` holds it for an instant
        except Timeout:
            raise ClasslabError(f"Another process is running {self.folder}. Wait for it, or stop it.") from None
        with lock:
            yield


def _read_json(path: Path) -> Any:
    with _readable(path):
        return json.loads(path.read_bytes()) if path.exists() else None


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, yaml.YAMLError, ClasslabError) as error:
        raise ClasslabError(
            f"{path} is damaged, or not classlab's ({first_line(error)}). Restore it, or use another folder."
        ) from error
