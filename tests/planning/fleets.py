"""Small fleets, and ways to read a plan, for the planning tests."""

from hypothesis import strategies as st

from tracekit import Trace

LABELS = [["0", "1", "2", "3"], ["cat", "dog", "émeu"], ["0.0", "1.0", "2.0"], ["0", "7", "42"], ["only"]]


def fleet(rounds=(), run=None, **clients):
    return Trace([{"id": name, **values} for name, values in clients.items()], rounds, run)


def holding(counts, **values):
    return {"volume": sum(counts.values()), "label_counts": counts, **values}


def schedule(*rounds):
    """Rounds from lists of ids or (id, status) pairs."""
    return [
        {
            "round": number,
            "clients": [
                {"id": turn} if isinstance(turn, str) else {"id": turn[0], "status": turn[1]} for turn in turns
            ],
        }
        for number, turns in enumerate(rounds, 1)
    ]


def counts(plan, round=1, split="train"):
    """Each client's samples by class."""
    shares = {name: getattr(plan.assignment(k, round), split) for k, name in enumerate(plan.ids)}
    return {name: {label: run[1] for label, run in share.items()} for name, share in shares.items()}


def volumes(plan, round=1, split="train"):
    return {name: sum(held.values()) for name, held in counts(plan, round, split).items()}


def picked(plan, round, phase="train"):
    return [(plan.ids[turn.client], turn.status) for turn in plan.turns(round, phase)]


def data_set(names, train=1000, evaluate=200):
    return dict.fromkeys(names, train), dict.fromkeys(names, evaluate)


def noted(plan, text):
    return any(text in note for note in plan.notes)


@st.composite
def odd_fleets(draw):
    """Traces that have every factor: down to one client or label, with empty clients and rounds, and failures."""
    labels = draw(st.sampled_from(LABELS))
    ids = draw(st.lists(st.sampled_from(["a", "b", "10", "2", "007", "a#2"]), min_size=1, max_size=6, unique=True))
    sizes = st.sampled_from([0, 0, 1, 2, 3, 17, 40, 333])
    clients = [
        holding(
            {label: draw(sizes) for label in labels},
            id=name,
            batch_size=draw(st.sampled_from([1, 16, 50, 128])),
            epochs=draw(st.integers(1, 7)),
        )
        for name in ids
    ]
    clients[0] |= holding(clients[0]["label_counts"] | {labels[-1]: 5})
    rounds = schedule([ids[0]], *(draw(st.lists(st.sampled_from(ids), unique=True)) for _ in range(2)), ids)
    for number, round in enumerate(rounds):
        for turn in round["clients"]:
            status = draw(st.sampled_from(["ok", "ok", "error", "timeout", "lost"])) if number else "ok"
            turn |= {"status": status, "seconds": draw(st.sampled_from([0.0, 0.5, 3.0]))}
    return Trace(clients, rounds)
