"""However a table is spelt, it reads as the numbers that were written."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from est_cert.data import read_predictions
from tests.strategies import labelled_logits


@given(
    labelled_logits(max_rows=8),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["", "Results of the run\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_a_respelling_changes_nothing(
    tmp_path_factory, case, marks, line_end, letter_case, title, encoding, label_is_last
):
    (separator, decimal_mark), proba, y = marks, softmax(case[0], axis=1), case[1]
    rows = [["label", *(f"p{k}" for k in range(proba.shape[1]))]]
    rows += [[str(label), *(f"{p:.9f}" for p in row)] for label, row in zip(y, proba)]
    lines = [separator.join(np.roll(row, -label_is_last)) for row in rows]
    text = title + letter_case(line_end.join(lines).replace(".", decimal_mark))
    (path := tmp_path_factory.getbasetemp() / "table.csv").write_bytes(text.encode(encoding))
    found = read_predictions(path)
    assert (found.y_true == y).all()
    np.testing.assert_allclose(found.y_proba, proba, atol=1e-8)
