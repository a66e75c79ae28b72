import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from tests.flower.recorder.client.loops import (
    COUNTS,
    HELD_OUT,
    HELD_OUT_COUNTS,
    TRAIN,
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
    partial,
    score,
)
from tests.flower.recorder.client.nodes import node_of
from tracekit_flower.recorder.client import declare


def values(profile):
    return tuple(profile.get(name) for name in ("batch_size", "epochs", "volume", "label_counts", "steps"))


def peek_then_fit():
    batches = loader(shuffle=True)
    next(iter(batches))
    next(iter(loader(HELD_OUT)))
    return fit(batches, 2)


def ahead(batches):
    """Fetches one batch ahead, as Accelerate's loader does."""
    iterator = iter(batches)
    current = next(iterator)
    for upcoming in iterator:
        yield current
        current = upcoming
    yield current


READY = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 50, 8)]
TWO_EPOCHS = {
    "shuffled": lambda: fit(loader(shuffle=True), 2),
    "validation in between": lambda: fit(loader(), 2, between=torch.no_grad()(lambda: look_at(loader(HELD_OUT)))),
    "validation with gradients on": lambda: fit(loader(), 2, between=lambda: look_at(loader(HELD_OUT))),
    "scoring the training data": lambda: fit(loader(), 2, between=lambda: look_at(loader(batch_size=50))),
    "a peek first": peek_then_fit,
    "a new loader each epoch": lambda: fit(itertools.chain(loader(shuffle=True), loader(shuffle=True))),
    "workers": lambda: fit(loader(shuffle=True, num_workers=2), 2),
    "persistent workers": lambda: fit(loader(shuffle=True, num_workers=2, persistent_workers=True), 2),
    "a stream": lambda: fit(loader(Stream()), 2),
    "a stream of ready batches": lambda: fit(loader(Stream(READY), None), 2),
    "a data set of ready batches": lambda: fit(loader(READY, None), 2),
    "a batch sampler": lambda: fit(DataLoader(TRAIN, batch_sampler=[range(50)[i : i + 8] for i in range(0, 50, 8)]), 2),
    "whole batches by index": lambda: fit(loader(batch_size=None, sampler=BatchSampler(range(50), 8, False)), 2),
    "fetching ahead": lambda: fit(itertools.chain(ahead(loader()), ahead(loader()))),
}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("case", TWO_EPOCHS)
def test_a_loop_gives_its_true_values(case):
    profile = observed(TWO_EPOCHS[case])
    assert values(profile) == (8, 2, 50, COUNTS, 14)
    assert (profile["optimizer"], profile["learning_rate"], profile["accumulation"]) == ("SGD", 0.05, 1)
    assert set(profile["origins"].values()) == {"inferred"}


def test_a_data_set_smaller_than_a_batch_keeps_the_configured_batch_size():
    assert values(observed(lambda: fit(loader(batch_size=64), 3))) == (64, 3, 50, COUNTS, 3)


@pytest.mark.parametrize(("batch_size", "steps"), [(20, 3), (25, 2)])
def test_fetching_ahead_is_not_accumulation(batch_size, steps):
    profile = observed(lambda: fit(ahead(loader(batch_size=batch_size))))
    assert (values(profile), profile["accumulation"]) == ((batch_size, 1, 50, COUNTS, steps), 1)


def test_a_loader_without_batches_has_batch_size_one():
    def one_sample(model, sample):
        return classify(model, (sample[0][None], torch.tensor([sample[1]])))

    samples = list(zip(X, Y.tolist(), strict=True))
    assert values(observed(lambda: fit(loader(samples, None), loss=one_sample))) == (1, 1, 50, COUNTS, 50)


def test_dropping_the_last_batch_leaves_the_counts_partial():
    profile = observed(lambda: fit(loader(drop_last=True), 2))
    assert values(profile) == (8, 2, 50, counts_of(Y[:48]), 12)
    assert partial(profile) == {"label_counts"}


def test_shuffled_epochs_fill_in_what_each_of_them_dropped():
    profile = observed(lambda: fit(loader(drop_last=True, shuffle=True), 4))
    assert (values(profile), partial(profile)) == ((8, 4, 50, COUNTS, 24), set())


def test_a_stream_that_drops_its_last_batch_has_a_partial_volume():
    profile = observed(lambda: fit(loader(Stream(), drop_last=True)))
    assert (profile["volume"], partial(profile)) == (48, {"volume", "label_counts"})


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_subset_sampler_gives_the_volume_of_the_subset(drop_last):
    profile = observed(lambda: fit(loader(sampler=SubsetRandomSampler(range(20, 46)), drop_last=drop_last)))
    assert profile["volume"] == 26
    assert (profile["label_counts"] == counts_of(Y[20:46])) != drop_last
    assert partial(profile) == ({"label_counts"} if drop_last else set())


def test_a_sample_that_is_drawn_many_times_counts_once():
    weights = [1.0] * 3 + [0.0] * 46 + [9.0]
    profile = observed(lambda: fit(loader(sampler=WeightedRandomSampler(weights, 200))))
    assert (profile["volume"], profile["label_counts"], partial(profile)) == (50, {"0": 3, "4": 1}, {"label_counts"})


def capped(batches, cap):
    for number, batch in enumerate(batches):
        if number == cap:
            return
        yield batch


def test_a_step_cap_counts_only_the_batches_that_were_trained_on():
    profile = observed(lambda: fit(capped(loader(), 4)))
    assert (values(profile), partial(profile)) == ((8, 1, 50, counts_of(Y[:32]), 4), {"epochs", "label_counts"})


def test_a_capped_stream_has_a_partial_volume():
    profile = observed(lambda: fit(capped(loader(Stream()), 4)))
    assert (profile["volume"], partial(profile)) == (32, {"epochs", "volume", "label_counts"})


def test_a_new_iterator_for_every_step_is_not_an_epoch_each():
    batches = loader(shuffle=True)
    profile = observed(lambda: fit(next(iter(batches)) for _ in range(10)))
    assert (profile["epochs"], profile["steps"], profile["volume"]) == (2, 10, 50)
    assert "epochs" in partial(profile)


def test_an_iterator_that_is_kept_from_round_to_round_is_followed():
    iterator = iter(loader())
    node = node_of(lambda: fit(itertools.islice(iterator, 3)))
    assert [node.profile()["label_counts"] for _ in range(2)] == [counts_of(Y[:24]), counts_of(Y[24:48])]


def test_epochs_that_come_from_a_cache_are_partial():
    profile = observed(lambda: fit(itertools.islice(itertools.cycle(loader()), 21)))
    assert (profile["label_counts"], profile["steps"], partial(profile)) == (COUNTS, 21, {"epochs"})


@pytest.mark.parametrize(
    "work",
    [lambda: fit(list(loader()), 3), lambda: (next(iter(loader(HELD_OUT))), fit(READY))[1], lambda: fit(READY)],
    ids=["batches set aside", "a peek at other data", "no loader"],
)
def test_data_that_cannot_be_tied_to_the_steps_stays_unknown(work):
    assert values(observed(work))[:4] == (None, None, None, None)


def test_training_on_two_data_sets_is_partial():
    profile = observed(lambda: fit(itertools.chain(loader(HELD_OUT), loader())))
    assert (profile["volume"], partial(profile)) == (50, {"epochs", "volume", "label_counts"})


def test_gradient_accumulation_is_told_from_the_batch_size():
    def work():
        model = nn.Linear(4, 5)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            for number, batch in enumerate(loader(), 1):
                classify(model, batch).backward()
                if number % 4 == 0 or number == 7:
                    optimizer.step()
                    optimizer.zero_grad()
        return model

    profile = observed(work)
    assert (values(profile), profile["accumulation"], profile["optimizer"]) == ((8, 2, 50, COUNTS, 4), 4, "Adam")


def test_steps_count_once_with_subclassed_renewed_and_several_optimizers():
    def work():
        model = nn.Linear(4, 5)
        for rate in (0.5, 0.25):
            optimizers = [Subclassed([model.weight], lr=rate), torch.optim.SGD([model.bias], lr=rate)]
            for batch in loader():
                classify(model, batch).backward()
                for optimizer in optimizers:
                    optimizer.step()
        return model

    profile = observed(work)
    assert (values(profile), profile["learning_rate"]) == ((8, 2, 50, COUNTS, 14), 0.5)


class Subclassed(torch.optim.SGD):
    def step(self):
        return super().step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, Subclassed, lambda *a, **k: torch.optim.SGD(*a, **k, fused=True)])
@pytest.mark.parametrize(
    ("batch_size", "every", "overflows"),
    [(50, 1, range(3)), (50, 1, range(5)), (25, 1, range(0, 10, 2)), (5, 2, range(30))],
    ids=["the first epochs", "all", "every other", "with accumulation"],
)
def test_steps_that_a_scaler_skips_count_like_others(kind, batch_size, every, overflows):
    def work():
        model, scaler = nn.Linear(4, 5), torch.amp.GradScaler("cpu")
        optimizer, batches = kind(model.parameters(), lr=0.5), loader(batch_size=batch_size)
        for number, batch in enumerate(itertools.chain.from_iterable([batches] * 5)):
            with torch.autocast("cpu"):
                loss = classify(model, batch)
            scaler.scale(loss * (torch.inf if number in overflows else 1)).backward()
            if (number + 1) % every == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return model

    profile = observed(work)
    assert values(profile) == (batch_size, 5, 50, COUNTS, 250 // batch_size // every)
    assert (profile["accumulation"], profile["learning_rate"], partial(profile)) == (every, 0.5, set())


@pytest.mark.parametrize("kind", [Subclassed, torch.optim.LBFGS])
def test_a_step_counts_once_however_often_it_calls_its_base_or_its_closure(kind):
    def work():
        model = nn.Linear(4, 5)
        torch.optim.SGD(model.parameters())  # From now on the base class's step fires the hooks too.
        optimizer = kind(model.parameters(), lr=0.01)
        for batch in loader():

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = classify(model, batch)
                loss.backward()
                return loss

            closure()
            optimizer.step(*[closure] * (kind is torch.optim.LBFGS))
        return model

    assert values(observed(work)) == (8, 1, 50, COUNTS, 7)


@pytest.mark.slow
def test_a_compiled_step_is_not_compiled_again_for_being_recorded():
    graphs, model = [], nn.Linear(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: (graphs.append(graph), graph.forward)[1])

    def work():
        for batch in loader():
            classify(model, batch).backward()
            step()

    node = node_of(work)
    assert [node.report()["steps"] for _ in range(3)] == [None] * 3
    assert len(graphs) == 1


def test_declared_values_win_over_inferred_ones():
    def work():
        declare(epochs=9, labels=["cat", "cat", "dog"])
        return fit(loader())

    profile = node_of(work).profile()
    assert values(profile)[:4] == (8, 9, 3, {"cat": 2, "dog": 1})
    assert (profile["origins"]["epochs"], profile["origins"]["batch_size"]) == ("declared", "inferred")


def test_labels_are_counted_as_they_were_before_the_app_changed_them():
    def shifted(model, batch):
        return classify(model, (batch[0], batch[1].sub_(1)))

    profile = observed(lambda: fit(loader(TensorDataset(X, Y + 1)), loss=shifted))
    assert profile["label_counts"] == counts_of(Y + 1)


def test_each_sample_is_read_no_more_often_than_the_app_reads_it():
    reads = []

    class Counted(TensorDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    node_of(lambda: fit(loader(Counted(X, Y)), 2)).send()
    assert reads == [*range(50)] * 2


@pytest.mark.parametrize(
    "work",
    [
        lambda: score(loader(HELD_OUT, 5)),
        lambda: [score(loader(HELD_OUT)) for _ in range(2)],
        lambda: (next(iter(loader())), score(loader(HELD_OUT))),
        lambda: (fit(loader()), score(loader(HELD_OUT), accuracy())),
    ],
    ids=["once", "twice", "after a peek", "after fine-tuning"],
)
def test_evaluation_data_is_counted(work):
    assert node_of(work).profile("evaluate") == {
        "eval_volume": 12,
        "eval_label_counts": HELD_OUT_COUNTS,
        "origins": {"eval_volume": "inferred", "eval_label_counts": "inferred"},
    }


@pytest.mark.parametrize(("examples", "volume", "doubts"), [(50, 50, 0), (12, 12, 0), (2, 12, 2)])
def test_the_number_of_examples_in_the_reply_picks_among_evaluated_data_sets(examples, volume, doubts):
    profile = node_of(lambda: (score(loader()), score(loader(HELD_OUT))), examples=examples).profile("evaluate")
    assert (profile["eval_volume"], len(partial(profile))) == (volume, doubts)


def test_clients_in_threads_see_only_their_own_loops():
    together = threading.Barrier(2, timeout=60)
    nodes = [node_of(lambda data=data: fit(loader(data), 3, between=together.wait)) for data in (TRAIN, HELD_OUT)]
    with ThreadPoolExecutor(2) as pool:
        profiles = list(pool.map(lambda node: node.profile(), nodes))
    assert [(one["epochs"], one["label_counts"]) for one in profiles] == [(3, COUNTS), (3, HELD_OUT_COUNTS)]


@pytest.mark.parametrize("phase", ["train", "evaluate"])
def test_pytorch_is_left_as_it_was_even_when_the_app_raises(phase):
    def hooks():
        optimizers = sys.modules["torch.optim.optimizer"]
        iterator = type(iter(loader()))
        calls = torch._C._nn.cross_entropy_loss, torch.binary_cross_entropy_with_logits, torch.amp.GradScaler.step
        calls += torch.Tensor.__eq__, torch.Tensor.gather, torch.eq, torch._C._nn.mse_loss
        steps = (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
        return iterator.__next__, iterator._next_index, torch.autograd.backward, calls, *map(len, steps)

    def work():
        look_at(loader())
        assert hooks() != before
        raise ZeroDivisionError

    before = hooks()
    with pytest.raises(ZeroDivisionError):
        node_of(work).send(phase)
    assert hooks() == before


@pytest.mark.parametrize(
    "change",
    [tuple, lambda pair: [pair[0], pair[1][:, None]], lambda pair: [pair[0], pair[1].tolist()]],
    ids=["a tuple", "a column", "a list"],
)
def test_batches_that_differ_from_the_first_in_form_are_counted_too(change):
    def collate(samples):
        pair = torch.utils.data.default_collate(samples)
        return change(pair) if pair[1].any() else pair

    def loss(model, batch):
        return classify(model, (batch[0], torch.as_tensor(batch[1]).flatten()))

    assert observed(lambda: fit(loader(collate_fn=collate), loss=loss))["label_counts"] == COUNTS


def test_a_batch_that_cannot_be_read_stops_only_the_inference():
    class Odd(dict):
        def items(self):
            raise RuntimeError("not for reading")

    odd = loader(collate_fn=lambda samples: Odd(enumerate(torch.utils.data.default_collate(samples))))
    assert values(observed(lambda: fit(odd))) == (None,) * 5
