"""Hypothesis strategies for classifiers' outputs."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays


@st.composite
def labelled_logits(draw, max_rows=40, max_classes=6):
    """With many ties, and from flat rows to saturated ones."""
    n_rows, n_classes = draw(st.integers(1, max_rows)), draw(st.integers(2, max_classes))
    steps = draw(arrays(np.int64, (n_rows, n_classes), elements=st.integers(-20, 20)))
    labels = draw(arrays(np.int64, n_rows, elements=st.integers(0, n_classes - 1)))
    return steps * draw(st.sampled_from([1 / 64, 1 / 4, 1.0, 16.0])), labels
