"""Tables as people make them. Each gives the right figures, or a refusal that names the remedy."""

import csv
import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax

from est_cert.data import read_predictions, read_scores
from est_cert.metrics import summarize, summarize_confidence, summarize_labels

N = 60
RNG = np.random.default_rng(0)
Y = RNG.integers(0, 3, N)
Z = RNG.normal(size=(N, 3)) + 2 * np.eye(3)[Y]
P = softmax(Z, axis=1)
TOP, SURE, LOSS = P.argmax(axis=1), P.max(axis=1), -np.log(P[np.arange(N), Y])
TWO, ONE = (Y == 1).astype(int), P[:, 1]
FILES = [f"{row}.png" for row in range(N)]
PETS = "cat dog fox"


def scores(names, values=P):
    return dict(zip(names.split(), values.T))


def said(names, labels=Y):
    return np.array(names.split())[labels]


NUMBERED, LOGITS = scores("p0 p1 p2"), scores(PETS, Z)
TOP_LABEL = {"true_label": Y, "pred_label": TOP}
FULL = {
    "labels that equal numbered headers": {"label": said("p0 p1 p2"), **NUMBERED},
    "labels that equal class_ headers": {"y": said("c_0 c_1 c_2"), **scores("c_0 c_1 c_2")},
    "labels that equal headers with a prefix": {"y": said("a_x a_y a_z"), **scores("a_x a_y a_z")},
    "a prefix": {"label": said(PETS), **scores("prob_cat prob_dog prob_fox")},
    "dots, as in R": {"true.label": said(PETS), **scores("prob.cat prob.dog prob.fox")},
    "a suffix": {"label": said(PETS), **scores("cat_prob dog_prob fox_prob")},
    "brackets": {"label": said(PETS), **scores("P(cat) P(dog) P(fox)")},
    "labels in capitals": {"label": said("CAT DOG FOX"), **scores(PETS)},
    "classes named like an index": {"label": said("id no row"), **scores("id no row")},
    "classes named like labels": {"label": said("y true target"), **scores("y true target")},
    "a class named loss": {"label": said("win draw loss"), **scores("win draw loss")},
    "classes that pandas takes for missing": {"y": said("NA None nan"), **scores("NA None nan")},
    "numbers in the names": {"label": Y, **scores("speed_100 speed_20 speed_50")},
    "those numbers as labels": {"label": said("100 20 50"), **scores("s_100 s_20 s_50")},
    "numbered out of order": {"label": Y, **scores("p0 p2 p1", P[:, [0, 2, 1]])},
    "numbered from 1": {"label": Y + 1, **scores("p1 p2 p3")},
    "columns from 1, labels from 0": {"label": Y, **scores("p1 p2 p3")},
    "bare numbers": {"label": Y, **scores("0 1 2")},
    "pandas' own header": scores("0 1 2 3", np.c_[Y, P]),
    "labels as floats": {"label": Y.astype(float), **NUMBERED},
    "an unknown label header": {"species": said(PETS), **scores(PETS)},
    "that, with file names": {"pic": FILES, "species": said(PETS), **scores(PETS)},
    "a path and a note": {"image_path": FILES, "label": Y, "note": ["ok"] * N, **scores(PETS)},
    "an unnamed index": {"": range(N), "label": Y, **NUMBERED},
    "a counter": {"n": range(1, N + 1), "label": Y, **scores(PETS)},
    "epoch and loss": {"epoch": [20] * N, "label": Y, **scores(PETS), "loss": LOSS},
    "a patient's id": {"patient_id": 7 * TOP + 100, "kind": Y, **scores(PETS)},
    "whole numbers beside them": {"label": Y, "age": 40 + TOP, **scores(PETS)},
    "percentages with no sign": {"label": Y, **scores(PETS, 100 * P)},
    "a prefix, and names that start alike": {
        "y": said("r_a r_b r_c"),
        **scores("p_r_a p_r_b p_r_c"),
    },
    "an unknown column of zeros": {"run": [0] * N, "label": Y, **NUMBERED},
    "an unknown column of fractions": {"label": Y, **NUMBERED, "margin": LOSS},
    "scores and the top label": {**TOP_LABEL, "confidence": SURE, **NUMBERED},
    "logits beside them": {"label": Y, **scores("logit_0 logit_1 logit_2", Z), **NUMBERED},
    "y_pred columns": {"y_true": Y, **scores("y_pred_0 y_pred_1 y_pred_2")},
    "float16": {"label": Y, **scores("p0 p1 p2", P.astype(np.float16))},
    "percentages": {"label": Y, **{k: [f"{p:.3%}" for p in v] for k, v in NUMBERED.items()}},
}
FROM_LOGITS = {
    "plain": {"label": said(PETS), **LOGITS},
    "a class named no": {"label": Y, **scores("yes no maybe", Z)},
    "a class named loss": {"label": Y, **scores("win loss draw", Z)},
    "an id": {"PatientID": LOSS, "label": Y, **LOGITS},
    "an epoch": {"label": said(PETS), **LOGITS, "epoch": [20] * N},
    "a loss": {"label": Y, "loss": LOSS, **LOGITS},
    "probabilities beside them": {"label": Y, **NUMBERED, **scores("z0 z1 z2", Z)},
    "an unknown column": {"label": Y, "margin": LOSS, **scores("logit_0 logit_1 logit_2", Z)},
    "some names with numbers": {"y": said("type1 type2 fox"), **scores("type1 type2 fox", Z)},
}
SIGMOID = {
    "y_true and y_pred": {"y_true": TWO, "y_pred": ONE},
    "an id and an age": {"patient_id": TOP, "age": 50 * LOSS, "label": TWO, "prob": ONE},
    "booleans": {"label": TWO == 1, "score": ONE},
    "text labels": {"label": said("cat dog", TWO), "score": ONE},
    "the first class by name": {"label": said("dog cat", TWO), "p_cat": ONE},
    "a prediction beside it": {"y": TWO, "pred": (ONE > 0.5).astype(int), "prob": ONE},
    "called confidence": {"y": TWO, "pred": (ONE > 0.5).astype(int), "confidence": ONE},
    "pandas' own header": scores("0 1", np.c_[TWO, ONE]),
}
TOP_ONLY = {
    "text": {"actual": said(PETS), "predicted": said(PETS, TOP), "conf": SURE},
    "correct": {"correct": Y == TOP, "confidence": SURE},
    "a % in the header": {**TOP_LABEL, "Confidence (%)": 100 * SURE},
    "called probability": {**TOP_LABEL, "probability": SURE, "epoch": [3] * N},
    "predict's with labels added": {"file": FILES, "class": TOP, "confidence": SURE, "label": Y},
}
GROUPS = [
    (FULL, summarize(Y, P), False),
    (FROM_LOGITS, summarize(Y, P), True),
    (SIGMOID, summarize(TWO, ONE), False),
    (TOP_ONLY, summarize_confidence(Y == TOP, SURE), False),
]


def written(folder, columns, delimiter=","):
    with (path := folder / "table.csv").open("w", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows([list(columns), *zip(*columns.values())])
    return path


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    ("columns", "expected", "from_logits"),
    [pytest.param(t, *rest, id=name) for tables, *rest in GROUPS for name, t in tables.items()],
)
def test_it_reads_right(tmp_path, columns, expected, from_logits, delimiter):
    found = read_predictions(written(tmp_path, columns, delimiter), from_logits=from_logits)
    assert found.summarize() == pytest.approx(expected, abs=1e-3)
    assert any(note.startswith("Took ") for note in found.notes)


@pytest.mark.parametrize(
    ("columns", "from_logits", "remedy"),
    [
        ({"y": said(PETS), **LOGITS, "margin": LOSS}, True, {"score_columns": ["cat,dog", "fox"]}),
        ({"y": Y, **LOGITS, "run": [7] * N}, True, {"score_columns": PETS.split()}),
        ({"y": Y, "margin": LOSS, **scores(PETS)}, False, {"score_columns": PETS.split()}),
        ({"y": Y, **scores("a0 a1 a2", P[::-1]), **NUMBERED}, False, {"score_columns": ["p*"]}),
        ({"label": Y, "target": TOP, **NUMBERED}, False, {"label_column": "label"}),
        ({"kind": Y, "ward": TOP, **NUMBERED}, False, {"label_column": "Kind"}),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(tmp_path, columns, from_logits, remedy):
    path = written(tmp_path, columns)
    with pytest.raises(ValueError, match=f"table.csv.*{next(iter(remedy))}"):
        read_predictions(path, from_logits=from_logits)
    found = read_predictions(path, from_logits=from_logits, **remedy)
    assert found.summarize() == pytest.approx(summarize(Y, P))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"y": Y + 1, "pred": TOP, "confidence": SURE}, "count from 1"),
        ({"y": said(PETS), "pred": TOP, "confidence": SURE}, "class_names"),
        ({"y": said("dog cat", TWO), "score": ONE}, "seems to be for 'cat'"),
        ({"y": said(PETS), "score": ONE}, "two classes"),
        ({"y": said("cat dog owl"), **scores(PETS)}, "line 2.*'owl'"),
        ({"y": Y, **scores("p1 p3 p2")}, "start at 1"),
        ({"file": FILES, "class": TOP, "confidence": SURE}, "true labels with labels"),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, columns, cause):
    with pytest.raises(ValueError, match=cause):
        read_predictions(written(tmp_path, columns))


@pytest.mark.parametrize("extra", [LOSS, LOSS - 1, [7] * N])
@pytest.mark.parametrize("labels", [Y, said(PETS)])
def test_five_rows_of_logits_do_not_hide_an_extra_column(tmp_path, labels, extra):
    path = written(tmp_path, {"label": labels[:5], "margin": extra, **LOGITS})
    with pytest.raises(ValueError, match="no label says.*score_columns"):
        read_predictions(path, from_logits=True)
    found = read_predictions(path, from_logits=True, score_columns=PETS.split())
    assert found.summarize() == pytest.approx(summarize(Y[:5], P[:5]))


def test_few_rows_may_miss_some_of_many_classes(tmp_path):
    logits, path = RNG.normal(size=(N, 100)), tmp_path / "t.csv"
    np.savetxt(path, np.c_[Y, logits], delimiter=",")
    np.testing.assert_allclose(read_scores(path, from_logits=True).values, logits)
    np.savetxt(path, np.c_[Y, logits, LOSS], delimiter=",")
    with pytest.raises(ValueError, match="no label says"):
        read_scores(path, from_logits=True)


def test_true_and_false_with_no_header_could_mean_two_things(tmp_path):
    (path := tmp_path / "t.csv").write_text("True,0.9\nFalse,0.6\nTrue,0.7\nTrue,0.4\n")
    with pytest.raises(ValueError, match="label_column, add the header 'correct'"):
        read_predictions(path)
    assert read_predictions(path, label_column="#1").summarize()["accuracy"] == 0.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_names_survive_their_encoding(tmp_path, encoding):
    text = "label;élan;Bär\r\nBär;0,25;0,75\r\nélan;0,5;0,5\r\n"
    (path := tmp_path / "t.csv").write_bytes(text.encode(encoding))
    found = read_scores(path)
    assert (found.class_names, found.labels.tolist()) == (["élan", "Bär"], [1, 0])


@pytest.mark.parametrize("name", ["97 \u2103", "\u732b", "x\u00b2", "\u00b12", "\u20ac5", "\u00d8"])
def test_a_short_utf8_file_is_never_taken_for_another_encoding(tmp_path, name):
    text = f"label,{name},b\n{name},\N{MINUS SIGN}1.5,0.5\nb,\N{MINUS SIGN}2.5,1.5\n"
    (path := tmp_path / "t.csv").write_text(text, encoding="utf-8")
    found = read_scores(path, from_logits=True)
    assert (found.class_names, found.values[0, 0]) == ([name, "b"], -1.5)
    path.write_text(text, encoding="utf-16-le")  # with no mark to say so
    with pytest.raises(ValueError, match="not text.*UTF-8"):
        read_scores(path, from_logits=True)


@pytest.mark.parametrize("header", ["", "label p0 p1 p2"])
def test_what_savetxt_writes(tmp_path, header):
    np.savetxt(path := tmp_path / "t.txt", np.c_[Y, P], header=header)
    assert read_predictions(path).summarize() == pytest.approx(summarize(Y, P))


def test_an_empty_row_does_not_hide_a_counter(tmp_path):
    (path := tmp_path / "t.csv").write_text("0,1,0.2,0.8\n\n1,0,0.3,0.7\n2,0,0.9,0.1\n")
    assert read_predictions(path).y_true.tolist() == [1, 0, 0]


def test_a_rare_class_is_not_left_out_of_the_sum(tmp_path):
    proba = softmax(Z - [0, 0, 6], axis=1)
    found = read_predictions(written(tmp_path, {"y": Y, **scores("type1 type2 fox", proba)}))
    np.testing.assert_allclose(found.y_proba, proba)


def test_arrays_under_their_usual_names(tmp_path):
    for arrays in ({"y_pred": P}, {"preds": TOP, "probs": P, "image": Z}, {"logits": Z, "pred": P}):
        np.savez(tmp_path / "p.npz", y_true=Y, **arrays)
        assert read_predictions(tmp_path / "p.npz").summarize() == pytest.approx(summarize(Y, P))


def test_scores_alone_keep_their_ids_and_follow_the_class_order(tmp_path):
    ids = [f"{row:03}" for row in range(N)]
    path = written(tmp_path, {"id": ids, **scores("fox cat dog", P[:, [2, 0, 1]])})
    found = read_scores(path, labelled=False, class_names=PETS.split())
    assert found.names == ids
    np.testing.assert_allclose(found.values, P)
    with pytest.raises(ValueError, match="columns are for 'fox'"):
        read_scores(path, labelled=False, class_names=["cat", "dog", "owl"])


def test_a_wide_table_takes_under_three_times_its_size(tmp_path):
    table = np.c_[RNG.permutation(500), RNG.dirichlet(np.ones(500), 500)]
    np.savetxt(path := tmp_path / "wide.csv", table, ["%d"] + ["%.7e"] * 500, ",")
    tracemalloc.start()
    read_predictions(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * path.stat().st_size


@pytest.mark.parametrize("extra", ["abstain", "abstain foreign set", "checked"])
def test_the_marks_that_predict_adds_are_no_scores(tmp_path, extra):
    top, sure = (ONE > 0.5).astype(int), np.maximum(ONE, 1 - ONE)
    marks = dict(zip(extra.split(), (np.int32(sure < 0.9), np.int32(sure > 0.9), top)))
    path = written(tmp_path, {"file": FILES, "class": top, "confidence": sure, **marks})
    np.save(tmp_path / "y.npy", TWO)
    found = read_predictions(path, labels=tmp_path / "y.npy")
    assert found.summarize() == pytest.approx(summarize_confidence(top == TWO, sure))


@pytest.mark.parametrize("mark", "|;")
def test_another_separator_within_the_cells_is_only_text(mark, tmp_path):
    rows = [f"{y},{top},{sure},cat{mark}dog" for y, top, sure in zip(Y, TOP, SURE)]
    (path := tmp_path / "t.csv").write_text("\n".join(["label,pred,confidence,set", *rows]))
    found = read_predictions(path)
    np.testing.assert_allclose(found.summarize()["accuracy"], np.mean(Y == TOP))


@pytest.mark.parametrize("mark", ["NA", "nan", "-1", "", "None", "#N/A"])
@pytest.mark.parametrize("others", [scores(PETS), {"pred": said(PETS, TOP), "confidence": SURE}])
def test_a_row_with_no_label_is_left_out(tmp_path, mark, others):
    labels = [mark] * 20 + said(PETS)[20:].tolist()
    found = read_predictions(written(tmp_path, {"label": labels, **others}))
    assert found.summarize()["accuracy"] == pytest.approx(np.mean((Y == TOP)[20:]))
    assert f"20 row(s) with no label: {mark!r}" in " ".join(found.notes)


def test_minus_one_beside_one_is_no_missing_label(tmp_path):
    with pytest.raises(ValueError, match="Number classes from 0"):
        read_predictions(written(tmp_path, {"label": 2 * TWO - 1, "score": ONE}))
    signs = {"label": 2 * TWO - 1, "pred": np.where(ONE > 0.5, 1, -1), "confidence": SURE * 0 + 0.8}
    assert len(read_predictions(written(tmp_path, signs)).y_true) == N


def test_rounded_probabilities_are_handed_on_as_written(tmp_path):
    rounded = softmax(4 * Z, axis=1).round(2)
    found = read_scores(written(tmp_path, {"label": Y, **scores(PETS, rounded)}))
    np.testing.assert_array_equal(found.values, rounded)


def test_a_multi_label_head_is_scored_by_its_labels_names(tmp_path):
    sigmoids, marks = 1 / (1 + np.exp(-Z)), (Z + LOSS[:, None] > 1).astype(int)
    expected = pytest.approx(summarize_labels(marks, sigmoids))
    truth = written(tmp_path, {"file": FILES, **scores("fox cat dog", marks[:, [2, 0, 1]])})
    truth = truth.rename(tmp_path / "truth.csv")
    ours = {"file": FILES, "labels": ["cat"] * N, **scores("p_cat p_dog p_fox", sigmoids)}
    assert read_predictions(written(tmp_path, ours), labels=truth).summarize() == expected
    with pytest.raises(ValueError, match="no true labels"):
        read_predictions(written(tmp_path, ours))
    np.savez(tmp_path / "p.npz", y=marks, logits=Z)
    assert read_predictions(tmp_path / "p.npz").summarize() == expected


def test_one_hot_labels_and_class_numbers_meet_the_scores_by_position(tmp_path):
    truth = written(tmp_path, {"file": FILES, **scores("fox cat dog", np.eye(3, dtype=int)[Y])})
    truth = truth.rename(tmp_path / "truth.csv")
    found = read_predictions(written(tmp_path, {"file": FILES, **NUMBERED}), labels=truth)
    assert found.y_true.tolist() == Y.tolist()
    path = written(tmp_path, {"label": said(PETS), "pred": TOP, "confidence": SURE})
    assert read_predictions(path, class_names=PETS.split()).y_true.tolist() == (Y == TOP).tolist()
