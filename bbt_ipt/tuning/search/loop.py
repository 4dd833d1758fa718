"""The one loop around an ask/tell optimizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

import numpy as np

from bbt_ipt.core.progress import log, track
from bbt_ipt.core.run_settings import SearchSettings, SubspaceSettings
from bbt_ipt.optimizers.protocol import Optimizer, Problem
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.gradient import batch_rows
from bbt_ipt.tuning.search.state import Search


@dataclass(frozen=True, kw_only=True)
class Course:
    """What a job tells the loop: what to move, on which rows, and when to stop."""

    free: np.ndarray
    """The coordinates that the optimizer moves."""
    step_size: float | None = None
    """None leaves it to the optimizer."""
    rows_per_population: int | None = None
    """If given, each population is evaluated on so many rows, which rotate."""
    dev_checks: int
    """Over the whole budget."""
    patience: float = math.inf
    """How much of the budget may be spent without finding a better point."""
    least_gain: float = 0.0
    """A point counts as better, for the patience, if the objective has fallen by this much."""
    is_solved: Callable[[], bool] = lambda: False
    is_futile: Callable[[Solution], bool] | None = None
    """Asked once, after half of the budget, of the solution so far."""


class Ending(Enum):
    BUDGET_SPENT = auto()
    SOLVED = auto()
    NO_GAIN = auto()
    FUTILE = auto()


class _Gain(NamedTuple):
    spent: int
    objective: float


class Loop:
    """The optimizer sees the free coordinates, counted from the search's anchor."""

    def __init__(
        self, search: Search, course: Course, settings: SubspaceSettings, make_optimizer: Callable[[Problem], Optimizer]
    ) -> None:
        self._search = search
        self._course = course
        self._settings = settings
        self._start = search.best.copy()
        self._make_optimizer = make_optimizer

    def run(self) -> Ending:
        search = self._search
        course = self._course
        budget = self._search.budget
        if not len(course.free):
            return Ending.NO_GAIN
        checks_done = self._checks_due()
        is_futile = course.is_futile
        last_gain = _Gain(budget.spent, search.best_objective)
        self._optimizer = self._make_optimizer(self._problem())
        with track(f"Searching with {self._settings.method}", budget.total) as update:
            for number in count():
                rows = population_rows(search, course, number, self._settings.seed)
                if course.is_solved() or budget.candidates_for(len(rows)) <= 0:
                    break
                self._step(rows, is_first=number == 0)
                spent = budget.spent
                if budget.candidates_for(len(rows)) > 0 and self._checks_due() > checks_done:
                    checks_done = self._checks_due()
                    self._consider_recommendation()
                if is_futile and 2 * spent > budget.total:  # the surrogate has then taken its first step
                    self._consider_recommendation()
                    if is_futile(search.chosen_solution()):
                        return Ending.FUTILE
                    is_futile = None
                is_overdue = budget.spent - last_gain.spent > course.patience
                if is_overdue:
                    self._consider_recommendation()
                if search.best_objective < last_gain.objective - course.least_gain:
                    last_gain = _Gain(budget.spent, search.best_objective)
                elif is_overdue:
                    return Ending.NO_GAIN
                update(spent, f"loss {search.lowest_loss:.3f}")
                search.report(search.lowest_loss)
            self._consider_recommendation()
        return Ending.SOLVED if course.is_solved() else Ending.BUDGET_SPENT

    def _step(self, rows: FramedRows, is_first: bool) -> None:
        points = self._optimizer.ask()
        affordable = points[: self._search.budget.candidates_for(len(rows))]
        population = self._search.evaluate(self._in_full(affordable), rows)
        if len(affordable) == len(points):
            self._optimizer.tell(population._replace(points=points))
        elif is_first:
            log.info("The budget is too small for a population of %d, so this is random search.", len(points))

    def _consider_recommendation(self) -> None:
        self._search.consider(self._in_full(self._optimizer.recommend()[None])[0])

    def _checks_due(self) -> int:
        budget = self._search.budget
        return self._course.dev_checks * budget.spent // budget.total

    def _in_full(self, points: np.ndarray) -> np.ndarray:
        """The optimizer's points, with the coordinates that it does not move."""
        filled = np.tile(self._start, (len(points), 1))
        filled[:, self._course.free] = points + self._search.anchor[self._course.free]
        return filled

    def _problem(self) -> Problem:
        search = self._search
        course = self._course
        settings = self._settings
        rows = population_rows(search, course, 0, settings.seed)
        sampling = settings if isinstance(settings, SearchSettings) else SearchSettings()
        return Problem(
            optimizer=settings.method,
            start=(self._start - search.anchor)[course.free],
            budget=search.budget.candidates_for(len(rows)),
            seed=settings.seed,
            prior_weight=search.prior_weight,
            step_size=sampling.step_size or course.step_size,
            population=sampling.population,
            rows_rotate=rows is not search.evaluator.train,
        )


def population_rows(search: Search, course: Course, number: int, seed: int) -> FramedRows:
    """What that population is evaluated on."""
    every_row = search.evaluator.all_train
    if course.rows_per_population is None or course.rows_per_population >= len(every_row):
        return search.evaluator.train
    return every_row.take(batch_rows(len(every_row), course.rows_per_population, number, seed))
