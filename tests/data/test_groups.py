"""Columns that are handed over, and splits that keep a group together."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from est_cert.data import open_images, read_predictions, read_scores, split_groups
from tests.patients import screening


def test_a_split_keeps_groups_whole_and_classes_even():
    y, _, groups = screening(np.random.default_rng(0), 3000, "unequal", prevalence=0.1)
    parts = split_groups(groups, [1500, 900, 500], y=y)
    assert sum(len({*groups[rows]}) for rows in parts) == len({*groups[np.concatenate(parts)]})
    assert all(np.isin(groups, groups[rows]).sum() == len(rows) for rows in parts)
    np.testing.assert_allclose([*map(len, parts)], [1500, 900, 500], atol=20)
    np.testing.assert_allclose(
        [len({*groups[rows][y[rows] == 1]}) / len({*groups[rows]}) for rows in parts],
        len({*groups[y == 1]}) / len({*groups}),
        atol=0.015,
    )
    assert {*parts[0]} != {*split_groups(groups, [1500, 900, 500], y=y, seed=1)[0]}


def test_a_huge_group_leaves_no_part_empty():
    for seed in range(6):
        parts = split_groups([0] * 98 + [1, 2], [60, 20, 20], seed=seed)
        assert sorted(map(len, parts)) == [1, 1, 98]
    with pytest.raises(ValueError, match="2 groups are too few"):
        split_groups([0, 0, 1, 1], [1, 1, 1])


@pytest.mark.parametrize(
    "text",
    [
        "who,dose,truth,score\n007,0.5,1,0.9\n,0.5,,0.3\n7,0.25,0,0.2\n",
        "who,dose,label,pred,confidence\n007,0.5,1,1,0.9\n8,0.5,,0,0.6\n7,0.25,0,1,0.7\n",
        "who,dose,answer,z0,z1\n007,0.5,1,0.1,0.9\n7,0.25,0,0.8,0.2\n",
    ],
)
def test_named_columns_come_as_text_for_the_rows_that_are_kept(tmp_path, text):
    (path := tmp_path / "table.csv").write_text(text)
    found = read_predictions(path, other_columns=["who", "dose"])
    assert found.other_columns["who"].tolist() == ["007", "7"] and found.y_true.tolist() == [1, 0]
    with pytest.raises(ValueError, match="no column 'ward', only 'who', 'dose'"):
        read_predictions(path, other_columns=["ward"])


def test_a_column_is_found_in_any_letter_case_and_the_labels_can_be_one(tmp_path):
    (path := tmp_path / "table.csv").write_text("WHO,Label,score\n007,1,0.9\n7,0,0.2\n")
    found = read_predictions(path, other_columns=["who", "label"])
    assert found.other_columns["who"].tolist() == ["007", "7"]
    assert found.other_columns["label"].tolist() == ["1", "0"] and found.y_true.tolist() == [1, 0]


def test_a_patient_or_site_is_no_label_even_unnamed_and_arrays_are_handed_over(tmp_path):
    (path := tmp_path / "table.csv").write_text("patient_id,site,sick,p\n5,0,1,0.9\n9,1,0,0.2\n")
    assert read_scores(path).labels.tolist() == [1, 0]
    np.savez(path := tmp_path / "run.npz", y=[1, 0], probs=[0.9, 0.2], who=[5, 9], odd=[1])
    assert read_scores(path, other_columns=["who"]).other_columns["who"].tolist() == ["5", "9"]
    with pytest.raises(ValueError, match="'odd' has 1 values for 2 rows"):
        read_scores(path, other_columns=["odd"])


def test_columns_come_from_the_table_of_labels_by_file(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name in "abc":
        Image.new("L", (4, 4)).save(photos / f"{name}.png")
    table = pd.DataFrame(
        {"file": ["c.png", "a.png", "b.png"], "ward": [1, 0, 0], "sick": [0, 0, 1]}
    )
    table.to_csv(labels := tmp_path / "labels.csv", index=False)
    images = open_images(photos, labels=labels, other_columns=["ward"])
    found = dict(zip(images.names, zip(images.labels, images.other_columns["ward"])))
    assert found == {"a.png": (0, "0"), "b.png": (1, "0"), "c.png": (0, "1")}
    (scores := tmp_path / "scores.csv").write_text("file,score\nb.png,0.9\nc.png,0.2\n")
    read = read_predictions(scores, labels=labels, other_columns=["ward"])
    assert read.y_true.tolist() == [1, 0] and read.other_columns["ward"].tolist() == ["0", "1"]
    table.assign(ward=["x", "", "y"]).to_csv(labels, index=False)
    with pytest.raises(ValueError, match="'ward', line 3: expected a value"):
        open_images(photos, labels=labels, other_columns=["ward"])
