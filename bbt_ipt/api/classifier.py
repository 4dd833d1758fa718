"""A scikit-learn estimator."""

from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from bbt_ipt.api.keywords import PLACEMENT, READING
from bbt_ipt.api.planning import plan_call
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.settings import check_choice
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.tasks.cells import as_label
from bbt_ipt.tasks.objects import labels_of
from bbt_ipt.tuning import methods

_ABOUT_FILES = {"label_column", "encoding", "header", "kind", "test_rows", "shots"}
_KEYWORDS = sorted({"optimizer", "callback", *READING, *PLACEMENT, *methods.setting_fields()} - _ABOUT_FILES)
# scikit-learn reads an estimator's parameters from its constructor's signature.
_Parameters: Any = make_dataclass(
    "_Parameters",
    [("shots", Any, "all"), *((name, Any, None) for name in _KEYWORDS)],
    kw_only=True,
    repr=False,
    eq=False,
)


def _check_not_encoded(labels: list[Any], label_words: Any) -> None:
    """Some of scikit-learn's helpers turn labels into 0, 1, 2 before we see them."""
    if not all(isinstance(label, int | np.integer) and not isinstance(label, bool) for label in labels):
        return
    cause = "The labels came as numbers, which scikit-learn may have encoded them into, in their sorted order."
    if not label_words:
        log.warning("%s The model reads words better: give label_words={0: 'first', 1: 'second'}.", cause)
    elif isinstance(label_words, Mapping) and not any(str(key).lstrip("-").isdigit() for key in label_words):
        by_number = dict(enumerate(label_words[key] for key in sorted(label_words)))
        raise BbtIptError(f"{cause} Give label_words by those numbers, as in {by_number}.")


class Classifier(ClassifierMixin, BaseEstimator, _Parameters):
    """Classifies texts. The parameters are the keywords of `tune`, where None stands for the default.

    Two defaults differ from `tune`'s: every row is used, and none is held out for testing. `method` names a baseline,
    such as "readout", in place of a search. After `fit`, `tuned_` can save and export the run.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        return tags

    def fit(self, X: object, y: object) -> Self:
        labels = list(labels_of(y))
        options = self.get_params(deep=False)
        optimizer = options.pop("optimizer") or "surrogate"
        callback = options.pop("callback")
        if self.method and self.optimizer:
            raise BbtIptError("method and optimizer both say what is run. Give one of them.")
        custom = None if isinstance(optimizer, str) else optimizer
        method = self.method or (methods.OWN_OPTIMIZER if custom else optimizer)
        if not custom:
            check_choice("method", method, (*methods.optimizer_names(), *methods.baseline_names()))
        _check_not_encoded(labels, self.label_words)
        options |= {"method": method, "kind": "classification"}
        self.tuned_ = plan_call(
            X, labels, None, options, holds_out=False, user_code=UserCode(custom, None, callback)
        ).run()
        given = {as_label(label): label for label in reversed(labels) if not isinstance(label, list)}
        classes = [given[label] for label in self.tuned_.labels]
        is_mixed = len({isinstance(label, str) for label in classes}) > 1
        self._columns = sorted(range(len(classes)), key=lambda n: str(classes[n]) if is_mixed else classes[n])
        self.classes_ = np.array([classes[n] for n in self._columns], dtype=object if is_mixed else None)
        return self

    def predict_proba(self, X: object) -> np.ndarray:
        """In the order of `classes_`. A row without text gives every class the same."""
        check_is_fitted(self)
        odds = self.tuned_.predict_proba(X)[:, self._columns]
        empty = int(np.isnan(odds[:, 0]).sum())
        if empty:
            log.warning("%d rows have no text. scikit-learn wants a class for each, so they get the first.", empty)
        return np.nan_to_num(odds, nan=1 / len(self.classes_))

    def predict(self, X: object) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: object, y: object, sample_weight: Any = None) -> float:
        """Accuracy. Labels are compared as `fit` read them, so a date equals itself in any type."""
        names = np.array(self.tuned_.labels)[self._columns][self.predict_proba(X).argmax(1)]
        return float(accuracy_score(list(map(as_label, labels_of(y))), names, sample_weight=sample_weight))
