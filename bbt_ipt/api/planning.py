"""From a call's arguments to a plan, and from the plan to a `Tuned`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bbt_ipt.api.keywords import PathLike, split_keywords
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.run_settings import ModelSettings
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.objects import Labelled, paired
from bbt_ipt.tuning import methods

if TYPE_CHECKING:
    from bbt_ipt.inference.tuned import Tuned
    from bbt_ipt.runner.estimate import Estimate
    from bbt_ipt.runner.plan import Plan


@dataclass(frozen=True)
class Planned:
    plan: "Plan"
    compute: Compute

    def estimate(self) -> "Estimate":
        from bbt_ipt.runner.estimate import estimate, measure_rates

        return estimate(self.plan, measure_rates(self.plan, self.compute))

    def run(self, out: PathLike | Literal[True] | None = None, resume: bool = False) -> "Tuned":
        from bbt_ipt.inference.tuned import Tuned
        from bbt_ipt.runner import execution, resuming
        from bbt_ipt.store import folders

        plan, compute = self.plan, self.compute
        if resume and out is None:
            raise BbtIptError("resume needs out, the folder of the run.")
        with compute:
            if out is None:
                self._announce()
                return Tuned(
                    execution.execute(plan, compute), compute, None, plan.task.test, rewards=plan.user_code.rewards
                )
            folder = resuming.default_folder(plan, compute, resume) if out is True else Path(out)
            plan = resuming.continued(plan, compute, folder) if resume else plan
            folders.check_usable(folder, resuming.config_of(plan, compute), resume)
            if not folders.begun_with(folder):
                self._announce()
            return Tuned(
                execution.run_in_folder(plan, compute, folder, resume),
                compute,
                folder,
                plan.task.test,
                rewards=plan.user_code.rewards,
            )

    def _announce(self) -> None:
        """It costs a few passes, so only where someone is listening."""
        if log.isEnabledFor(logging.INFO):
            self.estimate().announce()


def plan_call(
    data: object,
    labels: object,
    test: object,
    options: Mapping[str, object],
    *,
    holds_out: bool = True,
    user_code: UserCode | None = None,
) -> Planned:
    reading, compute, given, rewards = split_keywords(options)
    settings, idle = methods.settings_from(given)
    if isinstance(settings, ModelSettings) and settings.readout is False:
        idle |= {"sentence_model"} & set(given)
    if methods.find_method(settings.method).needs == "encoder":
        idle |= {name for name in ("model", "backend", "workers") if options.get(name)}
    methods.warn_of_idle(idle, settings.method)
    source = data if labels is None else Labelled(data, labels)
    task = load_task(source, paired(test), reading, settings.seed, holds_out)
    from bbt_ipt.runner import planning

    plan = planning.make_plan(
        task, settings, compute.placement, user_code=(user_code or UserCode())._replace(rewards=rewards)
    )
    if plan.init:
        compute.placement = compute.placement.as_for(plan.init.record.model)
    return Planned(plan, compute)
