import gzip
import os
import urllib.error
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tracekit.errors import TracekitError
from tracekit_torch import MODELS, Job, Setup, evaluate, initial_weights, load_data, train
from tracekit_torch.workload import sources
from tracekit_torch.workload.data import _load
from tracekit_torch.workload.samples import for_cnn, for_mlp

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (30, 32, 32, 3), np.uint8)
GREY = RANDOM.integers(0, 256, (30, 28, 28), np.uint8)
LABELS = np.concatenate([np.arange(3).repeat(8), np.arange(3).repeat(2)])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    _load.cache_clear()


def load(data, model="cnn"):
    return load_data(Setup(str(data), model))


def content(data):
    splits = (data.train, data.test)
    return [(split.take(np.arange(len(split.targets))).tobytes(), split.targets.tolist()) for split in splits]


def npz(x=COLOUR, y=LABELS, name="data.npz", **replaced):
    np.savez(name, **{"x_train": x[:24], "y_train": y[:24], "x_test": x[24:], "y_test": y[24:], **replaced})
    return name


def idx(folder="idx", suffix=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, part in (("train", slice(24)), ("t10k", slice(24, None))):
        for kind, array in (("images-idx3", GREY[part]), ("labels-idx1", LABELS[part].astype(np.uint8))):
            raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            Path(folder, f"{split}-{kind}-ubyte{suffix}").write_bytes(gzip.compress(raw) if suffix else raw)
    return folder


def picture_folder(x=COLOUR, splits=("train", "test"), names="012"):
    for number, (picture, label) in enumerate(zip(x, LABELS, strict=True)):
        path = Path("pictures", splits[number >= 24], names[label], f"{number:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    return Path("pictures")


def test_grey_28x28_pictures_get_a_border_and_three_channels_for_the_cnn():
    expected = np.zeros((30, 3, 32, 32), np.uint8)
    expected[:, :, 2:30, 2:30] = GREY[:, None]
    assert (for_cnn(GREY[:, None]) == expected).all()


def test_the_mlp_sees_means_of_2x2_pixels():
    assert (for_mlp(GREY[:, None]) == np.rint(GREY.reshape(30, 14, 2, 14, 2).mean((2, 4))).reshape(30, 196)).all()


@pytest.mark.parametrize("size", [(8, 8), (64, 96), (16, 128)])
def test_other_sizes_are_resized_as_pillow_does(size):
    picture = Image.fromarray(COLOUR[0]).resize(size)
    ours = for_cnn(np.asarray(picture).transpose(2, 0, 1)[None])[0].transpose(1, 2, 0)
    assert np.abs(ours - np.asarray(picture.resize((32, 32), Image.Resampling.BOX), int)).max() <= 1


def test_colour_turns_grey_as_pillow_does():
    small = COLOUR[0, :14, :14]
    grey = np.asarray(Image.fromarray(small).convert("L"), int)
    assert np.abs(for_mlp(small.transpose(2, 0, 1)[None]) - grey.ravel()).max() <= 1


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "x",
    [
        COLOUR.transpose(0, 3, 1, 2),
        COLOUR / 255,
        (COLOUR / 255).astype(np.float16),
        COLOUR.astype(np.float32),
        COLOUR.astype(np.int64),
        COLOUR / 127.5 - 1,
        np.concatenate([COLOUR, np.full_like(COLOUR[..., :1], 255)], axis=3),
        np.asfortranarray(COLOUR),
    ],
    ids=["NCHW", "0-1", "half", "0-255", "int64", "centred", "RGBA", "Fortran"],
)
def test_the_same_pictures_saved_another_way_are_the_same_data(x, model):
    clean, other = load(npz(name="clean.npz"), model), load(npz(x), model)
    assert (other.name, content(other)) == (clean.name, content(clean))


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (LABELS[:, None], "012"),
        (LABELS.astype(float), "012"),
        (np.eye(3)[LABELS], "012"),
        (np.array([-1, 2, 10])[LABELS], ["-1", "2", "10"]),
        (np.array(["2", "10", "30"])[LABELS], ["2", "10", "30"]),
        (np.float32([0.1, 1, 1.5])[LABELS], ["0.1", "1", "1.5"]),
        (np.array(["ant", "bee", "猫"])[LABELS], ["ant", "bee", "猫"]),
        (np.array([b"ant", b"bee", b"cat"])[LABELS], ["ant", "bee", "cat"]),
    ],
)
def test_labels_of_any_kind_become_class_numbers(y, classes):
    data = load(npz(y=y))
    assert data.classes == tuple(classes)
    assert [*data.train_targets, *data.test_targets] == LABELS.tolist()


def test_a_class_that_one_split_lacks_keeps_its_number():
    data = load(npz(y_test=np.array([2, 2, 2, 7, 7, 7])))
    assert (data.classes, data.test_targets.tolist()) == (("0", "1", "2", "7"), [2, 2, 2, 3, 3, 3])


def test_feature_vectors_in_any_unit_are_learnt_by_the_mlp_and_refused_by_the_cnn():
    x = np.column_stack([np.eye(3)[LABELS] * (1e6, 1, 1e-6) + 5, np.ones(30)])
    setup = Setup(npz(x), "mlp")
    (outcome,) = train(setup, [Job(initial_weights(setup, 0), np.arange(24), 4, 20, 0)])
    assert evaluate(setup, outcome.weights).accuracy == 1
    with pytest.raises(TracekitError, match="Use --model mlp"):
        load("data.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y_train": LABELS[:5]}, r"24 training samples, but labels of shape \(5,\)"),
        ({"x_test": COLOUR[:0], "y_test": LABELS[:0]}, "no test samples"),
        ({"x_test": COLOUR[24:, :8]}, "a test sample"),
        ({"x_test": COLOUR[24:] / 255}, "training pixels go up to 255 and its test pixels to 1"),
        ({"x": COLOUR * np.nan}, "finite numbers"),
        ({"x": np.array(["a"] * 30)}, "finite numbers"),
        ({"x": np.zeros((30, 5, 5, 5))}, "neither a vector nor"),
        ({"y": LABELS * np.nan}, "labels must all be"),
        ({"y": np.ones((30, 3))}, "one label"),
    ],
)
def test_arrays_that_make_no_data_set_are_refused_with_the_cause(arrays, message):
    with pytest.raises(TracekitError, match=rf"data\.npz.*{message}"):
        load(npz(**arrays))


def test_an_npz_is_never_unpickled():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    with pytest.raises(TracekitError, match="holds Python objects"):
        load(npz(y_train=np.array([Trap()] * 24)))
    assert not Path("sprung").exists()


def test_an_npz_with_other_names_says_what_it_holds():
    np.savez("data.npz", X_train=COLOUR, labels=LABELS)
    with pytest.raises(TracekitError, match=r"no y_train, x_test, y_test \(it holds X_train, labels\)"):
        load("data.npz")


@pytest.mark.parametrize("kept", [0, 10, 5000])
def test_a_cut_npz_is_a_clear_error(kept):
    Path("data.npz").write_bytes(Path(npz()).read_bytes()[:kept])
    with pytest.raises(TracekitError, match=r"Cannot read .*data\.npz"):
        load("data.npz")


@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_source_gives_the_same_data_under_one_name(model):
    idx("both")
    idx("MNIST-like/raw")
    sources = [npz(GREY), idx(), idx("packed", ".gz"), idx("both", ".gz"), "MNIST-like", picture_folder(GREY)]
    first, *others = (load(source, model) for source in sources)
    assert all((data.name, content(data)) == (first.name, content(first)) for data in others)
    assert first.name.startswith("custom-")
    assert load(npz(GREY[::-1], name="other.npz"), model).name != first.name


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_cut_or_missing_idx_file_is_named(suffix):
    path = Path(idx(suffix=suffix), f"t10k-images-idx3-ubyte{suffix}")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(TracekitError, match=r"Cannot read .*t10k-images"):
        load("idx")
    path.unlink()
    with pytest.raises(TracekitError, match="no idx file of test images"):
        load("idx")


def test_idx_files_of_several_data_sets_in_one_folder_are_refused():
    Path(idx(), "emnist-digits-train-images-idx3-ubyte").touch()
    with pytest.raises(TracekitError, match="several data sets"):
        load("idx")


@pytest.mark.parametrize("splits", [("train", "test"), ("Training", "val")])
def test_stray_files_in_a_picture_folder_are_ignored(splits):
    folder = picture_folder(splits=splits)
    for stray in ("README.md", "{}/Thumbs.db", "{}/0/._00.png", "{}/0/.ipynb_checkpoints/1.png", "{}/notes/a.txt"):
        (folder / stray.format(splits[0])).parent.mkdir(exist_ok=True)
        (folder / stray.format(splits[0])).write_text("stray")
    assert content(load(folder)) == content(load(npz()))


@pytest.mark.parametrize("splits", [("", ""), ("train", "train")])
def test_without_a_test_folder_every_fifth_picture_of_a_class_is_held_out(splits):
    data = load(picture_folder(splits=splits, names=["bus", "test", "train"]))
    assert data.classes == ("bus", "test", "train")
    assert (np.bincount(data.train_targets).tolist(), np.bincount(data.test_targets).tolist()) == ([8] * 3, [2] * 3)
    assert (data.test.take(np.arange(2)).transpose(0, 2, 3, 1) == COLOUR[[4, 25]]).all()


def test_pictures_of_mixed_depth_size_and_rotation_load_as_they_look():
    folder = picture_folder() / "train" / "0"
    Image.fromarray(GREY[0].astype(np.uint16) * 257).save(folder / "00.png")
    Image.fromarray(COLOUR[1].repeat(2, 0).repeat(3, 1)).convert("RGBA").save(folder / "01.png")
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(COLOUR[2, ::-1, ::-1]).save(folder / "02.png", exif=exif)
    pictures = load("pictures").train.take(np.arange(3))
    assert (pictures[0] == for_cnn(GREY[:1, None])).all()
    assert (pictures[1:].transpose(0, 2, 3, 1) == COLOUR[1:3]).all()


def test_a_broken_picture_is_named():
    (picture_folder() / "test" / "1" / "broken.jpg").write_text("no picture")
    with pytest.raises(TracekitError, match=r"broken\.jpg"):
        load("pictures")


def test_pictures_are_decoded_once_until_one_changes(monkeypatch):
    decoded, decode = [], sources._decoded
    monkeypatch.setattr(sources, "_decoded", lambda path: decoded.append(path) or decode(path))
    folder = picture_folder()
    first = load(folder)
    assert (load(folder, "mlp").name, len(decoded)) == (first.name, 30)
    Image.fromarray(COLOUR[0] * 0).save(folder / "train" / "0" / "00.png")
    assert not load(folder).train.take(np.arange(1)).any()
    assert len(list(Path("cache").rglob("*.npz"))) == 1


def test_a_cache_that_cannot_be_written_costs_only_time():
    Path("cache").write_text("a file in the way")
    assert len(load(picture_folder()).train_targets) == 24


def test_a_relative_path_holds_in_another_working_directory(monkeypatch):
    setup = Setup(npz(), "mlp")
    monkeypatch.chdir(idx())
    assert len(load_data(setup).train_targets) == 24


@pytest.mark.parametrize(
    ("data", "message"),
    [("imagenet", "--data takes cifar10"), ("", "--data takes"), ("custom-12345678", "--data PATH"), (".", "Lay pict")],
)
def test_data_that_is_not_there_says_what_to_pass(data, message):
    with pytest.raises(TracekitError, match=message):
        load(data)


@pytest.mark.skipif(not sources.DEBIAN_FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist_is_known_by_name_and_by_folder():
    for data in (load("FashionMNIST"), load(sources.DEBIAN_FASHION)):
        assert (data.name, data.classes[9], data.train_targets[0]) == ("fashion-mnist", "Ankle boot", 9)
        assert (len(data.train_targets), data.central) == (60_000, 10_000)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments, **options):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", refuse)


@pytest.mark.parametrize("name", ["mnist", "CIFAR-10", "cifar100"])
def test_a_failed_download_says_what_to_do(name, offline, capsys):
    with pytest.raises(TracekitError, match=r"Cannot download .*no network.*--data synthetic"):
        load(name)
    assert not capsys.readouterr().out


def test_a_data_set_that_torchvision_has_fetched_is_read(offline):
    data = load(idx("cache/tracekit/downloads/MNIST/raw"))
    assert (load("mnist").name, content(load("mnist"))) == ("mnist", content(data))
