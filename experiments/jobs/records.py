"""The small records that these experiments keep. What a file holds is not measured again."""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock

from bbt_ipt.core import files
from experiments.benchmarks.workload import processor

Figures = dict[str, Any]
RESULTS = Path(__file__).parent / "results"
SOURCES = Path(os.environ.get("BBT_IPT_SOURCES", "sources"))
"""Holds clones of the public repositories that experiments/README.md lists."""


def model_named(size: str) -> str:
    """One of SmolLM2's sizes, or any model's whole name."""
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct" if size in ("135M", "360M", "1.7B") else size


def read(results: Path) -> list[Figures]:
    return list(map(json.loads, results.read_text(encoding="utf-8").splitlines())) if results.is_file() else []


def in_own_process(run: Callable[[], Figures]) -> Figures:
    """What an earlier run left in memory would count towards this one's peak. The imports are paid for once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peft", "bbt_ipt.runner.execution", "transformers.models.llama.modeling_llama"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(run).result()


def keep(results: Path, key: Figures, run: Callable[[], Figures], timed: bool = False) -> None:
    """Seconds are kept only if `timed` says that nothing else is running."""
    if any(key.items() <= own.items() and ("seconds" in own or not timed) for own in read(results)):
        return
    figures = key | {name: round(value, 2) if isinstance(value, float) else value for name, value in run().items()}
    figures |= {"threads": torch.get_num_threads(), "processor": processor()}
    print(time.strftime("%X"), figures, flush=True)
    if not timed:
        figures = {name: value for name, value in figures.items() if not name.endswith("seconds")}
    results.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(results.with_suffix(".lock")):  # one process for each core may be at work
        others = [own for own in read(results) if not key.items() <= own.items()]
        files.write_text(results, "".join(json.dumps(own) + "\n" for own in [*others, figures]))


def mean_of(runs: Iterable[Figures], figure: str, **wanted: object) -> str:
    """Over the runs that have these values, as a table's cell."""
    values = [run[figure] for run in runs if wanted.items() <= run.items() and run.get(figure) is not None]
    return f"{fmean(values):,.0f}" if values else ""


def distinct(runs: Iterable[Mapping[str, Any]], *names: str) -> list[Figures]:
    found = dict.fromkeys(tuple(run[name] for name in names) for run in runs)
    return [dict(zip(names, values, strict=True)) for values in found]


def grouped(runs: Iterable[Figures], name_of: Callable[[Figures], str]) -> dict[str, list[Figures]]:
    groups: dict[str, list[Figures]] = {}
    for run in runs:
        groups.setdefault(name_of(run), []).append(run)
    return groups


def cost_of(record: Mapping[str, Any]) -> Figures:
    """The seconds are those until the result is there. The whole run also tests it, and the untuned model."""
    cost = record["cost"]
    memory = {name: cost[name] for name in ("peak_memory_mb", "own_memory_mb")}
    return {"seconds": cost["search_seconds"], "whole_seconds": cost["seconds"], **memory}
