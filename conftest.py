"""Set-up shared by the tests and the docstring examples."""

import os
import socket
from pathlib import Path

import pytest
from hypothesis import settings

from est_cert._base.process import configure_process

configure_process()
# Each core has a process of tests, so further threads would only spin while they wait for one.
for library in ("OMP_NUM", "OPENBLAS_NUM", "TF_NUM_INTRAOP", "TF_NUM_INTEROP"):
    os.environ.setdefault(f"{library}_THREADS", "1")
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("EST_CERT_DATA")
    if not folder or not Path(folder, "predictions").is_dir():
        pytest.skip("needs the real data sets and published predictions in EST_CERT_DATA")
    return Path(folder)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost", None), f"a test tried to reach {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture(autouse=True)
def examples_write_to_scratch(request, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture
def few_simulated_batches(monkeypatch):
    """A sixth of a shift-aware fit's work, for tests that are not about how good that fit is."""
    monkeypatch.setattr("est_cert.calibration._shift_aware._experts._N_BATCHES", 150)
