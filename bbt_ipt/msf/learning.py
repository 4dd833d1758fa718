"""Frames the tasks, runs MSF for the kind of subspace that is asked for, and saves the result."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Kind
from bbt_ipt.core.settings import MOST_LEARNED_DIM, flag
from bbt_ipt.core.templates import default_template, for_writing
from bbt_ipt.core.versions import versions
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf import adapters, mixes, prompts
from bbt_ipt.msf.card import write_card
from bbt_ipt.msf.seen import SeenTask, default_kept_folder
from bbt_ipt.msf.styles import Style
from bbt_ipt.store import folders
from bbt_ipt.store.subspaces import save_subspace
from bbt_ipt.subspaces.record import SubspaceRecord, TrainingTask
from bbt_ipt.tasks.shots import draw_shots, row_id
from bbt_ipt.tasks.task import FramedRows, Task, keys
from bbt_ipt.tuning.methods import warn_of_idle

_MOST_DEV_ROWS = 32
_OF_PROMPTS = {"prompt_length", "hidden", "prompt_steps", "centre_steps"}
_NOT_FOR = {"prompt": {"layers"}, "adapter": _OF_PROMPTS | {"batch_size"}, "lora": _OF_PROMPTS | {"layers", "recipe"}}


def learn_subspace(
    tasks: Sequence[Task],
    settings: MsfSettings,
    compute: Compute,
    *,
    out: Path | None = None,
    resume: bool = False,
    prompt_folder: Path | None = None,
    styles: Sequence[Style] = (),
) -> Path:
    compute.placement.require("gradients", "MSF", "Use a Dask cluster")
    _check_enough(len(tasks) + len(styles), {})
    if styles and settings.tune == "prompt":
        raise BbtIptError("Styles are learned as LoRAs. Leave out --tune.")
    settings = settings.changed(tune="lora") if styles else settings
    if settings.dim > MOST_LEARNED_DIM:
        log.warning("A learned subspace is meant to have at most %d dimensions; more search slowly.", MOST_LEARNED_DIM)
    settings = settings.changed(tune=settings.tune or _default_kind(settings, out if resume else None))
    _check_applies(settings)
    settings = {"adapter": adapters, "prompt": prompts, "lora": mixes}[str(settings.tune)].with_defaults(
        settings, len(tasks) + len(styles)
    )
    contents = files.digest(
        [[t.name, t.kind, t.metric, t.labels, t.label_words, keys(t.pool), keys(t.dev)] for t in tasks]
    )
    config = {
        "model": compute.placement.name(),
        "tasks": contents,
        "styles": [style.name for style in styles],
        **settings.model_dump(),
    }
    ending = "-styles" if styles else "" if settings.tune == "prompt" else f"-{settings.tune}"
    base = Path("subspaces") / f"{Path(compute.placement.name()).name}{ending}-d{settings.dim}"
    folder = out or folders.default_folder(base, lambda _: config, resume)
    with folders.working_in(folder, config, resume) as work:
        if not (folder / folders.SUBSPACE_RECORD).is_file():
            kept = prompt_folder or default_kept_folder()
            record, arrays = _learn(tasks, styles, settings, compute, work=work, kept=kept)
            files.write_text(folder / "README.md", write_card(record, settings))
            save_subspace(folder, record, arrays)
            _warn_if_worse(record)
    return folder


def _default_kind(settings: MsfSettings, resumed: Path | None) -> str:
    """An adapter, unless a setting speaks of prompts or the work was begun with them."""
    begun = folders.begun_with(resumed) if resumed else {}
    return begun.get("tune") or ("prompt" if settings.model_fields_set & _NOT_FOR["adapter"] else "adapter")


def _warn_if_worse(record: SubspaceRecord) -> None:
    start = fmean(t.start_score for t in record.tasks)
    end = fmean(t.reconstructed_score for t in record.tasks)
    if end < start:
        log.warning(
            "Reconstruction is worse than its start: the mean dev score fell from %.1f to %.1f. "
            "Try more --steps or --shots, and compare with --subspace random.",
            start,
            end,
        )


def _check_applies(settings: MsfSettings) -> None:
    kind = str(settings.tune)
    idle = settings.model_fields_set & _NOT_FOR[kind]
    if idle:
        raise BbtIptError(f"{flag(min(idle))} means nothing for --tune {kind}. Leave it out.")
    if kind == "adapter":
        warn_of_idle({"recipe"} & settings.model_fields_set, "A subspace of adapters")
    if kind == "lora":
        warn_of_idle({"alpha"} & settings.model_fields_set, "A subspace of LoRAs")


def _check_enough(count: int, skipped: dict[str, str]) -> None:
    if count < 2:
        why = next((f" {name}: {reason}" for name, reason in skipped.items()), " Add tasks to the suite.")
        raise BbtIptError(f"MSF needs at least two usable tasks, and has {count}.{why}")


def _learn(
    tasks: Sequence[Task],
    styles: Sequence[Style],
    settings: MsfSettings,
    compute: Compute,
    *,
    work: Path,
    kept: Path,
) -> tuple[SubspaceRecord, files.Arrays]:
    with PeakMemory() as memory:
        model = compute.local()
        seen, skipped = frame_tasks(tasks, model, settings)
        _check_enough(len(seen) + len(styles), skipped)
        if settings.tune == "lora":
            learned = mixes.learn(model, styles, seen, settings, work)
        elif settings.tune == "adapter":
            learned = adapters.learn(seen, settings, compute, kept)
        else:
            learned = prompts.learn(seen, settings, compute, work=work, kept=kept)
    described = [*[{}] * (len(learned.by_task) - len(seen)), *map(_describe, seen)]  # styles describe themselves
    record = SubspaceRecord(
        kind=str(settings.tune),
        model=model.info,
        checksum=files.digest_arrays(learned.arrays),
        dim=settings.dim,
        prompt_length=settings.prompt_length if settings.tune == "prompt" else 0,
        templates={kind: settings.template or default_template(model.info, kind) for kind in get_args(Kind)},
        settings=settings.model_dump(),
        versions=versions(),
        peak_memory_mb=memory.megabytes(),
        history=learned.history,
        skipped=skipped,
        tasks=[TrainingTask(**about, **found) for about, found in zip(described, learned.by_task, strict=True)],
    )
    return record, learned.arrays


def frame_tasks(
    tasks: Sequence[Task], model: FrozenModel, settings: MsfSettings
) -> tuple[list[SeenTask], dict[str, str]]:
    seen = []
    skipped = {}
    for task in tasks:
        template = settings.template or default_template(model.info, task.kind, len(task.labels))
        frame = for_writing(model.info.chat_frame) if task.kind == "generation" else model.info.chat_frame
        framing = task.framing(template, settings.max_tokens, frame)
        train, dev, _ = draw_shots(task, settings.shots, settings.seed, for_msf=True)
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
    return seen, skipped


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
