import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from tracekit_torch.steering.datasets import LoaderData, identities, narrow, read_labels
from tracekit_torch.steering.marks import Mark

LABELS = np.random.default_rng(0).integers(4, size=2000)


class Pictures(Dataset):
    """Like torchvision's data sets."""

    classes = ("ant", "bee", "cat", "dog")

    def __init__(self, targets=LABELS, relabel=int, transform=float):
        self.targets, self.relabel, self.transform, self.reads = targets.tolist(), relabel, transform, 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(index), self.relabel(LABELS[index])


def labels_of(dataset):
    return read_labels(LoaderData(dataset, default_collate, Mark(None, True, 0)), lambda batch, size: batch[1].numpy())


def test_stored_labels_are_read_through_subsets_without_decoding_every_sample():
    pictures = Pictures()

    labels, names = labels_of(Subset(Subset(pictures, range(1, 2000)), range(1998, 0, -1)))

    assert (labels.tolist(), names) == (LABELS[:1:-1].tolist(), ["ant", "bee", "cat", "dog"])
    assert pictures.reads < 200


def test_labels_that_the_app_renumbers_are_those_that_training_sees():
    labels, names = labels_of(Pictures(relabel=lambda label: int(label > 1)))

    assert (labels.tolist(), names) == ((LABELS > 1).tolist(), ())


@pytest.mark.parametrize("dataset", [Pictures(targets=LABELS[::-1]), ConcatDataset([Pictures()])])
def test_a_data_set_with_wrong_or_no_stored_labels_is_scanned(dataset):
    assert labels_of(dataset)[0].tolist() == LABELS.tolist()


def test_a_sample_is_known_again_in_another_subset_a_copy_or_another_split_of_a_table():
    from datasets import Dataset as Table

    features, table = torch.arange(10.0), Table.from_dict({"label": LABELS[:10]})
    pairs = [
        (Subset(Pictures(), [1, 2, 3]), Subset(Pictures(), [3, 4])),
        (TensorDataset(features[1:4]), TensorDataset(features[3:5])),
        (table.select([1, 3, 2]).select([0, 2, 1]), table.select([3, 0, 4]).select([0, 2])),
    ]

    for first, second in pairs:
        assert [sample in identities(second) for sample in identities(first)] == [False, False, True]


def test_a_narrowed_data_set_has_its_own_labels_and_the_transform_of_the_clients_own():
    whole = Pictures()

    part = narrow(whole, np.array([5, 9]), like=Subset(Pictures(transform=str), [0]))

    assert [part[0][0], part[1][0], whole[5][0]] == ["5", "9", 5.0]
    assert (part.targets, part.classes) == (LABELS[[5, 9]].tolist(), Pictures.classes)
