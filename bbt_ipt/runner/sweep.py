"""Runs tasks x methods x seeds, one run folder for each cell."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError, Busy, first_line, listed
from bbt_ipt.core.progress import log, track
from bbt_ipt.core.run_settings import RunSettings, warm_start_of
from bbt_ipt.core.settings import check_choice
from bbt_ipt.runner import estimate, execution, resuming
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.planning import make_plan
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.suites import SuiteEntry
from bbt_ipt.tuning.methods import (
    baseline_names,
    find_method,
    optimizer_names,
    setting_fields,
    settings_from,
    warn_of_idle,
)
from bbt_ipt.tuning.rewards.calling import Rewards

_SECONDS_BETWEEN_TRIES = 0.5


@dataclass
class Cell:
    task: str
    method: str
    seed: int
    folder: Path
    status: Literal["to do", "finished", "done", "failed"] = "to do"
    """A cell is "finished" if it was so before this sweep."""
    error: str | None = None
    estimated_seconds: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.task}, {self.method}, seed {self.seed}"


@dataclass
class SweepResult:
    cells: list[Cell]
    folder: Path

    @property
    def failed(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == "failed"]


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.=+@-]|^\.", "-", name)


class Sweep:
    def __init__(
        self,
        entries: Sequence[SuiteEntry],
        *,
        variants: Mapping[str, Mapping[str, object]],
        seeds: Sequence[int],
        shared: Mapping[str, object],
        out: Path,
        keep_weights: bool = False,
        rewards: Rewards | None = None,
    ) -> None:
        self._user_code = UserCode(rewards=rewards)
        self._out = out
        self._keep_weights = keep_weights
        self._entries = {entry.name: entry for entry in entries}
        self._settings = {name: _settings(name, given, shared) for name, given in variants.items()}
        used = set(setting_fields(settings.method for settings in self._settings.values()))
        warn_of_idle(set(shared) - (used - {"seed", "method"}), "This sweep")
        self._load = lru_cache(maxsize=1)(lambda task, seed: self._entries[task].load(seed))
        for seed in seeds:
            RunSettings.given(seed=seed)
        self._cells = [
            Cell(task, method, seed, self._folder(task, method, seed))
            for task in self._entries
            for seed in dict.fromkeys(seeds)
            for method in variants
        ]
        if not self._cells or len({cell.folder for cell in self._cells}) < len(self._cells):
            raise BbtIptError(
                "A sweep needs tasks, methods and seeds, with names that differ in more than punctuation."
            )

    def run(self, compute: Compute) -> SweepResult:
        spreads = compute.placement.on_cluster and not self._user_code.rewards  # no worker runs a user's reward
        with track("Sweeping", len(self._cells)) as update:
            for wave in self._waves():
                # A cell stays to do while another sweep is at work in its folder.
                while wave:
                    for cell, result in (self._run_on_cluster if spreads else self._run_here)(wave, compute):
                        _settle(cell, result)
                        update(sum(cell.status != "to do" for cell in self._cells), cell.name)
                    wave = [cell for cell in wave if cell.status == "to do"]
                    if wave:
                        time.sleep(_SECONDS_BETWEEN_TRIES)
        return SweepResult(self._cells, self._out)

    def estimate(self, compute: Compute) -> SweepResult:
        """Times a few rows of each task on the model, and scales that by each cell's passes."""
        rates: dict[tuple[str, str], estimate.Rates] = {}
        for cell in self._cells:
            plan = self._plan(cell, compute, for_estimate=True)
            if plan is None:
                continue
            try:
                key = cell.task, cell.method
                rates[key] = rates.get(key) or estimate.measure_rates(plan, compute)
                cell.estimated_seconds = estimate.estimate(plan, rates[key]).seconds
            except BbtIptError as error:
                cell.status = "failed"
                cell.error = str(error)
        return SweepResult(self._cells, self._out)

    def _folder(self, task: str, method: str, seed: int) -> Path:
        return self._out / _folder_name(task) / _folder_name(method) / f"seed-{seed}"

    def _waves(self) -> list[list[Cell]]:
        """Probes go first, so that the language model is not in their memory; cells with an init go last."""

        def wave(cell: Cell) -> int:
            settings = self._settings[cell.method]
            return (
                0
                if find_method(settings.method).needs == "encoder"
                else 2
                if warm_start_of(settings) in self._settings
                else 1
            )

        return [[cell for cell in self._cells if wave(cell) == number] for number in range(3)]

    def _plan(self, cell: Cell, compute: Compute, for_estimate: bool = False) -> Plan | None:
        """The cell's plan, or None if it is finished or can't be run."""
        settings = self._settings[cell.method].changed(seed=cell.seed)
        init = warm_start_of(settings)
        if init in self._settings:
            source = self._folder(cell.task, init, cell.seed)
            waits = for_estimate and not (source / folders.RUN_RECORD).is_file()
            settings = settings.changed(init=None if waits else str(source))
        label = None if cell.method == settings.method else cell.method
        try:
            task = self._load(cell.task, cell.seed)
            plan = make_plan(
                task,
                settings,
                compute.placement,
                user_code=self._user_code,
                label=label,
                keep_weights=self._keep_weights,
            )
            plan = resuming.continued(plan, compute, cell.folder)
            folders.check_usable(cell.folder, resuming.config_of(plan, compute), resume=True)
            if not resuming.is_done_in(plan, cell.folder):
                return plan
            if plan.user_code.rewards:
                resuming.finished(plan, cell.folder)
            cell.status = "finished"
        except BbtIptError as error:
            cell.status = "failed"
            cell.error = str(error)
        return None

    def _run_here(self, wave: Sequence[Cell], compute: Compute) -> Iterator[tuple[Cell, Run | str]]:
        for cell in wave:
            plan = self._plan(cell, compute)
            if plan:
                with suppress(Busy):
                    yield cell, _attempt(compute, plan, cell.folder)

    def _run_on_cluster(self, wave: Sequence[Cell], compute: Compute) -> Iterator[tuple[Cell, Run | str]]:
        planned = [(cell, plan) for cell in wave if (plan := self._plan(cell, compute))]
        for number, result in compute.spread(_attempt, [(plan, None) for _, plan in planned]):
            cell, plan = planned[number]
            with suppress(Busy):
                if isinstance(result, Run):
                    with folders.working_in(cell.folder, resuming.config_of(plan, compute), resume=True):
                        result.write(cell.folder)
                yield cell, result


def _settle(cell: Cell, result: Run | str) -> None:
    if isinstance(result, Run):
        cell.status = "done"
        record = result.record
        log.info("%s: %s %s. %s", cell.name, record.metric, record.shown(record.test_score), " ".join(record.notes))
    else:
        cell.status = "failed"
        cell.error = result
        log.warning("%s failed. %s", cell.name, result)


def _settings(name: str, given: Mapping[str, Any], shared: Mapping[str, Any]) -> RunSettings:
    unknown = set(given) - (set(setting_fields()) - {"seed", "reward", "reward_weights"})
    if unknown:
        raise BbtIptError(f"The method {name} has {listed(sorted(unknown))}, which a sweep's methods do not take.")
    check_choice("methods", method := given.get("method", name), (*optimizer_names(), *baseline_names()))
    usable = {key: value for key, value in shared.items() if key in setting_fields([method]) and key != "seed"}
    if find_method(method).needs == "gradients" and usable.get("loss") == "metric":
        del usable["loss"]
    settings, idle = settings_from(usable | {**given, "method": method})
    warn_of_idle(idle, name)
    return settings


def _attempt(compute: Compute, plan: Plan, folder: Path | None) -> Run | str:
    """The run, or why it failed: nothing that goes wrong in one cell should cost the others."""
    try:
        return (
            execution.run_in_folder(plan, compute, folder, resume=True) if folder else execution.execute(plan, compute)
        )
    except Busy:
        raise
    except BbtIptError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}."
