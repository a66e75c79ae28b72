import json
from pathlib import Path

import pytest

from tests.fleets import holdings
from tests.flower.replays.app.building import FLEET, snapshot
from tracekit import load, save

EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.mark.parametrize("example", ["pytorch", "legacy", "sklearn"])
def test_the_command_replays_a_trace_into_an_example(cli, tmp_path, example):
    save(FLEET, tmp_path / "fleet.h5")
    before = snapshot(EXAMPLES / example)

    outcome = cli("replay", "fleet.h5", "--app", EXAMPLES / example, "-o", "out.h5", "--workers", 1, "--json")

    assert outcome.code == 0, outcome.err
    assert isinstance(json.loads(outcome.out), dict)
    assert holdings(result := load(tmp_path / "out.h5")) == holdings(FLEET)
    assert (result.run.unverified_factors, len(result.run.factors)) == ([], 5)
    assert snapshot(EXAMPLES / example) == before
