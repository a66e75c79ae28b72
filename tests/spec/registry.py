"""The field registry and the JSON Schema, from the schema's shapes."""

from tracekit.format.encoding import NON_FINITE, shape_of
from tracekit.schema import FORMAT_VERSION, Change, Client, ClientRound, Document, Profile, Round, RoundMetrics, Run

TABLES = {
    Run: ("Run", "The one row of `/run`."),
    Profile: ("Profile", "The fields that a client and each of its changes have."),
    Client: ("Client", "A row of `/clients`: a profile, and these."),
    Change: ("Change", "A row of `/clients/changes/items`: a whole profile, which inherits nothing, and this."),
    Round: ("Round", "A row of `/rounds`."),
    RoundMetrics: ("Round metrics", "A row of `/rounds/metrics`."),
    ClientRound: ("Client in a round", "A row of `/rounds/clients/items`."),
}
UNITS = {
    "samples": ["batch_size", "volume", "label_counts", "eval_volume", "eval_label_counts", "min_count"],
    "seconds": ["start", "seconds", "round_trip_seconds", "simulated_seconds"],
    "bytes": ["bytes_down", "bytes_up"],
    "passes": ["epochs"],
    "batches": ["accumulation"],
    "labels": ["distinct_labels"],
    "steps": ["steps"],
    "nodes": ["nodes_online"],
}
NAMES = """
## Origins

| Origin | The value was |
|---|---|
| `declared` | given by the client's code |
| `inferred` | observed in the client's training |
| `partial` | taken from only part of the data or of a pass. A count of samples or labels is then a lower bound. |
| `unverified` | taken from something that need not mean it, such as a volume from the aggregation weight |
| `noised` | changed by random noise, with the parameter `epsilon` |
| `suppressed` | given without its small counts. Labels that are left out may have samples. |
| `withheld` | kept back for privacy |

## Statuses

| Status | The client |
|---|---|
| `ok` | replied with a result |
| `error` | replied with an error |
| `timeout` | did not reply in time |
| `lost` | could not be reached, or went away |

## Well-known metrics

Metrics are stored under the names and in the units that the app gave them. A writer that has the choice SHOULD use
these. A round's metric is referred to with its group, as in `central.accuracy`.

| Name | Meaning | Unit | Better |
|---|---|---|---|
| `accuracy` | The share of samples that were classified correctly | a fraction, from 0 to 1 | higher |
| `loss` | The mean loss of a sample | the loss function's | lower |
| `precision`, `recall`, `f1` | A number for the whole task, or a list with one for each label | a fraction | higher |
| `auc` | The area under the ROC curve | a fraction | higher |
"""


def registry():
    units = {field: unit for unit, fields in UNITS.items() for field in fields}
    lines = ["# Registry", "", f"The fields of format {FORMAT_VERSION}. This page is generated from the schema."]
    for model, (title, where) in TABLES.items():
        lines += ["", f"## {title}", "", where, "", "| Field | Type | Unit | Default | Meaning |", "|---" * 5 + "|"]
        for name, shape in shape_of(model).members.items():
            if model not in (Client, Change) or name not in Profile.model_fields:
                cells = (f"`{name}`", _type(shape), units.get(name, ""), _default(shape), shape.description)
                lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n" + NAMES


def _type(shape, option=False):
    if shape.kind == "choice":
        words = ", ".join(_type(member, option=True) for member in shape.members.values())
    elif shape.kind in ("list", "map"):
        inner = _type(*shape.members.values())
        words = f"{shape.kind} of {f'({inner})' if ',' in inner else inner}"
    elif shape.kind == "table":
        words = next(f"[{title}](#{_slug(title)})" for model, (title, _) in TABLES.items() if _is(shape, model))
    else:
        words = ", ".join(f"`{name}`" for name in shape.allowed) or "finite " * shape.finite + shape.kind
        words += "" if shape.minimum is None else f" ≥ {shape.minimum}"
    if shape.nullable and not option:
        return f"{words}, or unknown"
    return " or ".join(words.rsplit(", ", 1)) if shape.kind in ("choice", "text") else words


def _slug(title):
    return title.lower().replace(" ", "-")


def _is(shape, model):
    return shape.members == shape_of(model).members


def _default(shape):
    if shape.required:
        return "required"
    return "unknown" if shape.default is None else f"`{shape.default}`" if shape.default else "empty"


def json_schema():
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": f"A trace in format {FORMAT_VERSION}", **_schema(shape_of(Document))}


def _schema(shape, option=False):
    """Pydantic's own JSON Schema would not allow for the strings that stand for NaN and the infinities."""
    inner = {name: _schema(member, shape.kind == "choice") for name, member in shape.members.items()}
    if shape.kind == "choice":
        options = list(inner.values())
    elif shape.kind == "table":
        required = [name for name, member in shape.members.items() if member.required]
        options = [{"type": "object", "properties": inner, "required": required, "additionalProperties": False}]
    elif shape.kind == "list":
        options = [{"type": "array", "items": inner["items"]}]
    elif shape.kind == "map":
        options = [{"type": "object", "additionalProperties": inner["values"]}]
    elif shape.allowed:
        options = [{"enum": list(shape.allowed)}]
    else:
        least = {} if shape.minimum is None else {"minimum": shape.minimum}
        options = [{"type": {"flag": "boolean", "text": "string"}.get(shape.kind, shape.kind), **least}]
        if shape.kind == "number" and not shape.finite:
            options.append({"enum": [name for name in NON_FINITE if not (least and name.startswith("-"))]})
    options += [{"type": "null"}] * (shape.nullable and not option)
    described = {"description": shape.description} if shape.description else {}
    return described | (options[0] if len(options) == 1 else {"anyOf": options})
