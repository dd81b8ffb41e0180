"""Tasks that record each start, and can wait for a file to appear."""

import os
import time
from pathlib import Path

import numpy as np

from est_cert.studies._research._engine import Data, Task


def add(inputs, amount, folder, waits=False):
    with Path(folder, "started").open("a") as log:
        log.write(f"{amount} {os.getpid()}\n")
    while waits and not Path(folder, "go").exists():
        time.sleep(0.05)
    if amount < 0:
        raise ArithmeticError("a negative amount")
    return {"value": inputs["start"]["value"] + amount}


def chain(folder, amounts, start=0, waiting=None):
    task = Data({"value": np.array(start)})
    for amount in amounts:
        settings = {"amount": amount, "folder": str(folder), "waits": amount == waiting}
        task = Task(f"add {amount}", add, settings, {"start": task})
    return task


def starts(folder):
    """The amount and the process of each task that has started."""
    log = Path(folder, "started")
    return (
        [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
        if log.exists()
        else []
    )


def wait_for_start(folder, amount):
    deadline = time.monotonic() + 180
    while amount not in dict(starts(folder)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return dict(starts(folder))[amount]
