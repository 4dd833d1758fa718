"""One method on one task with one seed: all that it needs, checked before any model is loaded."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from bbt_ipt import files
from bbt_ipt.compute import Compute
from bbt_ipt.errors import BbtIptError, UnusableTask
from bbt_ipt.metrics import Metric
from bbt_ipt.progress import log
from bbt_ipt.records import ModelInfo
from bbt_ipt.runs import Run, read_run
from bbt_ipt.settings import BASELINES, DEFAULT_SUBSPACE, GRADIENT_METHODS, RunSettings
from bbt_ipt.subspace import Subspace, load_subspace
from bbt_ipt.tasks.task import Framing, Task
from bbt_ipt.templates import MOST_LISTED_LABELS, default_template


@dataclass
class Job:
    task: Task
    settings: RunSettings
    subspace: Subspace | None
    """The learned one, if any. Baselines take their template and prompt length from it."""
    init: Run | None = None
    optimizer: Any = None
    score_function: Metric | None = None
    label: str | None = None
    keep_weights: bool = True

    @classmethod
    def plan(cls, task: Task, settings: RunSettings, compute: Compute, **more: Any) -> "Job":
        if settings.method in GRADIENT_METHODS:
            compute.refuse_server("--optimizer adam" if settings.method == "adam" else settings.method)
        if settings.method == "embedding-probe" and task.kind != "classification":
            raise UnusableTask(f"The embedding probe classifies, and {task.name} is a {task.kind} task.")
        if settings.loss == "hinge" and task.kind == "generation":
            raise UnusableTask("The hinge loss needs wrong answers, and generation has none. Use cross-entropy.")
        subspace = None if settings.subspace == "random" else load_subspace(settings.subspace or DEFAULT_SUBSPACE)
        init = read_run(settings.init) if settings.init else None
        if init and not len(init.prompt):
            raise BbtIptError(f"{settings.init} is a {init.record['method']} run and has no prompt to start from.")
        job = cls(task, replace(settings, calibrate=_calibrates(settings, task)), subspace, init, **more)
        if settings.subspace:
            job.check_shape()
        return job

    @property
    def searches(self) -> bool:
        return self.settings.method not in BASELINES

    @property
    def default_model(self) -> str | None:
        if self.init:
            return self.init.record["model"]["name"]
        return self.subspace.model.name if self.subspace else None

    def config(self, compute: Compute) -> dict[str, Any]:
        """All that decides the result. Where it runs does not, so a run may resume elsewhere."""
        task = self.task
        return asdict(self.settings) | {
            "task": task.name,
            "rows": files.digest(
                [task.kind, task.metric, task.labels, task.label_words, task.pool, task.dev, task.test]
            ),
            "model": compute.name(self.default_model),
            "subspace": self.subspace.checksum if self.subspace else "random",
            "init": self.init and self.init.record["checksum"],
        }

    def check_shape(self) -> None:
        if not (self.subspace and self.searches):
            return
        for name in ("dim", "prompt_length"):
            wanted, actual = getattr(self.settings, name), getattr(self.subspace, name)
            if wanted not in (None, actual):
                raise BbtIptError(
                    f"--{name.replace('_', '-')} is {wanted}, but the subspace {self.subspace.name} has {actual}. "
                    "Leave it out, use --subspace random, or learn another with `bbt-ipt msf`."
                )

    def fitted_to(self, info: ModelInfo) -> "Job":
        """The job for the model that was in fact loaded."""
        if self.init and self.init.record["model"]["fingerprint"] != info.fingerprint:
            raise BbtIptError(f"--init names a run of {self.default_model}, not of {info.name}. Leave out --model.")
        if self.subspace and not self.settings.subspace and self.subspace.model.fingerprint != info.fingerprint:
            if self.searches:
                log.warning(
                    "No subspace is shipped for %s, so a random one is used. That needs a --budget in the "
                    "thousands; `bbt-ipt msf` learns one that needs far less.", info.name,
                )  # fmt: skip
            return replace(self, subspace=None)
        if self.subspace:
            self.subspace.check_model(info)
            if self.searches and all(seen["kind"] != self.task.kind for seen in self.subspace.tasks):
                log.warning(
                    "The subspace %s has seen no %s task, so the result may be worse than no prompt at all. "
                    "Compare it with `bbt-ipt baseline --method zero-shot`.", self.subspace.name, self.task.kind,
                )  # fmt: skip
        self.check_shape()
        return self

    def framing(self, info: ModelInfo) -> Framing:
        task, template = self.task, self.settings.template
        if template is None and self.init and self.init.record["framing"]["kind"] == task.kind:
            template = self.init.record["framing"]["template"]
        if template is None and self.subspace and len(task.labels) <= MOST_LISTED_LABELS:
            template = self.subspace.record["templates"][task.kind]
        template = template or default_template(info, task.kind, len(task.labels))
        return Framing.of(task, template, self.settings.max_tokens)


def _calibrates(settings: RunSettings, task: Task) -> bool:
    fixed = {"zero-shot": False, "calibrated": True, "embedding-probe": False}
    wanted = fixed.get(settings.method, settings.calibrate is not False)
    if task.kind != "classification" and wanted and (settings.calibrate or settings.method == "calibrated"):
        log.info("Calibration needs a fixed set of labels, so %s goes without.", task.name)
    return wanted
