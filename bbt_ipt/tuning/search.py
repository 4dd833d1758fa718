"""The one search loop: it counts the budget, and checks the best point on dev as it goes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bbt_ipt.core.progress import log, track
from bbt_ipt.core.records import Kind
from bbt_ipt.core.run_settings import SubspaceSettings
from bbt_ipt.measures.losses import movement
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.optimizers.protocol import Optimizer, Population, Problem, prior
from bbt_ipt.store.runs import Solution
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.gradient import batch_rows
from bbt_ipt.tuning.objectives.base import Values
from bbt_ipt.tuning.trial import Callback, IsFutile

MOST_JUDGED_ROWS = 256
ROTATING_ROWS = 96
_BUDGET_PER_CODE = 6
_UNIT_PROBES = 7
_LEAST_MOVEMENT = 1e-3
_RANDOM_SUBSPACE_STEP = 1.0
_ANSWERED_ROWS = 4
_COSTLY_DEV_CHECKS = 2


class OutOfBudget(Exception):
    pass


class SearchRules(NamedTuple):
    """What users don't set. The experiments that choose these defaults do."""

    prior_strength: float = 0.25
    """1 would be the training tasks' own spread, taken as a Gaussian prior."""
    dev_checks: int = 5
    adapter_prior_strength: float = 3.0
    reach: float = 1.4
    """In an adapter subspace, a standard normal z moves the log-probabilities by this much."""
    choice_reach: float = 0.7
    generation_reach: float = 1.0
    rough_adapters: bool = True
    """Whether a search scores only the tokens that tell labels apart."""
    lora_prior: float = 0.02
    """Among LoRAs, a whole style then costs 0.01: in nats a token, or in the reward's units."""
    lora_step: float = 0.25

    def reach_for(self, kind: Kind) -> float:
        return {"classification": self.reach, "choice": self.choice_reach, "generation": self.generation_reach}[kind]


def _has_long_labels(evaluator: Evaluator) -> bool:
    words = evaluator.train.framing.words
    return bool(words) and max(evaluator.backend.spell(words).tokens) > 1


class Search:
    def __init__(
        self,
        subspace: Subspace,
        evaluator: Evaluator,
        settings: SubspaceSettings,
        rules: SearchRules | None = None,
        callback: Callback | None = None,
    ) -> None:
        self.subspace, self._evaluator, self._settings = subspace, evaluator, settings
        self._rules, self._train = rules or SearchRules(), evaluator.train
        self._answers = evaluator.objective.counts_answers
        batch = settings.batch_rows or (
            _ANSWERED_ROWS if self._answers else ROTATING_ROWS if evaluator.more_train else None
        )
        self._batch = batch if (batch or math.inf) < len(evaluator.all_train) else None
        self._callback, self._reports = callback, 0
        generates = self._train.framing.kind == "generation"
        self._adapts = subspace.kind == "adapter" or (subspace.kind == "lora" and not generates)
        self._in_styles = subspace.kind == "lora" and generates
        strength = self._rules.adapter_prior_strength if self._adapts else self._rules.prior_strength
        has_prior = (self._adapts or bool(subspace.tasks)) and evaluator.objective.has_prior
        self.prior_weight = strength / len(self._train) if has_prior else 0.0
        self.prior_weight = self._rules.lora_prior if self._in_styles else self.prior_weight
        is_causal_adapter = subspace.kind == "adapter" and subspace.model.family == "causal"
        cuts_labels = self._rules.rough_adapters and subspace.model.family == "seq2seq"
        self.rough = subspace.kind != "adapter" or is_causal_adapter or (cuts_labels and _has_long_labels(evaluator))
        is_costly = self._in_styles or is_causal_adapter
        self._dev_checks = min(self._rules.dev_checks, _COSTLY_DEV_CHECKS) if is_costly else self._rules.dev_checks
        self.free = np.arange(subspace.dim)
        """The coordinates that the optimizer moves."""
        self.was_futile = False
        self.patience = math.inf
        """How much of the budget the optimizer may spend without finding a better point."""
        self.left = self._budget = settings.budget or 1
        self.history: list[DevCheck] = []
        self.lowest_loss = math.inf
        """On all the training shots, without the prior."""
        self.curve: list[tuple[int, float]] = []
        """The lowest loss after each population, by evaluations spent."""
        self.best = np.zeros(subspace.dim)
        self._best_objective = math.inf
        self._best_on_train: Values | None = None

    def begin(self, earlier: np.ndarray | None = None) -> None:
        """Judges the start, an earlier run's point or else the centre. Tries the training tasks' codes if asked."""
        centre = self.best
        self._evaluate((centre if earlier is None else earlier)[None], self._train)
        self._check_best()
        if self.best.any():
            self.consider(centre)
        elif self._adapts and self.left > _UNIT_PROBES and not self._answers:
            self.subspace = self.subspace.with_unit(1.0)
            self.subspace = self.subspace.with_unit(self._unit())
        if self._settings.start != "codes" or self._in_styles:
            return
        codes = self.subspace.codes_like(self._train.framing)[
            : self.left // _BUDGET_PER_CODE // self._price(self._train)
        ]
        if len(codes):
            self._evaluate(codes, self._train)
            self._check_best()

    def run(self, make_optimizer: Callable[[Problem], Optimizer], is_futile: IsFutile | None = None) -> None:
        optimizer, base = make_optimizer(self._problem()), self.best.copy()

        def whole(points: np.ndarray) -> np.ndarray:
            filled = np.tile(base, (len(points), 1))
            filled[:, self.free] = points
            return filled

        number, checks_done = 0, self._dev_checks * (self._budget - self.left) // self._budget * self._in_styles
        left_at_last_gain = self.left
        with track(f"Searching with {self._settings.method}", self._budget) as update:
            while not self.is_solved and (affordable := self._affordable(rows := self._rows(number))) > 0:
                points = optimizer.ask()
                population = self._evaluate(whole(points[:affordable]), rows)
                if len(population.points) == len(points):
                    optimizer.tell(population._replace(points=points))
                elif number == 0:
                    log.info("The budget is too small for a population of %d, so this is random search.", len(points))
                number += 1
                spent = self._budget - self.left
                if self._affordable(rows) > 0 and (due := self._dev_checks * spent // self._budget) > checks_done:
                    checks_done = due
                    self.consider(whole(optimizer.recommend()[None])[0])
                if is_futile and 2 * spent > self._budget:  # the surrogate has then taken its first step
                    self.consider(whole(optimizer.recommend()[None])[0])
                    self.was_futile, is_futile = is_futile(self._chosen()), None
                    if self.was_futile:
                        return
                if left_at_last_gain - self.left > self.patience:
                    before = self.best
                    self.consider(whole(optimizer.recommend()[None])[0])
                    if self.best is before:
                        return
                    left_at_last_gain = self.left
                update(spent, f"loss {self.lowest_loss:.3f}")
                self.report(self._budget - self.left, self.lowest_loss)
            self.consider(whole(optimizer.recommend()[None])[0])

    @property
    def is_solved(self) -> bool:
        return self._in_styles and self._evaluator.objective.is_solved(self.lowest_loss)

    @property
    def approximates(self) -> bool:
        """Whether its losses are off by more than rounding. Those of the points that it checks never are."""
        return self.rough and self.subspace.kind == "adapter"

    @property
    def can_judge(self) -> bool:
        return self.left >= self._price(self._train)

    def losses_by_row(self, points: np.ndarray, numbers: Sequence[int], reserve: int = 0) -> np.ndarray:
        """[K, rows, parts] on some training rows, which count as their share of an evaluation."""
        rows, objective = self._train.take(numbers), self._evaluator.objective
        evaluations = math.ceil(len(points) * len(rows) / len(self._train))
        self._pay(len(points) * len(rows) if self._answers else evaluations, reserve)
        losses, detail = self._evaluator.evaluate(
            replace(self.subspace.decode(points), rough=self.rough), rows, evaluations
        )
        self.report(self._budget - self.left, self.lowest_loss)
        if detail is None:
            return np.broadcast_to(losses[:, None, None], (len(points), len(rows), 1))
        return np.nan_to_num(-detail if objective.detail_is_log_probs else detail, nan=np.inf)

    def pay_for_answers(self, count: int) -> None:
        """For those that a reward judges outside an evaluation."""
        self._pay(count, 0)
        self._evaluator.meter.cost.answers += count

    def _pay(self, price: int, reserve: int) -> None:
        if self.left - price < max(reserve, self._price(self._train)):
            raise OutOfBudget
        self.left -= price

    def widen(self, directions: LoraSubspace) -> None:
        """Every point so far has 0 in the new coordinates."""
        assert isinstance(self.subspace, LoraSubspace)
        self.subspace, self.best = self.subspace.joined(directions), np.pad(self.best, (0, directions.dim))
        for check in self.history:
            check.z = [*(check.z or ()), *[0.0] * directions.dim]

    def _price(self, rows: FramedRows) -> int:
        return len(rows) if self._answers else 1

    def _affordable(self, rows: FramedRows) -> int:
        """One evaluation stays in reserve for the optimizer's last word."""
        return (self.left - self._price(self._train)) // self._price(rows)

    def report(self, evaluations: int, loss: float | None) -> None:
        self._reports += 1
        if self._callback:
            so_far = {"generation": self._reports, "evaluations": evaluations, "budget": self._budget}
            self._callback(
                so_far
                | {
                    "train_loss": loss,
                    "dev_score": self.history[-1].dev_score,
                    "seconds": self._evaluator.meter.seconds,
                }
            )

    def _unit(self) -> float:
        """Measures how far random codes move the log-probabilities, so that one step size suits every task."""
        rows, rules, evaluator = self._rows(0), self._rules, self._evaluator
        probes = np.random.default_rng([self._settings.seed, 1]).standard_normal((_UNIT_PROBES, self.subspace.dim))
        probes[0] = 0
        evaluator.count(candidates := self.subspace.decode(probes), rows)
        log_probs = evaluator.backend.log_probs(candidates, rows.inputs).astype(float)
        self.left -= len(probes)
        reach = rules.reach_for(rows.framing.kind)
        # Three figures, so that rounding differences between backends don't send the search elsewhere.
        return float(
            f"{reach / max(movement(log_probs[1:], log_probs[0], evaluator.objective.centring), _LEAST_MOVEMENT):.3g}"
        )

    def _problem(self) -> Problem:
        settings, usual_step = self._settings, None if self._adapts or self.subspace.tasks else _RANDOM_SUBSPACE_STEP
        return Problem(
            optimizer=settings.method,
            start=self.best[self.free],
            budget=self._affordable(self._rows(0)),
            seed=settings.seed,
            prior_weight=self.prior_weight,
            step_size=settings.get("step_size") or (self._rules.lora_step if self._in_styles else usual_step),
            population=settings.get("population"),
            rows_rotate=self._batch is not None,
        )

    def _rows(self, number: int) -> FramedRows:
        if self._batch is None:
            return self._train
        rows = self._evaluator.all_train
        return rows.take(batch_rows(len(rows), self._batch, number, self._settings.seed))

    def _evaluate(self, points: np.ndarray, rows: FramedRows) -> Population:
        losses, detail = self._evaluator.evaluate(replace(self.subspace.decode(points), rough=self.rough), rows)
        self.left -= len(points) * self._price(rows)
        objectives = losses + prior(self.prior_weight, points)
        if rows is self._train:
            self.lowest_loss = min(self.lowest_loss, float(losses.min()))
            if objectives[best := int(objectives.argmin())] < self._best_objective:
                self.best, self._best_objective = points[best], float(objectives[best])
                self._best_on_train = Values(losses[best, None], None if detail is None else detail[best, None])
        self.curve.append((self._budget - self.left, self.lowest_loss))
        if detail is None:  # an optimizer can then model only the loss itself
            return Population(points, objectives, losses[:, None, None], lambda loss: (loss.sum(), np.ones_like(loss)))
        return Population(
            points, objectives, detail, partial(self._evaluator.objective.loss_of_detail, targets=rows.targets)
        )

    def consider(self, recommended: np.ndarray) -> None:
        if self.can_judge and not np.array_equal(recommended, self.best):
            self._evaluate(recommended[None], self._train)
        self._check_best()

    def _chosen(self) -> Solution:
        check = self.history[chosen(self.history)]
        return Solution(self.subspace.decode(np.array([check.z])), check.calibration)

    def _check_best(self) -> None:
        if not self.history or self.history[-1].z != self.best.tolist():
            evaluator, best = self._evaluator, self.subspace.decode(self.best[None])
            on_train = evaluator.evaluate(best, self._train, 0) if self.approximates else self._best_on_train
            check = evaluator.check(best, on_train)
            check.z = self.best.tolist()
            self.history.append(check)
