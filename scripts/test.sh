#!/usr/bin/env bash
# Installs est_cert and its development tools into .venv, and runs the checks.
# With --quick, only the tests that train no network: about a minute.
source "$(dirname "$0")/_environment.sh"
install_into_venv "[dev]"
ruff check .
ruff format --check .
mypy
lint-imports --no-cache
if [ "${1:-}" = --quick ]; then
    exec pytest --numprocesses 2 --dist loadfile -m "not slow" \
        {est_cert,tests}/{metrics,calibration,corruptions,data,plots,report}
fi
pytest --numprocesses 2 --dist loadfile -m "not thorough"
