"""The last stage of a run: what the others found, as a record."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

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

_COSTS_OF_ONE_RUN = ("peak_memory_mb", "requests", "bytes_sent", "bytes_received", "own_memory_mb")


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
    task = plan.task
    trial = prepared.trial
    solution = rungs.solution
    kept = solution if plan.keep_weights or not plan.row.trains_weights else replace(solution, weights={})
    best = fit.history[chosen(fit.history)]
    predictions = result_of(tested).predictions if tested else []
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
        start_dev_score=fit.history[fit.start_check].dev_score,
        dev_score=best.dev_score,
        z=best.z or [],
        calibration=kept.calibration,
        search_weight=kept.readout.tuned_weight if kept.readout else None,
        confidence_quantiles=confidence_quantiles(rungs.held_back),
        learning_rate=best.rate,
        cost=_cost(plan, prepared),
        category=task.category,
        rows=_row_counts(task, shots, fit),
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
        kept_start=chosen(fit.history) == fit.start_check,
        checksum=files.digest_arrays(kept.arrays()),
        loss_curve=None if fit.loss_curve is None else [[spent, round(loss, 5)] for spent, loss in fit.loss_curve],
    )
    has_fitted_dev = prepared.head or fit.trained_on_dev or fit.was_refitted
    fitted = shots.train + shots.dev if has_fitted_dev else shots.train
    fits_anything = plan.row.tunes or plan.row.uses_dev or kept.calibration
    trained_on, chosen_on = (set(map(row_id, rows if fits_anything else ())) for rows in (fitted, shots.dev))
    if plan.init:
        trained_on = trained_on | set(plan.init.trained_on)
        chosen_on = chosen_on | set(plan.init.chosen_on)
    examples = examples_of(tested) if task.kind == "generation" else []
    return Run.of(
        record,
        kept,
        test_predictions=predictions,
        trained_on=sorted(trained_on),
        chosen_on=sorted(chosen_on),
        examples=examples,
        test_as_written=result_of(tested).as_written if tested else [],
    )


def _cost(plan: Plan, prepared: Prepared) -> Cost:
    cost: dict[str, Any] = vars(prepared.trial.meter.cost) | (prepared.journal.traffic() if prepared.journal else {})
    if isinstance(plan.settings, BestOfNSettings):
        cost["answers"] += (plan.settings.samples or 0) * len(plan.task.test)
    earlier = vars(plan.init.record.cost) if plan.init else {}
    return Cost(**cost | {name: cost[name] + earlier[name] for name in earlier if name not in _COSTS_OF_ONE_RUN})


def _row_counts(task: Task, shots: Shots, fit: Fit) -> RowCounts:
    return RowCounts(
        pool=len(task.pool) + len(task.dev),
        train=len(shots.train),
        dev=len(shots.dev),
        test=len(task.test),
        shots_digest=shots.digest,
        test_digest=files.digest(keys(task.test)),
        source=task.source,
        label_column=task.label_column,
        fitted=len(shots.train) + len(shots.dev) if fit.was_refitted else None,
    )


def _notes(plan: Plan, prepared: Prepared, fit: Fit, tested: Mapping[str, Tested]) -> list[str]:
    notes = []
    result = result_of(tested) if tested else None
    predictions = result.predictions if result else []
    if result and any(answer.cut for answer in result.generated):
        notes.append("--max-new-tokens allows longer answers.")
    shortened = sum(answer.shortened for answer in result.generated) if result else 0
    if shortened:
        notes.append(f"{shortened} of the test prompts were too long, and the model read only a part of each.")
    if result and result.rewards:
        notes += _notes_on_rewards(plan, prepared, result)
    if plan.row.tunes and chosen(fit.history) == fit.start_check:
        notes.append("No point beat the start on dev, so the start is kept.")
    has_learned_nothing = fit.result.adaptation.changes_nothing and plan.row.searches
    if has_learned_nothing and plan.task.kind == "generation":
        notes.append(f"The run learned nothing, so the model is as it was. {_what_to_try(plan)}")
    if fit.was_cut_short:
        notes.append("The search was ended before its budget was spent, and the result is its best so far.")
    if fit.was_futile:
        notes.append("The search ended early, as it was adding nothing to the readout. With a --budget it goes on.")
    if fit.trained_on_dev:
        notes.append("It trains on the dev rows too, so its dev score is no test.")
    if len(set(predictions)) == 1 and len({row.outputs[:1] or row.text for row in plan.task.test}) > 1:
        notes.append(f"Every test prediction is the same, {predictions[0][:60]!r}.")
    return notes


def _what_to_try(plan: Plan) -> str:
    if not plan.user_code.rewards:
        return "Give more examples, or a larger --model."
    advice = ["Give partial credit for coming close, allow a larger --budget, or tune on a few good answers."]
    if not plan.settings.wish:
        advice.insert(0, "Say what you want with --wish, with its phrases in quotes.")
    if plan.settings.is_guarded:
        advice.append("A change that costs more in harm than it gains is passed over, unless you give --no-guard.")
    return " ".join(advice)


def _notes_on_rewards(plan: Plan, prepared: Prepared, result: Tested) -> list[str]:
    notes = []
    unjudged = int(np.isnan(result.by_reward).all(1).sum())
    if unjudged:
        notes.append(f"No reward applies to {unjudged} of the test prompts, which are left out of the score.")
    if isinstance(prepared.trial, ForwardTrial) and plan.row.tunes:
        unmoved = prepared.trial.evaluator.objective.unmoved()
        notes += [
            f"No candidate moved the reward {name}: it was {value:g} for every answer."
            for name, value in unmoved.items()
        ]
    return notes
