"""MSF's first stage: a prompt for each task, kept on disk by what it depends on."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bbt_ipt import files
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.evaluation import Evaluator, Meter
from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.prompts import Schedule, initial_prompt, tune_prompt
from bbt_ipt.records import ModelInfo
from bbt_ipt.selection import chosen
from bbt_ipt.settings import RECIPES, MsfSettings, Recipe
from bbt_ipt.tasks.task import Part

_RATE = 0.15
_STEPS_PER_CHECK = 30
_MOST_CHECKS = 3


@dataclass(frozen=True)
class SeenTask:
    name: str
    category: str
    metric: str
    train: Part
    dev: Part

    def evaluator(self, model: PromptedModel, recipe: Recipe, meter: Meter) -> Evaluator:
        centring = recipe.centring if self.train.framing.kind == "classification" else 0
        return Evaluator(LocalBackend(model), self.train, self.dev, self.metric, meter=meter, centring=centring)


def default_prompt_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BBT_IPT_CACHE") or caches / "bbt-ipt") / "prompts"


def _schedule(settings: MsfSettings) -> Schedule:
    checks = min(_MOST_CHECKS, max(1, settings.prompt_steps // _STEPS_PER_CHECK))
    # The start is random. It says nothing of a task, however well it does on dev.
    return Schedule(settings.prompt_steps, (_RATE,), settings.batch_size, checks, settings.seed, start_competes=False)


def prompt_file(folder: Path, info: ModelInfo, task: SeenTask, settings: MsfSettings) -> Path:
    rows = [task.train.digest, task.dev.digest, asdict(task.train.framing), task.metric]
    method = [asdict(_schedule(settings)), settings.prompt_length, RECIPES[settings.recipe].centring]
    key = files.digest([info.name, info.fingerprint, rows, method])
    return folder / f"{key}.safetensors"


def tune_task(
    model: PromptedModel, task: SeenTask, settings: MsfSettings, checkpoint: Path | None = None
) -> tuple[np.ndarray, dict[str, float]]:
    """The prompt, and the task's dev scores before and after."""
    evaluator = task.evaluator(model, RECIPES[settings.recipe], Meter())
    # One start for all tasks, so that prompts differ by what the tasks taught them.
    start = initial_prompt(model, settings.prompt_length, settings.seed)
    prompt, history = tune_prompt(model, evaluator, start, _schedule(settings), checkpoint, task.name, False)
    scores = {"start_score": evaluator.check(start).dev_score, "own_score": history[chosen(history)].dev_score}
    return prompt.cpu().numpy(), scores
