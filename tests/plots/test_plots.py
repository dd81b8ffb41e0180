import io

import numpy as np
from matplotlib.figure import Figure

from est_cert import metrics, plots
from est_cert.calibration import SurrogateCalibration
from est_cert.corruptions import NAMES
from tests.support import SimulatedNetwork

ROWS = ([1, 0, 1, 1], [0.3, 0.3, 0.9, 0.9])


def test_empty_bins_are_left_blank():
    ax = plots.reliability_diagram(
        metrics.reliability_curve(*ROWS, n_bins=5), ax=Figure().subplots()
    )
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [np.nan, 0.5, np.nan, np.nan, 1])


def test_users_text_is_never_read_as_mathematics():
    name, figure = r"_$5 \notmath{ or $6", Figure()
    left, middle, right = figure.subplots(1, 3)
    plots.reliability_diagram({name: metrics.reliability_curve(*ROWS)}, ax=left, title=name)
    plots.risk_coverage_plot({name: metrics.risk_coverage_curve(*ROWS)}, ax=middle, title=name)
    plots.confidence_under_shift([0.9, 0.5], {name: [0.9, 0.8]}, ax=right, title=name)
    figure.savefig(io.BytesIO())
    for ax in (left, middle, right):
        assert ax.get_legend().get_texts()[-1].get_text().startswith(name)


def test_the_histograms_mark_the_chosen_set():
    network = SimulatedNetwork(5)
    y = network.labels(400)
    clean = network.logits(y)
    paper = SurrogateCalibration(from_logits=True).fit(clean, y, shifted={("fog", 5): clean / 4})
    figure = plots.confidence_histograms(paper, clean / 3, figure=Figure())
    assert [ax.get_title() for ax in figure.axes] == ["clean", "+ fog 5 (chosen)"]


def test_the_contact_sheet_starts_each_strip_with_the_image():
    image = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    axes = plots.contact_sheet(image, figure=Figure()).axes
    assert tuple(ax.get_title() for ax in axes) == NAMES
    np.testing.assert_allclose(axes[5].images[0].get_array()[:, :16], image / 255)


def test_a_bin_of_one_image_is_off_the_line_and_has_no_whisker():
    curve = metrics.reliability_curve([0] + [1] * 50, [0.3] + [0.9] * 50, n_bins=2)
    ax = plots.reliability_diagram(curve, ax=Figure().subplots())
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [np.nan, 1])
    assert ax.lines[2].get_xydata().tolist() == [[0.3, 0]]
    assert sum(len(segment) > 0 for segment in ax.collections[0].get_segments()) == 1


def test_a_smooth_diagram_follows_the_true_curve():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, 20_000)
    curve = metrics.reliability_curve(
        rng.random(20_000) < confidence**2, confidence, strategy="smooth"
    )
    x, y = plots.reliability_diagram(curve, ax=Figure().subplots()).lines[1].get_data()
    assert np.nanmax(np.abs(y - x**2)) < 0.1 and np.nanmean(np.abs(y - x**2)) < 0.03


def test_legends_cover_nothing_and_stay_in_the_figure():
    figure, names = Figure((14, 5), layout="constrained"), [f"Method {i}" for i in range(7)]
    left, middle, right = figure.subplots(1, 3)
    plots.reliability_diagram(dict.fromkeys(names, metrics.reliability_curve(*ROWS)), ax=left)
    plots.risk_coverage_plot(dict.fromkeys(names, metrics.risk_coverage_curve(*ROWS)), ax=middle)
    plots.confidence_under_shift([0.9, 0.5], dict.fromkeys(names, (0.9, 0.8)), ax=right)
    figure.draw_without_rendering()
    for ax in (left, middle, right):
        legend, lowest = ax.get_legend().get_window_extent(), [ax, *ax.child_axes][-1]
        assert 0 <= legend.y0 < legend.y1 <= lowest.xaxis.label.get_window_extent().y0
