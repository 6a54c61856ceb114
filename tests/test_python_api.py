"""classlab as a guest in someone's program."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import torch
from helpers import SMALL, assert_same_run, picture, write_photos
from hydra.core.hydra_config import HydraConfig
from PIL import Image

import classlab


def test_the_callers_random_numbers_go_on():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    first = torch.rand(1)
    run = classlab.train(*SMALL)
    second = torch.rand(1)
    classlab.load(run, torch.device("cpu"))
    assert torch.equal(torch.cat([first, second, torch.rand(1)]), expected)


def test_the_callers_hydra_goes_on(tmp_path, monkeypatch):
    Path("mine.yaml").write_text("answer: 42")
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    with hydra.initialize_config_dir(str(tmp_path), "mine", version_base="1.3"):
        HydraConfig.instance().set_config(hydra.compose("mine", return_hydra_config=True))
        assert classlab.train(*SMALL).status() == "finished"
        assert hydra.compose("mine").answer == 42 and HydraConfig.get().job.name == "mine"


def test_threads_may_compose_at_once():
    def refusal(_):
        with pytest.raises(classlab.ClasslabError) as raised:
            classlab.train("trainer.epochs=-1")
        return str(raised.value)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(refusal, range(4))) == {refusal(0)}


def test_a_run_is_found_from_any_working_folder(tmp_path, monkeypatch):
    run = classlab.train(*SMALL, "hydra.run.dir=run")
    monkeypatch.setenv("HOME", str(tmp_path))
    os.chdir(write_photos("photos", count=1))
    assert run.status() == "finished"
    assert [found.error for found in classlab.load(run).predict("~/photos")] == [None, None]


@pytest.mark.parametrize(
    ("override", "remedy"), [(["seed=1"], "Unpack a list"), ("hydra/launcher=slurm", "from the command line")]
)
def test_what_train_cannot_do_is_refused(override, remedy):
    with pytest.raises(classlab.ClasslabError, match=remedy):
        classlab.train(override)


def test_what_is_no_image_is_refused(train):
    model = classlab.load(train())
    for wrong, name in ((None, "NoneType"), (b"\xff\xd8", "bytes"), ("", "an empty path")):
        with pytest.raises(classlab.ClasslabError, match=f"Cannot predict on {name}"):
            model.predict(wrong)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_callers_torch_modes_change_nothing(train, mode, precision):
    overrides, images = [f"trainer.precision={precision}", "data.limit=100"], list(map(picture, range(4)))
    model = classlab.load(train(*overrides, name="plain"))
    with mode():
        found = classlab.load(train(*overrides, name="within")).predict(images)
    assert_same_run("plain", "within")
    assert found == model.predict(images)


def test_a_generator_may_reuse_or_close_its_images(train, monkeypatch):
    monkeypatch.setattr("classlab.data.decode.SLOW_FILE_SECONDS", 0)  # so that threads join in
    model, paths = classlab.load(train()), sorted(write_photos("photos").rglob("*0.png")) * 8

    def reused():
        frame = Image.new("RGB", (60, 40))
        for seed in range(30):
            frame.paste(picture(seed))
            yield frame

    def closed():
        for path in paths:
            with Image.open(path) as image:
                yield image

    assert model.predict(reused()) == model.predict(map(picture, range(30)))
    assert [found.top for found in model.predict(closed())] == [found.top for found in model.predict(paths)]
    with Image.open(paths[0]) as unread:
        pass
    assert "closed before it was read" in model.predict(unread)[0].error
