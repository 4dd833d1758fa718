"""One method on one task with one seed: all that it needs, checked before any model is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Framing, ModelInfo
from bbt_ipt.core.settings import DEFAULT_SUBSPACE, PROMPT_BUDGET, RunSettings, flag
from bbt_ipt.core.templates import MOST_LISTED_LABELS, default_template
from bbt_ipt.measures.metrics import Metric
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.store.subspaces import load_subspace, shipped_adapters
from bbt_ipt.subspaces.subspace import RANDOM, Subspace
from bbt_ipt.tasks.task import Task
from bbt_ipt.tuning.methods import MethodRow, find_method

_KEPT_ON_RESUMING = ("readout",)


@dataclass(frozen=True, kw_only=True)
class Job:
    task: Task
    settings: RunSettings
    """With the defaults that depend on the method, the task and the subspace filled in."""
    asked: RunSettings
    subspace: Subspace | None
    """The named or shipped one, if any. Baselines take their template and prompt length from it."""
    init: Run | None = None
    own_optimizer: object = None
    score_function: Metric | None = None
    label: str | None = None
    keep_weights: bool = True

    @property
    def row(self) -> MethodRow:
        return find_method(self.settings.method)

    @property
    def default_model(self) -> str | None:
        if self.init:
            return self.init.record.model.name
        return self.subspace.model.name if self.subspace else None

    def continuing(self, folder: Path) -> "Job":
        """Work goes on as it was begun, whatever the defaults have become since."""
        begun = folders.begun_with(folder)
        kept = {name: begun[name] for name in _KEPT_ON_RESUMING if begun and getattr(self.asked, name) is None}
        return replace(self, settings=self.settings.changed(**kept))

    def config(self, compute: Compute) -> dict[str, Any]:
        """All that decides the result. Where it runs does not, so a run may resume elsewhere."""
        task = self.task
        return self.settings.model_dump() | {
            "task": task.name,
            "rows": files.digest(
                [task.kind, task.metric, task.labels, task.label_words, task.pool, task.dev, task.test]
            ),
            "model": compute.name(self.default_model),
            "subspace": self.subspace.checksum if self.subspace else RANDOM,
            "init": self.init and self.init.record.checksum,
        }

    def subspace_for(self, info: ModelInfo) -> Subspace | None:
        """The learned subspace, if it is of the model that was in fact loaded."""
        subspace, searches = self.subspace, self.row.searches
        if self.init and self.init.record.model.fingerprint != info.fingerprint:
            raise BbtIptError(f"--init names a run of {self.default_model}, not of {info.name}. Leave out --model.")
        if self.settings.tune == "adapter" and not self.settings.subspace:
            subspace = None if self.settings.layers else shipped_adapters(info)
            if subspace is None or self.settings.dim not in (None, subspace.dim):
                log.info("No adapter subspace of that shape is shipped for %s, so a random one is used.", info.name)
                return None
        if subspace is None:
            return None
        if not self.settings.subspace and subspace.model.fingerprint != info.fingerprint:
            if searches:
                log.warning(_NONE_SHIPPED, info.name)
            return None
        subspace.check_model(info)
        if searches:
            _check_shape(subspace, self.settings)
            if all(seen.kind != self.task.kind for seen in subspace.tasks):
                log.warning(_KIND_NOT_SEEN, subspace.name, self.task.kind)
        return subspace

    def framing(self, info: ModelInfo, subspace: Subspace | None) -> Framing:
        task, template = self.task, self.settings.template
        if template is None and self.init and self.init.record.framing.kind == task.kind:
            template = self.init.record.framing.template
        if template is None and subspace and subspace.record and len(task.labels) <= MOST_LISTED_LABELS:
            template = subspace.record.templates[task.kind]
        template = template or default_template(info, task.kind, len(task.labels))
        return task.framing(template, self.settings.max_tokens)


_NONE_SHIPPED = (
    "No subspace is shipped for %s, so a random one is used. That needs a --budget in the thousands; "
    "`bbt-ipt msf` learns one that needs far less."
)
_KIND_NOT_SEEN = (
    "The subspace %s has seen no %s task, so the result may be worse than no prompt at all. "
    "Compare it with `bbt-ipt baseline --method zero-shot`."
)


def plan_job(
    task: Task,
    settings: RunSettings,
    compute: Compute,
    *,
    own_optimizer: object = None,
    score_function: Metric | None = None,
    label: str | None = None,
    keep_weights: bool = True,
) -> Job:
    row = find_method(settings.method)
    if row.needs == "gradients":
        compute.refuse_server(f"--optimizer {settings.method}" if row.searches else settings.method)
    if row.needs == "encoder" and task.kind != "classification":
        raise UnusableTask(f"The embedding probe classifies, and {task.name} is a {task.kind} task.")
    if row.reads_out and task.kind != "classification":
        raise UnusableTask(f"The readout classifies, and {task.name} is a {task.kind} task.")
    if settings.loss == "hinge" and task.kind == "generation":
        raise UnusableTask("The hinge loss needs wrong answers, and generation has none. Use cross-entropy.")
    name = settings.subspace or (RANDOM if settings.tune == "adapter" and row.searches else DEFAULT_SUBSPACE)
    subspace = None if name == RANDOM else load_subspace(name)
    tune = (subspace.kind if subspace else settings.tune or "prompt") if row.searches else "prompt"
    if row.searches:
        _check_kind(settings, tune)
    calibrate = _calibrates(row, settings, task)
    resolved = {
        "tune": tune,
        "calibrate": calibrate,
        "readout": _reads_out(row, settings, task, calibrate),
        "budget": settings.budget or (row.adapter_budget if tune == "adapter" else PROMPT_BUDGET),
    }
    if subspace and settings.subspace and row.searches:
        _check_shape(subspace, settings)
    init = read_run(settings.init) if settings.init else None
    if init and not init.record.prompt_length:
        raise BbtIptError(f"{settings.init} is a {init.record.method} run and has no prompt to start from.")
    return Job(
        task=task,
        settings=settings.changed(**resolved),
        asked=settings,
        subspace=subspace,
        init=init,
        own_optimizer=own_optimizer,
        score_function=score_function,
        label=label,
        keep_weights=keep_weights,
    )


def _check_kind(settings: RunSettings, tune: str) -> None:
    if settings.tune not in (None, tune):
        raise BbtIptError(
            f"--tune is {settings.tune}, but {settings.subspace} is a subspace of {tune}s. Leave one out."
        )
    if tune == "adapter" and settings.prompt_length:
        raise BbtIptError("An adapter has no --prompt-length. Leave it out, or use --tune prompt.")
    if settings.layers and (tune == "prompt" or settings.subspace not in (None, RANDOM)):
        raise BbtIptError("--layers shapes a random adapter subspace. Use it with --tune adapter --subspace random.")


def _check_shape(subspace: Subspace, settings: RunSettings) -> None:
    for name in ("dim", "prompt_length"):
        wanted, actual = getattr(settings, name), getattr(subspace, name)
        if wanted not in (None, actual):
            raise BbtIptError(
                f"{flag(name)} is {wanted}, but the subspace {subspace.name} has {actual}. "
                "Leave it out, use --subspace random, or learn another with `bbt-ipt msf`."
            )


def _calibrates(row: MethodRow, settings: RunSettings, task: Task) -> bool:
    asked = settings.calibrate if row.calibrates is None else row.calibrates
    if asked and task.kind != "classification":
        log.info("Calibration needs a fixed set of labels, so %s goes without.", task.name)
    return asked is not False


def _reads_out(row: MethodRow, settings: RunSettings, task: Task, calibrate: bool) -> bool:
    if row.reads_out is not None:
        return row.reads_out
    if settings.readout and task.kind != "classification":
        log.warning("The readout needs a fixed set of labels, so %s goes without.", task.name)
    return task.kind == "classification" and (calibrate if settings.readout is None else settings.readout)
