"""Fit the numbers in est_cert/calibration/_feature_aware/_guesses.py, and test them honestly.

    python scripts/fit_feature_aware.py OUT FAMILY...

OUT and the families are as for `est-cert study natural`, whose features it shares. It prints the
numbers from all the families, and then the field test with each family left out of their fit.
It needs the extra `hub` to make the features, and JAX.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from est_cert._base.features import unit
from est_cert.calibration import FeatureAwareCalibration
from est_cert.calibration._feature_aware._batch import Batch
from est_cert.calibration._feature_aware._evidence import evidence_of, self_trained
from est_cert.calibration._feature_aware._guesses import GUESSES, PLAUSIBILITY, Guess
from est_cert.calibration._feature_aware._signs import signs_of
from est_cert.studies._research._natural._domains import Embedder, open_family
from est_cert.studies._research._natural._pairs import WHOLE, Domain, Sizes, Source
from est_cert.studies._research._natural._protocol import field_test, means_by_kind

BACKBONES = ("hf://timm/mobilenetv3_large_100.ra_in1k", "hf://timm/resnet18.a1_in1k")
N_ROWS = 48  # of each batch, on which the loss is taken
TRUE_GUESSES = {"skewed 10:1": (1, 1, 0), "three classes": (0, 1, 0), "one class": (0, 0, 1)}
# Recentring mends only a mixed batch, and never plainly harms one. Too few real batches show that.
SETTLED = {"recentring_harms": np.array([3.0, 3.0]), "recentring_mends": np.array([-3.0, -3.0])}
# Off the fitted log odds of "few classes", or errors that pile up on a few classes pass for that.
FEW_CLASSES_DISCOUNT = 0.75
# No family has narrow features. This was set on LeNet-5 and ResNet-20 under corruptions.
NARROW = {"narrowness": -0.36}
COLUMNS = ["ece", "top_label_brier", "accuracy_error", "harmed", "covered", "width", "accuracy"]
Family = dict[str, Domain]
Pair = tuple[Domain, Domain]
rng = np.random.default_rng(0)


def relatives(name: str) -> str:
    """The two Office families share pictures, so they are left out together."""
    return name.partition("_")[0].rstrip("0123456789")


def pairs_of(family: Family) -> Iterator[Pair]:
    for source in Sizes().sources({name: one.labels for name, one in family.items()}):
        yield from ((family[source], one) for name, one in family.items() if name != source)


def with_fewer_classes(pair: Pair, n_classes: int) -> Pair:
    """Merged, and at times unequal: the families alone have one task of under seven classes."""
    merged = rng.permutation(max(one.labels.max() for one in pair) + 1) % n_classes
    chances = np.geomspace(1, rng.choice([1, 0.25]), n_classes)[merged]
    kept = [rng.random(len(one.labels)) < chances[one.labels] for one in pair]
    old, new = (Domain(one.features[r], merged[one.labels[r]]) for one, r in zip(pair, kept))
    return old, new


def simulated() -> Pair:
    """Normal clusters, cleaner than any family's. The move may be harmless, or towards a class."""
    n_classes, width = rng.choice([2, 3, 5, 7, 10, 20]), rng.choice([32, 64, 128])
    centres, noise = rng.uniform(3, 5.5) * unit(rng.normal(size=(2 * n_classes, width))).reshape(
        2, n_classes, width
    )
    move, span = rng.uniform(3, 14) * unit(rng.normal(size=(1, width))), np.linalg.qr(centres.T)[0]
    move -= (rng.random() < 0.7) * move @ span @ span.T
    move += rng.choice([0, 0, 0.7, 1.3]) * (centres[0] - centres.mean(axis=0))
    moved = centres + rng.choice([0, 0.15, 0.3]) * (noise - centres) + move
    shares = np.geomspace(1, rng.choice([1, 1, 1, 0.15]), n_classes)

    def draw(means: np.ndarray, n_rows: int) -> Domain:
        labels = rng.choice(n_classes, n_rows, p=shares / shares.sum())
        return Domain((means[labels] + rng.normal(size=(n_rows, width))).astype(np.float32), labels)

    return draw(centres, 1600), draw(moved, 900)


def examples_of(pair: Pair) -> Iterator[dict]:
    """Each batch's evidence and signs. Its draws are not those of the field test."""
    source = Source(pair[0], Sizes())
    fitted = FeatureAwareCalibration(from_logits=True)
    fitted.fit(source.held_out.clean, source.held_out.labels)
    for kind, scored in source.batches(pair[1], "fit", int(rng.integers(2**31))):
        outputs, labels = scored.clean, np.asarray(scored.labels)
        batch = Batch(outputs, fitted.reference_, fitted.temperature_)
        rows = np.resize(rng.permutation(len(labels)), N_ROWS)
        trained = self_trained(batch, no_labels := np.full(len(labels), -1))
        evidence = evidence_of(batch, trained, no_labels)
        arrays = {
            "evidence": {
                name: np.broadcast_to(one, outputs.values.shape)[rows]
                for name, one in evidence.items()
            },
            "signs": signs_of(batch, trained),
            "log_shares": np.log(batch.shares)[None],
            "asked": np.column_stack([outputs.top, labels])[rows],
            "plain": 1 - outputs.doubt(fitted.temperature_)[rows],
            "true_guesses": np.array(TRUE_GUESSES.get(kind, (1, 0, 0))),
        }
        yield {"kind": kind, "n_classes": outputs.n_classes, "arrays": arrays}


def loss_of_batch(numbers: dict, batch: dict) -> jax.Array:
    def weighed(weights: dict, values: dict) -> jax.Array:
        return sum(jnp.multiply(values[name], weight) for name, weight in weights.items())  # type: ignore[return-value]

    says = jax.nn.softmax(jnp.append(0, weighed(numbers["plausibility"] | SETTLED, batch["signs"])))
    beliefs = jnp.zeros((N_ROWS, 2))
    for say, (evidence, sharpness) in zip(says, numbers["guesses"]):
        logits = jnp.exp(weighed(sharpness, batch["signs"])) * weighed(evidence, batch["evidence"])
        own = jax.nn.softmax(logits + batch["log_shares"])
        beliefs += say * jnp.take_along_axis(own, batch["asked"], axis=1)
    correct = batch["asked"][:, 0] == batch["asked"][:, 1]
    gaps = beliefs[:, 0] - correct
    error = jnp.hypot(gaps.mean(), 0.03)
    harm = jax.nn.relu(error - abs(jnp.mean(batch["plain"] - correct)) - 0.1)
    # The Brier score leads. The NLL serves reclassifying, and the last term steadies the says.
    nll, wrong_guess = -jnp.log(beliefs[:, 1] + 0.01).mean(), -jnp.log(says @ batch["true_guesses"])
    return jnp.mean(gaps**2) + 0.2 * error + 12 * harm**2 + 0.1 * nll + 0.03 * wrong_guess


class Fitter:
    """Every fit starts from neutral numbers, so that a left-out family has no say in it."""

    def __init__(self, examples: pd.DataFrame) -> None:
        self._examples = examples
        guesses = [
            (
                dict.fromkeys(one.evidence, 0.5),
                {name: 0.0 for name in one.sharpness if name not in NARROW},
            )
            for one in GUESSES.values()
        ]
        odds = {name: jnp.zeros(2) for name in PLAUSIBILITY if name not in SETTLED}
        start = {"guesses": guesses, "plausibility": odds}
        self._start, self._unravel = ravel_pytree(start)
        self._groups = [
            (group.index.to_numpy(), jax.tree.map(lambda *parts: np.stack(parts), *group.arrays))
            for _, group in examples.groupby("n_classes")
        ]
        self._objective = jax.jit(jax.value_and_grad(self._loss))

    def _loss(self, flat: jax.Array, weights: jax.Array, groups: list) -> jax.Array:
        numbers, losses = self._unravel(flat), jax.vmap(loss_of_batch, (None, 0))
        penalty = 2e-4 * jnp.sum((flat - self._start) ** 2)
        return 100 * sum((weights[rows] @ losses(numbers, one) for rows, one in groups), penalty)

    def install(self, left_out: str | None) -> None:
        """Each family and kind of batch counts alike, but whole domains count more."""
        table = self._examples
        weights = table.weight / table.groupby(["family", "weight", "kind"]).kind.transform("size")
        weights *= np.where(table.kind == WHOLE, 2.5, 1) * (table.family.map(relatives) != left_out)
        shares = (weights / weights.sum()).to_numpy()
        best = minimize(
            lambda flat: jax.tree.map(np.float64, self._objective(flat, shares, self._groups)),
            self._start,
            jac=True,
            method="L-BFGS-B",
            tol=1e-6,
        )
        found = jax.tree.map(lambda one: np.float64(one).round(2).tolist(), self._unravel(best.x))
        found["guesses"][0][1].update(NARROW)
        GUESSES.update((name, Guess(*one)) for name, one in zip(list(GUESSES), found["guesses"]))
        odds = found["plausibility"] | {name: one.tolist() for name, one in SETTLED.items()}
        odds["constant"][0] = round(odds["constant"][0] - FEW_CLASSES_DISCOUNT, 2)
        PLAUSIBILITY.update((name, tuple(one)) for name, one in odds.items())


def all_examples(banks: dict[str, dict[str, Family]]) -> pd.DataFrame:
    tasks = [("simulated", 0.4, simulated()) for _ in range(40)]
    for name, family in (item for bank in banks.values() for item in bank.items()):
        pairs, weight = list(pairs_of(family)), 1.5 if relatives(name) == "office" else 2.0
        tasks += [(name, weight, pair) for pair in pairs * max(1, 4 // len(pairs))]
        if pairs[0][0].labels.max() > 5:
            chosen = zip(rng.choice(len(pairs), 3), (2, 2, 3))
            tasks += [(name, 0.3, with_fewer_classes(pairs[at], count)) for at, count in chosen]
    return pd.DataFrame(
        {"family": name, "weight": weight} | one
        for name, weight, pair in tasks
        for one in examples_of(pair)
    )


def main(out: str, *roots: str) -> None:
    banks: dict[str, dict[str, Family]] = {}
    for backbone in BACKBONES:
        embed = Embedder(backbone, (160, 160, 3), Path(out, "features"), 0, True).features
        banks[backbone] = {
            Path(root).name: {
                name: Domain(embed(one), one.labels)
                for name, one in open_family(root, None, 0).items()
            }
            for root in roots
        }
    fitter = Fitter(all_examples(banks))
    fitter.install(None)
    print(GUESSES, PLAUSIBILITY, sep="\n", flush=True)
    records: dict[str, list] = {backbone: [] for backbone in banks}
    for name in (Path(root).name for root in roots):
        fitter.install(relatives(name))
        for backbone, bank in banks.items():
            records[backbone] += field_test(name, bank[name], main_only=True)
    for backbone, own in records.items():
        print(backbone, means_by_kind(own)[[*COLUMNS, "reclassified"]].round(3).to_string())


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main(*sys.argv[1:])
