"""Every run's figures, as tidy tables."""

from typing import Any

from tracekit.study.analysis import Analysis

Row = dict[str, Any]


def run_rows(analysis: Analysis) -> list[Row]:
    """One row for each arm and pair."""
    return [
        {
            "arm": arm.name,
            "title": arm.title,
            "pair": pair + 1,
            "trace": run.source,
            "run": run.path,
            "seed": run.run.seed,
            "model_seed": run.run.model_seed,
            "metric": analysis.metric,
            "mse": distance.mse,
            "mean_gap": distance.mean_gap,
            "last": distance.last.b,
            **({"final": run.final, "worst_client": run.worst_client} if analysis.variation else {}),
            **{f"best.{metric}": analysis.best_value(arm.name, pair, metric) for metric in analysis.metrics},
        }
        for arm in analysis.arms
        for pair, (run, distance) in enumerate(
            zip(analysis.outcomes[arm.name], analysis.distances[arm.name], strict=True)
        )
    ]


def curve_rows(analysis: Analysis) -> list[Row]:
    """One row for each arm, pair, metric and round."""
    return [
        {"arm": arm.name, "pair": pair + 1, "metric": metric, "round": round, "value": value}
        for arm in analysis.arms
        for pair in range(len(analysis.outcomes[arm.name]))
        for metric in analysis.metrics
        if (curve := analysis.curve(arm.name, pair, metric))
        for round, value in zip(curve.rounds.tolist(), curve.values.tolist(), strict=True)
    ]
