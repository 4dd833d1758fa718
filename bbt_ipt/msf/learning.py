"""Runs both stages of MSF and saves the subspace."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.progress import log, track
from bbt_ipt.core.records import Kind
from bbt_ipt.core.settings import MOST_LEARNED_DIM, MsfSettings
from bbt_ipt.core.templates import default_template
from bbt_ipt.core.versions import versions
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf import stage_one
from bbt_ipt.msf.autoencoder import AutoEncoder
from bbt_ipt.msf.card import write_card
from bbt_ipt.msf.derived import Splits
from bbt_ipt.msf.stage_one import SeenTask
from bbt_ipt.msf.training import Training
from bbt_ipt.store import folders
from bbt_ipt.store.subspaces import save_subspace
from bbt_ipt.subspaces.record import SubspaceRecord, TrainingCheck, TrainingTask
from bbt_ipt.tasks.shots import draw_shots, row_id
from bbt_ipt.tasks.task import FramedRows, Task

_STEPS_PER_TASK = 30
_STEPS_PER_CENTRE_STEP = 6
_MOST_DEV_ROWS = 32
_LEAST_HIDDEN = 64


def learn_subspace(
    tasks: Sequence[Task],
    settings: MsfSettings,
    compute: Compute,
    *,
    out: Path | None = None,
    resume: bool = False,
    prompt_folder: Path | None = None,
    trainer: type[Training] = Training,
) -> Path:
    compute.refuse_server("MSF")
    _check_enough(len(tasks), {})
    if settings.dim > MOST_LEARNED_DIM:
        log.warning("A learned subspace is meant to have at most %d dimensions; more search slowly.", MOST_LEARNED_DIM)
    settings = _with_defaults(settings, len(tasks))
    contents = files.digest([[t.name, t.kind, t.metric, t.labels, t.label_words, t.pool, t.dev] for t in tasks])
    config = {"model": compute.name(), "tasks": contents, **settings.model_dump()}
    base = Path("subspaces") / f"{Path(compute.name()).name}-d{settings.dim}"
    folder = out or folders.default_folder(base, lambda _: config, resume)
    with folders.working_in(folder, config, resume) as work:
        if not (folder / folders.SUBSPACE_RECORD).is_file():
            kept = prompt_folder or stage_one.default_prompt_folder()
            record, arrays = _learn(tasks, settings, compute, work=work, kept=kept, trainer=trainer)
            files.write_text(folder / "README.md", write_card(record))
            save_subspace(folder, record, arrays)
    return folder


def _with_defaults(settings: MsfSettings, tasks: int) -> MsfSettings:
    steps, centre_steps = settings.steps or _STEPS_PER_TASK * tasks, settings.centre_steps
    if centre_steps is None:
        centre_steps = steps // _STEPS_PER_CENTRE_STEP if settings.recipe_parts.centre_share else 0
    hidden = settings.hidden or max(_LEAST_HIDDEN, 2 * settings.dim)
    return settings.changed(steps=steps, centre_steps=centre_steps, hidden=hidden, tune="prompt")


def _check_enough(count: int, skipped: dict[str, str]) -> None:
    if count < 2:
        why = next((f" {name}: {reason}" for name, reason in skipped.items()), " Add tasks to the suite.")
        raise BbtIptError(f"MSF needs at least two usable tasks, and has {count}.{why}")


def _learn(
    tasks: Sequence[Task], settings: MsfSettings, compute: Compute, *, work: Path, kept: Path, trainer: type[Training]
) -> tuple[SubspaceRecord, files.Arrays]:
    with PeakMemory() as memory:
        model = compute.local()
        seen, skipped = _frame_tasks(tasks, model, settings)
        templates = {kind: settings.template or default_template(model.info, kind) for kind in get_args(Kind)}
        splits = None
        if settings.recipe_parts.splits:
            encoder = compute.sentence_encoder(settings.sentence_model)
            splits = Splits([task.train for task in seen], encoder, templates["classification"], settings.dim)
        prompts, scores = _tune_prompts(seen, model, settings, compute, work=work, kept=kept)
        scale = model.info.embedding_scale
        coder = AutoEncoder(prompts.to(model.device) / scale, settings.dim, settings.hidden or 1, settings.seed)
        training = trainer(model, seen, coder, settings, splits)
        history = training.run(work)
        reconstructed = training.check_each()
    described = [
        TrainingTask.model_validate({**_describe(task), **own, "reconstructed_score": check.dev_score, "code": code})
        for task, own, check, code in zip(seen, scores, reconstructed, coder.codes().tolist(), strict=True)
    ]
    arrays = {name: weight.detach().cpu().numpy() for name, weight in coder.export(scale).items()}
    record = SubspaceRecord(
        format=1,
        model=model.info,
        checksum=files.digest_arrays(arrays),
        dim=settings.dim,
        prompt_length=settings.prompt_length,
        templates=templates,
        settings=settings,
        versions=versions(),
        peak_memory_mb=memory.megabytes(),
        history=[TrainingCheck(step=c.step, dev_loss=c.dev_loss, dev_score=c.dev_score) for c in history],
        skipped=skipped,
        tasks=described,
    )
    return record, arrays


def _frame_tasks(
    tasks: Sequence[Task], model: FrozenModel, settings: MsfSettings
) -> tuple[list[SeenTask], dict[str, str]]:
    seen, skipped = [], {}
    for task in tasks:
        template = settings.template or default_template(model.info, task.kind, len(task.labels))
        framing = task.framing(template, settings.max_tokens)
        train, dev = draw_shots(task, settings.shots, settings.seed, for_msf=True)
        if not dev:
            log.info("%s has too few rows for a dev set, so its training rows stand in.", task.name)
        parts = FramedRows(framing, train), FramedRows(framing, (dev or train)[:_MOST_DEV_ROWS])
        try:
            for part in parts:
                model.encoder.encode(part.inputs, settings.prompt_length, framing.max_new_tokens)
        except UnusableTask as error:
            skipped[task.name] = str(error)
            log.warning("Skipping %s. %s", task.name, error)
        else:
            seen.append(SeenTask(task.name, task.category, task.metric, *parts))
    _check_enough(len(seen), skipped)
    return seen, skipped


def _tune_prompts(
    seen: Sequence[SeenTask],
    model: FrozenModel,
    settings: MsfSettings,
    compute: Compute,
    *,
    work: Path,
    kept: Path,
) -> tuple[torch.Tensor, list[dict[str, float]]]:
    paths = [stage_one.prompt_file(kept, model.info, task, settings) for task in seen]
    todo = [(task, path) for task, path in zip(seen, paths, strict=True) if not path.is_file()]
    if len(todo) < len(seen):
        log.info("Reusing %d of %d task prompts from %s.", len(seen) - len(todo), len(seen), kept)
    kept.mkdir(parents=True, exist_ok=True)
    jobs = [(task, settings, None if compute.on_cluster else work / path.name) for task, path in todo]
    with track("Tuning a prompt for each task", len(todo)) as update:
        for done, (number, (prompt, scores)) in enumerate(compute.spread(_tune_task, jobs), 1):
            files.write_arrays(todo[number][1], {"prompt": prompt}, scores)
            update(done, todo[number][0].name)
    loaded = [files.read_arrays(path) for path in paths]
    return torch.from_numpy(np.stack([arrays["prompt"] for arrays, _ in loaded])), [notes for _, notes in loaded]


def _tune_task(compute: Compute, *arguments: Any) -> tuple[np.ndarray, dict[str, float]]:
    return stage_one.tune_task(compute.local(), *arguments)


def _describe(task: SeenTask) -> dict[str, Any]:
    framing = task.train.framing
    return {
        "name": task.name,
        "kind": framing.kind,
        "category": task.category,
        "metric": task.metric,
        "labels": framing.labels,
        "row_hashes": " ".join(sorted(map(row_id, task.train.rows + task.dev.rows))),
    }
