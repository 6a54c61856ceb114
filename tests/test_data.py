import hashlib
import json
import pickle
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import QUIET, finish, noise, recipe, spawn, summary, write_parquet
from torchvision import datasets

from classlab import ClasslabError
from classlab.data.load import load_data
from classlab.data.split import Split, channel_statistics
from classlab.run import Run

WHOLE = "data.val_fraction=0"


def pixels(split):
    return split.store[split.rows].numpy()


def write_hub_layout(folder, shape=(32, 32, 3), extra=None):
    images, labels = noise(30, *shape), [number % 3 for number in range(30)]
    for name, part in (
        ("train-00000-of-00002", slice(12)),
        ("train-00001-of-00002", slice(12, 24)),
        ("test-00000-of-00001", slice(24, 30)),
    ):
        columns = {column: (labels[part], ["a", "b", "c"]) for column in extra or ["label"]}
        write_parquet(Path(folder) / f"{name}.parquet", images[part], columns, "img")
    return images, labels


def test_the_sample_is_balanced():
    data = load_data(recipe())
    assert data.class_counts() == {"train": [540] * 10, "val": [60] * 10, "test": [100] * 10}
    assert data.classes == datasets.FashionMNIST.classes


def test_validation_is_apart_from_training_and_the_same_for_every_seed():
    one, other = (load_data(recipe(f"seed={seed}")) for seed in (0, 1))
    assert torch.equal(one.val.rows, other.val.rows)
    assert sorted(one.train.rows.tolist() + one.val.rows.tolist()) == list(range(6000))


@pytest.mark.parametrize("seed", range(20))
def test_any_subset_is_stratified(seed):
    random = np.random.default_rng(seed)
    labels = torch.from_numpy(random.choice(5, 300, p=random.dirichlet(np.ones(5))))
    count = int(random.integers(1, 300))
    part, rest = Split.whole(torch.zeros(300, 1), labels).divide(count)
    assert len(part) == count and len(rest) == 300 - count
    assert (part.labels.bincount(minlength=5) - labels.bincount(minlength=5) * count / 300).abs().max() < 2


def test_channel_statistics_match_numpy():
    images = noise(700, 5, 6, 3)
    mean, std = channel_statistics(Split.whole(torch.from_numpy(images), torch.zeros(700)))
    assert mean == pytest.approx(images.mean((0, 1, 2)) / 255) and std == pytest.approx(images.std((0, 1, 2)) / 255)


@pytest.mark.parametrize(
    ("name", "shape", "columns"),
    [
        ("cifar10", (32, 32, 3), None),
        ("cifar100", (32, 32, 3), ["coarse_label", "fine_label"]),
        ("mnist", (28, 28), None),
        ("fashion_mnist", (28, 28), None),
        ("stl10", (96, 96, 3), None),
    ],
)
def test_parquet_under_the_data_root_is_read_exactly(train, name, shape, columns):
    images, labels = write_hub_layout(f"data/{name}/plain_text", shape, columns)
    data = load_data(recipe(f"data={name}", WHOLE))
    assert np.array_equal(pixels(data.train).reshape(24, *shape), images[:24])
    assert data.test.labels.tolist() == labels[24:] and data.classes == ["a", "b", "c"]
    assert summary(train(f"data={name}"))["counts"] == {"train": 22, "val": 2, "test": 6}


def test_a_hub_data_set_may_have_mixed_sizes_and_text_labels():
    images = [noise(1, 20 + number, 30, 3)[0] for number in range(6)] + [noise(1, 9, 9)[0]]
    write_parquet(Path("data/me/pets/data/train-00000-of-00001.parquet"), images, {"kind": (list("xyxyxyx"), None)})
    with pytest.raises(ClasslabError, match=r"Set data\.label"):
        load_data(recipe("data=hub", "data.repo=me/pets"))
    data = load_data(recipe("data=hub", "data.repo=me/pets", "data.label=kind", WHOLE))
    assert data.classes == ["x", "y"] and data.train.store.shape == (7, 64, 64, 3) and data.test is None


@pytest.mark.parametrize(("name", "kind"), [("mnist", "MNIST"), ("fashion_mnist", "FashionMNIST")])
def test_torchvisions_idx_layout(name, kind):
    (raw := Path("data", kind, "raw")).mkdir(parents=True)
    for prefix in ("train", "t10k"):
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 10, 28, 28) + noise(10, 28, 28).tobytes()
        )
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 10) + bytes(range(10)))
    data = load_data(recipe(f"data={name}", WHOLE))
    assert np.array_equal(pixels(data.train)[..., 0], noise(10, 28, 28))
    assert data.test.labels.tolist() == list(range(10))


def test_packed_idx_files_are_refused_with_the_remedy(train):
    (raw := Path("data/MNIST/raw")).mkdir(parents=True)
    (raw / "train-images-idx3-ubyte.gz").touch()
    train("data=mnist", code=1)
    assert "Unpack" in train.result.err and "download=" not in train.result.err


@pytest.mark.parametrize(("name", "kind"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_torchvisions_cifar_layout(monkeypatch, name, kind):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)  # the real files' MD5s
    (folder := Path("data", kind.base_folder)).mkdir(parents=True)
    planes = noise(4, 3, 32, 32)
    for file, _ in kind.train_list + kind.test_list:
        labels = {"labels" if name == "cifar10" else "fine_labels": [0, 1, 1, 0]}
        (folder / file).write_bytes(pickle.dumps({"data": planes.reshape(4, -1), **labels}))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["a", "b"]}))
    data = load_data(recipe(f"data={name}", WHOLE))
    assert np.array_equal(pixels(data.test), planes.transpose(0, 2, 3, 1)) and data.classes == ["a", "b"]


def test_stl10s_binary_layout_and_its_classic_split(monkeypatch, train):
    (folder := Path("data/stl10_binary")).mkdir(parents=True)
    (folder / "class_names.txt").write_text("airplane\nbird\n")
    for split in ("train", "test"):
        noise(20, 3, 96, 96).tofile(folder / f"{split}_X.bin")
        (np.arange(20, dtype=np.uint8) % 2 + 1).tofile(folder / f"{split}_y.bin")
    monkeypatch.setattr(datasets.STL10, "_check_integrity", lambda _: True)
    theirs, ours = datasets.STL10("data"), load_data(recipe("experiment=classic_stl10_scratch"))
    assert np.array_equal(pixels(ours.train)[3], np.asarray(theirs[3][0]))
    assert ours.train.labels.tolist() == theirs.labels.tolist()
    assert summary(train("experiment=classic_stl10_scratch"))["counts"] == {"train": 20, "val": 4, "test": 16}
    assert summary("run")["caveats"] == ["16 of 20 test images"]


def test_a_damaged_copy_is_named_not_replaced():
    write_hub_layout("data/cifar10")
    Path("data/cifar10/test-00000-of-00001.parquet").write_bytes(b"half a file")
    with pytest.raises(ClasslabError, match=r"Cannot read .*test-00000"):
        load_data(recipe("data=cifar10"))


@pytest.mark.parametrize("suffix", [".bin", ".json"])
@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data[:-9] + b"123456789", lambda _: b""])
def test_a_damaged_cache_is_rebuilt(cold_cache, capsys, suffix, damage):
    images, _ = write_hub_layout("data/cifar10")
    load_data(recipe("data=cifar10"))
    for path in cold_cache.rglob(f"*{suffix}"):
        path.write_bytes(damage(path.read_bytes()))
    assert np.array_equal(pixels(load_data(recipe("data=cifar10", WHOLE)).train), images[:24])
    assert "damaged" in capsys.readouterr().err


def test_a_warm_cache_decodes_nothing_and_new_files_are_noticed(monkeypatch):
    write_hub_layout("data/cifar10")
    load_data(recipe("data=cifar10"))
    with monkeypatch.context() as patch:
        patch.delattr("classlab.data.parquet.decode")
        assert len(load_data(recipe("data=cifar10", "model=resnet18")).test) == 6
    write_parquet(
        Path("data/cifar10/test-00000-of-00001.parquet"), noise(2, 32, 32, 3), {"label": ([0, 1], None)}, "img"
    )
    assert len(load_data(recipe("data=cifar10")).test) == 2


@pytest.fixture
def mirror(tmp_path, monkeypatch, cold_cache):
    """The hub's protocol for one data set, on loopback."""
    write_hub_layout(tmp_path / "served/plain_text")
    files = {f"plain_text/{path.name}": path.read_bytes() for path in (tmp_path / "served/plain_text").iterdir()}
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("/resolve/main/")[2]
            listing = {"id": "uoft-cs/cifar10", "siblings": [{"rfilename": name} for name in files]}
            body = files[name] if name else json.dumps(listing).encode()
            self.send_response(404 if server.fault == "missing" else 200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            if self.command == "GET":
                server.fetched.append(name)
                released.wait(120) if name and server.fault == "stall" else self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.fault, server.fetched = None, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))  # or the client keeps this server's answers in the user's
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "10")  # the default; one of many days overflows the client's wait
    yield server
    released.set()
    server.shutdown()


def test_four_cold_starts_download_and_decode_once(mirror, cold_cache):
    processes = [spawn(*QUIET, "data=cifar10", "trainer.epochs=1") for _ in range(4)]
    written = set()
    while any(process.poll() is None for process in processes):
        written |= {(path.name, path.stat().st_mtime_ns) for path in cold_cache.glob("images/*.bin")}
        time.sleep(0.02)
    codes, outputs = zip(*map(finish, processes), strict=True)
    assert codes == (0,) * 4, outputs[0]
    assert len([name for name in mirror.fetched if name]) == 3
    assert len(written) == 2
    assert [summary(folder)["status"] for folder in Path("outputs").iterdir()] == ["finished"] * 4


@pytest.mark.parametrize("fault", ["missing", "stall"])
def test_a_failed_download_says_what_to_do(mirror, fault):
    mirror.fault = fault
    code, output = finish(spawn(*QUIET, "data=cifar10", "hydra.run.dir=run"))
    assert code == 1 and "Traceback" not in output
    assert all(word in output for word in (".parquet", "HF_ENDPOINT", "data/cifar10"))
    assert summary("run")["status"] == "failed"


def test_a_newer_download_never_gets_the_old_labels(cold_cache, monkeypatch):
    write_hub_layout(served := Path("served"))
    monkeypatch.setattr("classlab.hub.list_files", lambda *_: [path.name for path in served.iterdir()])
    monkeypatch.setattr("classlab.hub.download", lambda _, name, **__: served / name)
    write_parquet(shard := served / "test-00000-of-00001.parquet", noise(2, 20, 20, 3), {"label": ([0, 1], None)})
    load_data(recipe("data=cifar10"))
    write_parquet(shard, noise(2, 20, 20, 3)[::-1], {"label": ([1, 0], None)})
    with pytest.raises(ClasslabError, match="have changed since their labels were read"):
        load_data(recipe("data=cifar10", "data.image_size=16"))


def rewrite(name, columns):
    return lambda folder: write_parquet(folder / f"{name}.parquet", noise(3, 32, 32, 3, seed=1), columns, "img")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "train-00001-of-00002.parquet").unlink(), "1 train shards, whose names count 2"),
        (rewrite("train-00000-of-00001", {"label": ([0, 1, 2], list("abc"))}), "3 train shards"),
        (rewrite("train-00001-of-00002-f00d", {"label": ([0, 1, 2], list("abc"))}), "3 train shards"),
        (rewrite("test-00000-of-00001", {"label": ([0, 1, 2], list("cba"))}), "numbers its classes otherwise"),
    ],
)
def test_a_flawed_copy_is_refused_except_to_a_run_that_has_begun(change, message):
    write_hub_layout(folder := Path("data/cifar10"))
    change(folder)
    with pytest.raises(ClasslabError, match=message):
        load_data(recipe("data=cifar10"))
    assert load_data(recipe("data=cifar10"), begun=Run(Path("run"))).classes == list("abc")


def test_the_label_column_is_never_guessed_wrong():
    columns = {"label": (list("xyz"), None), "source": ([0, 1, 0], ["web", "lab"]), "tags": ([[1], [2], []], None)}
    rewrite("train", columns)(Path("data/cifar10"))
    assert load_data(recipe("data=cifar10", "+data.label=label", WHOLE)).classes == list("xyz")
    for typed, message in (([], "Choose from: label, source"), (["+data.label=tags"], "not one label for each image")):
        with pytest.raises(ClasslabError, match=message):
            load_data(recipe("data=cifar10", *typed))


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        (lambda _: None, None),
        (rewrite("dev-00000-of-00001", {"label": ([0, 1, 2], None)}), "dev-00000-of-00001.parquet."),
        (rewrite("test-00000-of-00001", {"label": ([-1] * 3, None)}), "test split has no labels"),
        (rewrite("test-00000-of-00001", {}), "test split has no labels"),
        (
            lambda folder: (folder / "val.parquet").write_bytes((folder / "train-00000-of-00002.parquet").read_bytes()),
            "12 of the 12 val images are also in the train split",
        ),
    ],
)
def test_what_is_left_out_or_repeated_is_named(change, notice):
    write_hub_layout(folder := Path("elsewhere").resolve())
    change(folder)
    Path("data/cifar10").mkdir(parents=True)
    Path("data/cifar10/linked").symlink_to(folder)
    settings = [] if (folder / "val.parquet").exists() else ["data.val_fraction=0.25"]  # so that it has every class
    assert [notice in found for found in load_data(recipe("data=cifar10", *settings)).notices] == [True] * bool(notice)


@pytest.mark.parametrize(
    "other",
    [
        "data=cifar100 data.label=coarse_label",
        "data=hub data.repo=uoft-cs/cifar100",
        "data=hub data.repo=me/renamed data.label=coarse_label",
    ],
)
def test_starting_weights_know_their_images_under_other_labels_and_names(train, other):
    columns = {"fine_label": ([0, 1, 2] * 8, list("abc")), "coarse_label": ([0, 1] * 12, list("xy"))}
    for name in ("cifar100", "uoft-cs/cifar100", "me/renamed"):
        write_parquet(Path("data", name, "train.parquet"), noise(24, 32, 32, 3), columns)
    train("data=cifar100", WHOLE, name="first")
    train("data.label=fine_label", *other.split(), "model.weights=first", code=1)
    assert "may have trained on these validation images. Set data.val_fraction=0" in train.result.err


def test_a_second_name_for_a_folder_is_no_second_data_set():
    write_hub_layout("data/cifar10/plain_text")
    Path("data/cifar10/latest").symlink_to("plain_text")
    assert len(load_data(recipe("data=cifar10", WHOLE)).train) == 24


def test_minus_one_as_a_class_is_named():
    rewrite("train", {"label": ([-1, 0, 1], None)})(Path("data/cifar10"))
    data = load_data(recipe("data=cifar10", WHOLE))
    assert data.classes == ["-1", "0", "1"] and "-1 is taken for a class" in data.notices[0]


def write_oversampled(seed=0):
    repeats = np.random.default_rng(seed).integers(0, 100, 300)
    columns = {"label": ((repeats % 2).tolist(), list("ab"))}
    write_parquet(Path("data/cifar10/train.parquet"), noise(100, 32, 32, 3)[repeats], columns)


@pytest.mark.parametrize("seed", range(5))
def test_copies_of_a_training_image_never_reach_validation(seed):
    write_oversampled(seed)
    data = load_data(recipe("data=cifar10"))
    train, val = ({image.tobytes() for image in pixels(split)} for split in (data.train, data.val))
    assert not train & val and len(data.train) + len(data.val) == 300 and 10 < len(data.val) < 60


@pytest.mark.parametrize("parted", [False, True])
def test_a_stored_run_keeps_its_validation_images_whether_or_not_it_parted_copies(train, cli, interrupt, parted):
    write_oversampled()
    with pytest.MonkeyPatch.context() as patch:
        if parted:
            patch.setattr(Split, "_first_copies", lambda self: list(range(len(self))))
            patch.setattr("classlab.job.SPLIT_RULES", None)
        interrupt(3)
        folder = train("data=cifar10", "data.limit=null", code=143)
    counts = summary(folder)["counts"]
    assert (counts["val"] == 30) == parted
    cli("train", f"resume={folder}")
    assert summary(folder)["counts"] == counts
    assert f"{summary(folder)['val']['accuracy']:.2%}" in cli("evaluate", folder).out


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("image", {"bytes": b"no image", "path": None}, "the image in row 270 of .*train.parquet"),
        ("image", None, "the image in row 270 of .*train.parquet"),
        ("label", -1, "Row 270 of .*train.parquet is labelled -1"),
    ],
)
def test_a_bad_row_is_named(column, cell, message):
    write_oversampled()
    table = pq.read_table(path := "data/cifar10/train.parquet")
    rows = table.to_pylist()
    rows[270][column] = cell
    pq.write_table(table.from_pylist(rows, table.schema), path)
    with pytest.raises(ClasslabError, match=message):
        load_data(recipe("data=cifar10"))
