import pytest

from tests.flower.replays.app.building import CLIENTS, assert_exact, build, logged, replay_app
from tracekit import Trace

DATA = """
class Mark:
    def __call__(self, x):
        return torch.cat([x[:-1], torch.tensor([0.25])])

def double(x):
    return torch.cat([x[:-1], 2 * x[-1:]])

def collate(samples):
    x, y = zip(*samples)
    return {"x": torch.stack(x), "label": torch.stack(y)}

class Own(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.steps = x, y, [Mark(), double]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.steps[1](self.steps[0](self.x[row])), self.y[row]

def load_data(context):
    x, y = read("data/points.npz")
    workers = {"num_workers": 1, "multiprocessing_context": METHOD}
    train = DataLoader(Own(x[200:], y[200:]), 99, True, collate_fn=collate, **workers)
    return train, DataLoader(Own(x[:200], y[:200]), 99, collate_fn=collate)
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_loader_workers_get_the_apps_own_classes_and_functions(tmp_path, method):
    build(tmp_path / "app", data=DATA.replace("METHOD", repr(method)))

    result, files = replay_app(tmp_path, Trace(CLIENTS[:1]), rounds=1)

    assert_exact(result, files, CLIENTS[:1], rounds=1)
    assert [entry["last"] for entry in logged(files, "train")] == [0.5]
