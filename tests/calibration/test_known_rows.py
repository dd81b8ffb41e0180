import keras
import numpy as np

from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.outputs import Outputs
from est_cert.calibration._known_rows import KnownRows
from tests.support import Clusters


def test_labelled_rows_alone_get_their_labels_after_rounding_and_in_a_graph():
    logits, features, y = Clusters(3, width=4).draw(500)
    some = np.where(np.arange(500) % 10 == 0, (y + 1) % 3, -1)
    known = KnownRows.of(Outputs.read(logits, True).with_features(features), some)
    others = np.full((500, 3), 1 / 3, "float32")
    expected = np.where(some[:, None] >= 0, np.eye(3)[some], others)
    features = np.float32(features * (1 + 1e-5))
    again = Outputs.read(logits, True).with_features(features)
    np.testing.assert_array_equal(known.beliefs(again, others), expected)
    logits, features, others = map(
        keras.ops.convert_to_tensor, (np.float32(logits), features, others)
    )
    graph = known.graph(GraphOutputs(keras, logits, features=(features,)), others)
    np.testing.assert_allclose(graph, expected, atol=1e-6)
