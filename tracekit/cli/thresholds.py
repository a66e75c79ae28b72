"""Options of the form METRIC=X."""

from tracekit.errors import TracekitError


def split_threshold(option: str, text: str) -> tuple[str, str]:
    metric, _, value = (part.strip() for part in text.rpartition("="))
    if not metric or not value:
        raise TracekitError(f"{option} takes METRIC=X, such as central.accuracy=0.5, not {text!r}.")
    return metric, value
