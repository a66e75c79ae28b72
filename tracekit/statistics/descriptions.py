"""A summary in words, for the terminal and for the report alike."""

from rich.filesize import decimal

from tracekit.statistics.summary import Summary
from tracekit.wording import counted, duration, listed, shortened

_DOUBTS = {
    "partial": "partial (training stopped before a whole pass)",
    "unverified": "unverified (taken from the aggregation weight)",
    "noised": "noised for privacy",
    "suppressed": "suppressed where small",
}


def describe_size(summary: Summary) -> str:
    sizes = {"sample": summary.samples, "label": len(summary.labels), "round": summary.rounds}
    parts = [f"{summary.inexact.get(f'{noun}s', '')} {counted(n, noun)}".strip() for noun, n in sizes.items() if n]
    return ", ".join([counted(summary.clients, "client"), *parts])


def describe_estimates(clients: int, where: str = "") -> str:
    """That figures from the label counts of so many clients are not exact."""
    whose = f"the counts of {counted(clients, 'client')}{where}"
    return f"Label mixes and skew are estimates: {whose} are partial, suppressed or noised."


def describe_run(summary: Summary) -> dict[str, str]:
    """What is known of the run, by title."""
    run = summary.run
    config = [f"{key}={'(withheld)' if value is None else value}" for key, value in run["config"].items()]
    fields = {
        "source": run["source"] + (f" of trace {run['parent'][:12]}" if run["parent"] else ""),
        "started": run["started"],
        "workload": run["workload"],
        "data set": run["dataset"],
        "strategy": run["strategy"],
        "seeds": ", ".join(
            f"{run[key]}{use}" for key, use in (("seed", ""), ("model_seed", " (model)")) if run[key] is not None
        ),
        "factors": None if run["factors"] is None else listed(run["factors"], 12) or "none",
        "unverified": listed(run["unverified_factors"], 12),
        "config": listed(config, 8),
        "software": listed([f"{name} {version}" for name, version in run["software"].items()], 6),
    }
    return {title: shortened(text, 400) for title, text in fields.items() if text}


def describe_origins(summary: Summary) -> list[str]:
    """How the clients' values were obtained, a sentence for each way."""
    ways: dict[str, list[str]] = {}
    for field, origins in summary.origins.items():
        for origin, count in origins.items():
            some = f" ({counted(count, 'client')})" * (count < summary.clients)
            ways.setdefault(origin, []).append(field.replace("_", " ") + some)
    sentences = [
        f"{_DOUBTS.get(origin, origin).capitalize()}: {listed(fields, 12)}." for origin, fields in ways.items()
    ]
    if summary.estimated_mixes:
        sentences.append(describe_estimates(summary.estimated_mixes))
    if summary.changing_clients:
        sentences.append(
            f"Values change in later rounds for {counted(summary.changing_clients, 'client')}; these are the first."
        )
    return sentences


def describe_rounds(summary: Summary) -> list[str]:
    """What the rounds cost, and whom they left out."""
    costs, sentences = summary.costs, []
    if summary.never_picked:
        sentences.append(f"Never picked: {counted(summary.never_picked, 'client')}.")
    if costs.seconds is not None:
        sentences.append(f"Time: {duration(costs.seconds)}.")
    if costs.simulated_seconds is not None:
        sentences.append(f"Simulated time: {duration(costs.simulated_seconds)}.")
    traffic = ((costs.bytes_down, "to clients"), (costs.bytes_up, "from clients"))
    if known := [f"{decimal(size)} {way}" for size, way in traffic if size is not None]:
        sentences.append(f"Traffic: {', '.join(known)}.")
    return sentences
