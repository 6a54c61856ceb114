import json
import re
import shutil
import struct
import subprocess
import sys
import threading
import time
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, picture, recipe, summary, write_photos
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import classlab
from classlab import ClasslabError
from classlab.data.decode import Unreadable, decode, in_parallel
from classlab.data.load import load_data
from classlab.data.photos import store
from classlab.run import Run


def load(*overrides, path="photos"):
    kind = "csv" if path.endswith(".csv") else "folder"
    return load_data(recipe(f"data={kind}", f"data.path={path}", *overrides))


def fates(data):
    return {
        str(Path(file["path"]).relative_to(Path.cwd())): file.get("split") or file["left_out"] for file in data.files
    }


def splits(folder):
    return {file["content"]: file["split"] for file in Run(Path(folder)).files() if "split" in file}


def assert_shows(path, expected, tolerance=3):
    found = decode(Path(path), (40, 60, 3)).astype(int)
    assert np.abs(found - np.asarray(expected.convert("RGB"))).mean() < tolerance


@pytest.mark.parametrize("suffix", [".JPG", ".jpeg", ".png", ".webp", ".heic", ".avif", ".bmp", ".tiff", ".gif"])
def test_every_ordinary_format(suffix):
    picture(0).save(f"a{suffix}", quality=95)
    assert_shows(f"a{suffix}", picture(0), 5)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".heic", ".tiff"])
@pytest.mark.parametrize(("orientation", "undo"), [(6, "ROTATE_90"), (3, "ROTATE_180"), (2, "FLIP_LEFT_RIGHT")])
def test_exif_rotation(suffix, orientation, undo):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture(0).transpose(Image.Transpose[undo]).save(f"a{suffix}", exif=exif.tobytes(), quality=95)
    assert_shows(f"a{suffix}", picture(0), 5)


def test_cmyk_alpha_and_sixteen_bits():
    picture(0).convert("CMYK").save("cmyk.jpg", quality=95)
    assert_shows("cmyk.jpg", picture(0))
    hidden = picture(0)
    hidden.putalpha(0)
    hidden.save("hidden.png")
    Image.new("P", (60, 40)).save("hidden.gif", transparency=0)
    for name in ("hidden.png", "hidden.gif"):
        assert_shows(name, Image.new("RGB", (60, 40), "white"), 0.1)
    grey = picture(0).convert("L")
    for name in ("deep.png", "deep.tiff"):
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(name)
        assert_shows(name, grey, 0.1)


def test_the_whole_picture_is_kept():
    wide = Image.new("RGB", (3000, 300))
    wide.paste("red", (0, 0, 300, 300))
    wide.save("wide.jpg")
    assert decode(Path("wide.jpg"), (20, 20, 3))[:, 0, 0].min() > 240


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [23_000, 100_000])
def test_an_image_past_the_limit_is_refused_by_its_header(side):
    picture(0).save("huge.png")
    data = bytearray(Path("huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    with pytest.raises(Unreadable, match="500 megapixels"):
        decode(Path("huge.png"), (8, 8, 3))


@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("Training", "VALID", "Test_set"), ("train", "dev", "testing")]
)
def test_given_splits_map_labels_by_name(names):
    write_photos(f"photos/{names[0]}", ("ant", "bee", "cat"))
    write_photos(f"photos/{names[1]}", ("ant", "bee", "cat"), 3, first=100)
    shutil.rmtree(write_photos(f"photos/{names[2]}", ("ant", "bee", "cat"), 4, first=200) / "ant")
    assert load().class_counts() == {"train": [20, 20, 20], "val": [3, 3, 3], "test": [0, 4, 4]}
    with pytest.raises(ClasslabError, match="has its own val split"):
        load("data.val_fraction=0.2")
    Path(f"photos/{names[2]}/cat").rename(f"photos/{names[2]}/wasp")
    with pytest.raises(ClasslabError, match=r"wasp \(test\)"):
        load()


def test_a_class_may_be_called_train_and_be_nested():
    write_photos("photos", ("bus", "train/steam/old"))
    assert load().classes == ["bus", "train"]
    write_photos("photos", ("train/diesel",), first=50)
    with pytest.raises(ClasslabError, match="a split or a class"):
        load()


def test_what_the_starting_weights_trained_on_is_never_held_out(train):
    write_photos("photos")
    seen = {content for content, split in splits(train("data=folder", "data.path=photos")).items() if split == "train"}
    write_photos("photos", first=20).rename("moved")
    files = load("model.weights=run", "data.test_fraction=0.3", path="moved").files
    assert {file["split"] for file in files if file["content"] in seen} == {"train"}


def test_given_splits_lose_what_any_ancestor_trained_on(train, cli):
    write_photos("photos")
    write_photos("other", first=100)
    first = splits(train("data=folder", "data.path=photos", name="first"))
    train("data=folder", "data.path=other", "model.weights=first", name="second")
    write_photos("given/test")
    write_photos("given/train", first=200)
    third = splits(train("data=folder", "data.path=given", "model.weights=second", name="third"))
    tested = {content for content, split in third.items() if split == "test"}
    assert tested == {content for content, split in first.items() if split != "train"}
    assert "starting weights know left out, 30 of 80" in train.result.out
    assert "30 images from the model's training split" in cli("evaluate", "second", "--data=photos").out


def test_photos_beyond_the_limit_do_not_count_as_trained_on(train, cli, interrupt):
    interrupt(2)
    train("data=folder", f"data.path={write_photos('photos')}", "data.limit=12", code=143)
    cli("train", "resume=run")
    assert (
        "With      12 of 30 training images; 12 images from the model's training split"
        in cli("evaluate", "run", "--data=photos").out
    )
    write_photos("given/test")
    write_photos("given/train", first=200)
    assert len(load("model.weights=run", path="given").test) == 40 - 12


def tagged(path):
    (text := PngInfo()).add_text("Rating", "5")
    Image.open(path).save(path.with_stem(f"rated {path.stem}"), pnginfo=text)
    path.unlink()


def converted(path):
    copied(path)
    path.unlink()


def copied(path):
    Image.open(path).resize((240, 160)).save(path.with_stem(f"copy {path.stem}").with_suffix(".jpg"), quality=90)


@pytest.mark.parametrize(("change", "size"), [(tagged, 30), (converted, 64), (copied, 64)])
def test_a_changed_file_of_a_trained_picture_is_never_held_out(train, cli, interrupt, change, size):
    def pictures(run, *wanted):
        files = [file for file in Run(Path(run)).files() if file.get("split") in wanted]
        return {(file["label"], Path(file["path"]).stem.split()[-1]) for file in files}

    photos = ["data=folder", f"data.path={write_photos('photos')}"]
    train(*photos, f"data.image_size={size}", name="first")
    for path in list(Path("photos").rglob("*.png")):
        change(path)
    write_photos("photos", first=100)
    known = 60 if change is copied else 30
    assert f"{known} images from the model's training split" in cli("evaluate", "first", "--data=photos").out
    interrupt(2)
    train(*photos, "model.weights=first", code=143)
    cli("train", "resume=run")
    held_out = pictures("run", "val", "test")
    assert len(held_out) >= 15 and held_out.isdisjoint(pictures("first", "train") | pictures("run", "train"))


def test_training_on_a_tagged_copy_outranks_holding_out_the_original(train):
    train("data=folder", f"data.path={write_photos('photos')}", name="first")
    for path in list(write_photos("tagged").rglob("*.png")):
        tagged(path)
    train("data=folder", "data.path=tagged", "model.weights=first", "data.val_fraction=0", "data.test_fraction=0")
    assert list(load("model.weights=run").splits) == ["train"]


def test_a_fixed_cameras_new_shots_are_not_taken_for_old_ones(train, cli):
    random, scene = np.random.default_rng(0), np.asarray(picture(0, (64, 64)))
    for day, (name, level), number in product(("mon", "tue"), (("dark", 0), ("light", 200)), range(20)):
        shot, (top, left) = scene + random.integers(0, 8, scene.shape, np.uint8), random.integers(0, 60, 2)
        shot[top : top + 4, left : left + 4] = level
        Path(day, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(shot).save(f"{day}/{name}/{number}.png")
    train("data=folder", "data.path=mon")
    mistaken = re.search(r"(\d+) images from the model", cli("evaluate", "run", "--data=tue").out)
    assert not mistaken or int(mistaken[1]) <= 4  # of 40: the nearest may have the same name by chance


def test_new_pictures_under_old_names_are_new(train):
    train("data=folder", f"data.path={write_photos('photos')}")
    for path in list(write_photos("others", first=100).rglob("*.png")):
        path.rename(path.with_stem(str(int(path.stem) - 100)))
    assert not load("model.weights=run", path="others").notices


def test_evaluate_names_mistakes_and_ignores_new_shapes(train, cli):
    write_photos("photos/train")
    write_photos("photos/test", count=3, first=100)
    Path("photos/test/cat/100.png").rename("photos/test/dog/misfiled.png")
    for path in Path("photos").rglob("*.png"):
        Image.open(path).getchannel("R").save(path)
    train("data=folder", "data.path=photos", "trainer.epochs=8", "data.batch_size=4", "report=true")
    assert "misfiled.png" in Path("run/report.html").read_text()
    picture(0).save("photos/train/cat/colour.png")
    output = cli("evaluate", "run").out
    assert "misfiled.png: dog, taken for cat" in output and f"{summary('run')['test']['loss']:.4f}" in output
    Path("photos").rename("moved")
    assert "have moved or changed" in cli("evaluate", "run", code=1).err


@pytest.mark.parametrize(("row", "reason"), [("gone.png,cat", "gone.png: "), ("photos/cat/0.png,", "has no label")])
def test_evaluate_says_why_no_image_is_usable(train, cli, row, reason):
    train("data=folder", f"data.path={write_photos('photos')}")
    Path("table.csv").write_text(f"path,label\n{row}\n")
    assert reason in cli("evaluate", "run", "--data=table.csv", code=1).err.partition("no usable images")[2]


@pytest.mark.parametrize("names", [("train", "val", "test"), ("2024/Training", "2024/dev/a", "test_set")])
def test_splits_inside_classes_are_used_as_given(train, cli, names):
    expected = {"photos/cat/loose.png": "not in a split's folder"}
    for split, name, count, first in zip(("train", "val", "test"), names, (20, 3, 4), (0, 100, 200), strict=True):
        write_photos("photos", (f"cat/{name}", f"dog/{name}"), count, first)
        expected |= {str(path): split for path in Path("photos").glob(f"*/{name}/*.png")}
    picture(0).save("photos/cat/loose.png")
    assert fates(data := load()) == expected and data.classes == ["cat", "dog"]
    run = train("data=folder", "data.path=photos")
    assert "8: the test split of photos" in cli("evaluate", run, "--data=photos").out
    assert "8: the run's test split" in cli("evaluate", run).out


def test_one_split_name_in_a_class_makes_no_split():
    write_photos("photos", ("vehicle/train", "medical/test", "vehicle/bus"))
    assert load().class_counts() == {"train": [15, 30], "val": [2, 4], "test": [3, 6]}


def test_a_stored_run_that_pooled_the_splits_inside_classes_keeps_its_own(train, cli, interrupt, monkeypatch):
    write_photos("photos", ("cat/train", "dog/train"))
    write_photos("photos", ("cat/test", "dog/test"), first=100)
    interrupt(2)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("classlab.data.photos.sources.was_lenient", lambda _: True)
        train("data=folder", "data.path=photos", "data.test_fraction=0.2", code=143)
    cli("train", "resume=run")
    assert "16: the run's test split" in cli("evaluate", "run").out


@pytest.mark.parametrize("folder", ["my images (1)", "2024"])
def test_a_tables_images_may_be_in_another_folder(train, cli, folder):
    paths = write_photos(f"sheet/{folder}").rglob("*.png")
    rows = [f"{path.parent.name}/{path.name},{path.parent.name}" for path in paths]
    Path("sheet/labels.csv").write_text("\n".join(["file,label", *rows]))
    train("data=csv", "data.path=sheet/labels.csv", code=1)
    assert "+data.image_folder=" in train.result.err
    train("data=csv", "data.path=sheet/labels.csv", f"+data.image_folder={folder}")
    assert "Images    40" in cli("evaluate", "run", "--data=sheet/labels.csv").out


def test_a_failed_start_leaves_no_splits_to_its_retry(train):
    photos = ["data=folder", f"data.path={write_photos('photos')}"]
    train(*photos, "data.val_fraction=0", "data.test_fraction=0", "optimizer=sgd", "optimizer.lr=1e30", code=1)
    assert summary(train(*photos))["counts"] == {"train": 30, "val": 4, "test": 6}


def test_photos_are_kept_as_large_as_the_starting_weights_see_them(train):
    photos = ["data=folder", f"data.path={write_photos('photos')}", "trainer.epochs=1"]
    train(*photos, "data.image_size=80", name="first")
    preprocessing = classlab.load(train(*photos, "model.weights=first")).model.preprocessing
    assert (preprocessing.stored_shape, preprocessing.size) == ((80, 80, 3), 80)


def test_evaluate_finds_its_own_images_among_new_ones_and_reads_its_own_table(train, cli):
    def write_table():
        rows = [f"{path},{path.parent.name}" for path in Path("photos").rglob("*.png")]
        Path("labels.csv").write_text("\n".join(["shot,animal", *rows]))

    write_photos("photos")
    write_table()
    run = train("data=csv", "data.path=labels.csv", "data.path_column=shot", "data.label_column=animal")
    write_photos("photos", ("cat", "dog", "emu"), first=20)
    assert "40: labels.csv" in cli("evaluate", run, "--data=labels.csv").out
    write_table()
    assert f"Loss      {summary(run)['test']['loss']:.4f}" in cli("evaluate", run).out


def test_inherited_splits_are_announced_and_do_not_outlive_their_run(train, cold_cache):
    write_photos("photos")
    train("data=folder", "data.path=photos", "data.val_fraction=0", "data.test_fraction=0")
    continued = load("model.weights=run")
    assert list(continued.splits) == ["train"] and "40 files keep the split" in continued.notices[-1]
    assert load().class_counts() == {"train": [15, 15], "val": [2, 2], "test": [3, 3]}


def test_predict_does_not_overwrite_the_training_table(train, cli):
    rows = [
        f"{path},{path.parent.name},{number % 5}" for number, path in enumerate(write_photos("photos").rglob("*.png"))
    ]
    Path("labels.csv").write_text(text := "\n".join(["path,label,fold", *rows]))
    cli("predict", train("data=csv", "data.path=labels.csv"), "photos", "--output=labels.csv", code=1)
    assert Path("labels.csv").read_text() == text


@pytest.mark.parametrize("name", ["mine.csv", "mine.json"])
def test_predict_replaces_only_predictions(train, cli, name):
    command = ["predict", train(), write_photos("photos", count=1), f"--output={name}"]
    cli(*command)
    cli(*command, "--top-k=2")
    Path(name).write_text(text := Path(name).read_text().replace("0.", "1.", 1))
    assert "your corrections" in cli(*command, code=1).err and Path(name).read_text() == text
    Path(name).write_text(text := "path,label\na.jpg,cat\n")
    assert "other than predictions" in cli(*command, code=1).err and Path(name).read_text() == text


def test_predict_keeps_a_correction_that_is_made_while_it_runs(train, cli, monkeypatch):
    command = ["predict", train(), write_photos("photos", count=1), "--output=mine.csv"]
    cli(*command)
    monkeypatch.setattr("classlab.cli.predict._write_csv", lambda *_: Path("mine.csv").write_text("mine"))
    assert "your corrections" in cli(*command, code=1).err and Path("mine.csv").read_text() == "mine"


def test_predict_names_what_it_cannot_take(train):
    with pytest.raises(ClasslabError, match="Give paths or Pillow images"):
        classlab.load(train()).predict(np.zeros((8, 8, 3), np.uint8))


def test_a_given_validation_split_is_not_dropped_silently():
    write_photos("photos/train")
    write_photos("photos/val", count=3, first=20)
    assert "6 validation images are not used" in load("data.val_fraction=0").notices[-1]


def test_splits_are_stratified_and_keep_their_photos(cold_cache):
    write_photos("photos", count=40)
    before = fates(data := load())
    assert data.class_counts() == {"train": [30, 30], "val": [4, 4], "test": [6, 6]}
    assert fates(load("seed=1", "model=resnet18")) == before
    for first in (40, 50, 60, 70):
        write_photos("photos", count=10, first=first)
        after = fates(data := load())
        assert after.items() >= before.items()
        before = after
    assert data.class_counts() == {"train": [60, 60], "val": [8, 8], "test": [12, 12]}


def test_a_run_keeps_its_test_set_when_the_cache_is_lost(cold_cache, train, cli):
    write_photos("photos")
    load()
    write_photos("photos", first=20)
    accuracy = summary(train("data=folder", "data.path=photos"))["test"]["accuracy"]
    shutil.rmtree(cold_cache)
    assert f"Accuracy  {accuracy:.2%}" in cli("evaluate", "run").out


def test_copies_are_kept_out_of_training(train):
    write_photos("photos/train")
    write_photos("photos/test", count=3, first=100)
    shutil.copy("photos/test/cat/100.png", "photos/train/cat/same.png")
    Image.open("photos/test/cat/101.png").resize((240, 160), Image.Resampling.BICUBIC).save(
        "photos/train/cat/resaved.jpg"
    )
    shutil.copy("photos/train/cat/0.png", "photos/train/dog/rival.png")
    left_out = {path: why for path, why in fates(load()).items() if why not in ("train", "val", "test")}
    assert {Path(path).name: why[:11] for path, why in left_out.items()} == {
        "same.png": "a copy of /",
        "resaved.jpg": "a copy of /",
        "0.png": "one picture",
        "rival.png": "one picture",
    }
    train("data=folder", "data.path=photos")
    assert "Copies left out, 2 of 49" in train.result.out and "rival.png" in train.result.out


def test_relabelling_and_same_size_replacement_are_noticed():
    write_photos("photos", suffix=".bmp")
    before, path = load("data.val_fraction=0", "data.test_fraction=0"), Path("photos/cat/0.bmp")
    Image.new("RGB", (60, 40), "blue").save("blue.bmp")
    shutil.copystat(path, "blue.bmp")
    shutil.copy2("blue.bmp", path)
    Path("photos/cat/1.bmp").rename("photos/dog/moved.bmp")
    after = load("data.val_fraction=0", "data.test_fraction=0")
    assert before.class_counts()["train"] == [20, 20] and after.class_counts()["train"] == [19, 21]
    assert (after.train.store[after.train.rows][..., 2] == 255).flatten(1).all(1).sum() == 1


def test_only_new_or_damaged_photos_are_decoded(monkeypatch, cold_cache):
    write_photos("photos")
    load()
    decoded = []
    monkeypatch.setattr(store, "decode", lambda path, shape: decoded.append(path) or decode(path, shape))
    write_photos("photos", count=5, first=20)
    expected = (data := load()).train.store[data.train.rows]
    assert len(decoded) == 10
    with next(cold_cache.glob("photos/*.bin")).open("r+b") as file:
        file.write(b"damage")
    data = load()
    assert (data.train.store[data.train.rows] == expected).all() and len(decoded) == 11


def test_clutter_changes_nothing_and_every_other_file_is_accounted_for(cli):
    clean = load(path=str(write_photos("photos")))
    for name in ("cat/._0.png", ".DS_Store", "__MACOSX/cat/x.png", ".ipynb_checkpoints/x.png", "dog/Thumbs.db"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_bytes(b"junk")
    Path("photos/cat/loop").symlink_to(Path("photos").resolve())
    assert load().train.fingerprint == clean.train.fingerprint and not load().notices
    picture(5, (600, 400)).save("whole.jpg")
    Path("photos/cat/cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:3000])
    Path("photos/dog/notes.txt").write_text("not a picture")
    picture(6).save("photos/loose.png")
    before = contents("photos")
    output = cli("inspect", "data=folder", "data.path=photos").out
    assert all(name in output for name in ("cut.jpg", "notes.txt", "loose.png", "3 of 43"))
    assert sum(map(len, load().splits.values())) == 40 and contents("photos") == before


def test_tiny_and_lopsided_classes_are_named_and_can_be_balanced(train):
    write_photos("photos", ("common",), 60)
    write_photos("photos", ("rare",), 5, first=100)
    found = summary(train("data=folder", "data.path=photos", "data.balance=true"))
    assert "Tiny classes" in train.result.out and "Lopsided" in train.result.out
    confusion = np.array(json.loads(Path("run/evaluation.json").read_text())["confusion"])
    assert found["test"]["balanced_accuracy"] == pytest.approx((confusion.diagonal() / confusion.sum(1)).mean())


def test_class_names_survive_a_plain_locale(monkeypatch):
    write_photos("my photos (é)", ("猫", "cafe\u0301"))
    monkeypatch.setenv("LC_ALL", "C")
    command = [sys.executable, "-m", "classlab", "train", "data=folder", "data.path=my photos (é)", "logger=none"]
    subprocess.run([*command, "trainer.dry_run=true", "hydra.run.dir=run"], check=True)
    assert summary("run")["classes"] == ["café", "猫"]


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("path,label", "{path},{label}", "utf-8"),
        ("File Name;Class;", "{path} ; {label};", "utf-8-sig"),
        ("sep=;\nMy photos\n\nlabel;image", '"{label}";"{path}"', "cp1252"),
        ("id\timage_path\tCategory", "1\t{windows}\t{label}\n\t\t", "utf-16"),
    ],
)
def test_tables_as_spreadsheets_save_them(header, row, encoding):
    labels = ["007", "NA", "café"]
    paths = sorted(write_photos("sheet/images", labels, 8).rglob("*.png"))
    names = [str(path.relative_to("sheet")) for path in paths]
    rows = [row.format(path=name, windows=name.replace("/", "\\"), label=name.split("/")[1]) for name in names]
    Path("sheet/labels.csv").write_text("\n".join([header, *rows, ""]), encoding, newline="\r\n")
    data = load(path="sheet/labels.csv")
    assert data.classes == labels and data.train.fingerprint == load(path="sheet/images").train.fingerprint


def test_a_tables_split_column_and_missing_files():
    write_photos("photos", count=3)
    rows = [
        f"photos/{name}/{n}.png,{name},{split}"
        for name in ("cat", "dog")
        for n, split in enumerate(["Train", "val", "TEST", "train"])
    ]
    Path("labels.csv").write_text("\n".join(["path,label,split", *rows, "photos/cat/0.png,,train"]))
    data = load(path="labels.csv")
    assert data.class_counts() == {"train": [1, 1], "val": [1, 1], "test": [1, 1]}
    assert "cat/3.png (No such file" in data.notices[0] and "line 10 has no label" in data.notices[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat\n", "no header row"),
        ("path,label,class\na.png,cat,0\n", "data.label_column to one of: label, class"),
        ("path,label\na, b.png,cat\n", "Line 2 .* more cells"),
        ("path,label,split\na.png,cat,3\n", "Line 2 .* the split '3'"),
        ("path,label\na.png,cat\n", "relative to the table"),
    ],
)
def test_an_ambiguous_table_names_the_cause(text, message):
    Path("labels.csv").write_text(text)
    with pytest.raises(ClasslabError, match=message):
        load(path="labels.csv")


@pytest.mark.parametrize("first_slow", [0, 20, 38, 40])
def test_every_file_comes_back_in_order_when_threads_take_over(first_slow):
    def read(number):
        if number >= first_slow:
            time.sleep(0.001)
        if number % 7 == 0:
            raise OSError(f"no {number}")
        threads.add(threading.current_thread())
        return -number

    threads = set()
    found = [(number, str(result)) for number, result in in_parallel(read, range(40))]
    assert found == [(number, f"no {number}" if number % 7 == 0 else str(-number)) for number in range(40)]
    assert first_slow > 20 or threads - {threading.current_thread()}
