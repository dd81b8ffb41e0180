"""Names meet outputs in one place."""

import numpy as np
import pandas as pd
import pytest

from est_cert._base.class_names import class_indices, find, in_class_order

PETS = ["red fox", "élan", "3"]


@pytest.mark.parametrize(
    ("names", "classes", "places"),
    [
        (["Red_Fox", "e\u0301lan", "3.0", "03", b"red fox", "owl"], PETS, [0, 1, 2, 2, 0, -1]),
        (["A", "a", "B"], ["a", "A", "b"], [1, 0, 2]),
        (["crane", "owl"], ["crane", "owl", "crane"], [-1, 1]),
        (["fig", "0 pear", "1 pear"], ["0 pear", "1 fig"], [1, 0, -1]),
        (["mph"], ["20 mph", "30 kph"], [-1]),
    ],
)
def test_a_name_finds_its_output_or_none(names, classes, places):
    assert find(names, classes).tolist() == places


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical, pd.DataFrame])
def test_text_labels_in_any_container(kind):
    assert class_indices(kind(["élan", "red fox", "élan"]), PETS).tolist() == [1, 0, 1]
    assert class_indices(kind([None, "élan"]), PETS).tolist() == [-1, 1]
    with pytest.raises(ValueError, match="'owl' of y is not among"):
        class_indices(kind(["owl"]), PETS)


def test_a_data_frame_is_read_by_its_columns_names():
    table = pd.DataFrame([[0.5, 0.3, 0.2]], columns=["3", "red fox", "élan"])
    assert in_class_order(table, PETS).tolist() == [[0.3, 0.2, 0.5]]
    assert in_class_order(table.set_axis([2, 0, 1], axis=1), None).tolist() == [[0.3, 0.2, 0.5]]
    with pytest.raises(ValueError, match="columns are for '3', 'owl'"):
        in_class_order(table.rename(columns={"red fox": "owl"}), PETS)
