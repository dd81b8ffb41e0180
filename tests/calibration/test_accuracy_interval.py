"""The 95% interval of an unlabelled estimate, on published networks' predictions."""

import numpy as np
import pytest

from est_cert.calibration import TemperatureScaling
from est_cert.data import read_predictions


# After temperature scaling, both VGGs' mean confidence is still a point off their accuracy.
@pytest.mark.parametrize("name", ["vgg16_probs", "vgg19_bn", "resnet20"])
def test_it_holds_the_accuracy_and_is_narrow(data_folder, name):
    found = read_predictions(data_folder / "predictions" / f"cifar10_{name}.npz")
    scores, y, rng, held = found.y_proba, found.y_true, np.random.default_rng(0), []
    for _ in range(200):
        old, new = np.split(rng.permutation(len(y)), 2)
        fitted = TemperatureScaling().fit(scores[old], y[old])
        estimate = fitted.estimate_accuracy(scores[new])
        held.append(estimate.low < np.mean(scores[new].argmax(axis=1) == y[new]) < estimate.high)
        assert estimate.high - estimate.low < 0.04
    assert np.mean(held) >= 0.94
