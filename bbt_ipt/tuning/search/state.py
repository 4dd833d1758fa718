"""What a search knows so far: its best point on the training rows, and every point that it has checked on dev."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.optimizers.protocol import Population, prior
from bbt_ipt.store.runs import Solution
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.objectives.base import Values
from bbt_ipt.tuning.search.budget import Budget

Callback = Callable[[dict[str, Any]], object]
"""Is told of each population."""


class Search:
    """It minimizes the evaluator's loss plus `prior_weight` times half the squared distance from `anchor`.

    With `approximate`, the backend may trade precision for speed in the passes that only steer the search.
    """

    def __init__(
        self,
        subspace: Subspace,
        evaluator: Evaluator,
        budget: Budget,
        *,
        prior_weight: float,
        approximate: bool,
        callback: Callback | None = None,
    ) -> None:
        self.subspace = subspace.to(evaluator.backend.device)
        self.evaluator = evaluator
        self.budget = budget
        self.prior_weight = prior_weight
        self.approximate = approximate
        self.best = np.zeros(subspace.dim)
        self.anchor = np.zeros(subspace.dim)
        self.history: list[DevCheck] = []
        self.lowest_loss = math.inf
        """On all the training shots, without the prior."""
        self.curve: list[tuple[int, float]] = []
        """The lowest loss after each population, by the budget spent."""
        self.best_objective = math.inf
        self._best_on_train: Values | None = None
        self._callback = callback
        self._reports = 0

    @property
    def losses_are_exact(self) -> bool:
        """Up to rounding. Those of the points that are checked on dev always are."""
        return not (self.approximate and self.subspace.approximates_by_omission)

    def candidates(self, points: np.ndarray) -> Adaptation:
        """For a pass that only steers the search."""
        return replace(self.subspace.decode(points), approximate=self.approximate)

    def start_at(self, *points: np.ndarray) -> None:
        """The best of these is the start. Unless that is the centre, the centre competes with it."""
        self.evaluate(np.array(points), self.evaluator.train)
        self.check_best()
        if self.best.any():
            self.consider(np.zeros_like(self.best))

    def evaluate(self, points: np.ndarray, rows: FramedRows) -> Population:
        """Only points that are evaluated on all the training rows can become the best."""
        losses, detail = self.evaluator.evaluate(self.candidates(points), rows)
        objectives = losses + prior(self.prior_weight, points - self.anchor)
        if rows is self.evaluator.train:
            self.lowest_loss = min(self.lowest_loss, float(losses.min()))
            best = int(objectives.argmin())
            if objectives[best] < self.best_objective:
                self.best = points[best]
                self.best_objective = float(objectives[best])
                self._best_on_train = Values(losses[best, None], None if detail is None else detail[best, None])
        self.curve.append((self.budget.spent, self.lowest_loss))
        if detail is None:  # an optimizer can then model only the loss itself
            return Population(points, objectives, losses[:, None, None], lambda loss: (loss.sum(), np.ones_like(loss)))
        loss_of_detail = partial(self.evaluator.objective.loss_of_detail, targets=rows.targets)
        return Population(points, objectives, detail, loss_of_detail)

    def losses_by_row(self, points: np.ndarray, numbers: Sequence[int], reserve: int = 0) -> np.ndarray:
        """[K, rows, parts] on some training rows, which count as their share of an evaluation."""
        rows = self.evaluator.train.take(numbers)
        passes = len(points) * len(rows)
        evaluations = math.ceil(passes / len(self.evaluator.train))
        self.budget.require(evaluations=evaluations, answers=passes, reserve=reserve)
        losses, detail = self.evaluator.evaluate(self.candidates(points), rows, evaluations)
        self.report(self.lowest_loss)
        if detail is None:
            return np.broadcast_to(losses[:, None, None], (len(points), len(rows), 1))
        return np.nan_to_num(-detail if self.evaluator.objective.detail_is_log_probs else detail, nan=np.inf)

    def losses_by_token(self, points: np.ndarray, rows: FramedRows, reserve: int = 0) -> np.ndarray:
        """[K, the tokens of the rows' references]. The rows count as their share of an evaluation."""
        evaluations = math.ceil(len(points) * len(rows) / len(self.evaluator.train))
        self.budget.require(evaluations=evaluations, reserve=reserve)
        candidates = self.candidates(points)
        self.evaluator.count(candidates, rows, evaluations)
        losses = self.evaluator.backend.token_losses(candidates, rows.inputs)
        self.report(self.lowest_loss)
        return np.nan_to_num(losses.astype(float), nan=np.inf)

    def consider(self, point: np.ndarray) -> bool:
        """Evaluates a point on all the training rows, and checks the best on dev. True if the point is better."""
        before = self.best
        if self.budget.can_judge and not np.array_equal(point, before):
            self.evaluate(point[None], self.evaluator.train)
        self.check_best()
        return self.best is not before

    def check_best(self) -> None:
        if self.history and self.history[-1].z == self.best.tolist():
            return
        best = self.subspace.decode(self.best[None])
        on_train = self._best_on_train
        if not self.losses_are_exact and not self.evaluator.objective.counts_answers:
            on_train = self.evaluator.evaluate(best, self.evaluator.train, evaluations=0)
        self.history.append(replace(self.evaluator.check(best, on_train), z=self.best.tolist()))

    def move_to(self, subspace: Subspace) -> None:
        """Goes on in a subspace that holds every point so far. They have 0 in any new coordinates."""
        added = subspace.dim - self.subspace.dim
        self.subspace = subspace
        self.best = np.pad(self.best, (0, added))
        self.anchor = np.pad(self.anchor, (0, added))
        self.history = [replace(check, z=[*(check.z or ()), *[0.0] * added]) for check in self.history]

    def anchor_at_best(self, prior_weight: float) -> None:
        """From now on it is the distance from the best point so far that costs."""
        assert self._best_on_train
        self.anchor = self.best.copy()
        self.prior_weight = prior_weight
        self.best_objective = float(self._best_on_train.losses[0])

    def chosen_solution(self) -> Solution:
        """What the dev rows would choose if the search ended now."""
        check = self.history[chosen(self.history)]
        return Solution(self.subspace.decode(np.array([check.z])), check.calibration)

    def report(self, loss: float | None) -> None:
        self._reports += 1
        if self._callback:
            self._callback(
                {
                    "generation": self._reports,
                    "evaluations": self.budget.spent,
                    "budget": self.budget.total,
                    "train_loss": loss,
                    "dev_score": self.history[-1].dev_score,
                    "seconds": self.evaluator.meter.seconds,
                }
            )
