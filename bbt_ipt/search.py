"""The one search loop: it counts the budget, and checks the best point on dev as it goes."""

import math
from collections.abc import Callable

import numpy as np

from bbt_ipt.evaluation import Evaluator
from bbt_ipt.gradient import batch_rows
from bbt_ipt.optimizers.problem import Problem, prior
from bbt_ipt.progress import log, track
from bbt_ipt.protocols import Optimizer
from bbt_ipt.selection import Check
from bbt_ipt.settings import RunSettings
from bbt_ipt.subspace import Subspace

PRIOR_STRENGTH = 0.25
"""1 would be the training tasks' own spread, taken as a Gaussian prior."""
_DEV_CHECKS = 5
_BUDGET_PER_CODE = 6
_RANDOM_SUBSPACE_STEP = 1.0


class Search:
    def __init__(self, subspace: Subspace, evaluator: Evaluator, settings: RunSettings) -> None:
        self._subspace, self._evaluator, self._settings = subspace, evaluator, settings
        total = len(evaluator.train)
        self._batch = settings.batch_rows if (settings.batch_rows or total) < total else None
        self._targets = evaluator.train.targets
        has_prior = bool(subspace.tasks) and evaluator.loss_name != "metric"
        self.prior_weight = PRIOR_STRENGTH / total if has_prior else 0.0
        self.history: list[Check] = []
        self.curve: list[tuple[int, float]] = []
        """The lowest training loss after each generation, by evaluations spent."""
        self.best = np.zeros(subspace.dim)
        self._best_objective = math.inf
        self._best_evaluated: tuple[float, np.ndarray] | None = None

    @property
    def left(self) -> int:
        return self._settings.budget - self._evaluator.meter.cost.evaluations

    def begin(self) -> None:
        """Judges the centre, which is every method's start, and tries the likeliest training tasks' codes if asked."""
        self._evaluate(self.best[None])
        self._check_best()
        if self._settings.start != "codes":
            return
        codes = self._subspace.codes_like(self._evaluator.train.framing)[: self.left // _BUDGET_PER_CODE]
        if len(codes):
            self._evaluate(codes)
            self._check_best()

    def run(self, make_optimizer: Callable[[Problem], Optimizer]) -> None:
        settings = self._settings
        step_size = settings.step_size or (None if self._subspace.tasks else _RANDOM_SUBSPACE_STEP)
        optimizer = make_optimizer(
            Problem(
                self.best, self.left - 1, settings.seed, self._loss_of_scores, self.prior_weight,
                step_size, settings.population, rows_rotate=self._batch is not None,
            )
        )  # fmt: skip
        generation, checks_done = 0, 0
        with track(f"Searching with {settings.method}", settings.budget) as update:
            # One evaluation stays in reserve for the optimizer's last word.
            while self.left > 1:
                points = optimizer.ask()
                affordable = points[: self.left - 1]
                objectives, scores = self._evaluate(affordable, self._rows(generation))
                if len(affordable) == len(points):
                    optimizer.tell(points, objectives, scores)
                elif generation == 0:
                    log.info(
                        "The budget is too small for a generation of %d, so this is random search.",
                        len(points),
                    )
                generation += 1
                spent = settings.budget - self.left
                if self.left > 1 and (due := _DEV_CHECKS * spent // settings.budget) > checks_done:
                    checks_done = due
                    self._consider(optimizer.recommend())
                update(spent, f"loss {self._evaluator.lowest_train_loss:.3f}")
            if self.left:
                self._consider(optimizer.recommend())

    def _rows(self, generation: int) -> np.ndarray | None:
        if self._batch is None:
            return None
        rows = batch_rows(len(self._evaluator.train), self._batch, generation, self._settings.seed)
        self._targets = self._evaluator.train.targets[rows]
        return rows

    def _loss_of_scores(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._evaluator.smooth_loss(scores, self._targets)

    def _evaluate(self, points: np.ndarray, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        losses, scores = self._evaluator.evaluate(self._subspace.decode(points), rows)
        objectives = losses + prior(self.prior_weight, points)
        best = int(objectives.argmin())
        if rows is None and objectives[best] < self._best_objective:
            self.best, self._best_objective = points[best], float(objectives[best])
            self._best_evaluated = float(losses[best]), scores[best]
        self.curve.append((self._evaluator.meter.cost.evaluations, self._evaluator.lowest_train_loss))
        return objectives, scores

    def _consider(self, recommended: np.ndarray) -> None:
        if not np.array_equal(recommended, self.best):
            self._evaluate(recommended[None])
        self._check_best()

    def _check_best(self) -> None:
        if not self.history or self.history[-1].z != self.best.tolist():
            check = self._evaluator.check(self._subspace.decode(self.best[None])[0], self._best_evaluated)
            check.z = self.best.tolist()
            self.history.append(check)
