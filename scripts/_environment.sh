# Sourced by the other scripts: makes .venv in the project's root, and installs into it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_into_venv() {
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    export PATH="$PWD/.venv/bin:$PATH"
    # pip is slow even when it has nothing to do, so it runs only when setup.cfg has changed.
    local stamp=".venv/installed$1"
    if ! cmp -s setup.cfg "$stamp"; then
        echo "Installing est_cert into .venv. The first time takes a few minutes." >&2
        python -m pip install --quiet --editable ".$1"
        cp setup.cfg "$stamp"
    fi
}
