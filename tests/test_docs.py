"""The manual is short, its examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

from est_cert.cli import main
from est_cert.cli._parser import build_parser
from tests.patients import write_clinic
from tests.support import digits, trained_cnn

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize(
    "page", [*MANUAL, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)


def test_the_manual_is_short_enough_to_be_read():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 10_000


@pytest.fixture
def users_folder(page, tmp_path, monkeypatch):
    """What the pages assume that the reader has."""
    monkeypatch.chdir(tmp_path)
    x, y = digits().calibration
    for row, (image, label) in enumerate(zip(x, y)):
        Path("photos", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(f"photos/{label}/{row}.png")
    Path("new_photos").symlink_to("photos")
    Image.fromarray(x[0, ..., 0]).resize((40, 30)).save("photo.jpg")
    trained_cnn().save("model.keras")
    np.savez("predictions.npz", labels=y, probs=trained_cnn()(x))
    names = {"network": trained_cnn(), "x_val": x, "y_val": y, "x_new": digits().test.x}
    yield names | (write_clinic() if page.name == "decide.md" else {})
    plt.close("all")


@each_page
@pytest.mark.usefixtures("few_simulated_batches")
def test_the_examples_run(page, users_folder):
    """From top to bottom. A ``sh`` block needs a download or hours, so it is only parsed."""
    text = page.read_text(encoding="utf-8")
    for language, block in re.findall(r"```(python|bash|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, users_folder)
            continue
        for line in re.findall(r"^est-cert (.*)", block.replace("\\\n", ""), re.MULTILINE):
            arguments = shlex.split(line, comments=True)
            if language == "sh":
                assert build_parser().parse_args(arguments)
            else:
                assert main(arguments) == 0


@each_page
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
