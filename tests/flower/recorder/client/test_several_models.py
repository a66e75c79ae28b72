"""The epochs of a turn are those of the optimizer whose steps are recorded."""

import pytest

from tests.flower.recorder.client.loops import fit, loader, observed, partial
from tests.flower.recorder.client.test_inference import capped


@pytest.mark.parametrize(("first", "second"), [(2, 2), (3, 1), (1, 3)])
def test_passes_of_another_model_are_not_counted(first, second):
    profile = observed(lambda: [fit(loader(), first), fit(loader(), second)][0])
    epochs = max(first, second)
    assert (profile["epochs"], profile["steps"], profile["accumulation"]) == (epochs, 7 * epochs, 1)
    assert not partial(profile)


def test_a_cap_that_ends_on_fetching_the_last_batch_is_no_whole_pass():
    profile = observed(lambda: fit(capped(loader(), 6)))
    assert (profile["steps"], partial(profile)) == (6, {"epochs", "label_counts"})
