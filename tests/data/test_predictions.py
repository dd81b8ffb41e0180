import numpy as np
import pytest

from est_cert.data import read_predictions
from est_cert.metrics import summarize, summarize_confidence

LABELS = np.array([0, 2, 1, 1])
PROBA = np.array([[0.7, 0.2, 0.1], [0.1, 0.15, 0.75], [0.5, 0.3, 0.2], [0.05, 0.9, 0.05]])
CLEAN = "label,p0,p1,p2\n" + "".join(f"{y},{a},{b},{c}\n" for y, (a, b, c) in zip(LABELS, PROBA))
TOP = "true_label,pred_label,confidence\n0,0,0.7\n2,2,0.75\n1,0,0.5\n1,1,0.9\n"

SPELLINGS = {
    "plain": lambda text: text.encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "title": lambda text: f"Results, run 3\n\n{text}".encode(),
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n").encode(),
    "capitals": lambda text: text.upper().encode(),
    "no header": lambda text: text.split("\n", 1)[1].encode(),
    "index": lambda text: "".join(
        f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(text.splitlines())
    ).encode(),
}


def read(tmp_path, content, **options):
    (path := tmp_path / "p.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_predictions(path, **options).summarize()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_result(tmp_path, spelling):
    assert read(tmp_path, SPELLINGS[spelling](CLEAN)) == pytest.approx(summarize(LABELS, PROBA))
    expected = summarize_confidence([1, 1, 0, 1], PROBA.max(axis=1))
    assert read(tmp_path, SPELLINGS[spelling](TOP)) == pytest.approx(expected)


def test_text_labels_find_their_columns(tmp_path):
    text = "file,dog,cat,Label\na.png,0.2,0.8,cat\nb.png,0.6,0.4,cat\n"
    assert read(tmp_path, text) == summarize([1, 1], [[0.2, 0.8], [0.6, 0.4]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("0.15", ""), "line 3.*empty"),
        (CLEAN.replace("0.15", "n/a"), "line 3.*'n/a'"),
        (CLEAN.replace("0.15", "0.55"), "line 3.*sum to"),
        (CLEAN.replace("0.15", "4.2"), "line 3.*logits"),
        (CLEAN.replace("\n2,", "\n3,"), "line 3.*'3'"),
        (CLEAN.replace(".", ","), "decimal marks"),
        (TOP.replace("0.", "7"), "% sign"),
        ("label,p0,p1\n", "no rows"),
        ("", "is empty"),
        ("\n\n", "no table"),
        (CLEAN.replace("0.15", "0.\x0015"), "not text"),
    ],
)
def test_nothing_is_silently_misread(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"p.csv.*{cause}"):
        read(tmp_path, text)


def test_numpy_files(tmp_path):
    np.savez(tmp_path / "probs.npz", labels=LABELS, probs=PROBA)
    np.savez(tmp_path / "logits.npz", y_true=LABELS, logits=np.log(PROBA) + 3)
    for name, array in {"table": np.c_[LABELS, PROBA], "z": np.log(PROBA), "y": LABELS}.items():
        np.save(tmp_path / f"{name}.npy", array)
    found = [read_predictions(tmp_path / name) for name in ("probs.npz", "logits.npz", "table.npy")]
    found.append(read_predictions(tmp_path / "z.npy", from_logits=True, labels=tmp_path / "y.npy"))
    for predictions in found:
        assert predictions.summarize() == pytest.approx(summarize(LABELS, PROBA))
