import keras
import numpy as np
import pytest
from scipy.special import softmax

from est_cert.metrics import summarize
from est_cert.training import BrierScore, ExpectedCalibrationError
from tests.support import overconfident

pytestmark = pytest.mark.portable
LOGITS, LABELS = overconfident(333)
PROBA = softmax(LOGITS, axis=1).astype(np.float32)


@pytest.mark.parametrize(
    ("outputs", "y", "from_logits", "expected"),
    [
        (PROBA, LABELS, False, (LABELS, PROBA)),
        (LOGITS, np.eye(5)[LABELS], True, (LABELS, PROBA)),
        (PROBA[:, :1], 1 * (LABELS == 0), False, (LABELS == 0, PROBA[:, 0])),
    ],
)
def test_they_equal_the_array_versions(outputs, y, from_logits, expected):
    model = keras.Sequential([keras.Input(outputs.shape[1:]), keras.layers.Identity()])
    metrics = [kind(from_logits=from_logits) for kind in (ExpectedCalibrationError, BrierScore)]
    model.compile(loss=lambda _, outputs: keras.ops.mean(outputs), metrics=metrics)
    found = model.evaluate(outputs, y, batch_size=50, return_dict=True, verbose=0)
    for metric in metrics:
        assert found[metric.name] == pytest.approx(summarize(*expected)[metric.name], abs=1e-6)
        metric.reset_state()
        only_some = summarize(*(part[:99] for part in expected))[metric.name]
        assert float(metric(y, outputs, np.arange(333) < 99)) == pytest.approx(only_some, abs=1e-6)
        assert type(metric).from_config(metric.get_config()).from_logits == from_logits
