import pytest

from tracekit import Trace, TracekitError, plan, validate
from tracekit.planning import available_factors


def recorded(rate, picks):
    """A trace in which `picks` train, round by round, with `rate(client, round, turn)`."""
    clients = {}
    for number, picked in enumerate(picks, 1):
        for name in picked:
            client = clients.setdefault(name, {"id": name, "volume": 10, "changes": [], "turns": 0})
            client["turns"] += 1
            value = rate(name, number, client["turns"])
            if "learning_rate" not in client:
                client["learning_rate"] = value
            elif value != [client, *client["changes"]][-1]["learning_rate"]:
                client["changes"].append({"round": number, "volume": 10, "learning_rate": value})
    rows = [{key: value for key, value in clients[name].items() if key != "turns"} for name in sorted(clients)]
    return Trace(rows, [{"round": n, "clients": [{"id": name} for name in ids]} for n, ids in enumerate(picks, 1)])


def multiples(trace, round=1, **options):
    made = plan(trace, **options)
    return [made.assignment(client, round).values.get("learning_rate") for client in range(len(made.ids))]


OWN = {"a": 0.01, "b": 0.02, "c": 0.08}
SOME = ["ab", "bc", "ac", "ab"]


def test_a_client_gets_its_rate_over_the_median_whenever_it_first_trains():
    assert multiples(recorded(lambda name, *_: OWN[name], SOME)) == [0.5, 1, 4]


def test_a_table_with_no_rounds_has_the_factor_and_an_unknown_rate_is_the_median():
    trace = Trace([{"id": "a", "learning_rate": 0.1}, {"id": "b", "learning_rate": 0.3}, {"id": "c"}])
    assert multiples(trace) == pytest.approx([0.5, 1.5, 1])
    assert "Clients with unknown learning rates (1 of 3) get 0.2." in plan(trace).notes


@pytest.mark.parametrize("picks", [SOME, ["ab", "cd", "ef"]], ids=["clients return", "each trains once"])
@pytest.mark.parametrize(
    "rate",
    [lambda *_: 0.1, lambda _, round, turn: 0.1 / round, lambda _, round, turn: 0.1 / turn],
    ids=["constant", "by round", "by turn"],
)
def test_a_rate_that_all_share_is_no_factor_whatever_its_schedule(rate, picks):
    trace = recorded(rate, picks)
    assert "learning-rate" not in available_factors(trace)
    assert set(multiples(trace)) == {None}
    with pytest.raises(TracekitError, match="no learning rates that differ between clients"):
        plan(trace, only="learning-rate")


def test_a_schedule_is_taken_out_of_the_clients_own_rates():
    trace = recorded(lambda name, round, _: OWN[name] / round, ["abc"] * 3)
    assert multiples(trace, 1) == multiples(trace, 3) == pytest.approx([0.5, 1, 4])


def test_one_clients_change_is_followed():
    trace = recorded(lambda name, round, _: 0.04 if (name, round) == ("c", 3) else OWN[name], ["abc"] * 3)
    assert (multiples(trace, 2), multiples(trace, 3)) == ([0.5, 1, 4], [0.5, 1, 2])


def test_the_factor_shows_in_the_digest_and_in_a_dry_run_only_when_it_is_on():
    trace = recorded(lambda name, *_: OWN[name], SOME)
    on, off = plan(trace), plan(trace, exclude="learning-rate")
    assert on.digest() != off.digest()
    assert [client.learning_rate for client in on.to_trace().clients] == list(OWN.values())
    assert {client.learning_rate for client in off.to_trace().clients} == {None}
    assert validate(on.to_trace()) == []
