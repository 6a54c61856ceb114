"""Folders, tables and files that could be misread without a word."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import picture, recipe, summary, write_photos
from PIL import Image
from test_photos import assert_shows, fates, load, splits

from classlab import ClasslabError
from classlab.cli.compose import quote_paths
from classlab.data.photos import sources
from classlab.data.photos.table import list_table
from classlab.resume import require_same_photos
from classlab.run import Run
from classlab.sweep.results import compare

TABLE = ["data=csv", "data.path=labels.csv"]


def labels(text):
    Path("labels.csv").write_text(text)
    return [photo.label for photo in list_table(Path("labels.csv"), dict.fromkeys(["path", "label", "split"]))]


def write_table(header, rest):
    paths = sorted(write_photos("photos").rglob("*.png"))
    rows = [f"{path},{path.parent.name},{rest(number)}" for number, path in enumerate(paths)]
    Path("labels.csv").write_text("\n".join([header, *rows]))
    return list(map(str, paths))


def in_turn(number):
    return ("train", "train", "valid", "test")[number % 4]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('path,label\na,cat\nb,"cat\nc,dog\n', 3),
        ('path,label,note\na,cat,"blurry\nb,dog,\nc,dog,"fine"\n', 2),
        ('"My photos\npath,label\na,cat\n', 1),
        pytest.param('path,label\n\na,"cat\n' + "b,dog\n" * 30_000, 3, id="long"),
    ],
)
def test_an_unclosed_quote_is_refused_by_its_line(text, line, delimiter):
    with pytest.raises(ClasslabError, match=f"Line {line} .* not closed"):
        labels(text.replace(",", delimiter))


@pytest.mark.parametrize(
    "text",
    [
        '"Best" photos\npath,label,note\n"a" , "cat" ,5" wide\nb,dog\n',
        'path;label;note\na;cat;"two\n""lines""" \nb;dog;\n',
        'Photos,"2024\npath;label\na;cat\nb;dog\n',
        'path,label\na,cat\nb,"dog\n\n',
    ],
)
def test_quotes_that_swallow_no_rows_are_read(text):
    assert labels(text) == ["cat", "dog"]


@pytest.mark.parametrize("encoding", ["gkb", "hex", "ascii"])
def test_a_wrong_encoding_is_refused(encoding):
    write_table("path,label,é", str)
    with pytest.raises(ClasslabError, match=f"data.encoding={encoding}"):
        load(f"data.encoding={encoding}", path="labels.csv")


def test_a_split_column_is_known_by_its_cells():
    paths = write_table("filepaths,labels,data set", in_turn)
    assert fates(load(path="labels.csv")) == dict(zip(paths, ["train", "train", "val", "test"] * 10, strict=True))
    write_table("path,label,use", lambda number: "tset" if number == 3 else in_turn(number))
    with pytest.raises(ClasslabError, match=r"Line 5 .* 'tset'"):
        load(path="labels.csv")
    write_table("path,label,a,b", lambda number: f"{in_turn(number)},{in_turn(number + 1)}")
    with pytest.raises(ClasslabError, match="split_column to one of: a, b"):
        load(path="labels.csv")
    assert labels("path,label\na,train\nb,test") == ["train", "test"]
    assert labels("path,label,environment\na,cat,dev\nb,dog,test\nc,dog,prod") == ["cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("heading", "usual", "rare", "held_out"),
    [("is_valid", "False", "True", "val"), ("Is Test", "no", "YES", "test"), ("is_training_image", "1", "0", "test")],
)
def test_a_true_or_false_column_is_never_passed_over(heading, usual, rare, held_out):
    paths = write_table(f"path,label,{heading}", lambda number: usual if number % 4 else rare)
    with pytest.raises(ClasslabError, match="may mark held-out") as refusal:
        load(path="labels.csv")
    advice = re.findall(r"data.split_column=\w+", str(refusal.value))
    found = fates(load(*advice, "data.val_fraction=0", path="labels.csv"))
    assert found == dict(zip(paths, [held_out, "train", "train", "train"] * 10, strict=True))
    write_table(f"path,label,{heading}", lambda _: usual)
    assert load(path="labels.csv").test


@pytest.mark.parametrize(
    ("rest", "setting"),
    [
        (in_turn, "data.test_fraction=null"),
        (lambda number: f"{in_turn(number)},{in_turn(number + 1)}", "data.test_fraction=null"),
        (lambda number: '"' * (number == 38), "data.encoding=gkb"),
    ],
)
def test_a_stored_run_keeps_its_reading_of_a_table(train, cli, interrupt, monkeypatch, rest, setting):
    write_table("path,label,a,b", rest)
    interrupt(2)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(sources, "was_lenient", lambda _: True)
        train(*TABLE, setting, code=143)
    before = splits("run")
    cli("train", "resume=run")
    assert "6: the run's test split" in cli("evaluate", "run").out and splits("run") == before
    cli("evaluate", "run", "--data=labels.csv")


def test_a_stored_run_keeps_its_reading_when_its_table_moves(train, cli, interrupt, monkeypatch):
    write_table("path,label,fold", in_turn)
    interrupt(2)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(sources, "was_lenient", lambda _: True)
        train(*TABLE, code=143)
    Path("moved").mkdir()
    for name in ("photos", "labels.csv"):
        shutil.move(name, "moved")
    cli("train", "resume=run", f"data.path={Path('moved/labels.csv').resolve()}")
    assert summary("run")["counts"]["test"] == 6


def test_a_stored_run_keeps_the_originals_of_copies_in_split_folders(train, cli, monkeypatch):
    for number, path in enumerate(sorted(write_photos("photos").rglob("*.png"))):
        (folder := path.parent / in_turn(number)).mkdir(exist_ok=True)
        shutil.copy(path, folder)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(sources, "was_lenient", lambda _: True)
        train("data=folder", "data.path=photos")
    assert "6: the run's test split" in cli("evaluate", "run").out


def test_a_finished_job_does_not_stand_for_another_fold(train):
    write_table("path,label,fold", in_turn)
    run = Run(train(*TABLE))
    require_same_photos(run, run.recipe(), "hydra.sweep.dir", set())
    write_table("path,label,fold", lambda number: in_turn(number + 1))
    with pytest.raises(ClasslabError, match="have changed"):
        require_same_photos(run, run.recipe(), "hydra.sweep.dir", set())


def test_a_limited_run_remembers_what_its_starting_weights_trained_on(train):
    photos = ["data=folder", f"data.path={write_photos('photos')}"]
    before = splits(train(*photos, name="first"))
    train(*photos, "data.limit=10", "model.weights=first", name="second")
    shutil.move("first", "gone")
    after = splits(train(*photos, "model.weights=second", "data.val_fraction=0.4"))
    assert {after[content] for content in before if before[content] == "train"} == {"train"}


@pytest.mark.parametrize(
    "names", [("train", "val_imgs"), ("train_imgs", "test"), ("train_imgs", "val_imgs"), ("BirdsTEST", "train_imgs")]
)
def test_a_misnamed_split_is_not_taken_for_a_class(names):
    write_photos(f"photos/{names[0]}", count=2)
    write_photos(f"photos/{names[1]}", ("Cat", "Dog"), count=2, first=100)
    with pytest.raises(ClasslabError, match=r"_imgs has subfolders .* name them train, val or test"):
        load()


@pytest.mark.parametrize(
    "names",
    [("pump", "valve"), ("negative_test", "positive_test"), ("bus", "steam_train"), ("bus", "naval_ship", "train")],
)
def test_classes_may_have_a_splits_word_in_their_names(names):
    write_photos("photos", [f"{name}/{kind}" for name in names for kind in ("day", "night")], 5)
    assert load().classes == list(names)


@pytest.mark.parametrize(
    "folders",
    [
        "train/ants train/bees heldout/ants heldout/bees runs/x runs/y",
        "train/ants train/bees public/ants public/bees private/ants private/bees",
        "test/ants test/bees original/ants original/bees augmented/ants augmented/bees",
        "test/ants test/bees learn/ants learn/bees outputs/run1",
        "test/ants test/bees ants Bees",
        "train/ants train/bees valimgs/ants valimgs/bees testimgs/ants testimgs/bees",
    ],
)
def test_splits_among_other_folders_are_not_taken_for_classes(folders):
    write_photos("photos", folders.split(), 2)
    with pytest.raises(ClasslabError, match="a split or a class"):
        load()


@pytest.mark.parametrize(
    ("most", "other", "refused"),
    [
        ("Training", "PublicTest", "2 .* 'PublicTest'"),
        ("Training", "heldout", "2 .* 'heldout'"),
        ("Training", "", "2 .* ''"),
        ("", "test", "3 .* ''"),
    ],
)
def test_rows_of_an_unknown_split_are_not_trained_on(train, cli, monkeypatch, most, other, refused):
    write_table("path,label,usage", lambda number: most if number % 4 else other)
    with pytest.raises(ClasslabError, match=f"Line {refused}"):
        load(path="labels.csv")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("classlab.data.photos.table._holds_splits", lambda *_: False)
        train(*TABLE)
    assert "6: the run's test split" in cli("evaluate", "run").out


def test_a_limit_counts_where_the_starting_weights_have_no_run(train, cli):
    shutil.copy(
        train("data=folder", f"data.path={write_photos('others', first=200)}", name="first") / "model.safetensors", "."
    )
    train("data=folder", f"data.path={write_photos('photos')}", "data.limit=12", "model.weights=model.safetensors")
    assert " 12 images from the model's training split" in cli("evaluate", "run", "--data=photos").out


def test_a_stored_run_keeps_classes_that_look_like_splits(train, cli, monkeypatch):
    write_photos("photos", [f"{name}_imgs/{kind}" for name in ("train", "val") for kind in ("cat", "dog")], 10)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("classlab.data.photos.listing._split_among_words", lambda _: None)
        train("data=folder", "data.path=photos")
    assert "6: the run's test split" in cli("evaluate", "run").out


def test_a_class_called_train_may_have_the_same_kinds_as_the_others(train, cli):
    write_photos("photos", [f"{name}/{kind}" for name in ("bus", "car", "train") for kind in ("day", "night")], 5)
    assert summary(train("data=folder", "data.path=photos"))["classes"] == ["bus", "car", "train"]
    shutil.rmtree("photos/car")
    assert "20: photos" in cli("evaluate", "run", "--data=photos").out


def test_a_class_called_train_may_hold_its_own_splits():
    write_photos("photos", ("bus/train", "train/train"))
    write_photos("photos", ("bus/test", "train/test"), count=4, first=100)
    assert load().class_counts() == {"train": [18, 18], "val": [2, 2], "test": [4, 4]}


@pytest.mark.parametrize(("kind", "white"), [("i4", 255), ("i4", 65535), ("f4", 1.02), ("f4", 255)])
def test_32_bit_images_show_in_the_usual_ranges(kind, white):
    grey = np.array(picture(0).convert("L"))
    grey[0, :2] = 255, 0
    levels = (grey / 255 * white).astype(kind)
    levels[0, 1] = np.nan if kind == "f4" else 0
    Image.fromarray(levels).save("deep.tiff")
    assert_shows("deep.tiff", Image.fromarray(grey), 2)


@pytest.mark.parametrize(("kind", "white"), [("i4", 65535), ("f4", 255), ("f4", 1)])
@pytest.mark.parametrize("brightness", [0.02, 0.05, 0.3])
def test_a_dim_32_bit_image_stays_dim(kind, white, brightness):
    grey = np.array(picture(0).convert("L")) * brightness
    Image.fromarray((grey / 255 * white).astype(kind)).save("dim.tiff")
    assert_shows("dim.tiff", Image.fromarray(grey.round().astype(np.uint8)), 2)


def test_another_decoder_computes_features_again(train, cold_cache, monkeypatch):
    frozen = ["data=folder", f"data.path={write_photos('photos')}", "strategy=frozen", "strategy.head_augment=false"]
    frozen.append(f"model.weights={train(*frozen[:2], name='first')}")
    train(*frozen, name="second")
    before = len(list(cold_cache.glob("features/*.bin")))
    monkeypatch.setattr("classlab.training.evaluate.DECODER_VERSION", 0)
    train(*frozen)
    assert len(list(cold_cache.glob("features/*.bin"))) == 2 * before > 0


def test_image_folder_is_a_setting_that_changes_no_stored_recipe():
    for key in ("data.image_folder", "+data.image_folder"):
        for folder in (".", "my images (1)"):
            assert recipe(*TABLE, *quote_paths([f"{key}={folder}"])).data.arguments["image_folder"] == folder
    assert "data.image_folder" not in recipe(*TABLE).settings()


@pytest.mark.parametrize("weights", ["null", "first"])
def test_a_new_class_may_be_made_of_test_photos(train, cli, cold_cache, weights):
    photos = ["data=folder", f"data.path={write_photos('photos')}"]
    before = splits(train(*photos, name="first"))
    Path("photos/wasp").mkdir()
    for file in Run(Path("first")).files():
        if (file["label"], file["split"]) == ("cat", "test"):
            shutil.move(file["path"], "photos/wasp")
    after = splits(train(*photos, f"model.weights={weights}"))
    assert summary("run")["data"]["class_counts"] == {"train": [15, 15, 1], "val": [2, 2, 1], "test": [0, 3, 1]}
    assert {after[content] for content in before if before[content] == "train"} == {"train"}
    assert "4: the run's test split" in cli("evaluate", "run").out


def test_the_validation_share_does_not_move_test_photos(cold_cache):
    for first in (0, 20, 40):
        write_photos("photos", first=first)
        before = load()
    for share, count in ((0.2, 24), (0, 0)):
        after = load(f"data.val_fraction={share}")
        assert (after.test.fingerprint, len(after.val or ())) == (before.test.fingerprint, count)
    assert load().fingerprints() == before.fingerprints()


def test_runs_scored_on_the_same_photos_share_a_table(train):
    for name, first in (("train", 0), ("val", 100)):
        write_photos(f"photos/{name}", first=first)
    runs = [train("data=folder", "data.path=photos", name="first")]
    Path("photos/train/cat/0.png").unlink()
    runs.append(train("data=folder", "data.path=photos", name="fewer"))
    Path("photos/val/cat/100.png").unlink()
    runs.append(train("data=folder", "data.path=photos", name="other"))
    shared, other = compare(Run(Path(run)) for run in runs).rankings
    assert sorted(entry.settings["train"][:2] for entry in shared.entries) == ["39", "40"]
    assert "(40 val;" in shared.title and "(39 train, 39 val;" in other.title
