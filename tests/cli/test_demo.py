import json

import tracekit


def test_the_more_a_replay_knows_the_closer_it_comes_to_the_bundled_deployment(cli):
    """If this fails after a change to the built-in workload, record the trace again with `make demo-trace`."""
    runs = json.loads(cli("demo", "--json", "-o", "demo.h5").out)["runs"]
    assert runs["blind"]["mse"] > 4 * runs["labels only"]["mse"] > 16 * runs["everything"]["mse"] > 0
    assert runs["everything"]["mse"] < 1e-4
    assert tracekit.load("demo.h5").run.source == "deployment"
