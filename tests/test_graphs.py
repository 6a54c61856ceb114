"""CUDA graphs, acted out on a CPU: a replay repeats the recorded operations, with their tensors and their numbers."""

from contextlib import contextmanager

import pytest
import torch
from helpers import TINY, epoch_rows
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from classlab.training.checkpoint import State


class Tape(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.is_fresh = [], True

    def __torch_dispatch__(self, operation, _, arguments=(), named=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for a value"
        result = operation(*arguments, **(named or {}))
        if not operation.is_view and operation.namespace == "aten":
            self.operations.append((operation, arguments, named or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        for operation, arguments, named, result in [] if self.is_fresh else self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **named)), strict=True):
                if old is not new:
                    old.data.copy_(new)
        self.is_fresh = False  # unlike CUDA's, this recording has taken its step


@pytest.fixture
def cuda(monkeypatch):
    @contextmanager
    def recording(tape, *_, **__):
        with tape:
            yield

    stand_ins = {"CUDAGraph": Tape, "graph": recording, "graph_pool_handle": tuple, "memory_reserved": int}
    for name, stand_in in (stand_ins | {"mem_get_info": lambda: (1, 1)}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("classlab.training.graphs.DEVICE_TYPE", "cpu")
    monkeypatch.setattr(Tape, "replays", 0)


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=sgd augment=strong",
        "optimizer=adamw data.balance=true",
        "optimizer=muon",
        "experiment=speedrun_cifar10 data=sample data.val_fraction=0.1 model.widths=[8,8] trainer.epochs=6",
        f"{' '.join(TINY)} strategy=finetune trainer.epochs=6",  # with dropout
    ],
)
def test_replays_follow_the_plain_steps(train, cuda, monkeypatch, overrides):
    monkeypatch.setattr("classlab.models.classifier.use_fast_kernels", lambda _: None)
    settings = ["data.limit=300", "data.batch_size=32", *overrides.split()]
    plain = epoch_rows(train(*settings, "trainer.graphs=false", name="plain"))
    assert not Tape.replays
    replayed = epoch_rows(train(*settings, "trainer.graphs=true"))
    assert Tape.replays > plain[-1]["step"] / 3
    for key in ("train_loss", "train_accuracy", "val_loss"):
        assert [row[key] for row in replayed] == pytest.approx([row[key] for row in plain], rel=1e-3)


def test_a_checkpoint_holds_plain_settings(train, cuda, interrupt):
    interrupt(6)
    groups = State.load(train("data.batch_size=16", "trainer.graphs=true", code=143) / "checkpoint.pt").optimizer
    assert Tape.replays and all(
        type(group["lr"]) is float and not group["capturable"] for group in groups["param_groups"]
    )
