"""From a call's arguments to a plan, and from the plan to a `Tuned`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bbt_ipt.api.keywords import PathLike, split_keywords
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log, track
from bbt_ipt.core.run_settings import ModelSettings
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.objects import Labelled, paired
from bbt_ipt.tasks.prompts import prompt_task
from bbt_ipt.tuning import methods

if TYPE_CHECKING:
    from bbt_ipt.inference.tuned import Tuned
    from bbt_ipt.runner.estimate import Estimate
    from bbt_ipt.runner.plan import Plan

_WHOLE_RUN = "The whole run"


@dataclass(frozen=True)
class Planned:
    plan: "Plan"
    compute: Compute

    def estimate(self) -> "Estimate":
        from bbt_ipt.runner.estimate import estimate, estimate_baking, measure_rates
        from bbt_ipt.runner.footprint import check_fits, footprint

        plan = self.plan
        compute = self.compute
        check_fits(plan, compute)
        needed = footprint(plan, compute)
        timed = estimate_baking(plan, compute) if plan.task.prompt else estimate(plan, measure_rates(plan, compute))
        return timed.with_footprint(needed)

    def run(self, out: PathLike | Literal[True] | None = None, resume: bool = False, finish: bool = False) -> "Tuned":
        from bbt_ipt.inference.tuned import Tuned
        from bbt_ipt.runner import execution, resuming
        from bbt_ipt.store import folders

        plan = self.plan
        compute = self.compute
        resume = resume or finish
        if resume and out is None:
            raise BbtIptError("resume needs out, the folder of the run.")
        if finish and plan.row.needs_model:
            raise BbtIptError("--finish is for searches by forward passes. Use --resume.")
        folder = None
        with compute:
            if out is None:
                with track(_WHOLE_RUN, seconds=self._announce()):
                    run = execution.execute(plan, compute)
            else:
                folder = resuming.default_folder(plan, compute, resume) if out is True else Path(out)
                if resume:
                    plan = replace(resuming.continued(plan, compute, folder), finishes=finish)
                    resuming.with_other_limits(plan, compute, folder)
                folders.check_usable(folder, resuming.config_of(plan, compute), resume)
                seconds = 0.0 if folders.begun_with(folder) else self._announce()
                with track(_WHOLE_RUN, seconds=seconds):
                    run = execution.run_in_folder(plan, compute, folder, resume)
        return Tuned(run, compute, folder, plan.task.test, rewards=plan.user_code.rewards)

    def _announce(self) -> float:
        """Gives the estimated seconds. That costs a few passes, so it is done only where someone is listening."""
        if not log.isEnabledFor(logging.INFO):
            return 0.0
        with track("Timing a few rows"):
            estimate = self.estimate()
        estimate.announce()
        return estimate.seconds


def plan_call(
    data: object,
    labels: object,
    test: object,
    options: Mapping[str, object],
    *,
    holds_out: bool = True,
    user_code: UserCode | None = None,
    prompt: str | Path | None = None,
) -> Planned:
    """With a `prompt` to bake, `data` and `test` are questions."""
    read_options, compute, given, rewards = split_keywords(options)
    settings, idle = methods.settings_from(given)
    if isinstance(settings, ModelSettings) and settings.readout is False:
        idle |= {"sentence_model"} & set(given)
    if methods.find_method(settings.method).needs == "encoder":
        idle |= {name for name in ("model", "backend", "workers") if options.get(name)}
    methods.warn_of_idle(idle, settings.method)
    if prompt is not None:
        task = prompt_task(prompt, data, test, read_options)
    else:
        source = data if labels is None else Labelled(data, labels)
        task = load_task(source, paired(test), read_options, settings.seed, holds_out)
    from bbt_ipt.runner import planning

    plan = planning.make_plan(
        task, settings, compute.placement, user_code=(user_code or UserCode())._replace(rewards=rewards)
    )
    if plan.init:
        compute.placement = compute.placement.as_for(plan.init.record.model)
    return Planned(plan, compute)
