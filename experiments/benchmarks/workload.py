"""The rows, prompts and clock that the benchmarks share."""

import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import torch

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.records import Inputs, ModelInfo
from bbt_ipt.core.templates import default_template
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.prompt_tuning import initial_prompt
from experiments.gym import GYM

DEFAULT_TASK = GYM / "tasks" / "rotten_tomatoes"


def benchmark_inputs(task_path: str | Path, info: ModelInfo, rows: int, copies: int = 1) -> Inputs:
    task = load_task(task_path)
    framing = task.framing(default_template(info, task.kind, len(task.labels)), max_tokens=256)
    return FramedRows(framing, task.pool[:rows] * copies).inputs


def benchmark_prompts(model: FrozenModel, population: int, length: int) -> Prompts:
    return Prompts(torch.cat([initial_prompt(model, length, seed).values for seed in range(population)]))


def median_seconds(contestants: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Contestants take turns, so that a noisy neighbour slows them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, work in contestants.items():
            began = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - began)
    return {name: median(own) for name, own in seconds.items()}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type}, {torch.get_num_threads()} threads"
