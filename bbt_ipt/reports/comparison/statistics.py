"""The figures of a comparison. None stands for a figure that the runs can't give."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

import numpy as np

from bbt_ipt.reports.comparison import verdicts
from bbt_ipt.reports.comparison.grouping import Group
from bbt_ipt.reports.comparison.reading import COSTS, RUNGS, ComparedRun
from bbt_ipt.store.verdict import earned

ABOUT_ZERO = 1.0
"""In points. A reference score or gain below this makes a ratio meaningless."""
_DRAWS = 4000
_MOST_METHODS_ALL_PAIRED = 5
Cells = dict[tuple[str, str], dict[str, Any]]


def _mean(values: Iterable[float | None]) -> float | None:
    """None if any is missing: a mean over fewer tasks would look like the others and not be."""
    collected = list(values)
    known = [value for value in collected if value is not None]
    return fmean(known) if known and len(known) == len(collected) else None


def analyse(group: Group, asked: Sequence[tuple[str, str]] = ()) -> dict[str, Any]:
    tasks = [_describe_task(group, task) for task in group.tasks]
    cells = {(task, name): _cell(group, task, name) for task in group.tasks for name in group.methods}
    slices = {"all": group.tasks}
    for key, names in (
        ("seen", {True: "seen", False: "unseen"}),
        ("type", {"classification": "classification", "other": "other"}),
    ):
        slices |= {
            label: members
            for value, label in names.items()
            if (members := [t["task"] for t in tasks if t[key] == value])
        }
    pairs = _pairs(group, asked)
    figures = {
        "title": group.title,
        "model": group.model,
        "shots": group.shots,
        "methods": list(group.methods),
        "tasks": tasks,
        "slices": slices,
        "cells": list(cells.values()),
        "summary": [
            _summary(group, cells, name, label, members) for label, members in slices.items() for name in group.methods
        ],
        "paired": [pair | {"shown": shown} for names, shown in pairs.items() if (pair := _paired(group, *names))],
        "cost": [_cost(group, name) for name in group.methods],
        "gap": [_gap(group, *key) for key in cells if any(r.seen for r in group.cell(*key).values())],
    }
    return figures | {"verdict": verdicts.of_group(figures), "cautions": verdicts.cautions(figures)}


def _describe_task(group: Group, task: str) -> dict[str, Any]:
    of_the_task = [result for result in group.results if result.task == task]
    seen = {result.seen for result in of_the_task} - {None}
    return {
        "task": task,
        "metric": of_the_task[0].metric,
        "type": of_the_task[0].task_type,
        "seen": seen.pop() if len(seen) == 1 else None,
        "majority_score": of_the_task[0].majority_score,
    }


def _cell(group: Group, task: str, name: str) -> dict[str, Any]:
    runs = group.cell(task, name)
    scores = [run.score for run in runs.values()]
    majority = _mean(run.majority_score for run in runs.values())
    earnings = [earned(run.ladder) for run in runs.values()]
    return {
        "task": task,
        "method": name,
        "seeds": sorted(runs),
        "missing_seeds": sorted({result.seed for result in group.results} - set(runs)),
        "mean": _mean(scores),
        "kept_start": sum(run.kept_start for run in runs.values()),
        "gain": _mean(parts and parts.gain for parts in earnings),
        "search_share": _mean(parts and parts.of_the_search for parts in earnings),
        "heavy_harm": sum(bool(run.harm and run.harm.is_heavy) for run in runs.values()),
        "below_majority": bool(scores) and majority is not None and fmean(scores) < majority - 1e-9,
        "spread": stdev(scores) if len(scores) > 1 else None,
        "uncalibrated": _mean(run.uncalibrated.test_score if run.uncalibrated else None for run in runs.values()),
        **{rung: _mean(run.rung(rung) for run in runs.values()) for rung in RUNGS},
        "calibration_error": _mean(run.calibration_error for run in runs.values()),
        "train_loss": _mean(run.train_loss for run in runs.values()),
        **{key: _mean(run.cost.model_dump()[key] for run in runs.values()) for key in COSTS},
    }


def _reference(group: Group, part: str, like: ComparedRun) -> str | None:
    """The plain run of the method that plays this part, calibrated as `like` is if there is a choice."""
    candidates = [result for result in group.methods.values() if result.row.reference == part and not result.init]
    candidates.sort(key=lambda result: result.config.get("calibrate") != like.config.get("calibrate"))
    return candidates[0].name if candidates else None


def _summary(group: Group, cells: Cells, name: str, label: str, tasks: Sequence[str]) -> dict[str, Any]:
    def column(method: str | None, key: str = "tuned") -> list[float | None]:
        return [cells[task, method][key] if method else None for task in tasks]

    scores = column(name)
    zero, tuned, full = (column(_reference(group, part, group.methods[name])) for part in ("floor", "ceiling", "full"))
    mean_score = _mean(scores)
    floor = _mean(zero)
    ceiling = _mean(tuned)
    gain = None
    kept = sum(cells[task, name]["kept_start"] for task in tasks)
    moved = kept < sum(len(cells[task, name]["seeds"]) for task in tasks) or any(column(name, "gain"))
    if moved and mean_score is not None and floor is not None and ceiling is not None and ceiling - floor >= ABOUT_ZERO:
        gain = 100 * (mean_score - floor) / (ceiling - floor)
    return {
        "slice": label,
        "method": name,
        "tasks": sum(score is not None for score in scores),
        "of_tasks": len(tasks),
        "e_abs": _mean(column(name, "mean")),
        "ladder": {rung: _mean(column(name, rung)) for rung in RUNGS},
        "calibration_error": _mean(column(name, "calibration_error")),
        "e_abs_uncalibrated": _mean(column(name, "uncalibrated")),
        "spread": _mean(column(name, "spread")),
        "e_rel": _relative(scores, tuned),
        "e_rel_left_out": sum(score is not None and score < ABOUT_ZERO for score in tuned),
        "e_rel_fine_tuning": _relative(scores, full),
        "e_rel_fine_tuning_left_out": sum(score is not None and score < ABOUT_ZERO for score in full),
        "gain": _mean(column(name, "gain")),
        "search_share": _mean(column(name, "search_share")),
        "gain_recovered": gain,
        "kept_start": kept,
    }


def _relative(scores: Sequence[float | None], references: Sequence[float | None]) -> float | None:
    pairs = ((s, r) for s, r in zip(scores, references, strict=True) if r is None or r >= ABOUT_ZERO)
    return _mean(None if s is None or r is None else 100 * s / r for s, r in pairs)


def _pairs(group: Group, asked: Sequence[tuple[str, str]]) -> dict[tuple[str, str], bool]:
    """Every two methods once, and whether the tables show them."""
    here = [pair for pair in asked if set(pair) <= set(group.methods)]
    pairs = dict.fromkeys(here if asked else _usual_pairs(group), True)
    others = (pair for pair in combinations(group.methods, 2) if pair not in pairs and pair[::-1] not in pairs)
    return pairs | dict.fromkeys(others, not asked and len(group.methods) <= _MOST_METHODS_ALL_PAIRED)


def _usual_pairs(group: Group) -> list[tuple[str, str]]:
    """Each gradient-free search against each gradient method, the simple baselines and the other searches."""
    methods = group.methods
    gradient = [name for name, run in methods.items() if run.row.backpropagates]
    simple = [name for name, run in methods.items() if not run.row.tunes and name not in gradient]
    searches = [name for name in methods if name not in gradient + simple]
    pairs = [(a, b) for a in searches for b in gradient + simple] + list(combinations(searches, 2))
    return pairs or [(a, b) for a in simple for b in gradient] or list(combinations(simple[::-1], 2))


def _paired(group: Group, first: str, second: str) -> dict[str, Any] | None:
    by_task = {}
    for task in group.tasks:
        ours = group.cell(task, first)
        theirs = group.cell(task, second)
        seeds = sorted(set(ours) & set(theirs))
        if seeds:
            by_task[task] = [(ours[seed], theirs[seed]) for seed in seeds]
    if not by_task:
        return None
    # A head could hide a weak search, so it counts only against a method that is itself a head.
    on = "result" if any(group.methods[name].row.is_head for name in (first, second)) else "tuned"
    differences = {
        task: fmean(a.judged(on)[0] - b.judged(on)[0] for a, b in of_the_task) for task, of_the_task in by_task.items()
    }
    interval = _interval(list(by_task.values()), on)
    return {
        "gradient_free": first,
        "against": second,
        "on": on,
        "pairs": sum(map(len, by_task.values())),
        "difference": fmean(differences.values()),
        "interval": interval,
        "verdict": verdicts.of_pair([pair for of_the_task in by_task.values() for pair in of_the_task], interval, on),
        "by_task": differences,
    }


def _interval(tasks: Sequence[Sequence[tuple[ComparedRun, ComparedRun]]], on: str) -> list[float] | None:
    """A 95% bootstrap interval that draws tasks, then each task's seeds and test rows."""
    generator = np.random.default_rng(0)
    draws = []
    for pairs in tasks:
        resamples = [(a.judged(on)[1], b.judged(on)[1]) for a, b in pairs]
        if all(ours and theirs for ours, theirs in resamples):
            table = np.array([np.subtract(ours, theirs) for ours, theirs in resamples])
        else:
            table = np.array([[a.judged(on)[0] - b.judged(on)[0]] for a, b in pairs])
        if len(tasks) == table.size == 1:
            return None
        seeds = generator.integers(len(table), size=(_DRAWS, len(table)))
        rows = generator.integers(table.shape[1], size=(_DRAWS, 1))
        draws.append(table[seeds, rows].mean(1))
    shape = (_DRAWS, len(tasks))
    means = np.array(draws)[generator.integers(len(tasks), size=shape), generator.integers(_DRAWS, size=shape)].mean(1)
    return np.percentile(means, [2.5, 97.5]).tolist()


def _cost(group: Group, name: str) -> dict[str, Any]:
    of_the_method = [result for result in group.results if result.name == name]
    means = {key: fmean(result.cost.model_dump()[key] for result in of_the_method) for key in COSTS}
    return {
        "method": name,
        "runs": len(of_the_method),
        **means,
        "peak_memory_mb": max(r.cost.peak_memory_mb for r in of_the_method),
    }


def _gap(group: Group, task: str, name: str) -> dict[str, Any]:
    seen_runs = [run for run in group.cell(task, name).values() if run.seen]
    score = fmean(run.tuned for run in seen_runs)
    reconstructed = fmean(run.reconstructed_score or 0 for run in seen_runs)
    return {
        "task": task,
        "method": name,
        "reconstructed_score": reconstructed,
        "score": score,
        "gap": reconstructed - score,
        "shots_seen_by_msf": fmean(run.shots_seen_by_msf or 0 for run in seen_runs),
    }
