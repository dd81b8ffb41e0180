"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

from est_cert.cli import main
from est_cert.cli._parser import build_parser
from tests.support import digits, trained_cnn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """What the pages assume that the reader has."""
    monkeypatch.chdir(tmp_path)
    x, y = digits().calibration
    for row, (image, label) in enumerate(zip(x, y)):
        Path("photos", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(f"photos/{label}/{row}.png")
    Path("new_photos").symlink_to("photos")
    trained_cnn().save("model.keras")
    np.savez("predictions.npz", labels=y, probs=trained_cnn()(x))
    yield {"network": trained_cnn(), "x_val": x, "y_val": y, "x_new": digits().test.x}
    plt.close("all")


@pytest.mark.usefixtures("few_simulated_batches")
def test_the_examples_run(page, users_folder):
    for block in blocks(page, "python"):
        exec(block, users_folder)
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "est-cert" and arguments[0] in ("study", "demo"):
            assert build_parser().parse_args(arguments)  # these have their own, smaller tests
        elif program == "est-cert":
            assert main(arguments) == 0


def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
