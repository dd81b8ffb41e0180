import csv
import json
import shlex
import shutil

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import precision_score, recall_score

import est_cert
from est_cert.cli import main
from est_cert.studies._monitor._report import rated
from est_cert.studies._monitor._stream import first_of_new_source
from est_cert.studies._pages import estimated_classes, weakest_class

N_CLASSES, SIDE = 4, 6
CENTRES = 3.5 * np.eye(N_CLASSES, SIDE**2)
# Each camera has a look of its own. The blue one also makes every image look more like class 0.
LOOKS = {"usual": np.zeros(SIDE**2), "red": np.zeros(SIDE**2), "blue": np.zeros(SIDE**2)}
LOOKS["red"][10:20], LOOKS["blue"][20:30], LOOKS["blue"][0] = 2, 2, 4


def photos(camera, labels, seed):
    rows = (
        CENTRES[labels]
        + LOOKS[camera]
        + np.random.default_rng(seed).normal(size=(len(labels), SIDE**2))
    )
    return np.rint(80 + 10 * rows).astype("uint8").reshape(-1, SIDE, SIDE, 1)


def fitted(method="feature_aware", gain=0.35):
    head = keras.layers.Dense(N_CLASSES, activation="softmax")
    network = keras.Sequential([keras.Input((SIDE, SIDE, 1)), keras.layers.Flatten(), head])
    head.set_weights([gain * np.eye(SIDE**2, N_CLASSES), np.zeros(N_CLASSES)])
    y = np.arange(400) % N_CLASSES
    return est_cert.CalibratedModel(network, method=method).fit(photos("usual", y, 0), y)


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def one_class_days(cameras):
    for day, camera in enumerate(cameras):
        np.savez(f"{day}.npz", x=photos(camera, np.full(40, day % N_CLASSES), day + 1))
    return [f"{day}.npz" for day in range(len(cameras))]


def watch(model, batches, **options):
    return est_cert.monitor(model, batches, progress=False, **options).results


def test_changes_are_dated_on_one_class_days_and_many_runs_equal_one(model):
    days = one_class_days(["usual"] * 3 + ["red"] * 3 + ["blue"] * 4 + ["usual"] * 2)
    whole = watch(model, days)
    assert whole["changes"] == ["3.npz", "6.npz", "10.npz"]
    blue = np.concatenate([np.load(day)["x"] for day in days[6:10]])
    truth = np.mean(model.predict(blue).argmax(axis=1) == np.repeat([2, 3, 0, 1], 40))
    assert whole["figures"][9]["window_batches"] == 4
    assert whole["figures"][9]["window_accuracy"] == pytest.approx(truth, abs=0.1)
    estimates = [row["accuracy"] for row in whole["figures"][8:10]]
    each = (model.predict(blue[80:]).argmax(axis=1) == np.repeat([0, 1], 40)).reshape(2, -1)
    np.testing.assert_allclose(estimates, each.mean(axis=1), atol=0.05)
    said, truth = model.predict(blue).argmax(axis=1), np.repeat([2, 3, 0, 1], 40)
    per_class = watch(model, days[6:10])["per_class"]
    for key, peer in (("recall", recall_score), ("precision", precision_score)):
        found = [row[key] for row in per_class]
        np.testing.assert_allclose(found, peer(truth, said, average=None), atol=0.1)
    shutil.copy("4.npz", "copy.npz")
    for some in (days[:5], [*days[3:7], "copy.npz"], days[7:], days[-1]):
        last = watch(model, some, state="state")
    assert last["history"] == whole["history"]
    assert last["figures"][0]["notes"] == ["Already counted, as 11.npz."]


def test_an_alarm_keeps_its_first_date_in_later_runs(model):
    days = one_class_days(["red"] * 3)
    for day in days:
        report = est_cert.monitor(model, [day], min_accuracy=1, state="state", progress=False)
        assert report.alarming and "first at '0.npz'" in report.summary[0]


def test_a_stated_class_mix_is_judged_by_the_answers_that_it_gives(model):
    mixed, y = model.for_class_mix([0.7, 0.1, 0.1, 0.1]), np.arange(400) % N_CLASSES
    np.savez("day.npz", x=(x := photos("blue", y, 1)))
    given = np.mean(mixed.predict(x).argmax(axis=1) == y)
    assert given < 0.6  # reclassifying would get most of them right
    assert watch(mixed, "day.npz")["figures"][0]["accuracy"] == pytest.approx(given, abs=0.05)
    mixed = model.for_class_mix([1, 1e-6, 1e-6, 1e-6])  # and no shift shows it wrong
    np.savez("day.npz", x=(x := photos("usual", y, 1)))
    given = np.mean(mixed.predict(x).argmax(axis=1) == y)
    assert mixed.predict_confidence(x).mean() > given + 0.1
    assert watch(mixed, "day.npz")["figures"][0]["accuracy"] == pytest.approx(given, abs=0.04)


def test_a_class_that_may_be_absent_is_not_called_the_weakest():
    records = estimated_classes(np.array([[90, 5, 5], [30, 60, 10], [6, 5, 1.0]]))
    assert "common class seems to be '1'" in weakest_class(records, str, estimated=True)


def test_new_classes_from_one_source_are_no_change():
    # Each class has moved in a direction of its own, and comes for three days running.
    rows = np.repeat(np.eye(4), 3, axis=0)
    assert first_of_new_source([1.0] * 12, list(rows), list(40 * rows)) == 0
    assert first_of_new_source([1.0] * 6, list(rows[:6]), [np.full(4, 10)] * 6) == 3
    assert first_of_new_source([-0.5, -0.6, 0.1, -0.5], [None] * 4, list(rows[:4])) == 0
    assert first_of_new_source([-0.5, -0.6, 0.1, 0.2, 0.2], [None] * 5, list(rows[:5])) == 2


@pytest.mark.parametrize(
    ("low", "high", "window", "verdict", "alarm"),
    [
        (0.8, 0.9, 0.85, "fine", False),
        (0.5, 0.9, 0.8, "can't tell", False),
        (0.5, 0.9, 0.79, "can't tell", True),
        (0.85, 0.95, 0.7, "fine", True),
        (0.5, 0.79, 0.9, "breach", True),
    ],
)
def test_the_verdicts(low, high, window, verdict, alarm):
    row = rated({"images": 50, "low": low, "high": high, "window_accuracy": window}, 0.8)
    assert (row["verdict"], row["breach"]) == (verdict, alarm)


def test_the_command_reports_bad_batches_and_goes_on(model, tmp_path, capsys):
    def run(line, status):
        found, said = main(shlex.split(f"monitor m.estcert {line}")), capsys.readouterr()
        assert found == status, said.err
        return said.err if status == 2 else said.out

    model.save("m.estcert")
    for camera in ("usual", "blue"):
        np.savez(f"{camera}.npz", x=photos(camera, np.arange(200) % N_CLASSES, 1))
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.npz").write_bytes((tmp_path / "blue.npz").read_bytes()[:99])
    rows = json.loads(run("empty usual.npz cut.npz --min-accuracy 0.8 --json", 0))
    assert [row["verdict"] for row in rows] == ["can't tell", "fine", "can't tell"]
    assert "holds no images" in rows[0]["notes"][0] and "cut short" in rows[2]["notes"][0]
    for _ in range(2):  # a rerun raises the same alarm
        said = run("empty usual.npz blue.npz --min-accuracy 0.8 --state s --out page", 1)
        assert "The source changed at 'blue.npz'" in said and "Alarm. " in said
    assert said.count("Already counted") == 1
    assert (
        main(shlex.split(json.loads((tmp_path / "page/results.json").read_text())["next"][0])[1:])
        == 0
    )
    assert (tmp_path / "page/blue.to_label.csv").exists()
    table = csv.DictReader((tmp_path / "page/tables/batches.csv").read_text().splitlines())
    assert [row["Verdict"] for row in table] == ["can't tell", "fine", "breach"]
    assert "nowhere does not exist" in run("usual.npz nowhere", 2)
    assert "No batch can be read" in run("empty", 2)


def test_a_folder_that_grows_is_counted_once_and_one_that_is_refilled_anew(model, tmp_path):
    (tmp_path / "today").mkdir()

    def history_after(n_images, seed):
        for row, image in enumerate(photos("usual", np.arange(n_images) % N_CLASSES, seed)):
            Image.fromarray(image[..., 0]).save(f"today/{row}.png")
        return [row["images"] for row in watch(model, "today", state="s")["history"]]

    assert [history_after(*one) for one in ((3, 1), (20, 1), (20, 2))] == [[3], [20], [20, 20]]


def test_a_state_that_is_not_this_streams_is_refused_and_left_alone(model, tmp_path):
    (day,) = one_class_days(["usual"])
    watch(model, day, state="s")
    (tmp_path / "notes").write_text("mine")
    newer = dict(np.load("s", allow_pickle=False))
    newer["est_cert_monitor"] = np.frombuffer(b'{"format_version": 2}', np.uint8)
    np.savez("newer.npz", **newer)
    cases = [(model, "notes", "not a monitor's"), (model, day, "not a monitor's")]
    cases += [(model, "newer.npz", "version 2"), (fitted(gain=0.5), "s", "another model")]
    for own, state, words in cases:
        before = (tmp_path / state).read_bytes()
        with pytest.raises(ValueError, match=words):
            watch(own, day, state=state)
        assert (tmp_path / state).read_bytes() == before
    with pytest.raises(ValueError, match="feature_aware"):
        watch(fitted("temperature"), day)
