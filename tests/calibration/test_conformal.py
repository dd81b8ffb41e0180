import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from scipy.special import softmax

import est_cert
from est_cert.calibration import ConformalSets, FeatureAwareCalibration, TemperatureScaling
from tests.support import Clusters, overconfident

SCORES = pytest.mark.parametrize("score", ["lac", "aps", "raps"])
LOGITS, LABELS = overconfident(6000, 8)
PROBA = softmax(LOGITS, axis=1)


def covered(sets, y):
    return sets[np.arange(len(y)), y]


@SCORES
@pytest.mark.parametrize(("coverage", "n_covered"), [(0.9, 27), (0.8, 24), (0.75, 23)])
def test_leaving_each_row_out_covers_exactly_the_promised_count(score, coverage, n_covered):
    hits = 0
    for row in range(30):
        others = np.delete(np.arange(30), row)
        sets = ConformalSets(score=score).fit(PROBA[others], LABELS[others])
        hits += sets.predict_set(PROBA[[row]], coverage)[0, LABELS[row]]
    assert hits == n_covered


@pytest.mark.parametrize(("score", "n_differing"), [("lac", 10), ("aps", 3000)])
def test_the_sets_are_mapies(score, n_differing):
    identity = TemperatureScaling().fit(PROBA, LABELS)
    identity.temperature_ = 1.0
    peer = SplitConformalClassifier(identity, 0.9, score, random_state=0)
    peer.conformalize(PROBA[:3000], LABELS[:3000])
    options = {"include_last_label": "randomized"}
    theirs = peer.predict_set(PROBA[3000:], conformity_score_params=options)[1][..., 0]
    ours = ConformalSets(score=score).fit(PROBA[:3000], LABELS[:3000]).predict_set(PROBA[3000:])
    assert ours.sum() == pytest.approx(theirs.sum(), rel=0.02)
    assert np.count_nonzero(ours != theirs) <= n_differing  # APS draws each row's last class


def test_aps_covers_easy_and_hard_rows_alike():
    true = softmax(LOGITS / 2, axis=1)
    aps = ConformalSets().fit(true[:3000], LABELS[:3000]).predict_set(true[3000:])
    is_easy = true[3000:].max(axis=1) > 0.7
    for rows in (is_easy, ~is_easy):
        assert covered(aps, LABELS[3000:])[rows].mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("n_rows", [1000, 3000])
def test_raps_trims_a_long_tail_whether_or_not_it_tunes(n_rows):
    rng = np.random.default_rng(0)
    y = rng.integers(100, size=6000)
    proba = softmax(2.5 * (3.5 * np.eye(100)[y] + rng.normal(size=(6000, 100))), axis=1)
    aps, raps = (
        ConformalSets(score=score).fit(proba[:n_rows], y[:n_rows]).predict_set(proba[3000:])
        for score in ("aps", "raps")
    )
    assert raps.sum() < aps.sum() and raps.sum(axis=1).max() < 0.5 * aps.sum(axis=1).max()
    assert covered(raps, y[3000:]).mean() == pytest.approx(0.9, abs=0.025)


@SCORES
def test_per_class_covers_a_neglected_class(score):
    logits = LOGITS - 6 * np.eye(8)[0]

    def worst(per_class):
        sets = ConformalSets(score=score, per_class=per_class, from_logits=True)
        hit = covered(sets.fit(logits[:3000], LABELS[:3000]).predict_set(logits), LABELS)[3000:]
        return min(hit[LABELS[3000:] == k].mean() for k in range(8))

    assert worst(False) < 0.75 and worst(True) > 0.85


@SCORES
def test_a_set_depends_only_on_its_row_and_survives_rounding_and_saving(score, tmp_path):
    sets = ConformalSets(score=score, from_logits=True, seed=3).fit(LOGITS, LABELS)
    together = sets.predict_set(LOGITS)
    assert all((sets.predict_set(LOGITS[[i]]) == together[i]).all() for i in range(30))
    assert (sets.predict_set(LOGITS.astype("f4")) != together).any(axis=1).mean() < 0.001
    assert (sets.predict_set(LOGITS, 0.95) >= together).all()
    sets.save(tmp_path / "sets.estcert")
    assert (est_cert.load(tmp_path / "sets.estcert").predict_set(LOGITS) == together).all()


@SCORES
def test_ties_and_a_sigmoid_keep_the_guarantee(score):
    scores, y = np.repeat([0.0, 0.5, 1.0], 100), np.tile([0, 1, 1, 1], 75)
    sets = ConformalSets(score=score).fit(scores, y).predict_set(scores)
    assert sets.shape == (300, 2) and covered(sets, y).mean() >= 0.9


@pytest.mark.parametrize("score", ["aps", "raps"])
@pytest.mark.parametrize("decimals", [2, 15])
def test_a_set_always_holds_the_top_class_and_no_more_than_it_needs(score, decimals):
    logits, y = overconfident(8000, 5, temperature=0.25)
    logits += 9 * np.eye(5)[y] * (np.arange(8000) % 5 < 3)[:, None]  # three in five are sure
    proba = softmax(logits, axis=1).round(decimals)
    proba /= proba.sum(axis=1, keepdims=True)
    sets, new = ConformalSets(score=score).fit(proba[:4000], y[:4000]), proba[4000:]
    np.testing.assert_array_equal(sets.predict_set(new, 0.6), np.eye(5)[new.argmax(axis=1)])
    assert covered(sets.predict_set(new), new.argmax(axis=1)).all()
    assert covered(sets.predict_set(new), y[4000:]).mean() == pytest.approx(0.9, abs=0.02)


@SCORES
@pytest.mark.parametrize("form", ["huge logits", "one-hot"])
def test_confident_mistakes_do_not_fill_the_sets(score, form):
    scores = 300 * LOGITS if form == "huge logits" else np.eye(8)[LOGITS.argmax(axis=1)]
    sets = ConformalSets(score=score, from_logits=form != "one-hot")
    found = sets.fit(scores[:3000], LABELS[:3000]).predict_set(scores[3000:], 0.75)
    assert 0.73 < covered(found, LABELS[3000:]).mean() < 0.85
    assert found.sum(axis=1).mean() < 5.5


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("n_labels", [0, 1, 5, 30, 1000])
def test_adapted_sets_regain_their_coverage_with_any_number_of_labels(n_labels, per_class):
    logits, features, y = (world := Clusters(6)).draw(1000)
    fitted = FeatureAwareCalibration(from_logits=True).fit(logits, y, features=features)
    sets = ConformalSets(from_logits=True, per_class=per_class).fit(logits, y)
    logits, features, y = world.draw(3000, shift=1)
    judge = fitted.adapted_to(logits, features=features)
    some = np.where(np.arange(3000) < n_labels, y, -1)
    adapted = sets.adapted_to(logits, judge, some, features=features)
    before, after = (covered(one.predict_set(logits), y)[1000:].mean() for one in (sets, adapted))
    assert before < 0.83 and after > (0.82 if n_labels == 30 else 0.875)
    assert after < (0.925 if n_labels > 30 else 0.99)  # without the guarantee, they only widen
    with pytest.raises(ValueError, match="features="):
        sets.adapted_to(logits, judge)


def test_too_few_rows_says_how_many_are_needed():
    assert ConformalSets().fit(PROBA[:99], LABELS[:99]).predict_set(PROBA, 0.99).any()
    with pytest.raises(ValueError, match="99% needs at least 99 held-out images.*had 98"):
        ConformalSets().fit(PROBA[:98], LABELS[:98]).predict_set(PROBA, 0.99)
    with pytest.raises(ValueError, match="at least 9 .* each class, but class 7 had 0"):
        ConformalSets(per_class=True).fit(PROBA, LABELS % 7).predict_set(PROBA)
