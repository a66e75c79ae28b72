import json
import math
import os
import re
import shutil
import subprocess
from html import unescape

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

from tests.comparison.examples import curve_trace, fleet
from tests.reports.studies import write_study
from tracekit import Trace, TracekitError, save
from tracekit.format.trace import Curve
from tracekit.reports import report
from tracekit.reports.curve_plots import Series, band_of, curve_plots
from tracekit.reports.page import Listing, Note, Plot, house_style
from tracekit.reports.sections import study_sections, trace_sections

SCRIPT, FORMULA = "<script>document.title='ran'</script>", "$x^$"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PROBE = """<script id="probe">onload = () => document.body.textContent = JSON.stringify({
  title: document.title, scripts: document.scripts.length, overflows: document.body.scrollWidth > innerWidth,
  cells: [...document.querySelectorAll("td")].map(cell => cell.textContent),
  widths: [...document.images].map(image => image.naturalWidth)})</script>"""


def blocks(build, source, kind):
    with house_style():
        found = [block for section in build(source) for block in section.blocks if isinstance(block, kind)]
    return {plot.name: plot for plot in found} if kind is Plot else found


def texts(plot):
    return [text.get_text() for text in plot.figure.findobj(Text)]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """The report of a trace in which every name is markup, a formula or a path."""
    folder = tmp_path_factory.mktemp("report")
    text = json.dumps(fleet(3, ["<script>", FORMULA, "_猫"], rounds=3, strategy=SCRIPT))
    for old, new in {"site-0": SCRIPT, "site-1": FORMULA, "loss": f"/../../{FORMULA}<b>"}.items():
        text = text.replace(old, new)
    with matplotlib.rc_context({"text.usetex": True}):
        return report(Trace(**json.loads(text)), folder / "report.html", figures=folder / "figures")


def test_the_page_needs_no_other_file_and_escapes_users_text(awkward):
    page = awkward.read_text()
    assert "<script" not in page
    assert "<b>" not in page
    assert SCRIPT in unescape(page)
    assert set(re.findall(r'(?:src|href)="(.{9})', page)) == {"data:imag", "#section-"}


def test_figures_are_saved_as_png_and_pdf_under_safe_names(awkward):
    names = ["central-accuracy", "central-x-b", "factors", "label-mixes", "timeline", "update-alignment"]
    saved = {path.name: path.read_bytes()[:4] for path in (awkward.parent / "figures").iterdir()}
    assert saved == {f"{name}.png": b"\x89PNG" for name in names} | {f"{name}.pdf": b"%PDF" for name in names}


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_browser_shows_every_plot_and_runs_no_clients_name(awkward, tmp_path):
    probed = tmp_path / "probed.html"
    probed.write_text(awkward.read_text().replace("</head>", f"{PROBE}</head>"))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=600,800 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [CHROMIUM, *flags.split(), offline, f"--user-data-dir={tmp_path / 'profile'}", probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["title"], seen["scripts"], seen["overflows"]) == ("trace 1", 1, False)
    assert {SCRIPT, FORMULA} <= set(seen["cells"])
    assert len(seen["widths"]) == 6
    assert min(seen["widths"]) > 0


def test_ten_thousand_clients_are_drawn_in_figures_of_ordinary_size():
    clients = [{"id": str(i), "label_counts": {str(i % 1000): 1 + i, "common": 5}} for i in range(10_000)]
    rounds = [{"round": r, "clients": [{"id": str(r * 7), "seconds": r}]} for r in range(1, 1001)]
    plots = blocks(trace_sections, {"big": Trace(clients, rounds)}, Plot)
    assert set(plots) == {"label-mixes", "factors", "timeline"}
    assert all(plot.figure.get_figheight() < 7 and len(texts(plot)) < 300 for plot in plots.values())
    assert "200 of 10,000 clients" in plots["label-mixes"].caption


def test_several_traces_get_a_matrix_in_squared_points_whatever_their_unit():
    traces = {"a": curve_trace([0.5, 0.6]), "b": curve_trace([53, 63])}
    plots = blocks(trace_sections, traces, Plot)
    assert [text.get_text() for text in plots["mse-matrix"].figure.axes[0].texts] == ["0", "9", "9", "0"]
    curves, gaps = plots["central.accuracy"].figure.axes
    assert [line.get_ydata().tolist() for line in curves.lines] == [[50, 60], [53, 63]]
    assert gaps.lines[0].get_ydata().tolist() == [3, 3]


def test_curves_from_other_data_get_a_warning_and_no_mse():
    traces = {"a": curve_trace([0.5], dataset="cifar10"), "b": curve_trace([0.9], dataset="synthetic")}
    assert set(blocks(trace_sections, traces, Plot)) == {"central.accuracy"}
    assert [note.warning for note in blocks(trace_sections, traces, Note) if "fidelity" in note.text] == [True]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize(
    "traces",
    [
        [Trace([])],
        [Trace([{"id": " ", "label_counts": {}}], [{"round": 1, "clients": [{"id": " ", "status": "lost"}]}])],
        [curve_trace([2, 1e30, 1e308, math.inf], "loss"), curve_trace([math.nan], "loss", first=9)],
    ],
    ids=["nothing", "nobody answered", "diverged"],
)
def test_odd_traces_still_get_a_page(traces, tmp_path):
    assert "<h2>" in report(traces, tmp_path / "page.html").read_text()


def test_a_band_is_the_spread_between_runs_or_one_runs_jitter():
    several = band_of([Curve(np.arange(3), np.array([1.0, 2, 3])), Curve(np.arange(1, 3), np.array([2.0, 5]))])
    assert (several.rounds.tolist(), several.values.tolist()) == ([1, 2], [2, 4])
    assert several.noise == pytest.approx([0, math.sqrt(2)])
    noisy = Curve(np.arange(2000), np.arange(2000) + np.random.default_rng(0).normal(0, 0.5, 2000))
    assert band_of([noisy]).noise.mean() == pytest.approx(0.5, rel=0.15)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    arms = {"Deployment": (None, 0), "Blind": ("Ladder", 0.04), FORMULA: ("Ladder", 0.02), "Labels": ("Alone", 0.01)}
    contrast = {"a": 1, "b": 2, "scope": "overall", "mean": 0.01, "low": 0, "high": "NaN", "pairs": 3}
    vary = {"key": "lr", "values": [1, 2], "comparisons": [contrast | {"detectable": False}]}
    return write_study(tmp_path_factory.mktemp("study"), arms, vary=vary)


def test_a_study_gets_the_thesiss_figures_and_the_ranking(study):
    plots = blocks(study_sections, study, Plot)
    assert {"settings", "holdings", "mse-matrix", "central.accuracy", "central.loss", "differences"} <= set(plots)
    ranking = plots["ranking"].figure.axes[0]
    assert [name.get_text() for name in ranking.get_yticklabels()] == ["labels", "epochs"]
    assert {"+20  (+12 to +28)", "+0.1  (-0.2 to +0.4), within noise"} <= set(texts(plots["ranking"]))
    legends = [axes.get_legend() for axes in plots["central.accuracy"].figure.axes if axes.get_legend()]
    names = [[text.get_text() for text in legend.get_texts()] for legend in legends]
    assert names == [["Deployment", "Blind", FORMULA], ["Deployment", "Labels"]]


def test_a_studys_table_is_in_percentage_points(study):
    assert blocks(study_sections, study, Listing)[0].rows[1] == ["Blind", "2", "83.00% ± 1.25", "+4", "16", "-"]


def test_the_command_takes_a_studys_folder(cli, tmp_path):
    write_study(tmp_path / "study", {"Deployment": (None, 0)}, runs=1, rounds=0, traces=[])
    assert cli("report", "study").code == 0
    assert "Record the label counts." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("content", "message"), [(None, "not a finished study"), ('{"metric": "a', "is damaged")])
def test_a_folder_that_is_no_study_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "study.json").write_text(content)
    with pytest.raises(TracekitError, match=message):
        report(tmp_path, tmp_path / "page.html")


def test_nothing_is_overwritten_without_force_and_an_input_never(cli, tmp_path):
    trace, figure = save(curve_trace([0.5]), "t.h5"), tmp_path / "central-accuracy.pdf"
    figure.write_text("mine")
    assert cli("report", trace, "-o", "page.html", "--figures", ".").code == 2
    assert (figure.read_text(), (tmp_path / "page.html").exists()) == ("mine", False)
    assert cli("report", trace, "-o", "page.html", "--figures", ".", "--force").code == 0
    assert figure.read_bytes().startswith(b"%PDF")
    assert "already exists" in cli("report", trace, "-o", "page.html").err
    assert "is an input" in cli("report", trace, "-o", trace, "--force").err


def test_a_lone_run_has_no_band_beside_arms_whose_bands_are_between_runs():
    runs = [Trace(**fleet(rounds=12, seed=seed)).curves for seed in range(3)]
    with house_style():
        (plot,) = curve_plots([Series("one", runs[:1]), Series("two", runs[1:])], ["central.loss"], gaps=False)
    assert len(plot.figure.axes[0].collections) == 1
    assert "between the runs" in plot.caption
