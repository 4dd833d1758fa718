"""Turns arms into cells, and runs each cell once. Experiments share them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from bbt_ipt.core import files
from experiments.benchmarks.workload import processor
from experiments.paper.styles import spaces
from experiments.paper.styles.cells import Cells, training_rows
from experiments.paper.styles.definitions import (
    ADAM,
    BUDGETS,
    CENTRE,
    CODE,
    LORA,
    LORAS_STEPS,
    MEASURED,
    OPTIMIZERS,
    RATES,
    REAL,
    SEARCH,
    SETS,
    SMALL_SPACES_RATE,
    Arm,
)
from experiments.writing.running import Figures, kept

_ROWS_IN_A_PASS = 4


class Cell(NamedTuple):
    arm: Arm
    method: str
    case: str
    seed: int

    @property
    def budget(self) -> int:
        """A small subspace has fewer codes to race."""
        return self.arm.budget or BUDGETS[self.method][0 if self.method == SEARCH and self.space.is_small else 1]

    @property
    def rate(self) -> float:
        is_small = self.method == ADAM and self.space.is_small
        return self.arm.rate or (SMALL_SPACES_RATE if is_small else RATES[self.method])

    @property
    def space(self) -> spaces.Space:
        """A race and its optimizer move only the numbers that a style uses, so spare ones change nothing."""
        has_spares = self.arm.space.dim > spaces.Space().dim
        return spaces.Space() if has_spares and self.method == SEARCH else self.arm.space

    @property
    def key(self) -> dict[str, Any]:
        """What a method has no use for is left out, so that one run serves every arm."""
        key: dict[str, Any] = {"case": self.case, "method": self.method}
        key |= {} if self.method in (CENTRE, LORA) else {"space": self.space.name}
        key |= {} if self.method in (CENTRE, CODE) else {"examples": self.arm.examples, "seed": self.seed}
        key |= {"budget": self.budget} if self.method in (ADAM, SEARCH) else {}
        return key | ({"rate": self.rate} if self.method in RATES else {})


class Study:
    def __init__(self, model: str, whole: str, work: Path, records: Path, most_cases: int | None = None) -> None:
        self._cells, self._whole = Cells(model), whole
        self._work, self._records, self._most_cases = work, records, most_cases
        work.mkdir(parents=True, exist_ok=True)

    def subspace(self, space: spaces.Space) -> str:
        with FileLock(self._work / f"{space.name}.lock"):
            return spaces.made(space, self._whole, self._cells.compute, self._work)

    def rows(self, arms: Sequence[Arm]) -> list[dict[str, Any]]:
        """One for each arm and method. A cell that another process is running is left until last."""
        wanted = [(arm, method, SETS[arm.cases][: self._most_cases]) for arm in arms for method in arm.methods]
        for cell in (Cell(arm, method, case, n) for arm, method, cases in wanted for case in cases for n in arm.seeds):
            with suppress(Timeout):
                self._score(cell, patience=0)
        return [self._row(*each) for each in wanted]

    def _row(self, arm: Arm, method: str, cases: Sequence[str]) -> dict[str, Any]:
        scores = {case: [self._score(Cell(arm, method, case, seed)) for seed in arm.seeds] for case in cases}
        return {
            "arm": arm.name,
            "method": method,
            "scores": {case: fmean(own) for case, own in scores.items()},
            "spreads": {case: stdev(own) for case, own in scores.items() if len(own) > 1},
        }

    def _score(self, cell: Cell, patience: float = -1) -> float:
        with FileLock(self._work / f"{files.digest(cell.key)}.lock", timeout=patience):
            # Arms are compared only on one processor, so another's records are not reused.
            figures = kept(self._records, cell.key | {"processor": processor()}, partial(self._timed, cell))
        return figures[f"score at {cell.budget}" if cell.method in OPTIMIZERS else "score"]

    def _timed(self, cell: Cell) -> Figures:
        options, began = self._options(cell), time.process_time()
        return self._run(cell, options) | {"seconds": time.process_time() - began}

    def _run(self, cell: Cell, options: dict[str, Any]) -> Figures:
        if cell.arm.cases == REAL:
            return self._cells.on_task(cell.case, cell.arm.examples, options)
        if cell.method == CENTRE:
            return self._cells.at_the_centre(cell.case)
        if cell.method == CODE:
            return self._cells.with_its_code(cell.case, self.subspace(cell.space))
        if cell.method in OPTIMIZERS:
            return self._cells.along_a_search(cell.case, cell.arm.examples, options, BUDGETS[cell.method])
        return self._cells.on_style(cell.case, cell.arm.examples, options)

    def _options(self, cell: Cell) -> dict[str, Any]:
        """The paper's IST has no measured directions. More examples get fewer passes, so that all cost the same."""
        if cell.method in (CENTRE, CODE):
            return {"method": "zero-shot"}
        options: dict[str, Any] = {"seed": cell.seed, "method": cell.method}
        if cell.method == MEASURED:
            return self._options(cell._replace(method=SEARCH)) | {"measure": True}
        if cell.method == LORA:
            return options | {"steps": LORAS_STEPS, "learning_rate": cell.rate, "batch_rows": _ROWS_IN_A_PASS}
        step, passes = cell.space.random_step, BUDGETS[cell.method][-1] if cell.method in OPTIMIZERS else cell.budget
        budget = passes * _ROWS_IN_A_PASS // training_rows(cell.arm.examples)
        options |= {"subspace": self.subspace(cell.space), "measure": False, "budget": budget}
        if cell.method == ADAM:
            rate = cell.rate * (step or 1)
            return options | {"start": "centre", "learning_rate": rate, "batch_rows": _ROWS_IN_A_PASS}
        options |= {"step_size": step} if step else {}
        return options | ({"method": "surrogate"} if cell.method == SEARCH else {"start": "centre"})
