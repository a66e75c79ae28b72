"""Hypothesis strategies for valid traces and for any JSON."""

from hypothesis import strategies as st

from tracekit.format.encoding import shape_of
from tracekit.format.trace import Trace
from tracekit.schema import Client, ClientRound, Round, Run

texts = st.sampled_from(["a", "NaN", "", " a "]) | st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=4)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
# These fields are bound by rules to others, and the tests of those rules cover them.
_BOUND = {"id", "round", "started", "changes", "clients", "origins", "volume", "eval_volume", "distinct_labels"}


def values(shape):
    if shape.kind == "table":
        free = {name: values(member) for name, member in shape.members.items() if name not in _BOUND}
        return st.fixed_dictionaries({}, optional=free)
    inner = [values(member).filter(lambda value: value is not None) for member in shape.members.values()]
    known = {
        "flag": st.booleans,
        "integer": lambda: st.integers(-(2**63) if shape.minimum is None else shape.minimum, 2**63 - 1),
        "number": lambda: (
            st.floats(shape.minimum, allow_nan=False, allow_infinity=False)
            | (st.nothing() if shape.finite else st.sampled_from([float("nan"), float("inf")]))
        ),
        "text": lambda: st.sampled_from(shape.allowed) if shape.allowed else texts,
        "list": lambda: st.lists(*inner, max_size=2),
        "map": lambda: st.dictionaries(texts, values(shape.members["values"]), max_size=2),
        "choice": lambda: st.one_of(inner),
    }[shape.kind]()
    return st.none() | known if shape.nullable else known


_PROFILES, _TURNS, _ROUNDS, _RUNS = (values(shape_of(model)) for model in (Client, ClientRound, Round, Run))
_NUMBERS = st.sets(st.integers(0, 300), max_size=2).map(sorted)


@st.composite
def traces(draw):
    ids = draw(st.lists(texts.filter(bool), max_size=3, unique=True))
    clients = [
        {**draw(_PROFILES), "id": id, "changes": [{**draw(_PROFILES), "round": number} for number in draw(_NUMBERS)]}
        for id in ids
    ]
    rounds = [
        {**draw(_ROUNDS), "round": number, "clients": [{**draw(_TURNS), "id": id} for id in ids if draw(st.booleans())]}
        for number in draw(_NUMBERS)
    ]
    return Trace(clients, rounds, draw(_RUNS))
