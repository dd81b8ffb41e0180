"""DataFrames, text labels and missing labels, against the plain arrays that they mean."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import est_cert
from est_cert.calibration import PerLabel, VectorScaling
from est_cert.metrics import summarize, summarize_labels
from tests.support import overconfident

NAMES = ["owl", "ant", "elk"]
LOGITS, Y = overconfident(400, 3)
TABLE = pd.DataFrame(softmax(LOGITS - np.arange(3), axis=1), columns=NAMES)
TEXT = np.array(NAMES)[Y]


def test_columns_and_labels_are_matched_by_name(tmp_path):
    plain = VectorScaling().fit(TABLE.to_numpy(), Y)
    VectorScaling().fit(TABLE, TEXT).save(tmp_path / "named")
    named, moved = est_cert.load(tmp_path / "named"), TABLE[sorted(NAMES)]
    np.testing.assert_allclose(named.predict_proba(moved), plain.predict_proba(TABLE.to_numpy()))
    for labels in (TEXT, pd.get_dummies(TEXT)):
        assert named.evaluate(moved, labels) == pytest.approx(plain.evaluate(TABLE, Y))
        assert summarize(labels, TABLE) == pytest.approx(summarize(Y, TABLE.to_numpy()))
    with pytest.raises(ValueError, match="The columns are for"):
        named.predict(moved.rename(columns={"elk": "emu"}))
    with pytest.raises(ValueError, match="y names 2 classes, but scores has 3"):
        named.fit(TABLE.to_numpy()[Y > 0], TEXT[Y > 0])


def test_so_are_those_of_a_multi_label_head():
    tags = pd.get_dummies(TEXT)
    expected = PerLabel().fit(TABLE.to_numpy(), np.eye(3)[Y]).predict_proba(TABLE.to_numpy())
    np.testing.assert_allclose(
        PerLabel().fit(TABLE, tags).predict_proba(TABLE[tags.columns]), expected
    )
    assert summarize_labels(tags, TABLE) == summarize_labels(np.eye(3)[Y], TABLE.to_numpy())


def test_a_missing_label_is_never_a_mistake():
    fitted, is_known = VectorScaling().fit(TABLE, Y), np.arange(400) < 60
    expected = fitted.estimate_accuracy(TABLE, y=np.where(is_known, Y, -1))
    for some in (
        np.where(is_known, Y, np.nan),
        pd.Series(Y, dtype="Int64").where(is_known),
        pd.Series(TEXT, dtype="string").where(is_known),
        [*TEXT[:60], *[None, ""] * 170],
        np.where(is_known[:, None], np.eye(3)[Y], -1),
    ):
        assert fitted.estimate_accuracy(TABLE, y=some) == expected
    for call in (fitted.score, fitted.evaluate, fitted.fit):
        with pytest.raises(ValueError, match="-1 means not labelled"):
            call(TABLE, np.where(is_known, Y, -1))
