"""Cases that need a process of their own, because what has been imported matters to them. Prints their reports."""

import json
import logging
import sys
import warnings

from tests.flower.recorder.client.nodes import node_of
from tracekit_flower.recorder.client import declare


def without_torch():
    declare(labels=[0, 1, 1])


def importing_torch_late():
    from tests.flower.recorder.client.loops import fit, loader

    fit(loader(), 2)


def with_opacus(poisson=True, piece=None):
    import torch
    from opacus import PrivacyEngine
    from opacus.utils.batch_memory_manager import wrap_data_loader

    from tests.flower.recorder.client.loops import classify, loader

    model = torch.nn.Linear(4, 5)
    model, optimizer, batches = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
        data_loader=loader(batch_size=10),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=poisson,
    )
    if piece:
        batches = wrap_data_loader(data_loader=batches, max_batch_size=piece, optimizer=optimizer)
    for _ in range(12):
        for batch in batches:
            optimizer.zero_grad()
            classify(model, batch).backward()
            optimizer.step()
    return model


def with_lightning(stream=False, **settings):
    import lightning
    import torch

    from tests.flower.recorder.client.loops import HELD_OUT, TRAIN, Stream, classify, loader

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(4, 5)

        def training_step(self, batch, _):
            return classify(self.model, batch)

        validation_step = test_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    module, trainer = Module(), lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **settings)
    if settings.get("limit_test_batches"):
        trainer.test(module, loader(HELD_OUT), verbose=False)
    else:
        trainer.fit(module, loader(Stream()) if stream else loader(TRAIN, shuffle=True), loader(HELD_OUT))
    return module


def evaluating_before_opacus(train=False):
    declare(eval_labels=[0, 1, 1])
    if train:
        with_opacus()


def main():
    warnings.simplefilter("ignore")
    finders = list(sys.meta_path)
    found = {"without torch": node_of(without_torch).profile()}
    found["evaluating first"] = node_of(evaluating_before_opacus).profile("evaluate")
    found["left alone"] = "torch" not in sys.modules and sys.meta_path == finders
    found["torch imported late"] = node_of(importing_torch_late).profile()

    from tests.flower.recorder.client.loops import fit, loader, observed

    found["lightning"] = observed(lambda: with_lightning(val_check_interval=3))
    found["lightning stream"] = observed(lambda: with_lightning(stream=True))
    found["lightning accumulation"] = observed(lambda: with_lightning(accumulate_grad_batches=3))
    found["lightning test"] = node_of(lambda: with_lightning(limit_test_batches=1.0)).profile("evaluate")
    found["opacus"] = node_of(with_opacus).report()
    found["opacus fixed batches"] = node_of(lambda: with_opacus(poisson=False)).report()
    found["opacus asked"] = observed(with_opacus, labels="exact")
    found["opacus pieces"] = observed(lambda: with_opacus(piece=4), labels="exact")
    found["opacus only imported"] = node_of(lambda: fit(loader())).report()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
