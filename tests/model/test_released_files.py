"""Files that earlier releases wrote, with the numbers that those releases gave for them."""

from dataclasses import astuple
from pathlib import Path

import keras
import numpy as np
import pytest

import est_cert
from est_cert.methods import MCDropout, VariationalModel

SAVED = Path(__file__).parent / "saved"
QUESTIONS = {
    "": lambda model, x, batch: model.predict(x),
    ".confidence": lambda model, x, batch: model.predict_confidence(batch),
    ".estimate": lambda model, x, batch: astuple(model.estimate_accuracy(batch)),
    ".adapted": lambda model, x, batch: model.adapted_to(batch[::2]).predict_confidence(x),
    ".sets": lambda model, x, batch: model.predict_set(x, 0.8),
    ".foreign": lambda model, x, batch: model.observe(batch).foreignness,
    ".top_k": lambda model, x, batch: model.predict_top_k_confidence(x),
    ".flag": lambda model, x, batch: model.predict_flag(x),
}
# These learn from a new batch, by today's method. What the file had learnt is asked by the others.
LEARNT_ANEW = {("v2", "feature_aware.estimate"), ("v2", "feature_aware.adapted")}


@pytest.mark.portable
@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("v*/*.estcert")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_they_give_the_same_numbers_also_when_saved_again(path, tmp_path):
    expected, model = np.load(path.with_name("expected.npz")), est_cert.load(path)
    is_random = isinstance(getattr(model, "model", None), MCDropout | VariationalModel)
    if is_random and keras.backend.backend() == "jax":
        pytest.skip("each backend draws its own random numbers")
    model.save(tmp_path / "again.estcert")
    asked = [question for question in QUESTIONS if not question or path.stem + question in expected]
    for opened in (model, est_cert.load(tmp_path / "again.estcert")):
        for question in asked:
            answer = QUESTIONS[question](opened, expected["x"], expected["batch"])
            old = expected[path.stem + question]
            if (path.parent.name, path.stem + question) in LEARNT_ANEW:
                assert np.mean(answer) == pytest.approx(old.mean(), abs=0.1)
            else:
                np.testing.assert_allclose(answer, old, atol=1e-4)
