"""What is computed from a network's features: foreign images, and the last layer's posterior."""

import os

import numpy as np
import torch
from laplace import Laplace
from sklearn.covariance import ShrunkCovariance
from sklearn.metrics import euclidean_distances, roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize, scale
from torch.utils.data import DataLoader, TensorDataset

from est_cert.calibration import ForeignDetector
from scripts.benchmarks.timing import agreement, clustered_features, race, report

BATCH_SIZE = 256


def neighbour_sign(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Sun et al.'s detector."""
    peer = NearestNeighbors(n_neighbors=3, metric="cosine").fit(old)
    np.quantile(peer.kneighbors()[0][:, -1], 0.95)  # it needs a threshold too
    return peer.kneighbors(new)[0][:, -1]


def both_signs(old: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Our score from scikit-learn's parts, spared the cross-validation of its threshold."""
    old, new = normalize(old), normalize(new)
    centres = np.stack([old[y == label].mean(axis=0) for label in np.unique(y)])
    spread = ShrunkCovariance(store_precision=False, shrinkage=0.5).fit(old - centres[y])
    whitening = np.linalg.inv(np.linalg.cholesky(spread.covariance_)).T.astype(np.float32)
    old, centres, new = ((rows - old.mean(axis=0)) @ whitening for rows in (old, centres, new))
    nearest = euclidean_distances(new, centres, squared=True).min(axis=1)
    return scale(np.column_stack([nearest, neighbour_sign(old, new)]).astype(float)).sum(axis=1)


def foreign_images(n_rows: int, n_new: int, width: int) -> None:
    """The last class is foreign."""
    features, y = clustered_features(2 * n_rows + n_new, width, 11)
    known = np.flatnonzero(y[: 2 * n_rows] < 10)[:n_rows]
    old, new, is_foreign = features[known], features[-n_new:], y[-n_new:] == 10
    peers = {
        "scikit-learn, both signs": lambda: both_signs(old, y[known], new),
        "scikit-learn, neighbours alone": lambda: neighbour_sign(old, new),
    }
    times, found = race(
        lambda: ForeignDetector().fit(old, y[known]).foreignness(new), *peers.values()
    )
    ours, *others = (roc_auc_score(is_foreign, one) for one in found)
    work = f"Foreign images, fit on {n_rows:,} and judge {n_new:,} x {width:,}"
    for peer, seconds, theirs in zip(peers, times[1:], others):
        agreement("AUROC", min(ours, theirs), theirs, 0.005)
        report(work, peer, times[0], seconds, f"AUROC {ours:.3f} against {theirs:.3f}")


def last_layer(n_rows: int, width: int, n_classes: int) -> None:
    """The fit, and the logits' variances on 256 rows. The network's own pass is left out."""
    os.environ["KERAS_BACKEND"] = "torch"  # the package imports Keras, though this part is NumPy
    from est_cert.methods._laplace import KroneckerPosterior

    features, y = clustered_features(n_rows, width, n_classes)
    head = torch.nn.Linear(width, n_classes, bias=False)
    network = torch.nn.Sequential(torch.nn.Identity(), head)
    weights, new = head.weight.detach().numpy().T, features[:BATCH_SIZE]
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, (features, y))), BATCH_SIZE)

    def ours() -> np.ndarray:
        parts = np.split(features, range(BATCH_SIZE, n_rows, BATCH_SIZE))
        posterior = KroneckerPosterior.fit(((x, x @ weights) for x in parts), weights, 1.0)
        return posterior.deviations(new) ** 2 @ posterior.class_axes.T**2

    def theirs() -> np.ndarray:
        peer = Laplace(network, "classification", "last_layer", "kron")
        peer.fit(loader)
        variances = peer._glm_predictive_distribution(torch.from_numpy(new))[1]
        return variances.diagonal(dim1=1, dim2=2).numpy()

    times, found = race(ours, theirs, rounds=2)
    check = agreement("relative variance", found[0] / found[1], 1, 1e-2)
    work = f"Last-layer Laplace, {n_rows:,} x {width:,}, {n_classes} classes"
    report(work, "laplace-torch", times[0], times[1], check)


if __name__ == "__main__":
    foreign_images(200, 10_000, 1280)
    foreign_images(2000, 10_000, 1280)
    last_layer(5000, 512, 10)
