"""The paper's measurements for one method: each recalibration on each test set."""

import numpy as np

from est_cert.calibration import HistogramBinning, SurrogateCalibration
from est_cert.metrics import foreign_auroc, foreign_false_positive_rate
from est_cert.studies._network_tasks import CLEAN
from est_cert.studies._recalibrations import Confidence, adapting, top_probability
from est_cert.studies._shift._logits import CaseLogits, judge
from est_cert.studies._study import Record, select
from est_cert.studies._tasks import Arrays, pack

N_BINS = 30
HISTOGRAM_EDGES = np.linspace(0, 1, 21)


def compare_recalibrations(
    inputs: dict[str, Arrays],
    surrogate: str,
    tested: list[str],
    foreign: list[str],
    scale_first: bool,
    seed: int,
) -> Arrays:
    logits = CaseLogits(inputs, scale_first)
    paper = logits.surrogate(surrogate)
    histogram = HistogramBinning(from_logits=True).fit(*logits.held_out)

    def recalibrations(corruption: str) -> dict[str, Confidence]:
        ways: dict[str, Confidence] = {
            "none": top_probability,
            "histogram": histogram.predict_confidence,
            "single_image": paper.predict_confidence,
            "multi_image": adapting(paper),
            "multi_image_100": adapting(paper, 100),
        }
        if logits.can_fit_shift_aware:
            ways["shift_aware"] = adapting(logits.shift_aware.calibrator(corruption))
        return ways

    sets = [
        {"corruption": corruption, "severity": severity, "recalibration": name}
        | judge(scores.argmax(1) == logits.labels["test"], way(scores), N_BINS)
        for (corruption, severity), scores in logits.test_sets(tested)
        for name, way in recalibrations(corruption).items()
    ]
    on_foreign = [
        {"dataset": dataset, "recalibration": name}
        | _tell_apart(way(logits.clean("test")), way(logits.clean(dataset)))
        for dataset in foreign
        for name, way in recalibrations(CLEAN).items()
    ]
    usual = top_probability(logits.clean("calibration")).mean()
    as_it_is = select(sets, recalibration="none")
    return pack(
        {
            "sets": sets,
            "foreign": on_foreign,
            "surrogates": _other_surrogates(logits, tested, seed) if len(tested) > 1 else [],
            "calibration_confidence": usual,
            "pearson_r": np.corrcoef(
                [(abs(row["confidence"] - usual), row["ece"]) for row in as_it_is], rowvar=False
            )[0, 1],
        }
    )


def _tell_apart(familiar: np.ndarray, foreign: np.ndarray) -> Record:
    return {
        "confidence": foreign.mean(),
        "auroc": foreign_auroc(familiar, foreign),
        "false_positive_rate": foreign_false_positive_rate(familiar, foreign),
        "histogram": np.histogram(foreign, HISTOGRAM_EDGES)[0] / len(foreign),
    }


def _other_surrogates(logits: CaseLogits, tested: list[str], seed: int) -> list[Record]:
    """Figure 9, with no more predictions: fit on half of the test images, and test on the rest."""
    labels = logits.labels["test"]
    fitted, judged = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 2)
    records = []
    for surrogate in tested:
        shifted = {key: part[fitted] for key, part in logits.shifted("test", surrogate).items()}
        paper = SurrogateCalibration(from_logits=True)
        paper.fit(logits.clean("test")[fitted], labels[fitted], shifted=shifted)
        ways: dict[str, Confidence] = {
            "none": top_probability,
            "single_image": paper.predict_confidence,
            "multi_image": adapting(paper),
        }
        errors: dict[tuple[str, float], list[float]] = {}
        for (_, severity), scores in logits.test_sets([n for n in tested if n != surrogate]):
            correct = scores[judged].argmax(1) == labels[judged]
            for name, way in ways.items():
                ece = judge(correct, way(scores[judged]), N_BINS)["ece"]
                errors.setdefault((name, severity), []).append(ece)
        records += [
            {"surrogate": surrogate, "recalibration": name, "severity": level, "ece": np.mean(ece)}
            for (name, level), ece in errors.items()
        ]
    return records
