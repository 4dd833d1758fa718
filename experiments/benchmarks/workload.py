"""The rows, prompts and clock that the benchmarks share."""

import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import torch
import transformers
from transformers.utils import cached_file

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Inputs, ModelInfo
from bbt_ipt.core.settings import Loading
from bbt_ipt.core.templates import default_template
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.loading import LOADERS, family_of, load_encoder, load_model, pick_device, wrap_model
from bbt_ipt.models.precision import pick_dtype
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import sample_of
from bbt_ipt.tasks.sources import DEFAULT_SAMPLE
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.methods.prompt_tuning import initial_prompt
from experiments.benchmarks import random_models
from experiments.gym import GYM

MODELS = tuple(random_models.CONFIGS)


def default_tasks() -> tuple[str, ...]:
    """Labels of one token, then labels of several. A sample stands in where the gym has not been built."""
    tasks = [GYM / "tasks" / name for name in ("rotten_tomatoes", "clinc-auto_and_commute")]
    return tuple(str(task) for task in tasks if task.is_dir()) or (DEFAULT_SAMPLE,)


def can_be_had(name: str) -> bool:
    try:
        load_encoder(name)
        return bool(cached_file(name, "model.safetensors"))
    except (BbtIptError, OSError):
        return False


def model_for(name: str, device: str, dtype: str, random_weights: bool) -> FrozenModel:
    if not random_weights:
        return load_model(name, Loading(device, dtype))
    if name in random_models.CONFIGS | random_models.OTHER_CONFIGS:
        config = random_models.config_of(name)
        tokenizer = random_models.word_tokenizer(*default_tasks())
    else:
        config = transformers.AutoConfig.from_pretrained(name)
        tokenizer = load_encoder(name).tokenizer
    model = random_models.build(LOADERS[family_of(config)], config)
    place = pick_device(device)
    return wrap_model(model.to(place, pick_dtype(dtype, place)), tokenizer)


def benchmark_inputs(task_path: str | Path, info: ModelInfo, rows: int, copies: int = 1) -> Inputs:
    task = load_task(task_path)
    framing = task.framing(default_template(info, task.kind, len(task.labels)), max_tokens=256)
    return FramedRows(framing, sample_of(task.pool, rows) * copies).inputs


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


def processor() -> str:
    """With its vector instructions, because a virtual machine gives several generations one name."""
    known = torch.cpu.get_capabilities()
    vectors = ", ".join(name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16") if known.get(name))
    return f"{known.get('cpu_name') or platform.machine()} ({vectors})"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor()}, {torch.get_num_threads()} threads"
