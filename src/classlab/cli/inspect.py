"""`classlab inspect`."""

from pathlib import Path
from typing import Any

import yaml

from classlab import display
from classlab.checks import check_recipe
from classlab.cli.compose import compose_config, quote_paths, split_arguments, to_recipe
from classlab.errors import ClasslabError
from classlab.files import write_json
from classlab.provenance import Launch, versions
from classlab.recipe import Recipe
from classlab.resume import require_vacant
from classlab.run import Run
from classlab.terminal import say, show_table

USAGE = """Usage: classlab inspect [--config-dir DIR] [KEY=VALUE ...]

Show the data, model and learning rates that `classlab train` would use with the same overrides."""
BLOCKS = " ▁▂▃▄▅▆▇█"


def main(arguments: list[str]) -> None:
    overrides, config_dirs, flags = split_arguments(arguments)
    if flags in (["-h"], ["--help"]):
        print(USAGE)
        return
    if flags:
        raise ClasslabError(f"inspect has no option {flags[0]}. Give it the overrides of one run.")
    config = compose_config(quote_paths(overrides), config_dirs)
    recipe, run = to_recipe(config), Run(Path(config.hydra.run.dir).expanduser())
    if recipe.resume:
        raise ClasslabError("inspect is for a run that has not begun. Leave out resume=, or use classlab report.")
    if run.config_path.exists():
        raise ClasslabError(f"{run.folder} already holds a run. Use classlab report on it.")
    require_vacant(run)
    check_recipe(recipe)
    command = Launch(config_dirs=config_dirs).command(*(item for item in overrides if not item.startswith("hydra")))
    _inspect(recipe, run, command)


def _inspect(recipe: Recipe, run: Run, command: str) -> None:
    from classlab.data.load import load_data
    from classlab.description import describe
    from classlab.hardware import Hardware
    from classlab.models.build import build_classifier, stored_size
    from classlab.report.exhibits import setup_exhibits
    from classlab.report.page import write_page

    data = load_data(recipe, stored_size(recipe))
    model = build_classifier(recipe, data)
    about = describe(recipe, model, data, Hardware.choose(recipe.trainer.device, recipe.trainer.precision))
    exhibits = setup_exhibits(model, data, recipe, statistics_images=None)
    display.show_plan(about, run)
    _show(about, exhibits)
    config = yaml.safe_dump(recipe.to_dict(), sort_keys=False, allow_unicode=True)
    about |= {"command": command, "versions": versions()}
    say("Pictures", str(write_page(run.folder, about, exhibits, config)))
    if data.files:
        write_json(run.files_path, data.files, indent=1)


def _show(about: dict[str, Any], exhibits: dict[str, Any]) -> None:
    layers = [[row["name"], row["kind"], row["output"], f"{row['parameters']:,}"] for row in exhibits["layers"]]
    show_table(["Layer", "Kind", "Output", "Parameters"], layers, left=2)
    counts = about["data"]["class_counts"]
    rows = [[name, *(f"{split[place]:,}" for split in counts.values())] for place, name in enumerate(about["classes"])]
    show_table(["Class", *(display.SPLIT_TITLES[name].title() for name in counts)], rows)
    mean, std = (" ".join(f"{value:.4f}" for value in exhibits["channels"][key]) for key in ("mean", "std"))
    say("Channels", f"mean {mean}, deviation {std}")
    for part, curve in exhibits["rates"].items():
        peak, end = max(rate for _, rate in curve), curve[-1][0]
        shown = [next(rate for epoch, rate in curve if epoch >= end * column / 40) for column in range(40)]
        line = "".join(BLOCKS[round(8 * rate / (peak or 1))] for rate in shown)
        say("Rate", f"{line}  {part}, peak {peak:.3g}")
