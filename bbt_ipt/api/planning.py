"""From a call's arguments to a job, and from the job to a `Tuned`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bbt_ipt.api.keywords import PathLike, split_keywords
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.settings import RunSettings
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.objects import Labelled, paired
from bbt_ipt.tuning import methods

if TYPE_CHECKING:
    from bbt_ipt.inference.tuned import Tuned
    from bbt_ipt.runner.estimate import Estimate
    from bbt_ipt.runner.job import Job


@dataclass(frozen=True)
class Planned:
    job: "Job"
    compute: Compute

    def estimate(self) -> "Estimate":
        from bbt_ipt.runner.estimate import estimate, measure_rates

        shots = self.job.draw()
        return estimate(self.job, shots, measure_rates(self.job, self.compute, shots))

    def run(self, out: PathLike | Literal[True] | None = None, resume: bool = False) -> "Tuned":
        from bbt_ipt.inference.tuned import Tuned
        from bbt_ipt.runner import execution
        from bbt_ipt.store import folders

        job, compute = self.job, self.compute
        if resume and out is None:
            raise BbtIptError("resume needs out, the folder of the run.")
        with compute:
            if out is None:
                self._announce()
                return Tuned(execution.execute(job, compute), compute, None, job.task.test)
            folder = execution.default_folder(job, compute, resume) if out is True else Path(out)
            job = job.continuing(folder, compute)
            folders.check_usable(folder, job.config(compute), resume)
            if not folders.begun_with(folder):
                self._announce()
            return Tuned(execution.run_in_folder(job, compute, folder, resume), compute, folder, job.task.test)

    def _announce(self) -> None:
        """It costs a few passes, so only where someone is listening."""
        if log.isEnabledFor(logging.INFO):
            self.estimate().announce()


def plan(
    data: object, labels: object, test: object, options: Mapping[str, object], holds_out: bool = True, **own: Any
) -> Planned:
    """`own` are the user's functions, by `plan_job`'s names."""
    reading, compute, given = split_keywords(options)
    settings = RunSettings.given(**given)
    methods.check_settings(settings)
    methods.warn_of_idle(methods.idle_settings(settings), settings.method)
    if methods.find_method(settings.method).needs == "encoder":
        methods.warn_of_idle({name for name in ("model", "backend", "workers") if options.get(name)}, settings.method)
    task = load_task(
        data if labels is None else Labelled(data, labels), paired(test), reading, settings.seed, holds_out
    )

    from bbt_ipt.runner import job

    return Planned(job.plan_job(task, settings, compute, **own), compute)
