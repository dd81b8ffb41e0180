"""What the pages of the audit, the monitor and the training job have in common.

No picture holds a class's name: Matplotlib may lack the font for it, which a browser has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy.special import stdtrit

from est_cert._base.commands import command
from est_cert._base.files import PathLike
from est_cert._base.groups import Groups, rate_bounds, tally, worth_of
from est_cert._base.plot_style import COLOURS, add_legend
from est_cert.methods import DeepEnsemble
from est_cert.report import Picture, Table
from est_cert.studies._study import Record, reliability_picture, table_of

Namer = Callable[[int], str]

_FEWEST_OF_A_CLASS = 5  # the recall of fewer images is mostly chance
_LONGEST_NAME = 60
_BAR = 0.27


def quoted(name: object) -> str:
    """A user's text within a sentence, which a long one must not swamp."""
    text, half = str(name), _LONGEST_NAME // 2
    return f"'{text}'" if len(text) <= _LONGEST_NAME else f"'{text[:half]}...{text[-half:]}'"


def namer(class_names: Sequence[str] | None) -> Namer:
    return class_names.__getitem__ if class_names else str


def counted_classes(labels: np.ndarray, answers: np.ndarray) -> list[Record]:
    size, hits = max(labels.max(), answers.max()) + 1, labels[labels == answers]
    return _class_records(*(np.bincount(one, minlength=size) for one in (labels, answers, hits)))


def estimated_classes(confusion: np.ndarray) -> list[Record]:
    """A class that is hardly there has no recall to estimate."""
    records = _class_records(confusion.sum(axis=1), confusion.sum(axis=0), confusion.diagonal())
    return [
        row | {"recall": np.nan} if row["images"] < _FEWEST_OF_A_CLASS else row for row in records
    ]


def _class_records(images: np.ndarray, predicted: np.ndarray, hits: np.ndarray) -> list[Record]:
    return [
        {
            "class": int(label),
            "images": images[label],
            "recall": hits[label] / images[label] if images[label] else np.nan,
            "predicted": predicted[label],
            "precision": hits[label] / predicted[label] if predicted[label] else np.nan,
        }
        for label in np.flatnonzero(images + predicted)
    ]


def weakest_class(records: list[Record], name_of: Namer, *, estimated: bool = False) -> str:
    """A clause, to follow a semicolon."""
    fewest: float = _FEWEST_OF_A_CLASS
    if estimated:  # stray beliefs add up to a small, weak class, even where it is absent
        fewest = max(fewest, sum(row["images"] for row in records) / len(records) / 2)
    judged = [row for row in records if row["images"] >= fewest]
    if not judged:
        return "no class has enough images to be judged alone"
    # With two more images, of which one is found, so that the smallest class doesn't win by luck.
    row = min(judged, key=lambda row: (row["recall"] * row["images"] + 1) / (row["images"] + 2))
    name, recall = quoted(name_of(row["class"])), row["recall"]
    common = "common " * (len(judged) < len(records))
    if recall > 0.995:
        return f"no {common}class stands out as weak"
    if estimated:
        return f"its weakest {common}class seems to be {name}, of which it finds about {recall:.0%}"
    found = round(recall * row["images"])
    return f"its weakest class is {name}, where it finds {found:,} of {row['images']:,} images"


def class_table(
    opening: str, records: list[Record], name_of: Namer, more: Mapping[str, str] | None = None
) -> Table:
    ordered = sorted(records, key=lambda row: np.nan_to_num(row["recall"], nan=2))
    return table_of(
        "classes",
        f"{opening}, the weakest first. Recall is the share of a class's images that the model "
        "finds, and precision the share of that answer that is right.",
        [row | {"class": name_of(row["class"])} for row in ordered],
        {"Class": "class", "Images": "images:,.0f", "Recall": "recall:.0%"}
        | {"Precision": "precision:.0%", "Times predicted": "predicted:,.0f", **(more or {})},
    )


def reach(values: np.ndarray, groups: Groups, tail: float = 0.025) -> float:
    """Half of an interval for their mean. Groups never narrow it."""
    errors = (values - values.mean()) / len(values)
    totals = errors if groups is None else np.bincount(groups, errors)
    freedom = max(worth_of(len(values), groups) - 1, 1)
    variance = max(totals @ totals, errors @ errors) * (1 + 1 / freedom)
    return float(stdtrit(freedom, 1 - tail) * np.sqrt(variance))


def noise_widening(correct: np.ndarray, confidence: np.ndarray, groups: Groups) -> float:
    """A factor for the noise floor, which draws each image alone; a group's go wrong together."""
    surprises = correct - confidence
    return max(1, reach(surprises, groups) / (reach(surprises, None) or 1))


@dataclass(frozen=True)
class Claim:
    """A mean confidence, beside the accuracy and its 95% interval."""

    confidence: float
    accuracy: float
    interval: Sequence[float]

    @classmethod
    def of(cls, correct: np.ndarray, confidence: np.ndarray, groups: Groups = None) -> "Claim":
        low, high = rate_bounds(tally(correct, groups), 0.025)
        return cls(confidence.mean(), correct.mean(), (float(low), float(high)))

    def __str__(self) -> str:
        return f"it claims {self.confidence:.1%} and is right {self.accuracy:.1%} of the time"


def claims_picture(claims: Mapping[str, Claim]) -> Picture:
    def paint(figure: Figure) -> None:
        ax = figure.subplots()
        for place, (title, claim) in enumerate(claims.items()):
            ax.text(0, place - 1.2 * _BAR, title, parse_math=False)
            values, places = (claim.confidence, claim.accuracy), place + _BAR * np.r_[-0.5, 0.5]
            bars = ax.barh(places, values, 0.92 * _BAR, color=COLOURS[:2])
            low, high = claim.interval
            ax.hlines(places[1], low, high, color="black")
            for value, end, height in zip(values, (claim.confidence, high), places):
                ax.text(end + 0.01, height, f"{value:.0%}", va="center", fontsize="small")
        ax.set(xlim=(0, 1.1), ylim=(len(claims) - 0.65, -0.55))
        ax.set_axis_off()
        add_legend(ax, list(bars), ["It claims", "It is right"], bottom=0.45)

    caption = "If its confidence can be trusted, the two bars match. Black lines are 95% intervals."
    return Picture.draw("claims", caption, (4.8, 0.4 + 0.68 * len(claims)), paint)


def reliability_of(pairs: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Picture:
    caption = "How often it is right at each confidence. Below the diagonal is overconfident."
    return reliability_picture("reliability", caption, pairs, strategies=["uniform"])


def can_export(model: object) -> bool:
    return isinstance(model, keras.Model | DeepEnsemble)


def beside(out: PathLike | None, source: PathLike, ending: str) -> Path:
    """A name in the job's folder for what is made from ``source``, and so never its own."""
    return Path(out or "", f"{Path(source).resolve().stem}.{ending}")


def export_command(file: PathLike, target: PathLike, **adapting: object) -> str:
    whole = {"format": "keras", "with_confidence": True, "with_resizing": True}
    return command("export", file, **whole, **adapting, out=target)
