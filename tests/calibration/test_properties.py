"""What holds of the plain calibrators on any input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from est_cert.calibration import HistogramBinning, IsotonicCalibration, TemperatureScaling
from tests.strategies import labelled_logits

pytestmark = pytest.mark.filterwarnings("ignore:These data cannot determine")
KINDS = st.sampled_from([TemperatureScaling, HistogramBinning, IsotonicCalibration])


@given(labelled_logits(), KINDS)
def test_rows_stay_probabilities_and_keep_their_class(case, kind):
    calibrator = kind(from_logits=True).fit(*case)
    proba, confidence = calibrator.predict_proba(case[0]), calibrator.predict_confidence(case[0])
    assert (proba.argmax(axis=1) == case[0].argmax(axis=1)).all()
    assert proba.min() >= 0 and confidence.min() > 0 and confidence.max() < 1
    np.testing.assert_allclose(proba.sum(axis=1), 1)


@given(labelled_logits(), KINDS, st.integers(-50, 50))
def test_a_constant_added_to_the_logits_changes_nothing(case, kind, constant):
    first, second = (
        kind(from_logits=True).fit(logits, case[1]).predict_confidence(logits)
        for logits in (case[0], case[0] + constant)
    )
    np.testing.assert_allclose(first, second, atol=1e-9)


@given(labelled_logits())
def test_scaling_never_worsens_the_likelihood(case):
    logits, y = case

    def nll(temperature):
        return -log_softmax(logits / temperature, axis=1)[np.arange(len(y)), y].mean()

    assert nll(TemperatureScaling(from_logits=True).fit(logits, y).temperature_) <= nll(1) + 1e-9


@given(labelled_logits())
def test_isotonic_confidence_never_falls_as_the_networks_rises(case):
    confidence = IsotonicCalibration(from_logits=True).fit(*case).predict_confidence(case[0])
    own = log_softmax(case[0], axis=1).max(axis=1)
    surer = own[:, None] > own + 1e-9
    assert (confidence[:, None] >= confidence - 1e-9)[surer].all()
