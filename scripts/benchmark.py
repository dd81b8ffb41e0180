"""Times est_cert beside its peers, and checks that both give the same answers.

Run it on a quiet machine. The first run installs the peers into .venv-peers.
"""

import argparse
import json
import subprocess
import sys
import venv
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
PEERS, PEER_LIST = SCRIPTS.parent / ".venv-peers", SCRIPTS / "benchmarks" / "peers.txt"
WITH_PEERS = ("arrays", "calibrators", "guarantees", "features", "corruptions")
GROUPS = ("jobs", *WITH_PEERS, "training", "epochs", "prediction", "passes", "growth")
# The command line's settings must come before Keras is imported. The calibrators' warnings about
# untrained networks are of no interest here.
CONFIGURED = """
import runpy, warnings
from est_cert._base.process import configure_process
configure_process()
warnings.simplefilter("ignore")
runpy.run_module("{}", run_name="__main__")
"""


def peer_python() -> Path:
    """These groups need no TensorFlow, so est_cert is imported there from the checkout."""
    python, stamp = PEERS / "bin" / "python", PEERS / "installed"
    if not stamp.exists() or stamp.read_text() != PEER_LIST.read_text():
        venv.create(PEERS, with_pip=True)
        pip = [str(python), "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", "-r", str(PEER_LIST)], check=True)
        # laplace-torch asks for it but doesn't use it, and beside a CPU build of torch it fails.
        subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True)
        stamp.write_text(PEER_LIST.read_text())
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*GROUPS, "gpu"), default=GROUPS)
    groups = parser.parse_args().only
    print("| Work | Beside | Ours | Theirs | Ratio | Check |\n|---|---|---|---|---|---|")
    for group in groups:
        python = peer_python() if group in WITH_PEERS else sys.executable
        module, is_plain = f"scripts.benchmarks.{group}", group in (*WITH_PEERS, "training")
        command = [python, "-m", module] if is_plain else [python, "-c", CONFIGURED.format(module)]
        done = subprocess.run(
            command, cwd=SCRIPTS.parent, text=True, stdout=subprocess.PIPE, check=False
        )
        for line in done.stdout.splitlines():
            if line.startswith("["):  # some peers print too
                print("|", " | ".join(json.loads(line)), "|", flush=True)
        if done.returncode:
            sys.exit(f"The group {group} failed.")


if __name__ == "__main__":
    main()
