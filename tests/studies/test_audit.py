import numpy as np
import pytest

from est_cert.model._scorer import Scored
from est_cert.studies._audit._measure import Audit
from est_cert.studies._audit._verdict import reach_verdict
from tests.support import overconfident


def verdict_for(temperature, n_rows):
    held_out, test = (
        Scored(*overconfident(n_rows, temperature=temperature, seed=seed), {}, (), (0, 255))
        for seed in (0, 1)
    )
    audit = Audit(held_out, test, True, [0.1])
    return reach_verdict(audit, {name: audit.clean_figures(name) for name in audit.confidence}, [])


@pytest.mark.parametrize(
    ("temperature", "n_rows", "words", "recommended"),
    [
        (3, 3000, "It is overconfident", "temperature"),
        (0.4, 3000, "It is underconfident", "temperature"),
        (1, 3000, "can be trusted", "none"),
        (1, 50, "too few to rule out", "none"),
    ],
)
def test_the_verdict_on_models_whose_truth_is_known(temperature, n_rows, words, recommended):
    verdict = verdict_for(temperature, n_rows)
    assert words in verdict.sentences[0]
    assert verdict.recommended == recommended


def test_no_winner_is_named_within_noise():
    assert "there is no winner" in " ".join(verdict_for(1, 300).sentences)


def test_per_class_figures_match_a_count():
    logits, y = overconfident(300)
    scored = Scored(logits, y, {}, (), (0, 255))
    row = Audit(scored, scored, True, []).per_class("none")[2]
    hits = np.sum((logits.argmax(axis=1) == 2) & (y == 2))
    assert row["recall"] == hits / np.sum(y == 2)
    assert row["precision"] == hits / np.sum(logits.argmax(axis=1) == 2)
