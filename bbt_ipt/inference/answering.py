"""Turns rows into a run's answers, and an answer into the fields that users are given."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.protocol import Backend, Expected
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.adaptation import Adaptation, Adapters, Loras, Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Decoding, Framing, Generated
from bbt_ipt.core.run_settings import ModelSettings
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.store.runs import Run
from bbt_ipt.store.subspaces import subspace_of_run
from bbt_ipt.tasks.cells import json_text
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tasks.unreadable import warn_if_unreadable
from bbt_ipt.tuning.loading import predictor_of
from bbt_ipt.tuning.methods import find_method
from bbt_ipt.tuning.methods.lora import factors_of
from bbt_ipt.tuning.predictors import ROWS_AT_ONCE, ModelPredictor, Predictor
from bbt_ipt.tuning.rewards.built_in import is_built_in
from bbt_ipt.tuning.rewards.calling import Rewards


class Answer(NamedTuple):
    """An empty row has no prediction, and generated text has no probabilities."""

    prediction: str | None = None
    probabilities: np.ndarray | None = None
    candidates: tuple[str, ...] = ()
    generated: Generated | None = None

    @property
    def confidence(self) -> float | None:
        return None if self.probabilities is None else float(self.probabilities.max())


def _built_in_rewards(run: Run) -> Rewards | None:
    """A record never makes us run code or open a file, since it may be anyone's."""
    names = [reward.name for reward in run.record.rewards]
    if not names or not all(is_built_in(name) and not name.startswith("schema") for name in names):
        return None
    return Rewards.given(names, [reward.weight for reward in run.record.rewards])


def _expected(run: Run, compute: Compute) -> Expected | None:
    """A server that returns only text may hold the run's own LoRA, or the subspace that it is a point of."""
    placement = compute.placement
    record = run.record
    tuned = run.solution.adaptation
    if not placement.row.only_text:
        return None
    if record.framing.kind != "generation":
        placement.require("score", f"A {record.framing.kind} run", "Serve it with `bbt-ipt serve`")
    if record.prompt_length or (isinstance(tuned, Adapters) and not tuned.everywhere):
        placement.require("prompt" if record.prompt_length else "adapter", "This run", "Serve it with `bbt-ipt serve`")
    subspace = None
    if record.subspace and not record.subspace.measured_dim:
        with suppress(BbtIptError):  # the run's own LoRA needs none
            subspace = subspace_of_run(run)
    return Expected(
        record.model, subspace, record.checksum, not tuned.changes_nothing or bool(factors_of(run.solution.weights))
    )


class Answerer:
    """The model is loaded when it is first needed."""

    def __init__(
        self, run: Run, compute: Compute, max_new_tokens: int | None = None, rewards: Rewards | None = None
    ) -> None:
        self.run = run
        self.rewards = rewards or _built_in_rewards(run)
        self.framing = run.record.framing
        if max_new_tokens is not None:
            self.framing = replace(
                self.framing, max_new_tokens=ModelSettings.given(max_new_tokens=max_new_tokens).max_new_tokens or 1
            )
        self.record = run.record
        self._solution = run.solution
        self._row = find_method(run.record.method)
        self._source = ModelSource(
            compute,
            run.record.model,
            sentences=run.record.sentence_model,
            rewards=self.rewards,
            expected=_expected(run, compute),
        )
        self._has_warned = False

    def load(self) -> Predictor:
        return self._predictor

    def answers(self, rows: Iterable[Row]) -> Iterator[Answer]:
        rows = iter(rows)
        while chunk := list(islice(rows, ROWS_AT_ONCE)):
            part = FramedRows(self.framing, tuple(map(self._told, (row for row in chunk if row.text))))
            answers = iter(self._answer_part(part) if part.rows else ())
            yield from (next(answers) if row.text else Answer() for row in chunk)

    def untuned_answers(self, rows: Sequence[Row], framing: Framing | None = None) -> list[str]:
        return self._untuned(FramedRows(framing or self.framing, tuple(rows))).predictions

    @property
    def untuned_backend(self) -> Backend:
        return self._source.backend

    @property
    def plain_predictor(self) -> ModelPredictor | None:
        """None for a method that does more than generate, such as best-of-n."""
        return self._predictor if isinstance(self._predictor, ModelPredictor) else None

    def local_writer(self, is_tuned: bool) -> tuple[FrozenModel, Adaptation] | None:
        """The model in this process, and what is in force on it, if that is all there is to the run's answers."""
        plain = self.plain_predictor if is_tuned else self._untuned
        return (plain.backend.model, plain.adaptation) if plain and isinstance(plain.backend, LocalBackend) else None

    def whole_answer(self, row: Row, decoding: Decoding, is_tuned: bool) -> Generated:
        rows = FramedRows(replace(self.framing, max_new_tokens=decoding.max_new_tokens), (self._told(row),))
        plain = self.plain_predictor if is_tuned else self._untuned
        if plain is None:
            return self._predictor(rows).generated[0]
        return plain.backend.generate(plain.adaptation, rows.framing.inputs([row.example()]), decoding)[0][0]

    @property
    def _untuned(self) -> ModelPredictor:
        return ModelPredictor(self.untuned_backend, Prompts.none(self.record.model.hidden_size))

    @staticmethod
    def _told(row: Row) -> Row:
        """A reward that is called while predicting is told of no other column, unless the row was read for it."""
        return (
            row if row.columns else row._replace(columns=json_text({"as_messages": bool(row.earlier), "columns": {}}))
        )

    def field_names(self, top_k: int | None) -> tuple[str, ...]:
        if self.framing.kind == "generation":
            return "prediction", "cut"
        return ("prediction", "confidence", "top") if top_k else ("prediction", "confidence")

    def fields(self, top_k: int | None = None, abstain: float | None = None) -> Callable[[Answer], dict[str, Any]]:
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k >= 1):
            raise BbtIptError(f"--top-k is {top_k!r}. Give a whole number of at least 1.")
        if (top_k or abstain) and self.record.framing.kind == "generation":
            raise BbtIptError("Generated text has no probabilities. Leave out --top-k and --abstain.")
        names = self.field_names(top_k)
        least = self._least_confidence(abstain)

        def fields(answer: Answer) -> dict[str, Any]:
            prediction, odds, candidates, generated = answer
            if generated:
                marks = {"shortened": True} if generated.shortened else {}
                return {"prediction": prediction, "cut": generated.cut, **marks}
            if odds is None:
                return dict.fromkeys(names) | {"prediction": prediction}
            best = np.argsort(-odds[: len(candidates)], kind="stable")[: top_k or 0]
            top = [{"label": candidates[n], "probability": round(float(odds[n]), 4)} for n in best]
            values = (prediction if odds.max() >= least else None, round(float(odds.max()), 4), top)
            return dict(zip(names, values, strict=False))

        return fields

    def _least_confidence(self, rate: float | None) -> float:
        if rate is not None and not 0 <= rate < 1:
            raise BbtIptError(f"--abstain is {rate}. Give the share of ordinary rows to decline, such as 0.05.")
        if not rate:
            return 0.0
        quantiles = self.record.confidence_quantiles
        if not quantiles:
            raise BbtIptError(
                "--abstain sets its threshold on held-back rows, and this run noted none. "
                "Tune it again with the readout, or with rows enough for a dev set."
            )
        return float(np.quantile(quantiles, rate))

    def _answer_part(self, rows: FramedRows) -> list[Answer]:
        predictions, logits, _, generated = self._predictor(rows)
        if self._row.needs != "encoder":
            backend = self._source.backend
            backend.forget()
            self._has_warned = self._has_warned or warn_if_unreadable(backend.spell(rows.texts), backend.info.name)
        odds = softmax(logits, axis=-1) if logits.size else [None] * len(rows)
        made = generated or repeat(None)
        return list(map(Answer, predictions, odds, map(rows.answers, rows.rows), made))

    @cached_property
    def _predictor(self) -> Predictor:
        compute = self._source.compute
        if self._row.trains_weights and not self._solution.weights:
            raise BbtIptError("This run kept no weights. Repeat its sweep with --keep-weights.")
        if compute.placement.row.only_text and (factors := factors_of(self._solution.weights)):
            return ModelPredictor(self._source.backend, Loras.of(factors))
        if self._row.changes_model and compute.placement.row.place:
            raise BbtIptError(f"A {self.record.method} run has weights of its own and runs here. Leave out --backend.")
        return predictor_of(self._row, self._solution, self._source)
