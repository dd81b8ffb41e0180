#!/usr/bin/env bash
# Installs est_cert and its development tools into .venv, and runs every check.
source "$(dirname "$0")/_environment.sh"
install_into_venv "[dev]"
ruff check .
ruff format --check .
mypy
pytest --numprocesses 2 --dist loadfile
KERAS_BACKEND=jax pytest -m portable --numprocesses 2 --dist loadfile
