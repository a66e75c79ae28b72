"""scikit-learn, XGBoost and Keras, recorded with no edit."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import accuracy_score, log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from tests.flower.recorder.client.nodes import node_of
from tracekit_flower import declare

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
Y = np.array([0, 1, 0, 2, 0] * 10)
DATA = {"volume": 50, "label_counts": {"0": 30, "1": 10, "2": 10}}
EVALUATION = {"eval_volume": 20, "eval_label_counts": {"0": 12, "1": 4, "2": 4}}


def seen(work, phase="train", examples=50):
    """The profile's values, which must all be exact, and the steps."""
    report = node_of(work, examples=examples).report(phase)
    assert "partial" not in report["profile"].pop("origins").values()
    return report["profile"] | ({} if report["steps"] is None else {"steps": report["steps"]})


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    return keras


def network(keras, loss="sparse_categorical_crossentropy", outputs=3):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(outputs, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.01), loss)
    return model


def in_batches(x=X, y=Y, epochs=3, model=None):
    model = model or SGDClassifier(learning_rate="constant", eta0=0.02, random_state=0)
    for epoch in range(epochs):
        for rows in np.split(np.random.default_rng(epoch).permutation(len(y)), range(16, len(y), 16)):
            model.partial_fit(x[rows], y[rows], classes=[0, 1, 2])
    return model


BATCHES = DATA | {"batch_size": 16, "epochs": 3, "steps": 12, "optimizer": "SGD", "learning_rate": 0.02}


def test_a_pipeline_gives_the_values_of_its_classifier():
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=3, warm_start=True))

    assert seen(lambda: model.fit(X, Y)) == DATA | {"epochs": 3, "optimizer": "LBFGS"}


def test_a_limit_that_a_fit_from_scratch_does_not_reach_is_no_number_of_epochs():
    assert seen(lambda: LogisticRegression(max_iter=1000).fit(X, Y)) == DATA | {"optimizer": "LBFGS"}


@pytest.mark.parametrize("examples", [50, 1])
def test_shuffled_batches_are_put_together_and_train_the_same_model(examples):
    models = []

    assert seen(lambda: models.append(in_batches()), examples=examples) == BATCHES
    assert models[0].coef_.tobytes() == in_batches().coef_.tobytes()


def test_equal_samples_are_each_counted():
    assert seen(lambda: in_batches(np.sign(X[:, :1]))) == BATCHES


def test_a_loop_that_stops_in_mid_epoch_has_only_a_part_of_the_labels():
    profile = node_of(lambda: in_batches(X[:30], Y[:30], epochs=1), examples=50).profile()

    assert (profile["volume"], profile["label_counts"]) == (50, {"0": 18, "1": 6, "2": 6})
    assert profile["origins"]["label_counts"] == "partial" and "epochs" not in profile


def test_a_loop_of_whole_passes_has_the_estimators_own_batch_size():
    model = MLPClassifier((3,), batch_size=20, learning_rate_init=0.05)

    found = seen(lambda: [model.partial_fit(X, Y, classes=[0, 1, 2]) for _ in range(2)])

    assert found == DATA | {"batch_size": 20, "epochs": 2, "steps": 6, "optimizer": "Adam", "learning_rate": 0.05}


@pytest.mark.parametrize("dummy", [(np.zeros((3, 4), "f"), [0, 1, 2]), (X[:1], Y[:1]), (X[:20] + 1, Y[:20])])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_fit_that_only_shapes_the_model_is_passed_over(dummy, method):
    def shaped():
        model = SGDClassifier(learning_rate="constant", eta0=0.02)
        is_whole = method == "fit" and len(dummy[1]) > 1
        return model.fit(*dummy) if is_whole else model.partial_fit(*dummy, classes=[0, 1, 2])

    assert seen(lambda: in_batches(model=shaped())) == BATCHES
    assert seen(shaped) == {}


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        KMeans(2),
        make_pipeline(SelectFromModel(LogisticRegression()), Ridge()),
    ],
)
def test_only_a_classifiers_target_is_counted(model):
    found = seen(lambda: model.fit(X, Y))

    assert found["volume"] == 50 and "label_counts" not in found


@pytest.mark.parametrize("helper", [StandardScaler(), RFE(LogisticRegression()), SelectFromModel(LogisticRegression())])
def test_scalers_and_selectors_are_no_training(helper):
    assert seen(lambda: helper.fit_transform(X, Y)) == seen(lambda: helper.fit(X, Y)) == {}


def test_an_evaluation_has_labels_only_if_the_framework_is_given_them():
    model, x, y = LogisticRegression().fit(X, Y), X[:20], Y[:20]

    assert seen(lambda: (model.score(x, y), model.score(X, Y)), "evaluate", 20) == EVALUATION
    assert seen(lambda: log_loss(y, model.predict_proba(x)), "evaluate", 20) == EVALUATION
    assert seen(lambda: (model.predict(x) == y).mean(), "evaluate", 20) == {"eval_volume": 20}
    assert seen(lambda: accuracy_score(y, Ridge().fit(X, Y).predict(x).round()), "evaluate", 20) == {"eval_volume": 20}


def test_scikit_learn_in_a_pytorch_app_changes_nothing():
    def work():
        model = torch.nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 10):
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        LogisticRegression().fit(X, Y % 2)

    assert seen(work).items() >= DATA.items()
    assert seen(lambda: accuracy_score(Y, Y), "evaluate") == {}


def test_a_declaration_wins():
    found = seen(lambda: (declare(epochs=9, labels=["a"] * 50), in_batches()))

    assert found == BATCHES | {"epochs": 9, "label_counts": {"a": 50}}


def test_xgboost_has_a_round_of_boosting_for_an_epoch():
    import xgboost as xgb

    params = {"objective": "multi:softprob", "num_class": 3, "eta": 0.1, "subsample": 0.5, "nthread": 1}
    train, test = xgb.DMatrix(X, Y), xgb.DMatrix(X[:20], Y[:20])
    boosted, boosters = DATA | {"epochs": 3, "steps": 3, "learning_rate": 0.1}, []
    classifier = xgb.XGBClassifier(n_estimators=3, learning_rate=0.1, n_jobs=1)

    assert seen(lambda: boosters.append(xgb.train(params, train, 3, evals=[(test, "test")]))) == boosted
    assert boosters[0].save_raw() == xgb.train(params, xgb.DMatrix(X, Y), 3).save_raw()
    assert seen(lambda: [boosters[0].update(train, 3 + round) for round in range(3)]) == boosted
    assert seen(lambda: make_pipeline(StandardScaler(), classifier).fit(X, Y)) == boosted
    assert "label_counts" not in seen(lambda: xgb.XGBRegressor(n_estimators=2, n_jobs=1).fit(X, Y))
    assert seen(lambda: boosters[0].eval_set([(test, "test")]), "evaluate", 20) == EVALUATION
    assert seen(lambda: boosters[0].predict(test), "evaluate", 20) == EVALUATION
    assert seen(lambda: classifier.score(X[:20], Y[:20]), "evaluate", 20) == EVALUATION


def test_keras_on_arrays_trains_the_same_model(keras):
    settings = {"optimizer": "Adam", "learning_rate": 0.01, "accumulation": 1}
    plain = network(keras)
    plain.fit(X, Y, 16, 2, verbose=0)
    model = network(keras)

    found = seen(lambda: model.fit(X, Y, 16, 2, verbose=0))

    assert found == DATA | settings | {"batch_size": 16, "epochs": 2, "steps": 8}
    assert model.get_weights()[0].tobytes() == plain.get_weights()[0].tobytes()
    assert seen(lambda: model.evaluate(X[:20], Y[:20], verbose=0), "evaluate", 20) == EVALUATION
    split = seen(lambda: [model.fit(X, Y, validation_split=0.6, verbose=0) for _ in range(2)])
    assert split == settings | {"volume": 20, "label_counts": EVALUATION["eval_label_counts"]} | {
        "batch_size": 32,
        "epochs": 2,
        "steps": 2,
    }
    one_hot = network(keras, keras.losses.CategoricalCrossentropy())
    assert seen(lambda: one_hot.fit(X, np.eye(3)[Y], verbose=0)).items() >= DATA.items()
    assert "label_counts" not in seen(lambda: network(keras, "mse", 1).fit(X, Y, verbose=0))


def test_keras_on_a_loader_or_a_data_set(keras):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, number):
            return X[16 * number : 16 * number + 16], Y[16 * number : 16 * number + 16]

    wanted = DATA | {"batch_size": 16, "epochs": 2, "steps": 8}
    for data in (Batches(), DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 16, shuffle=True)):
        model = network(keras)
        assert seen(lambda: model.fit(data, epochs=2, verbose=0)).items() >= wanted.items()  # noqa: B023
        found = seen(lambda: model.evaluate(data, verbose=0), "evaluate")  # noqa: B023
        assert found == {"eval_volume": 50, "eval_label_counts": DATA["label_counts"]}


@pytest.mark.slow
def test_a_framework_that_is_imported_in_mid_call_is_seen_and_no_other_is_loaded():
    code = """
import sys
from tests.flower.recorder.client.nodes import node_of

def work():
    from sklearn.linear_model import LogisticRegression
    LogisticRegression().fit([[n] for n in range(9)], [0, 1, 1] * 3)

assert "sklearn" not in sys.modules
assert node_of(work, examples=9).profile()["label_counts"] == {"0": 3, "1": 6}
assert not {"keras", "xgboost", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
