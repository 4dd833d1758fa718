"""bbt_ipt.Classifier among scikit-learn's tools."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import tiny
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import bbt_ipt
from bbt_ipt.tuning.methods import setting_fields

X = [f"{n} {'great ' * 4 if n % 2 else 'red ' * 4}" for n in range(24)]
Y = np.arange(24) % 2


@pytest.fixture
def classifier(adapters):
    return bbt_ipt.Classifier(subspace=adapters, budget=10)


@pytest.mark.parametrize("classes", [(2, 10), (False, True), ("a_b", "Z"), (-1.0, 1.0)])
def test_labels_keep_their_type_and_order(classifier, classes):
    y = np.array(classes)[Y]
    predicted = classifier.fit(X, y).predict(X)
    np.testing.assert_array_equal(classifier.classes_, np.unique(y), strict=True)
    assert predicted.dtype == y.dtype
    assert (predicted == y).mean() == classifier.score(X, y) > 0.9
    np.testing.assert_array_equal(classifier.classes_[classifier.predict_proba(X).argmax(1)], predicted)


def test_it_uses_every_row_and_claims_no_test_score(classifier, cli):
    tuned = classifier.fit(pd.DataFrame({"body": X}), pd.Series(Y)).tuned_
    assert (tuned.record["rows"]["train"] + tuned.record["rows"]["dev"], tuned.record["test_score"]) == (24, None)
    cli("inspect", tuned.save("run"), "--no-plot")
    assert "test rows its" not in (tuned.export("adapter") / "README.md").read_text()
    assert bbt_ipt.load("adapter").predict(X) == list(map(str, classifier.predict(X)))


def test_clone_pipeline_cross_validation_and_grid_search(classifier):
    assert is_classifier(classifier)
    with pytest.raises(NotFittedError):
        classifier.predict(X)
    assert clone(classifier).set_params(seed=3).get_params()["seed"] == 3
    pipeline = make_pipeline(FunctionTransformer(np.char.lower), classifier)
    assert cross_val_score(pipeline, X, Y, cv=2, scoring="roc_auc", error_score="raise").min() > 0.8
    grid = GridSearchCV(classifier, {"budget": np.array([1, 9])}, cv=2, error_score="raise").fit(X, Y)
    assert grid.best_estimator_.tuned_.record["config"]["budget"] == grid.best_params_["budget"]


def test_it_and_a_tuned_run_survive_pickling(classifier, run):
    for fitted in (classifier.fit(X, Y), bbt_ipt.load(run)):
        expected = fitted.predict_proba(X)
        joblib.dump(fitted, "saved")
        for twin in (pickle.loads(pickle.dumps(fitted)), joblib.load("saved")):
            np.testing.assert_allclose(twin.predict_proba(X), expected, atol=1e-6)


def test_it_takes_tunes_keywords_and_tunes_an_adapter_by_default(model):
    about_files = {"label_column", "encoding", "header", "kind", "test_rows"}
    assert set(setting_fields()) - about_files <= set(bbt_ipt.Classifier().get_params())
    assert bbt_ipt.Classifier(model=model, budget=1).fit(X, Y).tuned_.record["config"]["tune"] == "adapter"
    assert bbt_ipt.Classifier(model=model, method="readout").fit(X, Y).tuned_.record["method"] == "readout"


@pytest.mark.parametrize("optimizer", ["cma", "adam"])
def test_the_callback_hears_of_every_generation(subspace, optimizer):
    heard = []
    bbt_ipt.tune(tiny.reviews(20), subspace=subspace, optimizer=optimizer, budget=30, callback=heard.append)
    assert [own["generation"] for own in heard] == list(range(1, len(heard) + 1))
    assert 0 < heard[0]["evaluations"] < heard[-1]["evaluations"] <= heard[-1]["budget"] == 30
    assert heard[-1]["train_loss"] > 0
