import logging
from collections import UserDict, namedtuple

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset, TensorDataset, default_collate

from tests.flower.recorder.client.loops import (
    COUNTS,
    Stream,
    X,
    Y,
    accuracy,
    classify,
    counts_of,
    fit,
    loader,
    look_at,
    observed,
    score,
)
from tests.flower.recorder.client.nodes import node_of

BINARY = (Y == 0).float()[:, None]
TOKENS = torch.arange(50 * 6).reshape(50, 6) % 5
LENGTHS = torch.arange(50) % 3 + 2
LATE_FLAG = (torch.arange(50) > 45).long()
INDEX = torch.arange(50)
Sample = namedtuple("Sample", "image label")


def rows(**columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def by(inputs, target):
    return lambda model, batch: classify(model, (batch[inputs], batch[target]))


def both(first, second):
    return lambda model, batch: first(model, batch) + second(model, batch)


def by_token(model, batch):
    return torch.nn.CrossEntropyLoss()(model(batch[0]).repeat_interleave(6, 0), batch[1].flatten())


def proximal(model, batch):
    return classify(model, batch) + sum((weights - 1).pow(2).sum() for weights in model.parameters())


def attending(model, batch):
    return cross_entropy(model(batch[0])[:, :2].softmax(1).mul(batch[1]) @ torch.ones(2, 5), batch[2])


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
        (loader(TensorDataset(X, Y, INDEX), 5), proximal),
        (loader(TensorDataset(X, torch.ones(50, 2), Y)), attending),
        (loader(rows(x=X, label=LENGTHS, digit=Y)), by("x", "digit")),
        (loader(rows(x=X, label=Y, site=LENGTHS)), both(by("x", "site"), by("x", "label"))),
        (loader(rows(x=X, name=[f"class {y}" for y in Y], number=Y)), by("x", "number")),
        (loader(TensorDataset(X, LATE_FLAG, Y), 1), by(0, 2)),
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
        "FedProx beside an index",
        "masked attention",
        "beside a column that is only called so",
        "beside a second task",
        "beside their names",
        "batches of one",
    ],
)
def test_labels_are_found(batches, loss):
    assert observed(lambda: fit(batches, loss=loss))["label_counts"] == COUNTS


def one_hot(labels):
    return functional.one_hot(labels, 5).float()


def mixed(scores, y):
    return functional.cross_entropy(scores, 0.3 * one_hot(y) + 0.7 * one_hot(y.roll(1)))


def in_pieces(scores, y):
    return sum(functional.cross_entropy(*piece) for piece in zip(scores.split(3), y.split(3), strict=True))


def distilled(scores, y):
    teacher = scores.detach().roll(1, 1).softmax(1)
    return cross_entropy(scores, y) + functional.kl_div(scores.log_softmax(1), teacher, reduction="batchmean")


LOSSES = {
    "an imported function": cross_entropy,
    "smoothed and weighted": lambda s, y: cross_entropy(s, y, torch.arange(1.0, 6), label_smoothing=0.1),
    "summed and scaled": lambda s, y: 1024 * cross_entropy(s, y, reduction="none").sum() / 3,
    "likelihood": lambda s, y: functional.nll_loss(s.log_softmax(1), y),
    "margin": functional.multi_margin_loss,
    "made one-hot": lambda s, y: cross_entropy(s, one_hot(y)),
    "binary on one-hot rows": lambda s, y: functional.binary_cross_entropy_with_logits(s, one_hot(y)),
    "mixup": lambda s, y: 0.3 * cross_entropy(s, y.flip(0)) + 0.7 * cross_entropy(s, y),
    "mixup of rows": mixed,
    "two views": lambda s, y: cross_entropy(torch.cat([s, s]), torch.cat([y, y])),
    "sorted": lambda s, y: cross_entropy(s[s[:, 0].argsort()], y[s[:, 0].argsort()]),
    "in pieces": in_pieces,
    "beside a contrastive loss": lambda s, y: cross_entropy(s @ s.T, torch.arange(len(s))) + cross_entropy(s, y),
    "checkpointed": lambda s, y: checkpoint(cross_entropy, s, y, use_reentrant=False),
    "gathered": lambda s, y: -s.softmax(1).gather(1, y[:, None]).log().mean(),
    "indexed": lambda s, y: -s.log_softmax(1)[torch.arange(len(y)), y].mean(),
    "normalized": lambda s, y: (s.logsumexp(1) - s.gather(1, y[:, None])[:, 0]).mean(),
    "multiplied": lambda s, y: -(one_hot(y) * (0.3 * s).log_softmax(1) + 0.3 * s.log_softmax(1)).sum(1).mean(),
    "an integer one-hot": lambda s, y: -(functional.one_hot(y, 5) * s.log_softmax(1)).sum(1).mean(),
    "beside distillation": distilled,
    "beside their distance": lambda s, y: cross_entropy(s, y) + functional.mse_loss(s[:, 0], y.float()),
    "beside prototypes": lambda s, y: cross_entropy(s, y) + functional.mse_loss(s, torch.eye(5)[y]),
    "divergence": lambda s, y: functional.kl_div(s.log_softmax(1), 0.9 * one_hot(y) + 0.02, reduction="batchmean"),
}


@pytest.mark.parametrize("case", LOSSES)
def test_the_target_of_any_classification_loss_is_counted(case):
    batches = loader(TensorDataset(X, LATE_FLAG, Y), shuffle=True)
    profile = observed(lambda: fit(batches, 2, loss=lambda model, batch: LOSSES[case](model(batch[0]), batch[2])))
    assert profile["label_counts"] == COUNTS


@pytest.mark.filterwarnings("ignore")
def test_the_target_of_a_scripted_loss_is_counted():
    def loss(model, batch):
        return torch.jit.script(torch.nn.CrossEntropyLoss())(model(batch[0]), batch[1])

    assert node_of(lambda: fit(loader(), loss=loss)).profile()["label_counts"] == COUNTS


def test_a_checkpointed_hand_made_loss_is_not_computed_again_to_be_read():
    calls = []

    def likelihood(scores, y):
        calls.append(1)
        return -scores.log_softmax(1).gather(1, y[:, None]).mean()

    observed(lambda: fit(loader(), loss=lambda m, b: checkpoint(likelihood, m(b[0]), b[1], use_reentrant=False)))
    assert len(calls) == 2 * 2 * 7


def focal_by_choice(scores, y):
    p = scores.sigmoid()
    right = torch.where(y == 1, p, 1 - p)
    return -((1 - right) ** 2 * right.log()).mean()


def focal_by_branch(scores, y):
    p = scores.sigmoid()
    return torch.where(y == 1, -((1 - p) ** 2) * p.log(), -(p**2) * (1 - p).log()).mean()


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, y: functional.binary_cross_entropy(s.sigmoid(), y),
        lambda s, y: functional.binary_cross_entropy_with_logits(s, 0.9 * y + 0.05),
        lambda s, y: functional.soft_margin_loss(s, 2 * y - 1),
        lambda s, y: -(y * (s.sigmoid() + 1e-7).log() + (1 - y) * (1 - s.sigmoid()).log()).mean(),
        lambda s, y: (1 - (2 * y - 1) * s).clamp(min=0).mean(),
        focal_by_choice,
        focal_by_branch,
        lambda s, y: functional.binary_cross_entropy_with_logits(s, 0.7 * y + 0.3 * y.flip(0)),
    ],
    ids=["probabilities", "smoothed", "soft margin", "hand-made", "hinge", "where", "where, late", "mixup"],
)
def test_the_target_of_any_binary_loss_is_counted(loss):
    batches = loader(TensorDataset(X, LATE_FLAG, (Y == 4).float()[:, None]))
    profile = observed(lambda: fit(batches, loss=lambda model, batch: loss(model(batch[0]), batch[2]), outputs=1))
    assert profile["label_counts"] == {"0": 43, "1": 7}


def test_samples_that_are_marked_as_unlabelled_may_be_kept_from_the_loss():
    labels = torch.where(INDEX % 3 == 0, -1, Y)

    def loss(model, batch):
        return classify(model, [part[batch[1] >= 0] for part in batch])

    profile = observed(lambda: fit(loader(TensorDataset(X, labels)), loss=loss))
    assert profile["label_counts"] == counts_of(labels[labels >= 0])


@pytest.mark.parametrize("mark", [-100, -1, 255])
def test_the_index_that_a_loss_ignores_is_no_class(mark):
    labels = torch.where(INDEX % 3 == 0, mark, Y)
    batches, counts = loader(TensorDataset(X, labels)), counts_of(labels[labels != mark])

    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1], ignore_index=mark)

    profile = observed(lambda: fit(batches, loss=loss))
    assert (profile["volume"], profile["origins"]["label_counts"]) == (50, "partial")
    for evaluation in (loss, accuracy()):
        assert trained_and_evaluated(batches, loss, evaluation=evaluation) == (counts, counts)


def trained_and_evaluated(batches, loss, held_out=None, evaluation=lambda model, batch: None):
    """The label counts of a training, and of an evaluation that by default only fetches its batches."""
    work = iter([lambda: fit(batches, loss=loss), lambda: score(held_out or batches, evaluation)])
    node = node_of(lambda: next(work)())
    return node.profile("train").get("label_counts"), node.profile("evaluate").get("eval_label_counts")


@pytest.mark.parametrize("label", [0, 1, 3])
def test_a_client_with_one_class_has_it_counted_and_not_a_flag_that_agrees_in_training(label):
    alike = torch.full((50,), label)
    batches, held_out = loader(TensorDataset(X, alike, alike)), loader(TensorDataset(X, LATE_FLAG, Y))
    assert trained_and_evaluated(batches, by(0, 2), held_out, accuracy(2)) == ({str(label): 50}, COUNTS)


def test_one_sample_of_each_class_in_order_is_not_taken_for_indices():
    assert observed(lambda: fit(loader(TensorDataset(X[:5], INDEX[:5]))))["label_counts"] == counts_of(range(5))


@pytest.mark.parametrize(
    ("held_out", "counts"),
    [
        (TensorDataset(X, Y, INDEX), COUNTS),
        (TensorDataset(X, LATE_FLAG, Y), None),
        (TensorDataset(X, 40 + LENGTHS), None),
        (TensorDataset(X[:5], INDEX[:5]), None),
        ([(x, f"MRN-{number % 2}") for number, x in enumerate(X)], None),
    ],
    ids=["an index more", "a flag in between", "ages", "indices", "patients"],
)
def test_an_evaluation_without_a_loss_counts_only_the_column_that_training_read(held_out, counts):
    assert trained_and_evaluated(loader(), classify, loader(held_out)) == (COUNTS, counts)


def test_an_evaluation_whose_loss_reads_something_else_does_not_go_by_training():
    work = iter([lambda: fit(loader()), lambda: score(loader(TensorDataset(X, LATE_FLAG)), contrastive)])
    node = node_of(lambda: next(work)())
    assert node.profile("train")["label_counts"] == COUNTS
    assert "eval_label_counts" not in node.profile("evaluate")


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


def contrastive(model, batch):
    return cross_entropy(model(batch[0]) @ model(batch[0] + 0.1).T, torch.arange(len(batch[0])))


def first_of_many(model, batch):
    return cross_entropy(model(batch[0]), torch.zeros(len(batch[0]), dtype=torch.long))


def adversarial(model, batch):
    scores = model(batch[0])[:, 0]
    real, fake = torch.ones_like(scores), torch.zeros_like(scores)
    return sum(functional.binary_cross_entropy_with_logits(scores, target) for target in (real, fake))


def looked_up(labels, position=1):
    return lambda model, batch: cross_entropy(model(batch[0]), labels[batch[position]])


def diagnosed(model, batch):
    return cross_entropy(model(batch[0]), batch[1].argmax(1))


def weighted(model, batch):
    return -(batch[2] * (batch[1] * model(batch[0]).log_softmax(1)).sum(1)).mean()


def widened(classes):
    return lambda model, batch: cross_entropy(model(batch[0]) @ torch.ones(5, classes), batch[1])


def weighted_by_choice(model, batch):
    loss = -model(batch[0])[:, 0].sigmoid().log()
    return torch.where(batch[1] == 1, 2 * loss, loss).mean()


def patients(numbers):
    return [f"MRN-{number}" for number in numbers]


def zipped(*columns):
    return list(zip(*columns, strict=True))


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
    "patients beside a contrastive loss": (loader(zipped(X, patients(INDEX // 10)), shuffle=True), contrastive),
    "a patient a sample in one batch": (loader(zipped(X, patients(INDEX)), 50), contrastive),
    "indices beside a contrastive loss": (loader(TensorDataset(X, INDEX)), contrastive),
    "the same in one batch": (loader(TensorDataset(X, INDEX.int()), 50), contrastive),
    "slice numbers that repeat with the batches": (loader(TensorDataset(X, INDEX % 8)), contrastive),
    "a flag of zeros beside targets of zeros": (loader(TensorDataset(X, 0 * Y)), first_of_many),
    "a flag beside an adversarial loss": (loader(TensorDataset(X, LATE_FLAG), 1), adversarial),
    "a flag of zeros beside it": (loader(TensorDataset(X, 0 * Y)), adversarial),
    "a flag beside no target": (loader(TensorDataset(X, LATE_FLAG)), unsupervised),
    "a flag that agrees in the first batches": (loader(TensorDataset(X, ONE_HOT, (Y > 0).long())), diagnosed),
    "a flag that weighs the loss": (loader(TensorDataset(X, ONE_HOT, LATE_FLAG)), weighted),
    "a patient for each diagnosis": (loader(zipped(X, ONE_HOT, patients(Y))), diagnosed),
    "the one patient of a client with one class": (loader(zipped(X, patients(0 * Y), INDEX)), looked_up(0 * Y + 2, 2)),
    "indices that look up the targets": (loader(TensorDataset(X, INDEX)), looked_up(Y)),
    "the same in batches of one": (loader(TensorDataset(X, INDEX), 1), looked_up(Y)),
    "stages behind a binary target": (loader(), lambda model, batch: classify(model, (batch[0], batch[1].clamp(0, 1)))),
    "a flag under MSE": (loader(TensorDataset(X, LATE_FLAG)), regress(functional.mse_loss)),
    "actions": (loader(), lambda model, batch: model(batch[0]).gather(1, batch[1][:, None]).square().mean()),
    "indices that a loss tells apart": (loader(TensorDataset(X, INDEX), shuffle=True), widened(50)),
    "a share of a large set's indices": (loader(TensorDataset(X, 37 * INDEX)), widened(2000)),
    "a flag that weighs by choice": (loader(TensorDataset(X, INDEX % 2)), weighted_by_choice),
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
    [
        classify,
        lambda model, batch: torch.nn.NLLLoss()(model(batch[0]).log_softmax(1), batch[1]),
        lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
    ],
    ids=["cross-entropy", "likelihood", "a function"],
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
        (loader(rows(x=X, fine=Y, coarse=Y // 2)), both(by("x", "fine"), by("x", "coarse")), "fine"),
        (loader(TensorDataset(X, Y // 2, Y)), both(by(0, 1), by(0, 2)), 2),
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
    assert "key 'x', key 'y', but no key 'lable'" in caplog.text


def test_the_label_key_vouches_for_classes_under_a_regression_loss_but_never_for_fractions():
    loss = regress(functional.mse_loss)
    assert observed(lambda: fit(loader(), loss=loss), label_key=1)["label_counts"] == COUNTS
    assert "label_counts" not in observed(lambda: fit(loader(TensorDataset(X, X[:, 0])), loss=loss), label_key=1)


def by_table(classes):
    def targets(column):
        return torch.tensor([classes.index(value) for value in column])

    return (
        lambda model, batch: cross_entropy(model(batch[0]), targets(batch[1])),
        lambda model, batch: model(batch[0]).argmax(1) == targets(batch[1]),
    )


@pytest.mark.parametrize(
    ("classes", "names"),
    [
        (["MRN-7", "MRN-8"], "01"),
        ([880000, 880001], "01"),
        ([71, 34], "01"),
        ([3, 7], "37"),
        ([-1, 1], ["-1", "1"]),
        (["cat", "dog"], ["cat", "dog"]),
    ],
)
def test_a_mapped_column_keeps_its_own_values_only_if_they_are_plainly_classes(classes, names):
    batches, held_out = (loader(zipped(X, [classes[0]] * first + [classes[1]] * (50 - first))) for first in (30, 9))
    counts = dict(zip(names, (30, 20), strict=True)), dict(zip(names, (9, 41), strict=True))
    loss, compare = by_table(classes)
    assert trained_and_evaluated(batches, loss, held_out, loss) == counts
    assert trained_and_evaluated(batches, loss, held_out, compare) == counts


class Scans:
    def __init__(self, *columns):
        self.samples = zipped(*columns)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


@pytest.mark.parametrize("column", [LATE_FLAG, LENGTHS])
def test_a_position_alone_is_no_evidence_in_an_evaluation(column):
    assert trained_and_evaluated(loader(), classify, loader(TensorDataset(X, column))) == (COUNTS, None)
    swapped = loader(TensorDataset(X, Y, column)), classify, loader(TensorDataset(X, column, Y)), accuracy(2)
    assert trained_and_evaluated(*swapped) == (COUNTS, None)
    picking = loader(), classify, loader(TensorDataset(X, column)), lambda model, batch: batch[0][batch[1] == 1]
    assert trained_and_evaluated(*picking) == (COUNTS, None)


@pytest.mark.parametrize(
    ("train", "held_out", "loss"),
    [
        (rows(x=X, digit=Y), rows(x=X[20:], digit=Y[20:]), by("x", "digit")),
        (Scans(X, Y), Scans(X[20:], Y[20:]), classify),
        (Subset(TensorDataset(X, Y), range(30)), Subset(TensorDataset(X, Y), range(20, 50)), classify),
    ],
    ids=["a key", "the app's own class", "splits of one data set"],
)
def test_an_evaluation_needs_no_comparison_where_the_parts_are_known_to_be_the_same(train, held_out, loss):
    assert trained_and_evaluated(loader(train), loss, loader(held_out))[1] == counts_of(Y[20:])


COMPARISONS = {
    "==": lambda s, y: s.argmax(1) == y,
    "!=": lambda s, y: y != s.argmax(1),
    "eq": lambda s, y: s.argmax(1, keepdim=True).eq(y.view(-1, 1)),
    "torch.eq": lambda s, y: torch.eq(s.argmax(1), y),
    "top k": lambda s, y: s.topk(2)[1].t().eq(y.view(1, -1).expand(2, -1)),
    "one by one": lambda s, y: [guess == truth for guess, truth in zip(s.argmax(1), y, strict=True)],
    "a hand-made loss": LOSSES["gathered"],
}


@pytest.mark.parametrize("case", COMPARISONS)
def test_an_evaluation_counts_the_column_that_it_compares_with_predictions(case):
    def compare(model, batch):
        return COMPARISONS[case](model(batch[0]), batch[1])

    assert trained_and_evaluated(loader(), classify, loader(TensorDataset(X, Y // 2)), compare)[1] == counts_of(Y // 2)


@pytest.mark.parametrize("judge", [cross_entropy, COMPARISONS["=="]], ids=["a loss", "a comparison"])
def test_an_evaluation_may_judge_a_whole_pass_at_once(judge):
    def evaluate():
        scores, labels = zip(*((x, y) for x, y in loader(TensorDataset(X, Y // 2))), strict=True)
        judge(torch.cat(scores), torch.cat(labels))

    work = iter([lambda: fit(loader()), evaluate])
    node = node_of(lambda: next(work)())
    node.send("train")
    assert node.profile("evaluate")["eval_label_counts"] == counts_of(Y // 2)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        (Y, lambda s, y: cross_entropy(s, 0.3 * one_hot(y) + 0.7 * one_hot(y.roll(1)))),
        (0 * Y, lambda s, y: functional.binary_cross_entropy_with_logits(s[:, 0], y.float())),
    ],
    ids=["soft mixup", "one class"],
)
def test_a_comparison_confirms_a_column_of_which_training_was_not_certain(labels, loss):
    training = loader(TensorDataset(X, labels)), lambda model, batch: loss(model(batch[0]), batch[1])
    counts = trained_and_evaluated(*training, loader(TensorDataset(X, INDEX % 2)), accuracy())
    assert counts == (counts_of(labels), {"0": 25, "1": 25})


def adversary(scores, flag):
    return -0.1 * functional.binary_cross_entropy_with_logits(scores[:, 0], flag.float())


MAIN_TASKS = {
    "one-hot rows": (one_hot(Y), cross_entropy),
    "one-hot rows of one class": (one_hot(0 * Y), cross_entropy),
    "a hand-made loss": (Y, LOSSES["gathered"]),
    "shifted classes": (Y + 1, lambda s, y: cross_entropy(s, y - 1)),
    "classes that are looked up": (INDEX, lambda s, index: cross_entropy(s, Y[index])),
    "many labels": (TOKENS[:, :5].float() % 2, functional.binary_cross_entropy_with_logits),
    "tokens": (TOKENS, lambda s, y: cross_entropy(s.repeat_interleave(5, 0), y[:, 1:].flatten())),
    "regression": (X[:, 0], lambda s, y: functional.mse_loss(s[:, 1], y / 100)),
    "an absolute error": (X[:, 0], lambda s, y: functional.l1_loss(s[:, 1], y)),
    "survival": (X[:, 0], lambda s, time: s[time.argsort(), 1].logcumsumexp(0).mean()),
    "hand-made regression": (X[:, 0], lambda s, y: ((s[:, 1] - y) ** 2).mean()),
}


@pytest.mark.parametrize("case", MAIN_TASKS)
def test_an_adversarys_flag_is_not_taken_for_the_label(case):
    target, main = MAIN_TASKS[case]

    def loss(model, batch):
        return main(model(batch[0]), batch[1]) + adversary(model(batch[0]), batch[2])

    batches = loader(TensorDataset(X, target, (INDEX % 7 == 0).long()))

    assert trained_and_evaluated(batches, loss, evaluation=loss) == (None, None)
    if case not in ("hand-made regression", "survival"):  # Without a graph, nothing shows them.
        assert "eval_label_counts" not in node_of(lambda: score(batches, loss)).profile("evaluate")


def test_an_evaluation_counts_no_other_column_than_training_did():
    def evaluation(model, batch):
        return accuracy()(model, (batch["x"], batch["label"])) + adversary(model(batch["x"]), batch["flag"])

    batches = loader(rows(x=X, label=Y, flag=LATE_FLAG))
    assert trained_and_evaluated(batches, by("x", "label"), evaluation=evaluation) == (COUNTS, COUNTS)
    assert "eval_label_counts" not in node_of(lambda: score(batches, evaluation)).profile("evaluate")


def test_the_log_names_the_column_that_is_counted(caplog):
    caplog.set_level(logging.INFO, "tracekit")
    observed(lambda: fit(loader()))
    node_of(lambda: score(loader(rows(x=X, digit=Y)), by("x", "digit"))).send("evaluate")
    assert "training labels are counted from position 1 " in caplog.text
    assert "evaluation labels are counted from key 'digit' " in caplog.text


def count_right(scores, labels):
    return torch.eq(scores.argmax(1), labels).sum() + (scores.argmin(1) == labels).sum() + labels.eq(labels).sum()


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
        convert(count_right)(model(batch[0]), batch[1])
        return convert(torch.nn.CrossEntropyLoss())(model(batch[0]), batch[1])

    assert node_of(lambda: score(loader(), loss)).profile("evaluate")["eval_volume"] == 50


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["one graph", "a loss that is left to plain PyTorch"])
def test_the_same_graphs_are_compiled_with_and_without_recording(whole):
    def graphs_of(run):
        def backend(graph, _):
            graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
            return graph.forward

        graphs = []
        torch.compiler.reset()
        loss = cross_entropy if whole else torch.compiler.disable(lambda s, y: cross_entropy(s, y), recursive=False)
        step = torch.compile(lambda model, batch: loss(model(batch[0]), batch[1]), backend=backend, fullgraph=whole)
        for _ in range(2):
            run(lambda: fit(loader(drop_last=True), loss=step))
        return graphs

    assert graphs_of(lambda work: node_of(work).send()) == graphs_of(lambda work: work())
