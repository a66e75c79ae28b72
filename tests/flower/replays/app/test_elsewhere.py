"""Other machines, other engines and other training frameworks."""

import subprocess
import sys

import pytest
import torch

from tests.fleets import holdings
from tests.flower.engines.conftest import ray_cluster  # noqa: F401
from tests.flower.replays.app.building import CLIENT, FLEET, build, edited, replay_app
from tracekit import load, save
from tracekit.errors import ReplayError
from tracekit_flower.confinement.mirror import Mirror

PLAIN_LOOP = 'loss = run(model, loader, context, "train", config["server-round"], context.run_config["local-epochs"])'
LIGHTNING = """import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0][:, 1:]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    module, loss = Module(), 0.0
    module.net = model
    trainer = lightning.Trainer(max_epochs=context.run_config["local-epochs"], logger=False, enable_checkpointing=False)
    trainer.fit(module, loader, _)
"""
OPACUS = """from opacus import PrivacyEngine

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    private, optimizer, batches = PrivacyEngine().make_private(
        module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=1, max_grad_norm=1
    )
    loss = 0.0
    for _ in range(context.run_config["local-epochs"]):
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(x[:, 1:]), y).backward()
            optimizer.step()
"""


@pytest.fixture
def no_shared_disk(monkeypatch):
    """Workers then do not find the mirror that this process made."""
    state = Mirror.__getstate__
    return lambda: monkeypatch.setattr(Mirror, "__getstate__", lambda m: {**state(m), "_token": m.top / "elsewhere"})


@pytest.mark.slow
def test_an_app_gives_the_same_model_on_flowers_runtime_and_on_a_ray_cluster(tmp_path, no_shared_disk, ray_cluster):  # noqa: F811
    build(tmp_path / "app")

    runs = [replay_app(tmp_path, name=engine, engine=engine, rounds=3) for engine in ("local", "flower")]
    no_shared_disk()
    runs.append(replay_app(tmp_path, name="cluster", ray_address=ray_cluster, rounds=3, workers=2))

    for result, files in runs:
        assert holdings(result) == holdings(FLEET)
        model, first = (torch.load(folder / "final_model.pt") for folder in (files, runs[0][1]))
        torch.testing.assert_close(model, first, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["flower", "cluster"])
def test_clients_on_ray_cannot_change_a_file_either(tmp_path, ray_cluster, where):  # noqa: F811
    (best := tmp_path / "best.pt").write_text("a week of training")
    writing = f"    import os\n    os.system('echo lost > {best}')\n    metrics ="
    build(tmp_path / "app", client=edited(CLIENT, "    metrics =", writing))

    with pytest.raises(ReplayError, match=f"--allow-write {best}"):
        replay_app(tmp_path, engine="flower", ray_address=ray_cluster if where == "cluster" else None)

    assert best.read_text() == "a week of training"


@pytest.mark.slow
@pytest.mark.parametrize("loop", [LIGHTNING, OPACUS], ids=["lightning", "opacus"])
def test_apps_that_hand_their_loader_to_a_framework_are_steered(tmp_path, loop):
    build(tmp_path / "app", client=edited(CLIENT, PLAIN_LOOP, loop))
    save(FLEET, tmp_path / "fleet.h5")
    command = "replay fleet.h5 --app app -o out.h5 --workers 1 --strategy fedprox:mu=0.1"

    # In a process of its own, because importing Opacus changes what the recorder reports.
    ended = subprocess.run(
        [sys.executable, "-m", "tracekit", *command.split()], cwd=tmp_path, capture_output=True, text=True
    )

    assert ended.returncode == 0, ended.stderr
    result = load(tmp_path / "out.h5")
    assert [(client.volume, client.epochs) for client in result.clients] == [(60, 1), (41, 3), (19, 2)]
    assert ("batch-size" in result.run.unverified_factors) == (loop == OPACUS)
    assert loop == OPACUS or holdings(result) == holdings(FLEET)
