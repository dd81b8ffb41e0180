"""A stream's history, the window of recent batches from its present source, and its changes."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from est_cert._base.archives import read_npz
from est_cert._base.features import TINY, sample_rows, unit
from est_cert._base.files import PathLike, atomic_path, to_json
from est_cert._base.groups import accuracy_reach
from est_cert._base.outputs import Outputs
from est_cert.calibration import Calibrator
from est_cert.studies._study import Record, in_half_precision

FORMAT_VERSION = 1
MOST_BATCHES, _ROWS_KEPT = 14, 256
_FEWEST_IMAGES, _MIX_STEPS = 10, 30
_SAME_NETWORK = 0.05  # one network's outputs differ between devices by less than this share
# Of evidence, which is a sum of the batches' log shift scores, each within 1 either way.
_TO_LEAVE, _TO_RETURN, _LEAST_STEP, _FAR = 0.25, 1.0, 0.5, 0.8
# How unlike the directions of one source's batches are: a floor, and more as their classes differ.
_FLOOR, _FLOOR_SPREAD, _SLOPE, _SLOPE_SPREAD = 0.2, 0.15, 0.5, 0.3
_PAIR_SPREAD, _BATCH_SPREAD = 0.12, 0.06
_STANDARD_ERRORS = 6.0  # so many, since the spreads above are rough


@dataclass
class _Recent:
    record: Record  # its entry in the history
    sample: Outputs
    files: np.ndarray  # a digest of each
    direction: np.ndarray | None


@dataclass
class Stream:
    """``probe`` is the model's outputs on a fixed image, by which a saved state knows its model."""

    calibrator: Calibrator
    probe: Outputs
    history: list[Record] = field(default_factory=list)
    _window: list[_Recent] = field(default_factory=list)

    def add(self, outputs: Outputs, files: np.ndarray, about: Record) -> Record:
        """Judge a batch with the help of those before it. Only ``source`` may be revised later."""
        outputs = _bare(outputs)
        record = about | {"source": self.history[-1]["source"] if self.history else 1}
        # A folder that has grown since takes the place of its earlier self.
        for old in [old for old in self._window if np.isin(old.files, files).mean() > 0.5]:
            self._window = [one for one in self._window if one is not old]
            self.history.remove(old.record)
        record |= {"images": len(outputs), "shifted": None, "shift_score": None}
        direction = None
        if len(outputs) >= _FEWEST_IMAGES:
            alone = self.calibrator.adapted_to(outputs)
            record |= {"shifted": alone.is_shifted_, "shift_score": alone.shift_score_}
            direction = alone.shift_direction_
        sample = outputs[sample_rows(len(outputs), _ROWS_KEPT)]
        # Rounded as in a saved state, so that one run and many give the same figures.
        views = tuple(in_half_precision(view).astype(np.float32) for view in sample.features)
        recent = _Recent(record, replace(sample, features=views), files, direction)
        self._window = [*self._window, recent][-MOST_BATCHES:]
        self.history.append(record)
        first = first_of_new_source(
            [_evidence(one) for one in self._window],
            [one.direction for one in self._window],
            [np.bincount(one.sample.top, minlength=self.probe.n_classes) for one in self._window],
        )
        self._window = self._window[first:]
        for one in self._window if first else ():
            one.record["source"] += 1
        record |= self._estimates(outputs)
        return record

    def _estimates(self, outputs: Outputs) -> Record:
        parts = [*(one.sample for one in self._window[:-1]), outputs]
        pool = Outputs.joined(parts)
        pooled = self.calibrator.estimate_accuracy(pool)
        confidences = self._confidences(pool, parts)
        means, own = [float(one.mean()) for one in confidences], confidences[-1]
        # A batch is as uncertain as its window, and by chance besides.
        reach = max(pooled.high - pooled.accuracy, pooled.accuracy - pooled.low)
        reach = accuracy_reach(own, self.calibrator.group_size_, reach)
        sizes = [one.record["images"] for one in self._window]
        return {
            "accuracy": means[-1],
            "low": max(0.0, means[-1] - reach),
            "high": min(1.0, means[-1] + reach),
            "window_batches": len(parts),
            "window_accuracy": float(np.average(means, weights=sizes)),
        }

    def confusion(self) -> np.ndarray:
        """The window's expected counts, true class by predicted."""
        parts, sizes = zip(*((one.sample, one.record["images"]) for one in self._window))
        pool = Outputs.joined(parts)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about few images
            if not self._has_beliefs:
                return self.calibrator.estimate_confusion(pool) * sum(sizes) / len(pool)
            counts = np.zeros((pool.n_classes, pool.n_classes))
            for (beliefs, answers), size in zip(self._beliefs(pool, parts), sizes):
                np.add.at(counts.T, answers, beliefs * size / len(beliefs))
        return counts

    def _confidences(self, pool: Outputs, parts: list[Outputs]) -> list[np.ndarray]:
        if not self._has_beliefs:
            return list(map(self.calibrator.adapted_to(pool).predict_confidence, parts))
        return [one[np.arange(len(one)), top] for one, top in self._beliefs(pool, parts)]

    def _beliefs(
        self, pool: Outputs, parts: Sequence[Outputs]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each batch's probabilities, and the model's answers.

        The window shows what each class looks like now, and a batch which classes it holds.
        """
        fitted = self.calibrator
        if fitted.class_mix_:
            beliefs = list(map(fitted._unstated(pool)._final_beliefs, parts))
        else:
            adapted = fitted.adapted_to(pool, reclassify=True)
            beliefs = [Outputs.read(adapted.predict_proba(part), False).proba() for part in parts]
        shares = (np.vstack(beliefs).sum(axis=0) + 1) / (len(pool) + pool.n_classes)
        has_own_answers = fitted.keeps_class or fitted.class_mix_
        return [
            (_in_own_mix(one, shares), fitted.predict(part) if has_own_answers else one.argmax(1))
            for part, one in zip(parts, beliefs)
        ]

    def save(self, path: PathLike) -> None:
        """An .npz file, whatever its name. The window's batches are the history's last."""
        notes = {"format_version": FORMAT_VERSION, "history": self.history}
        text = to_json(notes).encode(errors="backslashreplace")
        arrays = {"est_cert_monitor": np.frombuffer(text, np.uint8), "probe": self._mark}
        for place, one in enumerate(self._window):
            own = {"scores": one.sample.values, "files": one.files, "direction": one.direction}
            own |= {str(i): in_half_precision(view) for i, view in enumerate(one.sample.features)}
            arrays |= {f"{place}/{key}": value for key, value in own.items() if value is not None}
        with atomic_path(path) as draft, draft.open("wb") as stream:
            np.savez(stream, **arrays)  # type: ignore[arg-type]

    def resumed(self, path: PathLike) -> Self:
        advice = "Name another file, to start a new history."
        try:
            arrays = read_npz(path)
            notes = json.loads(arrays["est_cert_monitor"].tobytes())
        except (KeyError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is not a monitor's state. {advice}") from error
        if (version := notes["format_version"]) > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this est_cert reads up to "
                f"{FORMAT_VERSION}. Upgrade est_cert."
            )
        then, now = arrays["probe"], self._mark
        if then.shape != now.shape or np.linalg.norm(then - now) > _SAME_NETWORK:
            raise ValueError(f"{path} is the history of another model. {advice}")
        history, window = notes["history"], []
        n_recent = sum(name.endswith("/scores") for name in arrays)
        for place, record in enumerate(history[len(history) - n_recent :]):
            scores, n_views = arrays[f"{place}/scores"], len(self.probe.features)
            sample = replace(
                _bare(self.probe),
                values=scores,
                given_shape=(len(scores), *self.probe.given_shape[1:]),
                features=tuple(arrays[f"{place}/{i}"].astype(np.float32) for i in range(n_views)),
            )
            files, direction = arrays[f"{place}/files"], arrays.get(f"{place}/direction")
            window.append(_Recent(record, sample, files, direction))
        return replace(self, history=history, _window=window)

    @property
    def _has_beliefs(self) -> bool:
        """Whether whole rows of probabilities judge its answers, rather than their confidence."""
        return self.calibrator.reclassifies or bool(self.calibrator.class_mix_)

    @property
    def _mark(self) -> np.ndarray:
        """The scores and the features count alike, whatever their scales."""
        parts = [self.probe.values, *self.probe.features]
        lengths = np.log1p([[np.linalg.norm(part) for part in parts]])
        return np.hstack([*map(unit, parts), lengths])


def _bare(outputs: Outputs) -> Outputs:
    """With only what adapting reads."""
    return replace(outputs, pixel_statistics=None, foreignness=None)


def _in_own_mix(beliefs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """From the window's class shares to the batch's own, by expectation maximisation."""
    likelihoods = beliefs / shares
    for _ in range(_MIX_STEPS):
        beliefs = likelihoods * (beliefs.sum(axis=0) + shares)  # one image's worth of the old mix
        beliefs /= beliefs.sum(axis=1, keepdims=True)
    return beliefs


def _evidence(batch: _Recent) -> float:
    if batch.direction is None:  # too few images to test, or a method with a scale of its own
        return {None: 0.0, False: -1.0, True: 1.0}[batch.record["shifted"]]
    return float(np.clip(np.log(batch.record["shift_score"] + TINY), -1, 1))


def first_of_new_source(
    evidence: Sequence[float],
    directions: Sequence[np.ndarray | None],
    class_counts: Sequence[np.ndarray],
) -> int:
    """The place of the first batch after a change, or 0 if all seem to be of one source.

    ``evidence`` is above 0 for a batch that has shifted from the calibration images.
    """
    if place := _crossing(np.array(evidence)):
        return place
    places = [place for place, one in enumerate(directions) if one is not None]
    if sum(evidence) <= 0 or len(places) < 2:  # unshifted batches have no direction but chance's
        return 0
    mixes = unit(np.array(class_counts, float)[places])
    turns = _turns(np.array([one for one in directions if one is not None]), mixes)
    return places[turns.argmax() + 1] if turns.max() > _STANDARD_ERRORS else 0


def _crossing(evidence: np.ndarray) -> int:
    """Where the batches leave the calibration images' source, or return to it."""
    n_before = np.arange(1, len(evidence))
    before = np.cumsum(evidence)[:-1]
    after = evidence.sum() - before
    leaves = (before < -_TO_LEAVE) & (after > _TO_LEAVE)
    # A slight shift often goes unseen in one batch, so a return from it takes more evidence.
    needed = np.where(before / n_before > _FAR, _TO_LEAVE, _TO_RETURN)
    returns = (before > _TO_LEAVE) & (after < -needed)
    is_found = (leaves | returns) & (abs(after / n_before[::-1] - before / n_before) > _LEAST_STEP)
    return int(n_before[np.argmax(abs(after - before) * is_found)]) if is_found.any() else 0


def _turns(directions: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """For each split, by how many standard errors the pairs across it are the more unlike.

    A source moves each class in a somewhat different direction, so new classes could pass for a
    new source. This is generalised least squares with that as a nuisance, of uncertain size.
    """
    first, second = np.triu_indices(n_batches := len(directions), 1)
    unlike, other_classes = (1 - (one @ one.T)[first, second] for one in (directions, mixes))
    members = np.eye(n_batches)[first] + np.eye(n_batches)[second]
    covariance = (
        _PAIR_SPREAD**2 * np.eye(len(first))
        + _BATCH_SPREAD**2 * members @ members.T
        + _FLOOR_SPREAD**2
        + _SLOPE_SPREAD**2 * np.outer(other_classes, other_classes)
    )
    splits = np.arange(1, n_batches)
    is_across = (first[:, None] < splits) & (splits <= second[:, None])
    weights = np.linalg.solve(covariance, is_across)
    surplus = unlike - _FLOOR - _SLOPE * other_classes
    return surplus @ weights / np.sqrt(np.sum(is_across * weights, 0))
