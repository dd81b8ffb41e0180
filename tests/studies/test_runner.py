import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from est_cert.studies import certainty_study
from est_cert.studies._research._engine import Runner
from tests.studies.toy_tasks import chain, starts, wait_for_start

ROOT = Path(__file__).parents[2]


def run(folder, task, scheduler=None):
    runner = Runner(folder / "cache", scheduler, progress=False)
    runner.run([task])
    return runner.result(task)["value"]


def amounts_started(folder):
    return [amount for amount, _ in starts(folder)]


def test_only_what_changed_is_run_again(tmp_path):
    assert run(tmp_path, chain(tmp_path, [1, 2, 3])) == 6
    assert run(tmp_path, chain(tmp_path, [1, 2, 3])) == 6
    assert run(tmp_path, chain(tmp_path, [1, 20, 3])) == 24
    assert run(tmp_path, chain(tmp_path, [1], start=100)) == 101
    assert amounts_started(tmp_path) == [1, 2, 3, 20, 3, 1]


def test_a_failure_is_reported_and_the_others_finish(tmp_path):
    runner, sound = Runner(tmp_path / "cache", progress=False), chain(tmp_path, [5])
    runner.run([chain(tmp_path, [-1, 2]), sound])
    assert runner.result(sound)["value"] == 5
    assert runner.failures == {
        "add -1": "ArithmeticError: a negative amount",
        "add 2": "a task that it needs failed",
    }


def test_a_killed_run_resumes(tmp_path):
    script = (
        "import sys; from tests.studies.toy_tasks import chain\n"
        "from est_cert.studies._research._engine import Runner\n"
        "Runner(sys.argv[1] + '/cache').run([chain(sys.argv[1], [1, 2, 3, 4], waiting=3)])"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT) as process:
        try:
            wait_for_start(tmp_path, 3)
        finally:
            process.kill()
    (tmp_path / "go").touch()
    assert run(tmp_path, chain(tmp_path, [1, 2, 3, 4], waiting=3)) == 10
    assert amounts_started(tmp_path) == [1, 2, 3, 3, 4]


@pytest.fixture(scope="module")
def scheduler():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster.scheduler_address


@pytest.mark.thorough
def test_dask_gives_the_local_results(tmp_path, scheduler):
    options = {
        "methods": ["temperature", "ensemble"],
        "n_members": 2,
        "epochs": 3,
        "progress": False,
    }
    local = certainty_study(tmp_path / "local", **options).results
    remote = certainty_study(tmp_path / "remote", scheduler=scheduler, **options).results
    assert not remote["failures"]
    for ours, theirs in zip(local["figures"], remote["figures"], strict=True):
        for figure in ("accuracy", "nll", "ece"):
            assert theirs[figure] == pytest.approx(ours[figure], abs=1e-5)


@pytest.mark.thorough
def test_dask_survives_a_killed_worker(tmp_path, scheduler):
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run, tmp_path, chain(tmp_path, [1, 2, 3], waiting=2), scheduler)
        try:
            worker = wait_for_start(tmp_path, 2)
            assert worker != os.getpid()
            os.kill(worker, signal.SIGKILL)
        finally:
            (tmp_path / "go").touch()
        assert result.result(180) == 6
    assert amounts_started(tmp_path) == [1, 2, 2, 3]


def test_another_device_does_not_reuse_results(tmp_path, monkeypatch):
    for device in ("cpu", "gpu", "cpu"):
        monkeypatch.setattr("est_cert.studies._research._engine.device_name", lambda d=device: d)
        assert run(tmp_path, chain(tmp_path, [1])) == 1
    assert amounts_started(tmp_path) == [1, 1]
