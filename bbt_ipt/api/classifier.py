"""A scikit-learn estimator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bbt_ipt.api.keywords import PathLike
from bbt_ipt.api.planning import plan
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.settings import check_choice
from bbt_ipt.tasks.cells import as_label
from bbt_ipt.tasks.objects import labels_of
from bbt_ipt.tuning import methods


@dataclass(kw_only=True, repr=False, eq=False)
class Classifier(ClassifierMixin, BaseEstimator):
    """Classifies texts. The parameters are the keywords of `tune`, where None stands for the default.

    Three defaults differ from `tune`'s. Every row is used, none is held out for testing, and an adapter is tuned
    unless a parameter speaks of prompts. `method` names a baseline, such as "readout", in place of a search.
    After `fit`, `tuned_` can save and export the run.
    """

    model: Any = None
    tokenizer: Any = None
    optimizer: object = None
    method: str | None = None
    tune: str | None = None
    subspace: PathLike | None = None
    shots: int | Literal["all"] = "all"
    seed: int | None = None
    budget: int | None = None
    instruction: str | None = None
    template: str | None = None
    label_words: Mapping[Any, str] | None = None
    text_columns: str | Sequence[str] | None = None
    metric: str | None = None
    max_tokens: int | None = None
    readout: bool | None = None
    sentence_model: str | None = None
    calibrate: bool | None = None
    loss: str | None = None
    dim: int | None = None
    layers: int | None = None
    prompt_length: int | None = None
    start: str | None = None
    population: int | None = None
    step_size: float | None = None
    batch_rows: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    init: PathLike | None = None
    probe_model: str | None = None
    callback: Callable[[dict[str, Any]], object] | None = None
    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    revision: str | None = None
    device_map: str | None = None
    backend: str | None = None
    workers: int | None = None
    cuda_graphs: bool | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        return tags

    def fit(self, X: object, y: object) -> Self:
        labels, options = list(labels_of(y)), self.get_params(deep=False)
        optimizer, callback = options.pop("optimizer") or "surrogate", options.pop("callback")
        if self.method and self.optimizer:
            raise BbtIptError("method and optimizer both say what is run. Give one of them.")
        own = None if isinstance(optimizer, str) else optimizer
        method = self.method or (methods.OWN_OPTIMIZER if own else optimizer)
        if not own:
            check_choice("method", method, (*methods.optimizer_names(), *methods.baseline_names()))
        kind_is_open = not (self.tune or self.prompt_length or self.init or self.subspace not in (None, "random"))
        options |= {"method": method, "kind": "classification"}
        options |= {"tune": "adapter"} if kind_is_open and methods.find_method(method).searches else {}
        self.tuned_ = plan(X, labels, None, options, holds_out=False, own_optimizer=own, callback=callback).run()
        given = {as_label(label): label for label in reversed(labels) if not isinstance(label, list)}
        classes = [given[label] for label in self.tuned_.labels]
        is_mixed = len({isinstance(own, str) for own in classes}) > 1
        self._columns = sorted(range(len(classes)), key=lambda n: str(classes[n]) if is_mixed else classes[n])
        self.classes_ = np.array([classes[n] for n in self._columns], dtype=object if is_mixed else None)
        return self

    def predict_proba(self, X: object) -> np.ndarray:
        """In the order of `classes_`. A row without text gives every class the same."""
        check_is_fitted(self)
        odds = self.tuned_.predict_proba(X)[:, self._columns]
        if empty := int(np.isnan(odds[:, 0]).sum()):
            log.warning("%d rows have no text. scikit-learn wants a class for each, so they get the first.", empty)
        return np.nan_to_num(odds, nan=1 / len(self.classes_))

    def predict(self, X: object) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]
