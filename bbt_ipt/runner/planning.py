"""One method on one task with one seed: all that it needs, checked before any model is loaded."""

from dataclasses import dataclass, replace
from heapq import nlargest
from pathlib import Path
from typing import Any

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Framing, ModelInfo
from bbt_ipt.core.settings import DEFAULT_SUBSPACE, PROMPT_BUDGET, RunSettings, flag
from bbt_ipt.core.templates import MOST_LISTED_LABELS, default_template, for_run
from bbt_ipt.measures.metrics import Metric
from bbt_ipt.runner.own_code import digest_of_code
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.store.subspaces import load_subspace, shipped_adapters, subspace_of_run
from bbt_ipt.subspaces.subspace import RANDOM, Subspace
from bbt_ipt.tasks.shots import Shots, draw_shots, row_id, sample_of
from bbt_ipt.tasks.task import MOST_NEW_TOKENS, Task
from bbt_ipt.tuning.methods import MethodRow, find_method
from bbt_ipt.tuning.trial import Callback

_KEPT_ON_RESUMING = ("readout", "edition")
_SPELLED_ANSWERS = 64
_ROOM_FOR_LONGER_ANSWERS = 1.25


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
    callback: Callback | None = None
    own_code: str | None = None
    """Tells the user's own optimizer and score function from others."""
    model_begun_as: str | None = None

    @property
    def row(self) -> MethodRow:
        return find_method(self.settings.method)

    @property
    def default_model(self) -> str | None:
        if self.init:
            return self.init.record.model.name
        return self.subspace.model.name if self.subspace else None

    def continuing(self, folder: Path, compute: Compute) -> "Job":
        """Work goes on as it was begun, whatever the defaults have become since, and wherever its model now is."""
        if not (begun := folders.begun_with(folder)):
            return self
        kept = {name: begun[name] for name in _KEPT_ON_RESUMING if name not in self.asked.model_fields_set}
        renamed = begun.get("model") != compute.name(self.default_model) and self.row.needs != "encoder"
        moved = renamed and (info := folders.model_of(folder)) and info.same_weights(self.backend(compute).info)
        return replace(self, settings=self.settings.changed(**kept), model_begun_as=begun["model"] if moved else None)

    def backend(self, compute: Compute) -> Backend:
        if self.row.needs_model:
            return LocalBackend(compute.local(self.default_model))
        return compute.forward_only(self.default_model)

    def config(self, compute: Compute) -> dict[str, Any]:
        """All that decides the result. Where it runs does not, so a run may resume elsewhere."""
        task = self.task
        return self.settings.model_dump() | {
            "task": task.name,
            "rows": files.digest(
                [task.kind, task.metric, task.labels, task.label_words, task.pool, task.dev, task.test]
            ),
            "model": self.model_begun_as or compute.name(self.default_model),
            "subspace": self.subspace.checksum if self.subspace else RANDOM,
            "init": self.init and self.init.record.checksum,
            "own_code": self.own_code,
            "quantize": compute.quantize,
            "revision": compute.revision,
        }

    def is_done_in(self, folder: Path) -> bool:
        if not (folder / folders.RUN_RECORD).is_file():
            return False
        return not (self.row.trains_weights and self.keep_weights) or bool(read_run(folder).solution.weights)

    def draw(self) -> Shots:
        """A row that the run to go on from has fitted can't judge anything, so it stays a training row."""
        train, dev = draw_shots(self.task, self.settings.shots, self.settings.seed)
        fitted = set(self.init.trained_on) if self.init else set()
        fresh = tuple(row for row in dev if row_id(row) not in fitted)
        return Shots(train + tuple(row for row in dev if row_id(row) in fitted), fresh)

    def subspace_for(self, info: ModelInfo) -> Subspace | None:
        """The learned subspace, if it is of the model that was in fact loaded."""
        subspace, searches = self.subspace, self.row.searches
        if self.init and not self.init.record.model.same_weights(info):
            raise BbtIptError(f"--init names a run of {self.default_model}, not of {info.name}. Leave out --model.")
        if self.settings.tune == "adapter" and not (self.settings.subspace or self.init):
            subspace = None if self.settings.layers else shipped_adapters(info)
            if subspace is None or self.settings.dim not in (None, subspace.dim):
                log.info("No adapter subspace of that shape is shipped for %s, so a random one is used.", info.name)
                return None
        if subspace is None:
            return None
        if not self.settings.subspace and not subspace.model.same_weights(info):
            if searches:
                log.warning(_NONE_SHIPPED, info.name)
            return None
        subspace.check_model(info)
        if searches:
            _check_shape(subspace, self.settings)
            if subspace.tasks and all(seen.kind != self.task.kind for seen in subspace.tasks):
                log.warning(_KIND_NOT_SEEN, subspace.name, self.task.kind)
        return subspace

    def framing(self, backend: Backend, subspace: Subspace | None) -> Framing:
        task, settings, info = self.task, self.settings, backend.info
        template, frame = settings.template, info.chat_frame
        if self.init and self.init.record.framing.kind == task.kind:
            earlier = self.init.record.framing
            template, frame = template or earlier.template, earlier.chat_frame
            task = replace(
                task, label_words=dict(zip(earlier.labels, earlier.words, strict=True)) | dict(task.label_words)
            )
        elif subspace and subspace.record:
            frame = subspace.model.chat_frame or frame
            if len(task.labels) <= MOST_LISTED_LABELS:
                template = template or subspace.record.templates[task.kind]
        if settings.edition == 1:
            return task.framing(template or default_template(info, task.kind, len(task.labels)), settings.max_tokens)
        template = for_run(info, task.kind, len(task.labels), template, settings.instruction)
        framing = task.framing(template, settings.max_tokens, frame, in_words=True)
        if task.kind != "generation":
            return framing
        longest = nlargest(_SPELLED_ANSWERS, (row.outputs[0] for row in task.pool), key=lambda own: len(own.encode()))
        needed = int(_ROOM_FOR_LONGER_ANSWERS * max(backend.spell(longest).tokens)) + 2
        return replace(framing, max_new_tokens=min(MOST_NEW_TOKENS, needed))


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
    callback: Callback | None = None,
) -> Job:
    row = find_method(settings.method)
    if row.needs_model:
        compute.refuse_server(f"--optimizer {settings.method}" if row.searches else settings.method, row.needs)
    if row.needs == "encoder" and task.kind != "classification":
        raise UnusableTask(
            f"The {settings.method.replace('-', ' ')} method classifies, and {task.name} is a {task.kind} task."
        )
    if row.reads_out and task.kind != "classification":
        raise UnusableTask(f"The readout classifies, and {task.name} is a {task.kind} task.")
    if settings.loss == "hinge" and task.kind == "generation":
        raise UnusableTask("The hinge loss needs wrong answers, and generation has none. Use cross-entropy.")
    init = read_run(settings.init) if settings.init else None
    if init and not (row.searches or init.record.prompt_length):
        raise BbtIptError(f"{settings.init} is a {init.record.method} run and has no prompt to start from.")
    subspace = _subspace(settings, row, init)
    tune = (subspace.kind if subspace else settings.tune or "prompt") if row.searches else "prompt"
    if row.searches:
        _check_kind(settings, tune)
    calibrate = _calibrates(row, settings, task)
    resolved = {
        "tune": tune,
        "calibrate": calibrate,
        "readout": _reads_out(row, settings, task, calibrate),
        "budget": settings.budget or (row.adapter_budget if tune == "adapter" else row.budget or PROMPT_BUDGET),
    }
    if subspace and settings.subspace and row.searches:
        _check_shape(subspace, settings)
    return Job(
        task=replace(task, test=sample_of(task.test, settings.test_rows)),
        settings=settings.changed(**resolved),
        asked=settings,
        subspace=subspace,
        init=init,
        own_optimizer=own_optimizer,
        score_function=score_function,
        label=label,
        keep_weights=keep_weights,
        callback=callback,
        own_code=digest_of_code(own_optimizer, score_function),
    )


def _subspace(settings: RunSettings, row: MethodRow, init: Run | None) -> Subspace | None:
    name = settings.subspace or (RANDOM if settings.tune == "adapter" and row.searches else DEFAULT_SUBSPACE)
    if not (init and row.searches):
        return None if name == RANDOM else load_subspace(name)
    if settings.subspace in (None, RANDOM) or (used := init.record.subspace) is None:
        subspace = subspace_of_run(init)
    else:
        subspace = load_subspace(name).with_unit(used.unit)
    if (init.record.subspace and init.record.subspace.checksum != subspace.checksum) or (
        settings.subspace == RANDOM != subspace.checksum
    ):
        raise BbtIptError(f"{settings.init} was tuned in another subspace than {name}. Leave out --subspace.")
    return subspace


def _check_kind(settings: RunSettings, tune: str) -> None:
    if settings.tune not in (None, tune):
        raise BbtIptError(
            f"--tune is {settings.tune}, but {settings.subspace or settings.init} is of {tune}s. Leave one out."
        )
    if tune == "adapter" and settings.prompt_length:
        raise BbtIptError("An adapter has no --prompt-length. Leave it out, or use --tune prompt.")
    if settings.layers and (tune == "prompt" or settings.init or settings.subspace not in (None, RANDOM)):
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
