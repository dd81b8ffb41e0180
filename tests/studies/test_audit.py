import numpy as np
import pytest

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.studies._audit._measure import Audit
from est_cert.studies._audit._verdict import reach_verdict
from tests.support import overconfident


def scored_of(logits, y):
    return Scored(Outputs.read(logits, True), y)


def verdict_for(temperature, n_rows):
    held_out, test = (
        scored_of(*overconfident(n_rows, temperature=temperature, seed=seed)) for seed in (0, 1)
    )
    audit = Audit(held_out, test, [0.1])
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
    scored = scored_of(logits, y)
    row = Audit(scored, scored, []).per_class("none")[2]
    hits = np.sum((logits.argmax(axis=1) == 2) & (y == 2))
    assert row["recall"] == hits / np.sum(y == 2)
    assert row["precision"] == hits / np.sum(logits.argmax(axis=1) == 2)
