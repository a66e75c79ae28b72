"""The factors: which ones a trace has, and which ones a call turns on."""

from collections.abc import Mapping, Sequence

from tracekit.errors import TracekitError
from tracekit.format.trace import Trace

Names = str | Sequence[str] | None

_NEEDS = {
    "batch-size": "batch sizes",
    "epochs": "local epochs",
    "volume": "volumes or label counts",
    "labels": "label counts or numbers of distinct labels",
    "participation": "rounds in which clients trained",
    "timing": "clients' training times",
}
FACTORS = tuple(_NEEDS)


def knows(trace: Trace, *fields: str) -> bool:
    """Whether any client has a value for one of these fields of its profile, in any round."""
    tables = (trace.client_table, trace.client_table.table("changes"))
    return any(table.columns[field].mask.any() for table in tables for field in fields)


def available_factors(trace: Trace) -> tuple[str, ...]:
    """The factors that `trace` knows for at least one client."""
    rows, rounds = trace.client_round_table, trace.round_table
    training = rows.text("phase").equals("train") & (rounds.numbers("round").values[rounds.lists("clients").owners] > 0)
    timed = rows.columns["seconds"].mask | rows.columns["round_trip_seconds"].mask
    timed = (timed | rows.columns["simulated_seconds"].mask) & rows.text("status").equals("ok")
    has = {
        "batch-size": knows(trace, "batch_size"),
        "epochs": knows(trace, "epochs"),
        "volume": knows(trace, "volume", "label_counts"),
        "labels": knows(trace, "label_counts", "distinct_labels"),
        "participation": training.any(),
        "timing": (training & timed).any(),
    }
    return tuple(factor for factor in FACTORS if has[factor])


def choose_factors(
    available: Sequence[str], only: Names, exclude: Names, overrides: Mapping[str, str]
) -> tuple[tuple[str, ...], list[str]]:
    """The factors that are on, and notes. `overrides` has the flag of each factor that was given a fixed value."""
    wanted = ["all"] if only is None else _parse(only, "--only", available)
    unwanted = [] if exclude is None else _parse(exclude, "--except", available)
    on = [factor for factor in available if {factor, "all"} & set(wanted) and not {factor, "all"} & set(unwanted)]
    notes = []
    for factor, flag in overrides.items():
        if factor in on and factor in wanted:
            raise TracekitError(
                f"{flag} takes the place of the factor {factor}, which --only turns on. Leave out one of the two."
            )
        if factor in on:
            on.remove(factor)
            notes.append(f"{flag} was given, so the factor {factor} is off.")
    return tuple(on), notes


def _parse(names: str | Sequence[str], flag: str, available: Sequence[str]) -> list[str]:
    text = names if isinstance(names, str) else ",".join(names) or "none"
    words = text.lower().replace("_", "-").replace(",", " ").split()
    if not words:
        raise TracekitError(f"{flag} is empty. Name factors ({', '.join(FACTORS)}), or write none.")
    for word in words:
        if word not in (*FACTORS, "all", "none"):
            raise TracekitError(f"{flag}: there is no factor {word!r}. Choose from {', '.join(FACTORS)}, all or none.")
        if word in FACTORS and word not in available:
            raise TracekitError(
                f"{flag} names the factor {word}, but the trace has no {_NEEDS[word]}. "
                f"Its factors are: {', '.join(available) or 'none'}."
            )
    if "none" in words and len(set(words)) > 1:
        raise TracekitError(f"{flag} {text} contradicts itself. Write none alone, or leave it out.")
    return words
