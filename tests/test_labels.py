"""A label has one name, whichever way it comes in."""

import numpy as np
import pytest

from tracekit.labels import count_labels
from tracekit_flower.replays.app.samples import make_sample_set
from tracekit_formats import import_trace
from tracekit_torch import Setup, load_data

KINDS = {
    "bytes": ([b"cat", b"dog"], ["cat", "dog"]),
    "floats": ([0.0, 1.0], ["0", "1"]),
    "flags": ([False, True], ["0", "1"]),
    "floats as text": (["0.0", "1.0"], ["0", "1"]),
    "padded numbers": (["007", "08"], ["007", "08"]),
}


@pytest.mark.parametrize(("labels", "names"), KINDS.values(), ids=KINDS)
def test_a_client_an_app_and_a_data_set_name_a_label_alike(labels, names, tmp_path):
    y = np.array(labels * 4)
    x = np.arange(16.0).reshape(8, 2)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)

    assert sorted(count_labels(y)) == names
    assert list(make_sample_set(8, y).labels) == names
    assert list(make_sample_set(8, y.astype(object)).labels) == names
    assert list(load_data(Setup(str(tmp_path / "data.npz"), "mlp")).classes) == names


@pytest.mark.parametrize("labels", [["0.0", "1.0"], ["0,0", "1,0"]])
def test_a_table_names_a_label_as_a_client_does(labels, tmp_path):
    rows = [f"{client};{label}" for client in "ab" for label in labels * 4]
    (tmp_path / "samples.csv").write_text("\n".join(["client;label", *rows]))

    assert import_trace(tmp_path / "samples.csv").clients[0].label_counts == count_labels([0.0, 1.0] * 4)
