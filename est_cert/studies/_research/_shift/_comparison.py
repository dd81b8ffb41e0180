"""The paper's measurements for one method: each recalibration on each test set."""

import numpy as np

from est_cert._base.scored import Scored
from est_cert.metrics import foreign_auroc, foreign_false_positive_rate
from est_cert.studies._recalibrations import Recalibrations
from est_cert.studies._research._engine._tasks import Arrays, pack
from est_cert.studies._research._shift._logits import CaseLogits, judge
from est_cert.studies._study import Record, select

N_BINS = 30
HISTOGRAM_EDGES = np.linspace(0, 1, 21)
_PAPERS_WAYS = ("none", "single_image", "multi_image")
_WAYS = (
    *("none", "histogram", "single_image", "multi_image", "multi_image_100"),
    *("shift_aware", "feature_aware"),
)


def compare_recalibrations(
    inputs: dict[str, Arrays],
    surrogate: str,
    tested: list[str],
    foreign: list[str],
    scale_first: bool,
    seed: int,
) -> Arrays:
    logits = CaseLogits(inputs, scale_first)
    fits = logits.recalibrations(surrogate)
    ways = list(filter(fits.can_fit, _WAYS))
    sets = [
        {"corruption": corruption, "severity": severity, "recalibration": name}
        | judge(
            outputs.top == logits.labels["test"], fits.confidence(name, outputs, corruption), N_BINS
        )
        for (corruption, severity), outputs in logits.test_sets(tested)
        for name in ways
    ]
    on_foreign = [
        {"dataset": dataset, "recalibration": name}
        | _tell_apart(*(fits.confidence(name, logits.clean(part)) for part in ("test", dataset)))
        for dataset in foreign
        for name in ways
    ]
    usual = fits.confidence("none", logits.clean("calibration")).mean()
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
        held_out = Scored(logits.clean("test")[fitted], labels[fitted], shifted)
        fits = Recalibrations(held_out, {"surrogate": [surrogate]})
        errors: dict[tuple[str, float], list[float]] = {}
        for (_, severity), scores in logits.test_sets([n for n in tested if n != surrogate]):
            correct = scores[judged].top == labels[judged]
            for name in _PAPERS_WAYS:
                ece = judge(correct, fits.confidence(name, scores[judged]), N_BINS)["ece"]
                errors.setdefault((name, severity), []).append(ece)
        records += [
            {"surrogate": surrogate, "recalibration": name, "severity": level, "ece": np.mean(ece)}
            for (name, level), ece in errors.items()
        ]
    return records
