import importlib
import itertools
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from helpers import ROOT, SMALL

from classlab import ClasslabError, hub
from classlab.cli.main import main
from classlab.training.step import Stepper


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """No test reaches W&B, or touches the user's data and cache. Parallel workers share downloaded weights."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    for name in [name for name in os.environ if name.startswith(("WANDB_", "CLASSLAB_"))]:
        del os.environ[name]
    os.environ |= {f"WANDB_{kind}_DIR": str(base / "wandb") for kind in ("CACHE", "CONFIG", "DATA")}
    os.environ |= {"WANDB_MODE": "offline", "NETRC": str(base / "netrc"), "CLASSLAB_CACHE": str(shared / "cache")}
    os.environ |= {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1", "WANDB_ERROR_REPORTING": "false"}
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # or child processes would share this one's helper


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cli(capsys, monkeypatch):
    """`classlab ...`, in this process."""

    def call(*arguments, code=0):
        monkeypatch.setattr("sys.argv", ["classlab"])
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        result = Result(exited.value.code or 0, *capsys.readouterr())
        assert result.code == code, result.out + result.err
        assert "Traceback" not in result.err
        return result

    return call


@pytest.fixture
def train(cli):
    """A small run in the folder `name`."""

    def call(*overrides, name="run", code=0):
        typed = {item.partition("=")[0] for item in overrides}
        defaults = [item for item in SMALL if item.partition("=")[0] not in typed]
        call.result = cli("train", *defaults, *overrides, f"hydra.run.dir={name}", code=code)
        return Path(name)

    return call


@pytest.fixture
def interrupt(monkeypatch):
    """Send this process a real SIGTERM during the given calls of a function, by default the training step."""

    def arrange(*calls, owner=Stepper, name="__call__"):
        original, counter = getattr(owner, name), itertools.count(1)

        def wrapper(*arguments, **named):
            if next(counter) in calls:
                signal.raise_signal(signal.SIGTERM)
            return original(*arguments, **named)

        monkeypatch.setattr(owner, name, wrapper)

    return arrange


@pytest.fixture
def onnxruntime():
    """It has no build for Python 3.15. Before that, a missing one is a failure."""
    return (pytest.importorskip if sys.version_info >= (3, 15) else importlib.import_module)("onnxruntime")


@pytest.fixture
def resnet18_weights():
    try:
        return hub.download("timm/resnet18.tv_in1k", "model.safetensors", "")
    except ClasslabError:
        pytest.skip("the model hub is out of reach")
