import html
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import TINY, summary, write_photos

from classlab.report.render import render
from classlab.scores import balanced_accuracy, interval, per_class

FIGURES = "accuracy augmented class_counts confusion filters learning_rate loss mistakes predictions samples"
FIGURES += " seconds step_loss"


def test_scores_against_worked_examples():
    first, _, absent = per_class(confusion := [[8, 2, 0], [4, 1, 0], [0, 0, 0]], list("abc"))
    assert (first.images, first.precision, first.recall, first.f1) == pytest.approx((10, 2 / 3, 0.8, 8 / 11))
    assert absent.f1 is None and balanced_accuracy(confusion) == pytest.approx(0.5)
    assert first.cells() == ["10", "66.7%", "80.0%", "72.7%"] and absent.cells() == ["0", "-", "-", "-"]
    assert interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


def test_the_report_is_whole_and_can_be_built_again(train, cli):
    folder = train(*TINY, "strategy=finetune", "report=true")
    page, found = (folder / "report.html").read_text(), summary(folder)
    assert sorted(path.stem for path in (folder / "figures").iterdir()) == FIGURES.split()
    assert (
        page.index(f"{found['test']['accuracy']:.2%}")
        < page.index("95% interval")
        < page.index(html.escape(found["command"]))
    )
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert "full stage" in (folder / "figures/loss.svg").read_text()
    shutil.rmtree(folder / "figures")
    (folder / "report.html").unlink()
    cli("report", folder)
    assert (folder / "report.html").read_text() == page


def test_the_reported_command_reproduces_the_run(train, cli):
    first = summary(train("seed=3", "optimizer.betas=[0.8, 0.9]"))
    cli(*shlex.split(first["command"])[1:], "hydra.run.dir=again")
    assert summary("again")["test"] == first["test"]


def test_names_stay_text(train):
    names = ("<script>alert(1)", '"><img onerror=x> & $a_$ [red]', "猫")
    write_photos("photos", names)
    page = (train("data=folder", "data.path=photos", "report=true") / "report.html").read_text()
    assert "<script" not in page and "<img onerror" not in page and "&lt;script&gt;alert(1)" in page
    for figure in Path("run/figures").iterdir():
        ElementTree.parse(figure)
    assert "猫" in Path("run/figures/confusion.svg").read_text()


def test_a_failed_report_does_not_cost_the_model(train, monkeypatch):
    monkeypatch.setattr("classlab.report.charts.Chart.svg", lambda _: 1 / 0)
    assert summary(train("report=true"))["status"] == "finished" and Path("run/model.safetensors").exists()
    assert "classlab report run" in train.result.err


def test_a_failed_run_has_a_report_that_says_so(train, cli):
    cli("report", train("optimizer.lr=1e30", code=1))
    assert "diverged" in Path("run/report.html").read_text()


def test_inspect_shows_the_set_up_without_training(cli):
    output = cli("inspect", "schedule=steplr", "augment=strong", "hydra.run.dir=look").out
    assert re.search(r"Sneaker +540 +60 +100", output) and re.search(r"conv1.0 +Conv2d +16 x 24 x 24 +416", output)
    assert re.search(r"mean 0\.28\d\d, deviation 0\.35\d\d", output) and "peak 0.002" in output
    shown = {path.stem for path in Path("look/figures").iterdir()}
    assert shown == {"samples", "augmented", "class_counts", "filters", "learning_rate"}
    assert not Path("look/summary.json").exists()


@pytest.mark.parametrize(
    "pattern",
    [
        "diabetic_retinopathy_{}",
        "{}_diabetic_retinopathy",
        "Tomato_leaf_with_{}_blight_in_summer",
        "糖尿病性網膜症の段階その{}",
    ],
)
@pytest.mark.parametrize("figure", ["confusion.svg", "class_counts.svg"])
def test_long_names_stay_apart_in_figures(pattern, figure):
    classes = [pattern.format(kind) for kind in "ABC"]
    drawn = render(figure, classes=classes, matrix=[[1] * 3] * 3, counts={"training": [1] * 3}, colours=["red"])
    labels = [text.text for text in ElementTree.fromstring(drawn).iterfind(".//{*}text[@text-anchor='end']")]
    assert all(kind in label for kind, label in zip("ABC", labels, strict=True))


def test_a_score_is_blank_only_where_it_is_undefined():
    _, never_said, absent = per_class([[8, 0, 2], [4, 0, 0], [0, 0, 0]], list("abc"))
    assert never_said.cells() == ["4", "-", "0.0%", "0.0%"] and absent.cells() == ["0", "0.0%", "-", "0.0%"]


def test_the_balanced_accuracy_that_chooses_the_weights_is_shown(train):
    write_photos("photos", ("common",), 50)
    write_photos("photos", ("rare",), 10, first=100)
    folder = train("data=folder", "data.path=photos", "data.test_fraction=0", "data.balance=true", "report=true")
    assert "val balanced" in train.result.out
    figure = f"{summary(folder)['val']['balanced_accuracy']:.2%}"
    assert f"Balanced validation accuracy</dt><dd>{figure}" in (folder / "report.html").read_text()


def test_class_notices_count_the_images_that_the_run_uses(cli):
    write_photos("photos", ("common",), 60)
    write_photos("photos", ("few",), 12, first=100)
    write_photos("photos", ("rare",), 1, first=200)
    output = cli("inspect", "data=folder", "data.path=photos", "data.limit=12").out
    assert "common has 10 training images and few has 2" in output
    assert all(re.search(f"no {split} images, .*rare", output) for split in ("training", "validation", "test"))


def test_a_mark_is_shown_as_it_is(train):
    train("mark=0.995")
    assert "over 99.5% on sample: missed" in train.result.out
