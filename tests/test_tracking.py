import json
import signal
import socket
from pathlib import Path

import pytest
from helpers import SMALL, epoch_rows, finish, spawn, summary, wandb_read

from classlab.training.trainer import Trainer


def test_an_offline_run_reads_back(train):
    folder = train("logger=wandb", "optimizer.lr=0.003", "report=true")
    found, logged = summary(folder), wandb_read("summary", folder / "wandb")
    assert logged["config"]["optimizer"]["lr"] == 0.003 and logged["name"] == "run"
    assert logged["summary"]["test.accuracy"] == found["test"]["accuracy"]
    history = wandb_read("history", folder / "wandb", "--keys", "val_accuracy")
    assert [row["val_accuracy"] for row in history["rows"]] == [row["val_accuracy"] for row in epoch_rows(folder)]
    tables = {
        path.name.partition("_")[0]: json.loads(path.read_text())
        for path in folder.glob("wandb/off*/files/media/table/*")
    }
    assert sum(row[2] for row in tables["confusion"]["data"]) == 50 and len(tables["per"]["data"]) == 10
    assert not [
        path for path in folder.glob("wandb/off*/files/**/*") if path.suffix in (".py", ".png", ".jpg", ".patch")
    ]


def test_images_go_only_when_asked(train):
    assert list(
        train("logger=wandb", "logger.upload_images=true", "report=true").glob("wandb/off*/files/media/images/*")
    )


def test_a_resume_keeps_the_id_and_the_whole_curve(train, cli, monkeypatch):
    end_epoch = Trainer._end_epoch
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_end_epoch", lambda *rest: end_epoch(*rest) or signal.raise_signal(signal.SIGTERM))
        train("logger=wandb", code=143)
    cli("train", "resume=run")
    assert {path.name for path in Path("run/wandb").glob("off*/*.wandb")} == {f"run-{summary('run')['id']}.wandb"}
    # By its link, since both files may date from the same second.
    logged = wandb_read("history", "run/wandb/latest-run", "--keys", "epoch,val_accuracy")["rows"]
    assert [(row["epoch"], row["val_accuracy"]) for row in logged] == [
        (row["epoch"], row["val_accuracy"]) for row in epoch_rows("run")
    ]


def test_a_failure_in_the_client_never_stops_training(train, monkeypatch):
    monkeypatch.setattr("wandb.Run.log", lambda *_: 1 / 0)
    assert summary(train("logger=wandb"))["status"] == "finished" and train.result.err.count("W&B failed") == 1


@pytest.mark.parametrize("login", ["WANDB_API_KEY", "NETRC", None])
def test_it_goes_online_only_when_logged_in_and_survives_an_unreachable_server(monkeypatch, login):
    with socket.socket() as reserved:  # bound, but never listening
        reserved.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{reserved.getsockname()[1]}"
        Path("netrc").write_text(f"machine {host}\n  login user\n  password {'a' * 40}\n")
        if login:
            monkeypatch.setenv(login, "netrc" if login == "NETRC" else "a" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{host}")
        monkeypatch.delenv("WANDB_MODE")
        code, output = finish(spawn(*SMALL[1:], "hydra.run.dir=run"))
    assert code == 0 and "wandb sync" in output and "Traceback" not in output, output
    assert ("record offline" in output) == bool(login)
