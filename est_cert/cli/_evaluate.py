"""``est-cert evaluate``, which never imports Keras."""

from est_cert._base.events import checked, events
from est_cert._base.files import to_json
from est_cert._base.progress import one_line, say
from est_cert.data import read_predictions
from est_cert.metrics import bootstrap_interval, ece_noise_floor, expected_calibration_error
from est_cert.report import Table

_N_RESAMPLES = 200


def evaluate(
    predictions: str,
    from_logits: bool = False,
    labels: str | None = None,
    n_bins: int = 15,
    as_json: bool = False,
) -> None:
    found = read_predictions(predictions, from_logits=from_logits, labels=labels)
    for note in found.notes:
        say(one_line(note))
    figures = found.summarize(n_bins)
    if as_json:
        print(to_json(figures))
        return
    happened, confidence = events(*checked(found.y_true, found.y_proba))
    low, high = bootstrap_interval(
        lambda *rows: expected_calibration_error(*rows, n_bins=n_bins),
        happened,
        confidence,
        n_resamples=_N_RESAMPLES,
    )
    print(Table("", f"{len(happened):,} predictions", ["metric", "value"], list(figures.items())))
    print(
        f"\nECE uses {n_bins} uniform bins. Its 95% interval is {low:.4f} to {high:.4f}, and a "
        f"perfectly calibrated model would score {ece_noise_floor(confidence, n_bins=n_bins):.4f}."
    )
