"""The last stage of a run: what the others found, as a record."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bbt_ipt.core import files
from bbt_ipt.core.records import Cost
from bbt_ipt.core.run_settings import BestOfNSettings
from bbt_ipt.core.versions import versions
from bbt_ipt.measures.calibration import confidence_quantiles
from bbt_ipt.measures.selection import chosen
from bbt_ipt.runner.evaluate import Tested, examples_of, result_of
from bbt_ipt.runner.ladder import Rungs
from bbt_ipt.runner.plan import Plan
from bbt_ipt.runner.prepare import Prepared
from bbt_ipt.store.run_record import RowCounts, RunRecord, SubspaceUsed
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.shots import Shots, row_id
from bbt_ipt.tasks.task import Task, keys
from bbt_ipt.tuning.trial import Fit, ForwardTrial

_FOR_AN_UNMOVED_REWARD = (
    "Give partial credit, say what you want with --wish, or learn it with `bbt-ipt msf styles --style`."
)
_COSTS_OF_ONE_RUN = ("peak_memory_mb", "requests", "bytes_sent", "bytes_received")


def run_of(
    plan: Plan,
    shots: Shots,
    prepared: Prepared,
    fit: Fit,
    rungs: Rungs,
    tested: Mapping[str, Tested],
    figures: dict[str, Any],
    remote_place: str | None,
) -> Run:
    task, trial, solution = plan.task, prepared.trial, rungs.solution
    kept = solution if plan.keep_weights or not plan.row.trains_weights else replace(solution, weights={})
    best, predictions = fit.history[chosen(fit.history)], result_of(tested).predictions if tested else []
    device = (
        trial.evaluator.backend.device
        if isinstance(trial, ForwardTrial)
        else prepared.encoder and prepared.encoder.device
    )
    record = RunRecord(
        task=task.name,
        method=plan.settings.method,
        label=plan.label,
        seed=plan.settings.seed,
        metric=task.metric,
        **figures,
        sentence_model=prepared.encoder.used if prepared.encoder else None,
        notes=[*prepared.notes, *_notes(plan, prepared, fit, tested)],
        train_loss=min(fit.lowest_loss, *(c.train_loss for c in fit.history if c.train_loss is not None)),
        start_dev_score=fit.history[0].dev_score,
        dev_score=best.dev_score,
        z=best.z or [],
        calibration=kept.calibration,
        search_weight=kept.readout.tuned_weight if kept.readout else None,
        confidence_quantiles=confidence_quantiles(rungs.held_back),
        learning_rate=best.rate,
        cost=_cost(plan, prepared),
        category=task.category,
        rows=_row_counts(task, shots),
        framing=trial.train.framing,
        prompt_length=kept.adaptation.prompt_length,
        model=trial.info,
        subspace=SubspaceUsed.model_validate(fit.subspace, from_attributes=True) if fit.subspace else None,
        init=plan.init.record.method if plan.init else None,
        config=plan.settings.model_dump(),
        ran_on=remote_place or str(device),
        dtype=trial.info.precision(fit.low_precision),
        versions=versions(),
        history=fit.history,
        checksum=files.digest_arrays(kept.arrays()),
        loss_curve=None if fit.loss_curve is None else [[spent, round(loss, 5)] for spent, loss in fit.loss_curve],
    )
    fitted = shots.train + shots.dev * bool(prepared.head or fit.trained_on_dev)
    fits_anything = plan.row.tunes or plan.row.uses_dev or kept.calibration
    trained_on, chosen_on = (set(map(row_id, rows if fits_anything else ())) for rows in (fitted, shots.dev))
    if plan.init:
        trained_on, chosen_on = trained_on | set(plan.init.trained_on), chosen_on | set(plan.init.chosen_on)
    examples = examples_of(tested) if task.kind == "generation" else []
    return Run.of(
        record,
        kept,
        test_predictions=predictions,
        trained_on=sorted(trained_on),
        chosen_on=sorted(chosen_on),
        examples=examples,
    )


def _cost(plan: Plan, prepared: Prepared) -> Cost:
    cost: dict[str, Any] = vars(prepared.trial.meter.cost) | (prepared.journal.traffic() if prepared.journal else {})
    if isinstance(plan.settings, BestOfNSettings):
        cost["answers"] += (plan.settings.samples or 0) * len(plan.task.test)
    earlier = vars(plan.init.record.cost) if plan.init else {}
    return Cost(**cost | {name: cost[name] + earlier[name] for name in earlier if name not in _COSTS_OF_ONE_RUN})


def _row_counts(task: Task, shots: Shots) -> RowCounts:
    return RowCounts(
        pool=len(task.pool) + len(task.dev),
        train=len(shots.train),
        dev=len(shots.dev),
        test=len(task.test),
        shots_digest=shots.digest,
        test_digest=files.digest(keys(task.test)),
        source=task.source,
        label_column=task.label_column,
    )


def _notes(plan: Plan, prepared: Prepared, fit: Fit, tested: Mapping[str, Tested]) -> list[str]:
    notes, predictions = [], result_of(tested).predictions if tested else []
    if cut := sum(answer.cut for answer in (result_of(tested).generated if tested else ())):
        most = prepared.dev.framing.max_new_tokens
        notes.append(f"{cut} of the test answers were cut at {most} tokens. --max-new-tokens allows more.")
    unmoved = (
        prepared.trial.evaluator.objective.unmoved()
        if isinstance(prepared.trial, ForwardTrial) and plan.row.tunes
        else {}
    )
    notes += [
        f"No candidate moved the reward {name}: it was {value:g} for every answer. {_FOR_AN_UNMOVED_REWARD}"
        for name, value in unmoved.items()
        if not value > 0
    ]
    if plan.row.tunes and chosen(fit.history) == 0:
        notes.append("No point beat the start on dev, so the start is kept.")
    if fit.was_futile:
        notes.append("The search ended early, as it was adding nothing to the readout. With a --budget it goes on.")
    if fit.trained_on_dev:
        notes.append("It trains on the dev rows too, so its dev score is no test.")
    if len(set(predictions)) == 1 and len({row.outputs[:1] or row.text for row in plan.task.test}) > 1:
        notes.append(f"Every test prediction is the same, {predictions[0][:60]!r}.")
    return notes
