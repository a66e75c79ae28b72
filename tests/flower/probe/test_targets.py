import logging
from collections import UserDict, namedtuple

import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset, default_collate

from tests.flower.probe.loops import COUNTS, Stream, X, Y, classify, counts_of, fit, loader, look_at, observed, score
from tests.flower.probe.nodes import node_of

BINARY = (Y == 0).float()[:, None]
TOKENS = torch.arange(50 * 6).reshape(50, 6) % 5
LENGTHS = torch.arange(50) % 3 + 2
Sample = namedtuple("Sample", "image label")


def rows(**columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def by(inputs, target):
    return lambda model, batch: classify(model, (batch[inputs], batch[target]))


def by_token(model, batch):
    return torch.nn.CrossEntropyLoss()(model(batch[0]).repeat_interleave(6, 0), batch[1].flatten())


def proximal(model, batch):
    return classify(model, batch) + sum((weights - 1).pow(2).sum() for weights in model.parameters())


def flattened(samples):
    inputs, tokens = default_collate(samples)
    return inputs, tokens.flatten()


@pytest.mark.parametrize(
    ("batches", "loss"),
    [
        (loader(rows(img=X, label=Y, writer=LENGTHS)), by("img", "label")),
        (loader(rows(x=X, ids=TOKENS, labels=Y), collate_fn=lambda s: UserDict(default_collate(s))), by("x", "labels")),
        (loader(rows(image=X, digit=Y)), by("image", "digit")),
        (loader([Sample(x, y) for x, y in zip(X, Y, strict=True)]), classify),
        (loader(TensorDataset(X, TOKENS, Y)), by(0, 2)),
        (loader(TensorDataset(X, Y, torch.arange(50))), classify),
        (loader(TensorDataset(X, Y, torch.linspace(0, 1, 50))), classify),
        (loader(TensorDataset(X, Y.float())), lambda model, batch: classify(model, (batch[0], batch[1].long()))),
        (loader(TensorDataset(X, Y[:, None])), lambda model, batch: classify(model, (batch[0], batch[1][:, 0]))),
        (loader(), proximal),
        (loader(), lambda model, batch: -model(batch[0]).softmax(1).gather(1, batch[1][:, None]).log().mean()),
    ],
    ids=[
        "a dict",
        "a mapping that is no dict",
        "the only column",
        "a named tuple",
        "after a mask",
        "beside an index",
        "beside weights",
        "floats",
        "a column",
        "FedProx",
        "a hand-made loss",
    ],
)
def test_labels_are_found(batches, loss):
    assert observed(lambda: fit(batches, loss=loss))["label_counts"] == COUNTS


def test_float_zeros_and_ones_are_labels():
    def loss(model, batch):
        return functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    profile = observed(lambda: fit(loader(TensorDataset(X, BINARY)), loss=loss, outputs=1))
    assert profile["label_counts"] == {"0": 25, "1": 25}


def test_class_names_are_labels():
    def loss(model, batch):
        return classify(model, (batch[0], torch.tensor([name == "cat" for name in batch[1]]).long()))

    samples = list(zip(X, ["cat"] * 30 + ["dog"] * 20, strict=True))
    assert observed(lambda: fit(loader(samples), loss=loss))["label_counts"] == {"cat": 30, "dog": 20}


def test_a_few_samples_of_many_classes_are_labels():
    labels = torch.arange(50) * 2
    assert observed(lambda: fit(loader(TensorDataset(X, labels)), outputs=100))["label_counts"] == counts_of(labels)


def regress(distance):
    return lambda model, batch: distance(model(batch[0])[:, 0], batch[1].float())


def multi_label(model, batch):
    return functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])


def pinball(model, batch):
    error, levels = batch[1][:, None] - model(batch[0]), torch.linspace(0.1, 0.9, 5)
    return torch.max(levels * error, (levels - 1) * error).mean()


def unsupervised(model, batch):
    return model(batch[0]).exp().mean()


ONE_HOT = functional.one_hot(Y).float()
NOT_CLASSES = {
    "real targets": (loader(TensorDataset(X, X[:, 0])), regress(functional.mse_loss)),
    "whole floats": (loader(TensorDataset(X, Y.float())), regress(functional.smooth_l1_loss)),
    "integers under MSE": (loader(), regress(functional.mse_loss)),
    "integers under L1": (loader(), regress(functional.l1_loss)),
    "integers under a hand-made MSE": (loader(), regress(lambda guess, truth: ((guess - truth) ** 2).mean())),
    "counts under a Poisson loss": (loader(), regress(functional.poisson_nll_loss)),
    "integers under a quantile loss": (loader(), pinball),
    "tokens": (loader(TensorDataset(X, TOKENS)), by_token),
    "tokens named labels": (loader(rows(x=X, labels=TOKENS)), lambda model, b: by_token(model, (b["x"], b["labels"]))),
    "flattened tokens": (loader(TensorDataset(X, TOKENS), collate_fn=flattened), by_token),
    "a stream of flattened tokens": (loader(Stream(TensorDataset(X, TOKENS)), collate_fn=flattened), by_token),
    "the lengths of sequences": (loader(TensorDataset(X, TOKENS, LENGTHS)), by_token),
    "masks": (loader(TensorDataset(X, TOKENS.reshape(50, 2, 3))), by_token),
    "an attribute beside many labels": (loader(TensorDataset(X, ONE_HOT, BINARY)), multi_label),
    "an attribute beside soft labels": (loader(TensorDataset(X, ONE_HOT, BINARY)), classify),
    "sample numbers": (loader(TensorDataset(X, torch.arange(50))), unsupervised),
    "file names": (loader([(x, f"/data/{number % 4}.png") for number, x in enumerate(X)]), unsupervised),
}


@pytest.mark.parametrize("case", NOT_CLASSES)
def test_other_targets_never_become_label_counts(case):
    batches, loss = NOT_CLASSES[case]
    work = iter([lambda: fit(batches, loss=loss), lambda: look_at(batches)])
    node = node_of(lambda: next(work)())
    trained, evaluated = node.profile("train"), node.profile("evaluate")
    assert (trained["volume"], evaluated["eval_volume"]) == (50, 50)
    assert "label_counts" not in trained and "eval_label_counts" not in evaluated


@pytest.mark.parametrize("case", NOT_CLASSES)
def test_nor_do_they_when_a_client_evaluates_before_it_has_trained(case):
    profile = node_of(lambda: score(*NOT_CLASSES[case])).profile("evaluate")
    assert profile["eval_volume"] == 50 and "eval_label_counts" not in profile


@pytest.mark.parametrize(
    "loss",
    [classify, lambda model, batch: torch.nn.NLLLoss()(model(batch[0]).log_softmax(1), batch[1])],
    ids=["cross-entropy", "likelihood"],
)
def test_a_client_that_has_never_trained_goes_by_its_evaluation_loss(loss):
    assert node_of(lambda: score(loader(), loss)).profile("evaluate")["eval_label_counts"] == COUNTS


def test_an_evaluation_without_a_loss_has_labels_once_training_has_shown_them_to_be_classes():
    work = iter([lambda: look_at(loader()), lambda: fit(loader()), lambda: look_at(loader())])
    node = node_of(lambda: next(work)())
    first, _, last = map(node.profile, ["evaluate", "train", "evaluate"])
    assert (first.get("eval_label_counts"), last["eval_label_counts"]) == (None, COUNTS)


@pytest.mark.parametrize(
    ("batches", "loss", "key"),
    [
        (loader(rows(x=X, fine=Y, coarse=Y // 2)), by("x", "fine"), "fine"),
        (loader(TensorDataset(X, Y // 2, Y)), by(0, 2), 2),
    ],
)
def test_ambiguous_labels_stay_unknown_until_the_label_key_names_them(batches, loss, key, caplog):
    caplog.set_level(logging.INFO, "tracekit")
    assert "label_counts" not in observed(lambda: fit(batches, loss=loss))
    assert "could be any of" in caplog.text and "label key" in caplog.text
    assert observed(lambda: fit(batches, loss=loss), label_key=key)["label_counts"] == COUNTS


def test_a_label_key_that_the_batches_lack_is_named_beside_the_keys_they_have(caplog):
    caplog.set_level(logging.INFO, "tracekit")
    assert "label_counts" not in observed(lambda: fit(loader(rows(x=X, y=Y)), loss=by("x", "y")), label_key="lable")
    assert "['x', 'y'] is 'lable'" in caplog.text


def test_the_label_key_vouches_for_classes_under_a_regression_loss_but_never_for_fractions():
    loss = regress(functional.mse_loss)
    assert observed(lambda: fit(loader(), loss=loss), label_key=1)["label_counts"] == COUNTS
    assert "label_counts" not in observed(lambda: fit(loader(TensorDataset(X, X[:, 0])), loss=loss), label_key=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        pytest.param(lambda loss: torch.compile(loss, backend="aot_eager", fullgraph=True), marks=pytest.mark.slow),
    ],
    ids=["TorchScript", "torch.compile"],
)
def test_an_evaluation_loss_may_be_compiled_while_it_is_watched(convert):
    def loss(model, batch):
        return convert(torch.nn.CrossEntropyLoss())(model(batch[0]), batch[1])

    assert node_of(lambda: score(loader(), loss)).profile("evaluate")["eval_volume"] == 50
