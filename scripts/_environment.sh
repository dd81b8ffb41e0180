# Sourced by the other scripts: makes .venv in the project's root, and installs into it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Its arguments are the extras, the folder if not .venv, and a file of further requirements.
install_into_venv() {
    local venv="${2:-.venv}" more="${3:-/dev/null}"
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    export PATH="$PWD/$venv/bin:$PATH"
    # pip is slow even when it has nothing to do, so it runs only when the lists have changed.
    local stamp="$venv/installed$1"
    if ! cat setup.cfg "$more" | cmp -s - "$stamp"; then
        echo "Installing est_cert into $venv. The first time takes a few minutes." >&2
        python -m pip install --quiet --editable ".$1" ${3:+--requirement "$3"}
        cat setup.cfg "$more" > "$stamp"
    fi
}
