"""MSF for soft prompts: a prompt for each task, then an auto-encoder of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.progress import log, track
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf import stage_one
from bbt_ipt.msf.autoencoder import AutoEncoder
from bbt_ipt.msf.seen import Learned, SeenTask
from bbt_ipt.msf.training import Training
from bbt_ipt.subspaces.record import TrainingCheck

_STEPS_PER_TASK = 30
_STEPS_PER_CENTRE_STEP = 6
_LEAST_HIDDEN = 64


def with_defaults(settings: MsfSettings, tasks: int) -> MsfSettings:
    steps = settings.steps or _STEPS_PER_TASK * tasks
    centre_steps = settings.centre_steps
    if centre_steps is None:
        centre_steps = steps // _STEPS_PER_CENTRE_STEP if settings.recipe_parts.centre_share else 0
    hidden = settings.hidden or max(_LEAST_HIDDEN, 2 * settings.dim)
    return settings.changed(steps=steps, centre_steps=centre_steps, hidden=hidden, tune="prompt")


def learn(
    seen: Sequence[SeenTask],
    settings: MsfSettings,
    compute: Compute,
    *,
    work: Path,
    kept: Path,
) -> Learned:
    model = compute.local()
    prompts, scores = _tune_prompts(seen, model, settings, compute, work=work, kept=kept)
    scale = model.info.embedding_scale
    coder = AutoEncoder(prompts.to(model.device) / scale, settings.dim, settings.hidden or 1, settings.seed)
    training = Training(model, seen, coder, settings)
    history = [TrainingCheck(step=c.step, dev_loss=c.dev_loss, dev_score=c.dev_score) for c in training.run(work)]
    by_task = [
        {**score, "reconstructed_score": check.dev_score, "code": code}
        for score, check, code in zip(scores, training.check_each(), coder.codes().tolist(), strict=True)
    ]
    arrays = {name: weight.detach().cpu().numpy() for name, weight in coder.export(scale).items()}
    return Learned(arrays, history, by_task)


def _tune_prompts(
    seen: Sequence[SeenTask], model: FrozenModel, settings: MsfSettings, compute: Compute, *, work: Path, kept: Path
) -> tuple[torch.Tensor, list[dict[str, float]]]:
    paths = [stage_one.prompt_file(kept, model.info, task, settings) for task in seen]
    todo = [(task, path) for task, path in zip(seen, paths, strict=True) if not stage_one.is_kept(path, model.info)]
    if len(todo) < len(seen):
        log.info("Reusing %d of %d task prompts from %s.", len(seen) - len(todo), len(seen), kept)
    kept.mkdir(parents=True, exist_ok=True)
    jobs = [(task, settings, None if compute.placement.on_cluster else work / path.name) for task, path in todo]
    with track("Tuning a prompt for each task", len(todo)) as update:
        for done, (number, (prompt, scores)) in enumerate(compute.spread(_tune_task, jobs), 1):
            stage_one.keep(todo[number][1], prompt, scores, model.info)
            update(done, todo[number][0].name)
    loaded = [files.read_arrays(path) for path in paths]
    return torch.from_numpy(np.stack([arrays["prompt"] for arrays, _ in loaded])), [notes for _, notes in loaded]


def _tune_task(compute: Compute, *arguments: Any) -> tuple[np.ndarray, dict[str, float]]:
    return stage_one.tune_task(compute.local(), *arguments)
