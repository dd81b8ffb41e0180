"""A wrong path, file or flag is refused before Keras is imported, by every command."""

import json
import subprocess
import sys
from pathlib import Path

from PIL import Image

from est_cert.cli._parser import build_parser

SAVED = Path(__file__).parents[1] / "model" / "saved" / "v3" / "temperature.estcert"
MISTAKES = {
    "demo --out notes.txt": "it is a file",
    "demo --seed -1": "--seed must be",
    "audit gone.keras --data photos --out out": "gone.keras does not exist",
    "audit m.pt --data photos --out out": "a PyTorch file",
    "audit m.keras --data photos --new-data gone --out out": "gone does not exist",
    "audit m.keras --data empty --out out": "holds no images",
    "audit m.keras --data photos/cat --out out": "has no labels",
    "audit m.keras --data photos --corruptions fgo --out out": "Did you mean 'fog'",
    "audit m.keras --data photos --severities 6 --out out": "from 1 to 5",
    "audit m.keras --data photos --import gone.py --out out": "gone.py does not exist",
    "audit m.keras --data photos --witness gone.keras --out out": "gone.keras does not exist",
    "audit m.keras --data photos --fast --out out": "unrecognized",
    "calibrate notes.txt --data photos --out out": "not a kind of model",
    "calibrate m.keras --data cut.npz --out out": "damaged",
    "calibrate m.keras --data photos --class-names gone.txt --out out": "gone.txt does not exist",
    "calibrate m.keras --data photos --out photos": "would be overwritten",
    "predict m.keras photos --out out": "not a file that est_cert saved",
    "predict m.estcert gone --out out": "gone does not exist",
    "predict m.estcert notes.txt --out out": "not an image",
    "predict m.estcert photos --adapt --out out": "can't adapt",
    "predict m.estcert photos --out empty": "it is a folder",
    "monitor m.estcert photos gone": "gone does not exist",
    "monitor m.estcert photos": "can't adapt",
    "export gone.estcert --format onnx --out m.onnx": "gone.estcert does not exist",
    "export m.estcert --format onnx --out m.tflite": "must end in .onnx",
    "export m.estcert --format saved_model --out photos": "is not a SavedModel",
    "evaluate gone.csv": "gone.csv does not exist",
    "evaluate m.estcert --data photos --labels gone.csv": "gone.csv does not exist",
    "train --data gone --out out": "gone does not exist",
    "train --network gone.keras --out out": "gone.keras does not exist",
    "train --learning-rate -1 --out out": "--learning-rate must be",
    "study certainty --out notes.txt": "it is a file",
    "study shift --published gone --out out": "gone does not exist",
    "study natural --data photos gone --out out": "gone does not exist",
}
IN_ONE_PROCESS = """
import contextlib, io, json, sys
sys.modules["keras"] = sys.modules["tensorflow"] = None  # so that importing them fails
from est_cert.cli import main
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(said := io.StringIO()):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
    print(json.dumps([status, said.getvalue()]))
"""


def test_each_mistake_is_named_where_keras_cannot_be_imported(tmp_path):
    for name in ("notes.txt", "m.keras", "m.pt", "cut.npz"):
        (tmp_path / name).write_text("text")
    (tmp_path / "m.estcert").write_bytes(SAVED.read_bytes())
    for folder in ("empty", "photos/cat"):
        (tmp_path / folder).mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "photos" / "cat" / "0.png")
    command = [sys.executable, "-c", IN_ONE_PROCESS, *MISTAKES]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    for (line, cause), answer in zip(MISTAKES.items(), done.stdout.splitlines(), strict=True):
        status, said = json.loads(answer)
        assert status == 2 and cause in said and said.count("\n") == 1, (line, said)
    assert not (tmp_path / "out").exists()


def test_every_command_is_tried():
    commands = build_parser()._subparsers._group_actions[0].choices
    assert {line.split()[0] for line in MISTAKES} == {*commands}
