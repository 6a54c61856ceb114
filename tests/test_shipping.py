"""From a trained run to predictions, scores and an ONNX file."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import QUIET, ROOT, picture, summary, write_photos
from PIL import Image

import classlab
from classlab import export

CLASSES = ("=1+1", "dog", "猫")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipping")
    write_photos(folder / "photos/train", CLASSES)
    write_photos(folder / "photos/test", CLASSES, 8, first=100, suffix=".jpg")
    for number in range(3):  # so that the score is not simply 100%
        (folder / f"photos/test/dog/10{number}.jpg").rename(folder / f"photos/test/猫/stray{number}.jpg")
    overrides = ["data=folder", f"data.path={folder}/photos", "data.image_size=32", "trainer.epochs=4"]
    classlab.train(*QUIET, *overrides, f"hydra.run.dir={folder}/run")
    return folder


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_training_evaluate_and_predict_agree(trained, cli):
    run, test = trained / "run", trained / "photos/test"
    accuracy = summary(run)["test"]["accuracy"]
    assert 0.7 < accuracy < 1
    for options in ([], ["--data", test], ["--data", trained / "photos"]):
        output = cli("evaluate", run, *options).out
        assert f"Accuracy  {accuracy:.2%}" in output and "Precision" in output
    cli("predict", run, test, "--output", "labels.json", "--top-k", 2)
    predictions = json.loads(Path("labels.json").read_bytes())
    assert sum(row["label"] == Path(row["path"]).parent.name for row in predictions) / 24 == accuracy


def test_the_manuals_onnx_script_agrees_with_predict(trained, cli, onnxruntime):
    cli("predict", trained / "run", trained / "photos/test", "--output", "labels.json")
    predictions = json.loads(Path("labels.json").read_bytes())
    cli("export", trained / "run", "--output", "model.onnx")
    example = re.search(r"```python\n(import json.*?)```", (ROOT / "docs/shipping.md").read_text(), re.DOTALL)[1]
    blocker = "import sys; sys.modules['torch'] = sys.modules['classlab'] = None\n"
    command = [sys.executable, "-c", blocker + example, *(row["path"] for row in predictions)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split()[-2] for line in lines] == [row["label"] for row in predictions]
    assert [float(line.split()[-1]) for line in lines] == pytest.approx(
        [row["confidence"] for row in predictions], abs=0.02
    )
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize(
    "overrides",
    [[], ["model=resnet18", "model.pretrained=false", "data.eval_crop=0.875", "data.interpolation=bicubic"]],
)
def test_other_models_export_for_any_batch_and_size(train, cli, onnxruntime, overrides):
    cli("export", train(*overrides, "trainer.dry_run=true", "data.batch_size=4"))
    session = onnxruntime.InferenceSession("model.onnx")
    assert session.run(None, {"images": export._probe(5, 33, 90).numpy()})[0].shape == (5, 10)


def test_export_without_its_libraries_says_how_to_get_them(trained, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    error = " ".join(cli("export", trained / "run", code=1).err.split())
    assert "needs onnxruntime" in error and "Python 3.14" in error and ".[onnx]" in error


def test_a_mismatch_fails_the_export(trained, cli, onnxruntime, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *arguments: [run(*arguments)[0] * 0.96])
    assert "disagree" in cli("export", trained / "run", code=1).err
    assert not Path("model.onnx").exists()


def test_predict_reports_unreadable_files_and_writes_safe_cells(trained, cli):
    shutil.copy(trained / "photos/test/=1+1/100.jpg", "@photo.jpg")
    Path("broken.jpg").write_bytes(b"no")
    result = cli("predict", trained / "run", "broken.jpg", "@photo.jpg", "--output", "out.csv", code=1)
    (row,) = read_csv("out.csv")
    assert "broken.jpg" in result.err and list(row) == ["path", "label", "confidence"]
    assert (row["path"], row["label"]) == ("'@photo.jpg", "'=1+1")
    before = Path("out.csv").read_bytes()
    cli("predict", trained / "run", "broken.jpg", "--output", "out.csv", code=1)
    cli("predict", trained / "run", "@photo.jpg", "--output", "@photo.jpg", code=1)
    assert Path("out.csv").read_bytes() == before and Image.open("@photo.jpg").format == "JPEG"
    assert cli("predict", trained / "run", "@photo.jpg", "-k", 9).out.count("%") == 3


def test_predict_turns_photos_upright(trained):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(1).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    turned, upright = classlab.load(trained / "run").predict(["turned.png", picture(1)], top_k=3)
    assert dict(turned.top) == pytest.approx(dict(upright.top))


def test_predictions_stream(trained):
    taken = []
    endless = (taken.append(None) or picture(0) for _ in range(10**9))
    assert next(classlab.load(trained / "run", "cpu").stream(endless)).label in CLASSES and len(taken) < 10_000


def test_evaluate_names_unknown_classes_and_training_images(trained, cli):
    assert (
        "54 images from the model's training split"
        in cli("evaluate", trained / "run", "--data", trained / "photos/train").out
    )
    write_photos("other", ("dogs",), 1)
    assert "Did you mean dog?" in cli("evaluate", trained / "run", "--data", "other", code=1).err


def test_the_model_file_alone_predicts_without_a_network(train, resnet18_weights, monkeypatch):
    shutil.move(train("model=resnet18", "trainer.dry_run=true", "data.batch_size=4") / "model.safetensors", ".")
    shutil.rmtree("run")
    monkeypatch.setenv("CLASSLAB_CACHE", "empty")
    monkeypatch.delattr("socket.socket")
    (prediction,) = classlab.load("model.safetensors").predict(picture(0), top_k=10)
    assert sum(chance for _, chance in prediction.top) == pytest.approx(1)


def test_evaluate_says_when_the_starting_weights_cannot_be_traced(trained, train, cli):
    shutil.copytree(trained / "run", "first")
    write_photos("other", CLASSES, 10, first=200)
    command = "evaluate", train("data=folder", "data.path=other", "model.weights=first"), "--data"
    output = cli(*command, trained / "photos/train").out
    assert "54 images from the model's training split" in output and "traced" not in output
    Path("first").rename("moved")
    assert f"cannot be traced ({Path('first').resolve()})" in cli(*command, trained / "photos/train").out


@pytest.mark.parametrize("top_k", [-1, 0, 1.5])
def test_top_k_counts_classes(trained, top_k):
    with pytest.raises(classlab.ClasslabError, match="1 or more"):
        classlab.load(trained / "run").predict(picture(0), top_k=top_k)


def test_failures_in_python_are_classlab_errors(trained):
    Path("taken").write_text("mine")
    with pytest.raises(classlab.ClasslabError, match="taken is a file, where a folder is needed"):
        classlab.train(*QUIET, "hydra.run.dir=taken")
    assert Path("taken").read_text() == "mine"
    for call in (classlab.load, classlab.load(trained / "run").predict):
        with pytest.raises(classlab.ClasslabError):
            call(None)


def test_replaced_predictions_keep_their_permissions(train, cli):
    command = ["predict", train(), write_photos("photos", count=1), "--output=labels.csv"]
    cli(*command)
    Path("labels.csv").chmod(0o600)
    cli(*command)
    assert Path("labels.csv").stat().st_mode & 0o777 == 0o600


def test_evaluate_takes_a_folder_for_the_run_only_of_its_own_model(train, cli):
    write_photos("photos")
    mine, other = (train("data=folder", "data.path=photos", f"seed={seed}", name=f"run{seed}") for seed in (0, 1))
    Path("app").mkdir()
    Path("app/config.yaml").write_text("port: 8000\n")
    for place in ("app/model.safetensors", other / "copy.safetensors"):
        shutil.copy(mine / "model.safetensors", place)
        assert "Add --data DIR" in cli("evaluate", place, code=1).err
        assert "no run folder" in cli("evaluate", place, "--data=photos").out
    copy = shutil.copy(mine / "model.safetensors", mine / "copy.safetensors")
    assert cli("evaluate", copy).out == cli("evaluate", mine).out


def test_evaluate_counts_a_picture_once_as_its_run_did(train, cli):
    write_photos("photos/train")
    write_photos("photos/test", count=4, first=50)
    for copy in "abc":
        shutil.copy("photos/test/cat/50.png", f"photos/test/cat/{copy}.png")
    folder = train("data=folder", "data.path=photos", "data.limit=30")
    output = cli("evaluate", folder, "--data=photos").out
    assert f"Loss      {summary(folder)['test']['loss']:.4f}" in output
    assert "30 of 36 training images; 3 copies left out" in output


def test_evaluate_says_that_it_cannot_recognise_public_training_images(train, cli):
    write_photos("photos", ("Bag",), 2)
    assert "no check for images from the sample data" in cli("evaluate", train(), "--data=photos").out
