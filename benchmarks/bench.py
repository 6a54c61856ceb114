"""classlab beside the alternatives, in turn, on real CIFAR-10. docs/speed.md explains each section."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import torch
from measure import Measurement, classlab, in_turn, measure, show, sweep, train
from PIL import Image

from classlab.cli.compose import compose_config, to_recipe
from classlab.cores import usable_cores
from classlab.data.load import load_data
from classlab.files import cache_folder
from classlab.hardware import Hardware, default_threads
from classlab.run import Run

HERE = Path(__file__).parent.resolve()
MILESTONES = ("lenet5_cifar10_best", "resnet18_cifar10", "resnet18_cifar10_best", "speedrun_cifar10")
ON_GPU = Hardware.choose().device.type != "cpu"
WORKERS = min(max(usable_cores() - 2, 2), 14)  # for the peers' loaders; two cores are left for training


@cache
def cifar():
    """The images, in a file for the peers. This also warms classlab's cache."""
    arrays = {}
    for name, split in load_data(to_recipe(compose_config(["data=cifar10", "data.val_fraction=0"]))).splits.items():
        arrays |= {f"{name}_images": split.store.numpy(), f"{name}_labels": split.labels.numpy()}
    np.savez("cifar.npz", **arrays)
    return arrays


def peer(name, recipe, environment=None, **options):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    return measure(HERE / "peers.py", name, recipe, "cifar.npz", *flags, **environment or {})


def cold():
    """An environment in which nothing is decoded or computed yet. Downloads are kept."""
    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "downloads").symlink_to(cache_folder("downloads"))
    return {"CLASSLAB_CACHE": str(folder.resolve())}


@cache
def fetch_resnet18():
    train("model=resnet18", "trainer.dry_run=true", "data.batch_size=2")


def lenet(_):
    """Time to 65%."""
    ours = {f"lenet5_cifar10, seed {seed}": train("experiment=lenet5_cifar10", f"seed={seed}") for seed in range(3)}
    workers = min(
        (0, WORKERS), key=lambda count: peer("tutorial", "lenet5", test_images=64, workers=count).train_seconds
    )
    theirs = peer("tutorial", "lenet5", epochs=20, workers=workers)
    show("LeNet-5 to 65%", ours | {f"tutorial, 20 epochs, {workers} workers": theirs})


def milestone(name, repeats):
    """A seed for each repeat, in tutorial epochs. Those are timed around each seed, since a machine's speed drifts."""
    if name.startswith("resnet18"):
        fetch_resnet18()
    tutorial_epoch = partial(peer, "tutorial", "lenet5", workers=2, test_images=64)
    epochs, results = [tutorial_epoch()], {}
    for seed in range(repeats):
        results[f"seed {seed}"] = train(f"experiment={name}", f"seed={seed}")
        epochs.append(tutorial_epoch())
    yardstick = Measurement(np.median([epoch.train_seconds for epoch in epochs]), epochs[0].gigabytes)
    show(name, {"one tutorial epoch": yardstick} | results)


def recipes(repeats):
    """The same recipe in every tool."""
    precision = Hardware.choose().precision
    tuning = {"precision": "bf16-mixed" if precision == "bf16" else "32-true"}
    tools = {
        "tutorial": partial(peer, "tutorial"),
        "Lightning": partial(peer, "lightning"),
        "fastai": partial(peer, "fastai"),
        f"Lightning, channels-last, {precision}": partial(peer, "lightning_tuned", **tuning),
    }
    experiments = {
        "lenet5": ["experiment=classic_lenet5"],
        "simple_cnn": ["experiment=classic_simple_cnn"],
        "resnet18": ["experiment=classic_resnet18_finetune", "strategy.head_share=0"],
    }
    # Images, test images, epochs and rounds: enough to outweigh the first steps, which claim memory and load kernels.
    lengths = {
        "lenet5": (50_000, 2000, 10 if ON_GPU else 1, repeats),
        "simple_cnn": (50_000, 1000, 2, repeats) if ON_GPU else (5000, 1000, 1, repeats),
        "resnet18": (50_000, 500, 1, 1) if ON_GPU else (640, 32, 1, repeats),
    }
    for name, overrides in experiments.items():
        images, tested, epochs, rounds = lengths[name]
        sizes = {"images": images, "test_images": tested, "epochs": epochs}
        job = [*overrides, f"trainer.epochs={epochs}", f"data.limit={images}", f"data.test_limit={tested}"]
        contenders = {"classlab": partial(train, *job)}
        if torch.cuda.is_available():
            contenders["classlab, CUDA graphs"] = partial(train, *job, "trainer.graphs=true")
        for (title, tool), count in product(tools.items(), (0, WORKERS)):
            contenders[f"{title}, {count} workers"] = partial(tool, name, workers=count, **sizes)
        if name == "lenet5":
            contenders["hand-tuned PyTorch"] = partial(peer, "hand_tuned", name, **sizes)
        show(f"{name}, {epochs} x {images:,} images", in_turn(contenders, rounds), by="train_seconds")


def crowded(repeats):
    """LeNet-5 while other programs keep half the cores busy."""
    if ON_GPU:
        print("\ncrowded is for CPUs.")
        return
    free = usable_cores() - usable_cores() // 2
    sizes = {"images": 20_000, "test_images": 64, "workers": 0}
    contenders = {
        "classlab": partial(
            train, "experiment=classic_lenet5", "trainer.epochs=1", "data.limit=20000", "data.test_limit=64"
        ),
        "tutorial": partial(peer, "tutorial", "lenet5", **sizes),
        "tutorial, a thread a free core": partial(peer, "tutorial", "lenet5", {"OMP_NUM_THREADS": str(free)}, **sizes),
    }
    with ExitStack() as stack:
        for _ in range(usable_cores() // 2):
            rival = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(rival.kill)
        show("lenet5 on a busy machine, 20,000 images", in_turn(contenders, repeats), by="train_seconds")


def airbench(repeats):
    """The speedrun beside the package of airbench's authors, which needs CUDA."""
    if not torch.cuda.is_available():
        print("\nairbench needs CUDA.")
        return
    Path("cifar10").mkdir()
    for split in ("train", "test"):  # its own cache, so that it too starts warm
        arrays = {kind: torch.tensor(cifar()[f"{split}_{kind}"]) for kind in ("images", "labels")}
        torch.save(arrays | {"classes": list(range(10))}, f"cifar10/{split}.pt")
    seeds = iter(range(repeats))
    contenders = {
        "speedrun_cifar10": lambda: train("experiment=speedrun_cifar10", f"seed={next(seeds)}"),
        "airbench94": partial(measure, HERE / "airbench_peer.py"),
    }
    show("94% from random weights", in_turn(contenders, repeats))


def sweeps(_):
    """Twelve LeNet-5 jobs."""
    rates, seeds = (0.001, 0.003, 0.01, 0.03), (0, 1, 2)
    grid = ["experiment=classic_lenet5", "trainer.epochs=1"]
    grid += [f"{key}={','.join(map(str, values))}" for key, values in (("optimizer.lr", rates), ("seed", seeds))]
    ours = {"classlab": sweep(*grid), "classlab, basic launcher": sweep(*grid, "hydra/launcher=basic")}
    script = partial(peer, "tutorial", "lenet5", {"OMP_NUM_THREADS": "1"})
    started, together = time.perf_counter(), min(usable_cores(), 12)
    with ThreadPoolExecutor(together) as pool:
        scripts = [pool.submit(script, lr=lr, seed=seed) for lr, seed in product(rates, seeds)]
    total = Measurement(time.perf_counter() - started, together * max(each.result().gigabytes for each in scripts))
    show("12 LeNet-5 jobs of one epoch", ours | {f"tutorial scripts, {together} at a time": total})


def heads(_):
    """Ten heads on one frozen backbone."""
    job = ["data=cifar10", "model=resnet18", "strategy=frozen", "data.limit=10000"]
    fetch_resnet18()
    grid = ["optimizer.lr=3e-4,1e-3,2e-3,4e-3,1e-2", "seed=0,1"]
    show(
        "A frozen ResNet-18, from a cold cache",
        {"one run": train(*job, **cold()), "10 jobs": sweep(*job, *grid, **cold())},
    )


def compare(repeats):
    """Five hundred runs."""
    run = Run(train().folder)
    for number in range(500):
        copy = Run(
            Path(shutil.copytree(run.folder, f"many/{number}", ignore=shutil.ignore_patterns("wandb", "fig*", "*.pt")))
        )
        recipe = run.recipe().model_copy(update={"seed": number % 5})
        copy.write_recipe(
            recipe.model_copy(update={"optimizer": recipe.optimizer.model_copy(update={"lr": (1 + number // 5) / 1e4})})
        )
    formats = {name: partial(classlab, "compare", "many", f"--format={name}") for name in ("table", "csv", "html")}
    show("compare on 500 runs", in_turn(formats, repeats))


def photos(_):
    """12-megapixel JPEGs: enlarged CIFAR-10 images, with a sensor's noise so that they are a real photo's size."""
    grain = np.random.default_rng(0).integers(0, 14, (3000, 4000, 3), dtype=np.uint8)
    for number, (image, label) in enumerate(zip(cifar()["train_images"][:160], cifar()["train_labels"], strict=False)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        large = np.asarray(Image.fromarray(image.clip(0, 240)).resize((4000, 3000), Image.Resampling.BILINEAR))
        Image.fromarray(large + grain).save(f"photos/{label}/{number}.jpg", quality=90)
    megabytes = np.mean([path.stat().st_size for path in Path("photos").rglob("*.jpg")]) / 1e6
    print(f"\nThe photos are {megabytes:.1f} MB each.")
    whole = ["data=folder", "data.path=photos", "data.val_fraction=0", "data.test_fraction=0", "trainer.epochs=2"]

    def usual(task, model):
        script = partial(measure, HERE / "photo_peers.py", task, model, "photos")
        return {f"torchvision, {count} workers": script(count) for count in (0, WORKERS)}

    fetch_resnet18()
    for model in ("resnet18", "lenet5"):
        ours = train(*whole, f"model={model}", **cold())
        ours.train_seconds = Run(ours.folder).rows()[-1]["seconds"]
        title = f"Two epochs of {model} on 160 photos, from a cold cache. Training is the second epoch's"
        show(title, {"classlab": ours} | usual("train", model), by="train_seconds")
        if model == "resnet18":
            predict = classlab("predict", ours.folder, "photos", "--output=labels.csv")
            show("Predicting them with resnet18", {"classlab": predict} | usual("predict", model))


def files(_):
    """Time and memory against the number of files."""
    images, labels = cifar()["train_images"], cifar()["train_labels"]
    written, results = 0, {}
    for count in (10_000, 100_000):
        for number in range(written, count):
            Path(f"files/{labels[number % 50_000]}").mkdir(parents=True, exist_ok=True)
            image = images[number] if number < 50_000 else images[number % 50_000, :, ::-1]
            Image.fromarray(image).save(f"files/{labels[number % 50_000]}/{number}.jpg", quality=95)
        written = count
        results[f"train, {count:,} files"] = trained = train(
            "data=folder", "data.path=files", "trainer.epochs=1", "data.batch_size=128", **cold()
        )
        results[f"predict, {count:,} files"] = classlab("predict", trained.folder, "files", "--output=labels.csv")
    show("LeNet-5 on small JPEGs, from a cold cache", results)


def commands(repeats):
    """The other commands, on some of CIFAR-10 and on ten times as much."""
    instant = {
        "--help": partial(classlab, "train", "--help"),
        "a mistyped key": partial(classlab, "train", "sede=1", code=1),
    }
    show("Without torch", in_turn(instant, repeats))
    for count in (4000, 40_000):
        data = ["data=cifar10", f"data.limit={count}", f"data.test_limit={count // 4}"]
        job = [*data, "model=simple_cnn", f"trainer.epochs={count // 4000}", "data.batch_size=256"]
        results = {"train, from a cold cache": (first := train(*job, **cold()))}
        Run(first.folder).update_summary(status="interrupted")  # as a kill during the test leaves it
        results["resume, after the last epoch"] = classlab("train", f"resume={first.folder}")
        results["inspect"] = classlab("inspect", *job)
        others = ["report", "compare", "evaluate", *["export"] * bool(find_spec("onnxruntime"))]
        results |= {name: classlab(name, first.folder) for name in others}
        show(f"simple_cnn on {count:,} images", results)


def main():
    plain = (lenet, recipes, crowded, airbench, sweeps, heads, compare, photos, files, commands)
    sections = {each.__name__: each for each in plain}
    sections |= {name: partial(milestone, name) for name in MILESTONES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of: {' '.join(sections)}; default: all")
    parser.add_argument("--repeats", type=int, default=3, help="and seeds of a milestone")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section {unknown.pop()}")
    os.environ |= {
        "CLASSLAB_DATA": str(Path(os.environ.get("CLASSLAB_DATA", "data")).resolve()),
        "WANDB_MODE": "offline",
        "OMP_NUM_THREADS": str(default_threads()),  # so that the peers too keep within a container's quota
    }
    hardware = Hardware.choose()
    print(f"{hardware.name}, {usable_cores()} cores, {hardware.precision}")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        cifar()
        for name in options.sections or sections:
            sections[name](options.repeats)


if __name__ == "__main__":
    main()
