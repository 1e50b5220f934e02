"""The worker pool's handling of crashes, exceptions and shutdown."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import BrokenExecutor

import psutil
import pytest

from plugin.core.settings import ScoringConfig
from plugin.runtime.worker_pool import WorkerPool
from testkit.processes import wait_until


@pytest.fixture
def pool():
    with WorkerPool(ScoringConfig(workers=2)) as pool:
        yield pool


def die_while_sending_result():
    def kill_during_send():
        while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "_send":
            time.sleep(0.001)
        time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill_during_send).start()
    return bytes(2**28)


def test_pool_replaces_worker_that_dies_while_sending_result(pool):
    with pytest.raises(BrokenExecutor):
        pool.submit(die_while_sending_result).result(60)
    assert [pool.submit(abs, -number).result(60) for number in range(4)] == [0, 1, 2, 3]


def test_worker_crash_fails_only_its_own_job(pool):
    slow_future = pool.submit(time.sleep, 1)
    with pytest.raises(BrokenExecutor):
        pool.submit(os._exit, 1).result(60)
    assert slow_future.result(60) is None


def test_idle_worker_death_fails_no_job(pool):
    killed_pid = pool.submit(os.getpid).result(60)
    os.kill(killed_pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(killed_pid))
    assert killed_pid not in [pool.submit(os.getpid).result(60) for _ in range(4)]


def test_future_raises_exception_of_job(pool):
    with pytest.raises(ValueError, match="invalid literal"):
        pool.submit(int, "x").result(60)


def test_shutdown_kills_running_job():
    with WorkerPool(ScoringConfig(workers=1)) as pool:
        pid = pool.submit(os.getpid).result(60)
        future = pool.submit(time.sleep, 600)
        wait_until(future.running)
    assert isinstance(future.exception(10), BrokenExecutor)
    wait_until(lambda: not psutil.pid_exists(pid))
