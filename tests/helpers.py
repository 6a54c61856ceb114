import copy
import io
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.torch import load_file

from classlab.cli.compose import compose_config, to_recipe
from classlab.models.kernels import use_fast_kernels
from classlab.run import Run

ROOT = Path(__file__).parents[1]
CONF = ROOT / "tests" / "conf"
QUIET = ["logger=none", "report=false", "trainer.precision=fp32", "trainer.device=cpu"]
SMALL = [*QUIET, "data.limit=200", "data.test_limit=50", "trainer.epochs=2"]
TINY = [f"--config-dir={CONF}", "model=tiny"]


def recipe(*overrides):
    return to_recipe(compose_config(overrides, [CONF]))


def spawn(*arguments, **options):
    """`python train.py ...` as a real process, with both streams in stdout."""
    command = [sys.executable, ROOT / "train.py", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process):
    output = process.communicate(timeout=300)[0]
    return process.returncode, output


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def summary(folder):
    return Run(Path(folder)).summary()


def epoch_rows(folder):
    return [row for row in Run(Path(folder)).rows() if "epoch" in row]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_run(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
    rows = [[row | {"seconds": 0} for row in Run(Path(folder)).rows()] for folder in (one, other)]
    assert rows[0] == rows[1]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def wandb_read(what, folder, *options):
    command = [Path(sys.executable).with_name("wandb"), "leet", what, folder, *options]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def picture(seed, size=(60, 40), tint=(0, 0, 0)):
    """A smooth picture that is like no other."""
    coarse = np.random.default_rng(seed).integers(0, 150, (5, 5, 3)) + tint
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_photos(folder, classes=("cat", "dog"), count=20, first=0, suffix=".png"):
    """Non-square photos whose tint tells their class."""
    for place, name in enumerate(classes):
        (Path(folder) / name).mkdir(parents=True, exist_ok=True)
        tint = np.roll((100, 0, 0), place)
        for number in range(first, first + count):
            image = picture([place, number], (60 + number % 7, 40), tint)
            image.save(Path(folder) / name / f"{number}{suffix}")
    return Path(folder)


def write_parquet(path, images, columns, image_column="image"):
    """The hub's schema. `columns` maps a column to its values and class names."""

    def encoded(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    table = pa.table({image_column: list(map(encoded, images))} | {key: value[0] for key, value in columns.items()})
    features = {key: {"names": names, "_type": "ClassLabel"} for key, (_, names) in columns.items() if names}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


def noise(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def output_and_gradients(layer, images, bf16=False):
    with torch.autocast("cpu", enabled=bf16):
        output = layer(images)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad(output, [images, *layer.parameters()], upstream)]


def switched(layer, vectors="AVX2", *flags):
    """A copy of a layer, as the given kind of processor would run it."""
    with (
        mock.patch("torch.backends.cpu.get_cpu_capability", return_value=vectors),
        mock.patch("classlab.models.kernels.cpu_flags", return_value=set(flags)),
    ):
        use_fast_kernels(fast := copy.deepcopy(layer))
    return fast
