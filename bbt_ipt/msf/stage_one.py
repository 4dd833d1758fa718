"""MSF's first stage: a prompt for each task, kept on disk by what it depends on."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bbt_ipt import files
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.evaluation import Evaluator
from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.prompts import Schedule, initial_prompt, tune_prompt
from bbt_ipt.records import ModelInfo
from bbt_ipt.selection import chosen
from bbt_ipt.settings import MsfSettings
from bbt_ipt.tasks.task import Part

_RATE = 0.08
_CHECKS = 2


@dataclass(frozen=True)
class SeenTask:
    name: str
    category: str
    metric: str
    train: Part
    dev: Part


def default_prompt_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BBT_IPT_CACHE") or caches / "bbt-ipt") / "prompts"


def _schedule(settings: MsfSettings) -> Schedule:
    # The start is random tokens. It says nothing of a task, however well it does on dev.
    return Schedule(settings.prompt_steps, (_RATE,), settings.batch_size, _CHECKS, settings.seed, start_competes=False)


def prompt_file(folder: Path, info: ModelInfo, task: SeenTask, settings: MsfSettings) -> Path:
    rows = [task.train.digest, task.dev.digest, asdict(task.train.framing), task.metric]
    key = files.digest([info.name, info.fingerprint, rows, asdict(_schedule(settings)), settings.prompt_length])
    return folder / f"{key}.safetensors"


def tune_task(
    model: PromptedModel, task: SeenTask, settings: MsfSettings, checkpoint: Path | None = None
) -> tuple[np.ndarray, dict[str, float]]:
    """The prompt, and the task's dev scores before and after."""
    evaluator = Evaluator(LocalBackend(model), task.train, task.dev, task.metric)
    # One start for all tasks, so that prompts differ by what the tasks taught them.
    start = initial_prompt(model, settings.prompt_length, settings.seed)
    prompt, history = tune_prompt(model, evaluator, start, _schedule(settings), checkpoint, task.name, False)
    scores = {"start_score": evaluator.check(start).dev_score, "own_score": history[chosen(history)].dev_score}
    return prompt.cpu().numpy(), scores
