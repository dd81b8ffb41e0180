#!/usr/bin/env bash
# Installs est_cert into .venv, and runs the demo.
source "$(dirname "$0")/_environment.sh"
install_into_venv ""
est-cert demo "$@"
