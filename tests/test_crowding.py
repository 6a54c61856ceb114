import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import assert_same_run, wait_for

from classlab import crowding
from classlab.hardware import threads

pytestmark = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="it needs Linux's scheduler")
CPU = torch.device("cpu")


@pytest.fixture
def always_crowded(monkeypatch):
    monkeypatch.setattr(crowding, "LOOK_SECONDS", 0.001)
    monkeypatch.setattr(crowding, "_is_crowded", lambda done: not done.wait(0.1))


def is_giving_way():
    return any("_stop_spinning" in thread.name for thread in threading.enumerate())


def test_a_rival_for_the_core_is_seen():
    cores, planes = os.sched_getaffinity(0), torch.ones(2**22)
    with threads(2), crowding.giving_way(CPU):
        planes.sum()  # so that OpenMP's threads do not inherit the one core
        os.sched_setaffinity(0, [min(cores)])
        rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            wait_for(lambda: sum(range(10**7)) and is_giving_way(), 60)
        finally:
            rival.kill()
            rival.wait()
            os.sched_setaffinity(0, cores)
    assert not is_giving_way()


def test_openmps_threads_then_sleep_and_none_is_left(always_crowded):
    planes, process = torch.ones(2**17), psutil.Process()
    with threads(2):
        planes.sum()
        before = {thread.id for thread in process.threads()}
        with crowding.giving_way(CPU):
            wait_for(lambda: process.num_threads() > len(before) + os.process_cpu_count())
            sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
            for _ in range(500):
                planes.sum()
                pause = time.perf_counter() + 1e-4  # far shorter than a usual spin
                while time.perf_counter() < pause:
                    pass
            assert resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - sleeps > 100
        wait_for(lambda: {thread.id for thread in process.threads()} <= before, 60)


def test_the_result_is_the_same(train, request):
    alone = train("trainer.threads=2", name="alone")
    request.getfixturevalue("always_crowded")
    assert_same_run(alone, train("trainer.threads=2", name="crowded"))
