"""The field test's kinds of batch, on a pretrained network's features of real photos."""

import tarfile

import pytest

from est_cert.studies._research._natural._domains import Embedder, open_family
from est_cert.studies._research._natural._pairs import KINDS, UNSHIFTED, WHOLE, Domain
from est_cert.studies._research._natural._protocol import field_test, means_by_kind

pytest.importorskip("keras_hub")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def means(data_folder, tmp_path_factory):
    records, backbone = [], "hf://timm/mobilenetv3_large_100.ra_in1k"
    embedder = Embedder(backbone, (160, 160, 3), tmp_path_factory.mktemp("features"), 0, False)
    for family in ("aerial", "pacs"):
        with tarfile.open(data_folder / "natural" / f"{family}.tar") as archive:
            archive.extractall(root := tmp_path_factory.mktemp(family), filter="data")
        folders = open_family(root, 900, 0).items()
        domains = {name: Domain(embedder.features(one), one.labels) for name, one in folders}
        records += field_test(family, domains, main_only=True)
    table = means_by_kind(records)
    return table.loc["feature_aware"], table.loc["temperature"]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != UNSHIFTED])
def test_every_kind_gains(means, kind):
    ours, plain = (table.loc[kind] for table in means)
    assert ours.top_label_brier < 0.9 * plain.top_label_brier
    assert ours.reclassified >= ours.accuracy


def test_intervals_hold_and_few_batches_are_harmed(means):
    """Over all kinds, since the aerial family has only two whole domains."""
    assert means[0].covered.mean() >= 0.9 and means[0].harmed.mean() <= 0.05


def test_whole_domains_gain_much_and_unshifted_ones_stay_as_they_were(means):
    ours, plain = means
    assert ours.reclassified[WHOLE] > ours.accuracy[WHOLE] + 0.07
    assert ours.ece[WHOLE] < 0.6 * plain.ece[WHOLE]
    assert ours.ece[UNSHIFTED] == pytest.approx(plain.ece[UNSHIFTED])
