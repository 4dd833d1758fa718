"""An experiment's numbers: what `compare` gives, and each method's gain over zero-shot."""

from statistics import fmean, stdev
from typing import Any

import bbt_ipt
from experiments.paper.definitions import RECONSTRUCTED, Arm, Space
from experiments.paper.study import Study

_FROM_COMPARE = ("spread", "e_rel", "e_rel_fine_tuning", "gain_recovered")


def of_arm(study: Study, arm: Arm) -> list[dict[str, Any]]:
    """One row for each method."""
    (group,) = bbt_ipt.compare(*study.run(arm)).data["groups"]
    rows = [_of_method(summary, group["cells"]) for summary in group["summary"] if summary["slice"] == "all"]
    if RECONSTRUCTED in arm.methods:
        rows.append({"method": RECONSTRUCTED, "scores": study.reconstructed(arm)})
    (zero_shot,) = (row["scores"] for row in rows if row["method"] == "zero-shot")
    return [{"arm": arm.name, **row, **over_tasks(row["scores"], zero_shot)} for row in rows]


def _of_method(summary: dict[str, Any], cells: list[dict[str, Any]]) -> dict[str, Any]:
    own = [cell for cell in cells if cell["method"] == summary["method"]]
    return {
        "method": summary["method"].partition("@")[0],
        "scores": {cell["task"]: cell["mean"] for cell in own},
        "spreads": {cell["task"]: cell["spread"] for cell in own if cell["spread"] is not None},
        "train_loss": fmean(cell["train_loss"] for cell in own),
        **{key: summary[key] for key in _FROM_COMPARE},
    }


def of_msf(study: Study, space: Space) -> list[dict[str, Any]]:
    """Dev scores on all of a subspace's tasks. A gain is over the task's own prompt."""
    tasks = bbt_ipt.inspect(study.subspace(space))["tasks"]
    scores = {
        prompt: {task["name"]: task[f"{prompt}_score"] for task in tasks} for prompt in ("start", "own", RECONSTRUCTED)
    }
    return [{"prompt": prompt, **over_tasks(own, scores["own"])} for prompt, own in scores.items()]


def over_tasks(scores: dict[str, float], reference: dict[str, float]) -> dict[str, float | None]:
    """Tasks differ far more than methods, so the standard error is of the gain and not of the score."""
    gains = [score - reference[task] for task, score in scores.items()]
    error = stdev(gains) / len(gains) ** 0.5 if len(gains) > 1 else None
    return {"e_abs": fmean(scores.values()), "gain": fmean(gains), "gain_error": error}
