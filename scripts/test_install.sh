#!/usr/bin/env bash
# Builds the wheel, and tries it with each extra alone, in clean environments of the newest Python
# that we support. It needs uv (the dev extra has it), and that Python: give its path in
# NEWEST_PYTHON, or else micromamba fetches it from conda-forge. One pretrained model is downloaded.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"
newest=$(grep -o 'Python :: 3\.[0-9]*' setup.cfg | tail -n 1 | cut -d ' ' -f 3)

python="${NEWEST_PYTHON:-$PWD/.venv-newest/bin/python}"
if [ -z "${NEWEST_PYTHON:-}" ] && [ ! -x "$python" ]; then
    if ! command -v micromamba > /dev/null; then
        echo "This needs Python $newest. Give its path in NEWEST_PYTHON, or install micromamba." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$PWD/.venv-newest" --channel conda-forge "python=$newest"
fi

work="$PWD/build/install"
rm -rf "$work"
trap 'rm -rf "$work"' EXIT
# By way of the source archive, so that nothing left in build/ can reach the wheel.
uv build --quiet --out-dir "$work"
wheel=$(echo "$work"/*.whl)

# The GPU's libraries take gigabytes, so they are only resolved, on Linux and elsewhere.
for platform in linux macos windows; do
    echo "$wheel[gpu]" | MACOSX_DEPLOYMENT_TARGET=15 uv pip compile --quiet --python "$python" \
        --python-platform "$platform" - > /dev/null
done

for extra in "" onnx dask hub; do
    echo "Trying est_cert[$extra] on Python $newest." >&2
    uv venv --quiet --clear --python "$python" "$work/venv"
    uv pip install --quiet --python "$work/venv" "$wheel[$extra]"
    # Isolated, so that the checkout can't stand in for the wheel.
    "$work/venv/bin/python" -I tests/installed.py "$extra"
done
