"""The training loss over a plane through a run's path."""

from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.markup import one_line
from bbt_ipt.core.progress import track
from bbt_ipt.reports import drawing
from bbt_ipt.store.run_record import RunRecord
from bbt_ipt.store.runs import Run
from bbt_ipt.store.subspaces import subspace_of_run
from bbt_ipt.subspaces.adapter import SURVEYED_ROWS
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.loading import load_again
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.objectives import OBJECTIVES

_GRID = 7


class MissingIngredient(BbtIptError):
    """A run folder holds neither its rows nor its subspace, and one of them has moved or changed."""


def _shots(record: RunRecord, task: object) -> FramedRows:
    if task is None and record.rows.source is None:
        raise MissingIngredient("The run does not say where its rows are. Name them with --task.")
    try:
        loaded = load_again(record.rows.source, record.seed, task)
    except BbtIptError as error:
        raise MissingIngredient(f"{error} Name the run's task with --task.") from error
    shots = draw_shots(loaded, record.config["shots"], record.seed)
    if shots.digest != record.rows.shots_digest and not record.init:
        raise MissingIngredient("The task's rows are not those of the run. Name the original with --task.")
    return FramedRows(record.framing, shots.train[:SURVEYED_ROWS])


def _subspace(run: Run) -> Subspace:
    if run.record.rewards or (run.record.subspace and run.record.subspace.measured_dim):
        raise MissingIngredient("A run keeps neither its rewards' code nor its measured directions apart.")
    try:
        return subspace_of_run(run)
    except BbtIptError as error:
        raise MissingIngredient(str(error)) from error


def plane_through(path: np.ndarray, result: np.ndarray) -> np.ndarray:
    """[2, d]: towards the result, and across that along the path's widest detour."""
    spare = 1e-6 * np.random.default_rng(0).standard_normal((2, len(result)))  # for a path that never left the start
    first = (result if result.any() else path[-1]) + spare[0]
    first /= np.linalg.norm(first)
    rest = np.vstack([path, spare[1]])
    second = np.linalg.svd(rest - np.outer(rest @ first, first), full_matrices=False)[2][0]
    return np.array([first, second if len(result) > 1 else np.zeros_like(second)])


def draw(run: Run, task: object, compute: Compute, path: Path) -> None:
    drawing.check_image_path(path)
    record = run.record
    subspace = _subspace(run)
    shots = _shots(record, task)
    backend = compute.forward_only(record.model.name)
    subspace.check_model(backend.info)
    objective = resolve_name(OBJECTIVES[record.config["loss"]].implementation)(
        record.metric, float(bool(record.calibration))
    )
    evaluator = Evaluator(backend=backend, objective=objective, train=shots, dev=shots)
    visited = np.array([check.z for check in record.history])
    result = np.array(record.z)
    plane = plane_through(visited, result)
    flat = visited @ plane.T
    margin = max(0.5, 0.3 * np.ptp(flat, axis=0).max())
    xs, ys = (np.linspace(side.min() - margin, side.max() + margin, _GRID) for side in flat.T)
    losses = []
    with track("Scoring the slice", _GRID) as update:
        for y in ys:
            line = subspace.decode(np.column_stack([xs, np.full(_GRID, y)]) @ plane)
            losses.append(evaluator.evaluate(line, shots)[0])
            update(len(losses), "")
    with drawing.figure(7.5, 5.5) as figure:
        axes = figure.subplots()
        filled = axes.contourf(xs, ys, np.array(losses), levels=14, cmap="viridis_r")
        figure.colorbar(filled, label=f"loss on {len(shots)} training rows")
        axes.plot(*flat.T, "o-", color="white", mec="black", ms=5, label="checked points, projected")
        axes.plot(*flat[0], "s", color="white", mec="black", ms=9, label="start")
        axes.plot(*(plane @ result), "*", color=drawing.COLOURS[1], mec="black", ms=16, label="chosen")
        axes.set(xlabel="along the path", ylabel="across")
        axes.set_title(one_line(f"{record.task}, {record.method}, seed {record.seed}"), loc="left")
        axes.legend(frameon=True, facecolor="lightgrey")
        drawing.save(figure, path)
