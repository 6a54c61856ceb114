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
from PIL import Image

import classlab
from classlab import crowding
from classlab.hardware import threads

pytestmark = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="it needs Linux's scheduler")
CPU, CORES = torch.device("cpu"), max(os.process_cpu_count(), 2)


@pytest.fixture(autouse=True)
def no_earlier_watch():
    wait_for(lambda: not watchers(), 60)


@pytest.fixture
def always_crowded(monkeypatch):
    monkeypatch.setattr(crowding, "LOOK_SECONDS", 0.001)
    monkeypatch.setattr(crowding, "_is_crowded", lambda: time.sleep(0.1) or True)


def watchers():
    return {thread for thread in threading.enumerate() if "(_watch)" in thread.name}


def is_giving_way():
    return any("_stop_spinning" in thread.name for thread in threading.enumerate())


def test_a_rival_for_the_core_is_seen():
    cores, planes = os.sched_getaffinity(0), torch.ones(2**22)
    with threads(CORES), crowding.giving_way(CPU):
        planes.sum()  # so that OpenMP's threads do not inherit the one core
        os.sched_setaffinity(0, [min(cores)])
        rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            wait_for(lambda: sum(range(10**7)) and is_giving_way(), 60)
        finally:
            rival.kill()
            rival.wait()
            os.sched_setaffinity(0, cores)
    wait_for(lambda: not is_giving_way(), 60)


def test_openmps_threads_then_sleep_and_none_is_left(always_crowded):
    planes, process = torch.ones(2**17), psutil.Process()
    with threads(CORES):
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
    alone = train(f"trainer.threads={CORES}", name="alone")
    request.getfixturevalue("always_crowded")
    assert_same_run(alone, train(f"trainer.threads={CORES}", name="crowded"))


def test_many_calls_and_open_streams_share_one_watch(train, monkeypatch):
    monkeypatch.setattr(crowding, "LINGER_SECONDS", 600)
    model, image, seen = classlab.load(train(), "cpu"), Image.new("L", (28, 28)), set()
    with threads(CORES):
        streams = [model.stream([image] * 2) for _ in range(5)]
        for call in [lambda: model.predict(image)] * 3 + [stream.__next__ for stream in streams]:
            call()
            seen |= watchers()
    assert [len(list(stream)) for stream in streams] == [1] * 5 and len(seen) == 1


def test_a_small_share_of_a_large_host_starts_no_threads(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 128)
    with threads(2), crowding.giving_way(CPU):
        assert not watchers()
