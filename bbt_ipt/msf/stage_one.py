"""MSF's first stage: a prompt for each task, kept on disk by what it depends on."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from bbt_ipt.core import files
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.records import ModelInfo
from bbt_ipt.measures.selection import chosen
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf.seen import SeenTask
from bbt_ipt.tuning.gradient import Schedule
from bbt_ipt.tuning.methods.prompt_tuning import initial_prompt, tune_prompt

_RATE = 0.15
_STEPS_PER_CHECK = 30
_MOST_CHECKS = 3


def _schedule(settings: MsfSettings) -> Schedule:
    checks = min(_MOST_CHECKS, max(1, settings.prompt_steps // _STEPS_PER_CHECK))
    # The start is random. It says nothing of a task, however well it does on dev.
    return Schedule(
        steps=settings.prompt_steps,
        rates=(_RATE,),
        batch_size=settings.batch_size,
        checks=checks,
        seed=settings.seed,
        start_competes=False,
    )


def prompt_file(folder: Path, info: ModelInfo, task: SeenTask, settings: MsfSettings) -> Path:
    rows = [task.train.digest, task.dev.digest, asdict(task.train.framing), task.metric]
    method = [asdict(_schedule(settings)), settings.prompt_length, settings.recipe_parts.centring]
    key = files.digest([info.name, info.fingerprint, rows, method])
    return folder / f"{key}.safetensors"


def is_kept(path: Path, info: ModelInfo) -> bool:
    """Whether the file holds a prompt for these weights in this precision."""
    return files.is_whole(path) and files.read_arrays(path)[1]["for"] == _made_for(info)


def keep(path: Path, prompt: np.ndarray, scores: dict[str, float], info: ModelInfo) -> None:
    files.write_arrays(path, {"prompt": prompt}, scores | {"for": _made_for(info)})


def _made_for(info: ModelInfo) -> str:
    return f"{info.weights} in {info.precision()}"


def tune_task(
    model: FrozenModel, task: SeenTask, settings: MsfSettings, checkpoint: Path | None = None
) -> tuple[np.ndarray, dict[str, float]]:
    """The prompt, and the task's dev scores before and after."""
    evaluator = task.evaluator(model, settings.recipe_parts, Meter())
    # One start for all tasks, so that prompts differ by what the tasks taught them.
    start = initial_prompt(model, settings.prompt_length, settings.seed)
    prompt, history = tune_prompt(
        model, evaluator, start, _schedule(settings), checkpoint=checkpoint, description=task.name, on_train=False
    )
    scores = {"start_score": evaluator.check(start).dev_score, "own_score": history[chosen(history)].dev_score}
    return prompt.values[0].cpu().numpy(), scores
