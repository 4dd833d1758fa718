"""Runs tasks x methods x seeds, one run folder for each cell."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from bbt_ipt import baselines, folders, running, runs
from bbt_ipt.compute import Compute
from bbt_ipt.errors import BbtIptError, first_line, listed
from bbt_ipt.jobs import Job
from bbt_ipt.progress import log, track
from bbt_ipt.runs import Run
from bbt_ipt.settings import (
    BASELINES,
    DEFAULT_PROMPT_LENGTH,
    GRADIENT_BATCH_ROWS,
    GRADIENT_METHODS,
    GRADIENT_STEPS,
    OPTIMIZERS,
    RunSettings,
    check_choice,
)
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.suites import Entry
from bbt_ipt.tasks.task import Part

_TIMED_ROWS = 16
_DEV_CHECKS = 8


@dataclass
class Cell:
    task: str
    method: str
    seed: int
    folder: Path
    status: str = "to do"
    """"to do", "finished" (before this sweep), "done" or "failed"."""
    error: str | None = None
    estimated_seconds: float = 0.0


@dataclass
class SweepResult:
    cells: list[Cell] = field(default_factory=list)

    @property
    def failed(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == "failed"]


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.=+@-]|^\.", "-", name)


class Sweep:
    def __init__(
        self,
        entries: Sequence[Entry],
        variants: Mapping[str, Mapping[str, Any]],
        seeds: Sequence[int],
        shared: Mapping[str, Any],
        out: Path,
        keep_weights: bool,
    ) -> None:
        self._out, self._keep_weights = out, keep_weights
        self._entries = {entry.name: entry for entry in entries}
        self._settings = {name: _settings(name, own, shared) for name, own in variants.items()}
        self._load = lru_cache(maxsize=1)(lambda task, seed: self._entries[task].load(seed))
        for seed in seeds:
            RunSettings(seed=seed)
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
        with track("Sweeping", len(self._cells)) as self._update:
            for wave in self._waves():
                (self._run_on_cluster if compute.on_cluster else self._run_here)(wave, compute)
        return SweepResult(self._cells)

    def estimate(self, compute: Compute) -> SweepResult:
        """Times a few rows of each task on the model, and scales that by each cell's passes."""
        seconds_per_row: dict[str, float] = {}
        for cell in self._cells:
            if (job := self._plan(cell, compute, for_estimate=True)) is None:
                continue
            try:
                if cell.task not in seconds_per_row:
                    seconds_per_row[cell.task] = _time_rows(job, compute)
                cell.estimated_seconds = seconds_per_row[cell.task] * _passes(job)
            except BbtIptError as error:
                cell.status, cell.error = "failed", str(error)
        return SweepResult(self._cells)

    def _folder(self, task: str, method: str, seed: int) -> Path:
        return self._out / _folder_name(task) / _folder_name(method) / f"seed-{seed}"

    def _waves(self) -> list[list[Cell]]:
        """Probes go first, so that the language model is not in their memory; cells with an init go last."""

        def wave(cell: Cell) -> int:
            settings = self._settings[cell.method]
            return 0 if settings.method == "embedding-probe" else 2 if settings.init in self._settings else 1

        return [[cell for cell in self._cells if wave(cell) == number] for number in range(3)]

    def _plan(self, cell: Cell, compute: Compute, for_estimate: bool = False) -> Job | None:
        """The cell's job, or None if it is finished or can't be run."""
        settings = replace(self._settings[cell.method], seed=cell.seed)
        if settings.init in self._settings:
            source = self._folder(cell.task, settings.init, cell.seed)
            waits = for_estimate and not (source / runs.RECORD).is_file()
            settings = replace(settings, init=None if waits else str(source))
        label = None if cell.method == settings.method else cell.method
        try:
            task = self._load(cell.task, cell.seed)
            job = Job.plan(task, settings, compute, label=label, keep_weights=self._keep_weights)
            folders.check_usable(cell.folder, job.config(compute), resume=True)
        except BbtIptError as error:
            cell.status, cell.error = "failed", str(error)
            return None
        if (cell.folder / runs.RECORD).is_file():
            cell.status = "finished"
            return None
        return job

    def _run_here(self, wave: Sequence[Cell], compute: Compute) -> None:
        for cell in wave:
            if job := self._plan(cell, compute):
                self._settle(cell, _attempt(compute, job, cell.folder))

    def _run_on_cluster(self, wave: Sequence[Cell], compute: Compute) -> None:
        planned = [(cell, job) for cell in wave if (job := self._plan(cell, compute))]
        for number, result in compute.spread(_attempt, [(job, None) for _, job in planned]):
            cell, job = planned[number]
            if isinstance(result, Run):
                with folders.working_in(cell.folder, job.config(compute), resume=True):
                    result.write(cell.folder)
            self._settle(cell, result)

    def _settle(self, cell: Cell, result: Run | str) -> None:
        name = f"{cell.task}, {cell.method}, seed {cell.seed}"
        if isinstance(result, Run):
            cell.status = "done"
            record = result.record
            log.info("%s: %s %.1f. %s", name, record["metric"], record["test_score"], " ".join(record["notes"]))
        else:
            cell.status, cell.error = "failed", result
            log.warning("%s failed. %s", name, result)
        self._update(sum(cell.status != "to do" for cell in self._cells), name)


def _settings(name: str, own: Mapping[str, Any], shared: Mapping[str, Any]) -> RunSettings:
    options = {**shared, "method": name, **own}
    if unknown := set(options) - ({f.name for f in fields(RunSettings)} - {"seed"}):
        raise BbtIptError(f"The method {name} has {listed(sorted(unknown))}, which a sweep's methods do not take.")
    check_choice("methods", options["method"], (*OPTIMIZERS, *BASELINES))
    if options["method"] in GRADIENT_METHODS and options.get("loss") == "metric" and "loss" not in own:
        del options["loss"]
    return RunSettings(**options)


def _attempt(compute: Compute, job: Job, folder: Path | None) -> Run | str:
    """The run, or why it failed: nothing that goes wrong in one cell should cost the others."""
    try:
        return running.run_in_folder(job, compute, folder, resume=True) if folder else running.execute(job, compute)
    except BbtIptError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}."


def _time_rows(job: Job, compute: Compute) -> float:
    backend = compute.forward_only(job.default_model)
    job = job.fitted_to(backend.info)
    part = Part(
        job.framing(backend.info),
        draw_shots(job.task, job.settings.shots, job.settings.seed).train[:_TIMED_ROWS],
    )
    prompts = torch.zeros(2, job.settings.prompt_length or DEFAULT_PROMPT_LENGTH, backend.info.hidden_size)
    began = time.perf_counter()
    backend.score(prompts, part.inputs)
    return (time.perf_counter() - began) / (2 * len(part))


def _passes(job: Job) -> float:
    """About how many forward passes of one row a cell takes."""
    settings, method = job.settings, job.settings.method
    train, dev = map(len, draw_shots(job.task, settings.shots, settings.seed))
    testing = len(job.task.test) * (2 if job.task.kind == "generation" else 1)
    if method in ("zero-shot", "calibrated", "embedding-probe"):
        return train + dev + testing
    overhead = 2 * testing + _DEV_CHECKS * (dev or train)
    if job.searches:
        return overhead + settings.budget * (
            2.3 * train if method == "adam" else min(train, settings.batch_rows or math.inf)
        )
    rates = 1 if settings.learning_rate else len(baselines.PROMPT_RATES)
    rows = rates * (settings.steps or GRADIENT_STEPS) * min(train, settings.batch_rows or GRADIENT_BATCH_ROWS)
    return overhead + _DEV_CHECKS * train + rows * (2.3 if method == "prompt-tuning" else 4.5)
