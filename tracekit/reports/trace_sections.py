"""The page about one trace, or about several side by side."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from tracekit.comparison import comparable, compare_curves
from tracekit.format.trace import Trace
from tracekit.reports.curve_plots import Series, curve_plots, curves_of, leading_metrics, units_by_series
from tracekit.reports.fleet_plots import distribution_plot, mix_plot
from tracekit.reports.gap_plots import matrix_figure
from tracekit.reports.page import Block, Listing, Note, Plot, Section
from tracekit.reports.timeline_plot import timeline_plot
from tracekit.statistics import Summary, display_scale, summarize
from tracekit.statistics.descriptions import describe_origins, describe_rounds, describe_run, describe_size
from tracekit.statistics.fleet import TITLES, Figures, client_figures, client_values
from tracekit.statistics.grids import evenly_by_volume
from tracekit.statistics.labels import mixes_of
from tracekit.wording import measured, number, shortened

SETTINGS, HOLDINGS = ("batch_size", "epochs"), ("volume", "distinct_labels", "label_skew")
_MOST_FLEETS, _MOST_COMPARED, _LISTED_CLIENTS, _LISTED_CURVES = 8, 20, 25, 200


def trace_sections(traces: Mapping[str, Trace]) -> list[Section]:
    summaries = {name: summarize(trace) for name, trace in traces.items()}
    series = [Series(name, [curves_of(trace)]) for name, trace in traces.items()]
    metrics, (first, reference) = leading_metrics(series), next(iter(traces.items()))
    caveats = [
        Note(f"The gap between {first} and {name} is no measure of fidelity: {reason}.", warning=True)
        for name, trace in traces.items()
        if trace.curves and reference.curves and (reason := comparable(reference, trace))
    ]
    plots = curve_plots(series, metrics, gaps=not caveats)
    curves = Section("Curves", [*caveats, *_best_values(summaries, series, metrics), *plots])
    if len(traces) == 1:
        fleet, participation = _fleet(reference, ""), timeline_plot("timeline", reference)
        run = _run(summaries[first])
        return [Section("Run", run), curves, Section("Clients", fleet), Section("Participation", participation)]
    distances = Section("Distances", _distances(traces, metrics[0]) if metrics else [])
    return [curves, distances, *fleet_sections(traces)]


def fleet_sections(traces: Mapping[str, Trace], *, details: bool = True) -> list[Section]:
    """A section for each trace. `details` are its distributions and its table of clients."""
    sections = []
    for position, (name, trace) in enumerate(traces.items(), 1):
        blocks, suffix = _run(summarize(trace)), f"-{position}" * (len(traces) > 1)
        if position <= _MOST_FLEETS:
            blocks += [*_fleet(trace, suffix, details=details), *timeline_plot(f"timeline{suffix}", trace)]
        else:
            blocks.append(
                Note(
                    f"Only the first {_MOST_FLEETS} traces' clients are drawn. Report on this one alone to see its own."
                )
            )
        sections.append(Section(name, blocks))
    return sections


def _run(summary: Summary) -> list[Block]:
    unfinished = Note("Unfinished: the run is still going, or was stopped.", warning=True)
    return [
        Note(" ".join([f"{describe_size(summary)}.", *describe_rounds(summary), *describe_origins(summary)])),
        *[unfinished] * (summary.run["finished"] is False),
        Listing(["", ""], list(describe_run(summary).items()), text_columns=2),
    ]


def _fleet(trace: Trace, suffix: str, *, details: bool = True) -> list[Block]:
    mixes = mixes_of(trace)
    blocks: list[Block] = [*mix_plot(f"label-mixes{suffix}", trace.ids, mixes)]
    if details and trace.ids:
        values = client_values(trace, mixes)
        blocks += [
            *distribution_plot(f"factors{suffix}", [values], SETTINGS + HOLDINGS),
            _clients(trace, client_figures(trace, mixes)),
        ]
    return blocks


def _clients(trace: Trace, figures: Mapping[str, Figures]) -> Listing:
    shown = evenly_by_volume(figures["volume"].values, _LISTED_CLIENTS)
    known = {name: each for name, each in figures.items() if not np.isnan(each.values[shown]).all()}
    rows = [
        [shortened(trace.ids[client], 60), *(each.text(client, "unknown") for each in known.values())]
        for client in shown
    ]
    sample = f"{len(shown)} of {len(trace.ids):,} clients, from the largest to the smallest."
    return Listing(["client", *(TITLES[name] for name in known)], rows, sample * (len(shown) < len(trace.ids)))


def _best_values(summaries: Mapping[str, Summary], series: list[Series], metrics: list[str]) -> list[Block]:
    rows = [
        [
            metric,
            name,
            measured(curve.best, units[0]),
            number(curve.best_round),
            measured(curve.last, units[0]),
            number(curve.last_round),
        ]
        for metric in metrics
        for (name, summary), units in zip(summaries.items(), units_by_series(series, metric), strict=True)
        if (curve := summary.metrics.get(metric))
    ]
    if not rows:
        return []
    header = ["metric", "trace", "best", "in round", "last", "in round"]
    caption = f"The first {_LISTED_CURVES} of {len(rows):,} curves." * (len(rows) > _LISTED_CURVES)
    if len(summaries) == 1:
        header, *rows = ([row[0], *row[2:]] for row in [header, *rows])
    return [Listing(header, rows[:_LISTED_CURVES], caption, text_columns=len(header) - 4)]


def _distances(traces: Mapping[str, Trace], metric: str) -> list[Block]:
    having = [(name, trace) for name, trace in traces.items() if metric in trace.curves]
    shown, notes, points = having[:_MOST_COMPARED], list[Block](), False
    values = np.where(np.eye(len(shown)), 0.0, np.nan)
    for (i, (name_a, a)), (j, (name_b, b)) in combinations(enumerate(shown), 2):
        curve = compare_curves(metric, a.curves[metric], b.curves[metric])
        if curve.mse is not None and not comparable(a, b):
            values[i, j] = values[j, i] = curve.mse * display_scale(curve.unit) ** 2
            points |= curve.unit is not None
            if curve.notes and i == 0:
                notes.append(Note(f"With {name_a} as A and {name_b} as B: {' '.join(curve.notes)}"))
    if np.isfinite(values).sum() <= len(shown):
        return []
    caption = f"The mean squared error between each two curves of {metric}, over the rounds that both have."
    caption += " A dash: no such round, or other data or another model." * bool(np.isnan(values).any())
    caption += f" Only the first {_MOST_COMPARED} traces are compared." * (len(having) > len(shown))
    figure = matrix_figure([name for name, _ in shown], values, "MSE" + " (squared points)" * points)
    return [Plot("mse-matrix", figure, caption), *notes]
