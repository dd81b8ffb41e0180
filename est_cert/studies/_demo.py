"""The whole idea in under a minute, on images that need no download."""

from est_cert._base.files import PathLike, writable_folder
from est_cert.corruptions import corrupt
from est_cert.data import load_splits
from est_cert.metrics import ece_noise_floor, summarize_confidence
from est_cert.model import CalibratedModel
from est_cert.networks import lenet5
from est_cert.report import Report, Section
from est_cert.studies._study import (
    RECALIBRATION_NAMES,
    distinct,
    mean_cell,
    means_table,
    reliability_picture,
    shift_picture,
)
from est_cert.training import Recipe, train

_UNSEEN = "fog"


def demo(out: PathLike, *, seed: int = 0, progress: bool = True) -> Report:
    """Train LeNet-5 on scikit-learn's digits, calibrate it, and test it as the images degrade.

    Parameters
    ----------
    out : path
        The folder for the report, and for the calibrated model (model.estcert).
    seed : int, default=0
        Repeats a run on a CPU.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        As written to ``out``.

    Examples
    --------
    >>> print(demo("runs/demo"))  # doctest: +SKIP
    """
    folder, splits = writable_folder(out), load_splits("digits", seed=seed)
    network = lenet5(splits.train.x.shape[1:], splits.num_classes, seed=seed)
    train(network, *splits.train, recipe=Recipe(epochs=15), seed=seed, progress=progress)

    model = CalibratedModel(network, method="feature_aware").fit(*splits.calibration)
    model.save(folder / "model.estcert")

    records, events = [], {}
    for severity in range(6):
        outputs = model.observe(corrupt(splits.test.x, _UNSEEN, severity, seed=seed))
        correct = outputs.top == splits.test.y
        confidences = {
            "none": 1 - outputs.doubt(),
            "temperature": model.predict_confidence(outputs),  # which it is, until it is adapted
            "feature_aware": model.adapted_to(outputs).predict_confidence(outputs),
        }
        for name, confidence in confidences.items():
            about = {"severity": severity, "recalibration": name, "confidence": confidence.mean()}
            floor = {"ece_noise_floor": ece_noise_floor(confidence)}
            records.append(about | summarize_confidence(correct, confidence) | floor)
            if not severity and name in ("none", "temperature"):
                events[RECALIBRATION_NAMES[name]] = (correct, confidence)

    settings = {"dataset": "digits", "network": "lenet5", "corruption": _UNSEEN, "seed": seed}
    results = {"job": "demo", "settings": settings, "sizes": splits.sizes, "figures": records}

    names = {name: RECALIBRATION_NAMES[name] for name in distinct(records, "recalibration")}
    columns = {"Accuracy": mean_cell("accuracy", ".1%")}
    columns |= {label: mean_cell("ece", recalibration=name) for name, label in names.items()}
    columns |= {"Noise floor": mean_cell("ece_noise_floor", recalibration="feature_aware")}
    caption = (
        "ECE, the gap between confidence and accuracy (lower is better). Severity 0 is clean. The "
        "noise floor is a perfect model's ECE on so few images, on average."
    )
    table = means_table("ece", caption, records, ["severity"], columns)
    worst = {row["recalibration"]: row for row in records}  # the last are the most severe
    opening = (
        f"On {len(splits.test.y)} handwritten digits in thick {_UNSEEN}, which no calibrator has "
        f"seen, LeNet-5 is right {worst['none']['accuracy']:.0%} of the time. It claims "
        f"{worst['temperature']['confidence']:.0%} with a temperature, and "
        f"{worst['feature_aware']['confidence']:.0%} with feature-aware calibration."
    )
    reading = (
        "Temperature scaling is fitted to clean images, so under shift it can be worse than doing "
        "nothing. Feature-aware calibration equals it until it finds a shift, and then corrects "
        "the confidence from the new images alone, without labels."
    )
    shifted = Section("Under shift", [shift_picture(records, names)])
    clean = Section("On clean images", [reliability_picture("reliability", "Reliability", events)])
    report = Report("The est_cert demo", [opening, table, reading], [shifted, clean], results)
    report.write(folder)
    return report
