import dask.array as da
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from dkt.classify.estimator import MeanSGDClassifier
from dkt.core.errors import InputError
from dkt.learning.calibration import calibration_error


@parametrize_with_checks([MeanSGDClassifier(epochs=5)])
def test_scikit_learn_accepts_the_estimator(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or one of the checks is skipped
    check(estimator)


def sorted_by_class(load):
    x, y = load(return_X_y=True)
    x, test_x, y, test_y = train_test_split(x, y, random_state=0)
    order = np.argsort(y)
    return x[order], y[order], test_x, test_y


@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
def test_raw_sorted_features_train_as_well_as_a_converged_svm_on_clean_ones(load):
    x, y, test_x, test_y = sorted_by_class(load)
    reference = make_pipeline(StandardScaler(), LinearSVC(C=0.1)).fit(x, y).score(test_x, test_y)

    model = MeanSGDClassifier().fit(1e6 * x + 5e6, y)

    test_x = 1e6 * test_x + 5e6
    assert model.score(test_x, test_y) > reference - 0.02
    linear = np.squeeze(test_x @ model.coef_.T + model.intercept_)
    np.testing.assert_allclose(model.decision_function(test_x), linear)


def test_rows_of_random_lengths_are_levelled():
    x, y, test_x, test_y = sorted_by_class(load_digits)
    random = np.random.default_rng(0)
    x, test_x = (rows * random.lognormal(0, 2, (len(rows), 1)) for rows in (x, test_x))
    assert MeanSGDClassifier().fit(x, y).score(test_x, test_y) > 0.93


def test_dask_arrays_train_on_the_workers_and_predict_lazily(client, tmp_path):
    x, y, test_x, test_y = sorted_by_class(load_digits)
    y[::2], test_y[::2] = y[::2] + 10, test_y[::2] + 10  # codes whose text sorts otherwise
    names = np.array([f"digit {i % 10}, half {i // 10}" for i in range(20)])
    model = MeanSGDClassifier(regularization=1e-4, step=1, balance=5, epochs=3, scratch=tmp_path)

    model.fit(da.from_array(x, (300, 40)), da.from_array(names[y], 500))
    answers = model.predict(da.from_array(test_x, (100, 40)))

    assert isinstance(answers, da.Array)
    assert np.array_equal(answers.compute(), model.predict(test_x))
    assert np.mean(answers.compute().astype("U7") == names[test_y].astype("U7")) > 0.9
    assert not list(tmp_path.iterdir())


def test_one_class_is_refused():
    with pytest.raises(InputError, match="only one class"):
        MeanSGDClassifier().fit(np.eye(3), ["a"] * 3)


@pytest.mark.parametrize("classes", [2, 4])
def test_probabilities_are_as_sure_as_the_answers_are_right(classes):
    labels = np.arange(3000) % classes
    rows = np.random.default_rng(0).normal(np.eye(classes, 6)[labels], 0.7)
    model = MeanSGDClassifier(epochs=3).fit(rows[:1500], labels[:1500])
    shares = model.predict_proba(rows[1500:])
    assert shares.argmax(axis=1).tolist() == model.predict(rows[1500:]).tolist()
    assert calibration_error(shares, labels[1500:]) < 0.08
    lazy = model.predict_proba(da.from_array(rows[1500:], chunks=400))
    np.testing.assert_allclose(lazy.compute(), shares)
