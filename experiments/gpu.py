"""Settles the GPU path in one go: runs the GPU tests and the benchmarks, and writes tables. It needs no network."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import torch

import bbt_ipt
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import CHAT_MODEL
from experiments.benchmarks import engine, population, workload

ROOT = Path(__file__).parents[1]
TARGETS = {"speedup_vs_peft": 10, "adapter_speedup_vs_peft": 100}
_TOKENS = 32
_COSTS = {"seconds": "Seconds", "answers": "Answers", "peak_memory_mb": "Peak MB"}


def generating(name: str, device: str, count: int) -> str:
    """The population's benchmark, and a whole run on examples and on a reward."""
    dtype = engine.precisions("auto", device)[-1]
    is_random = not workload.can_be_had(name)
    options: dict[str, Any] = {"population": count, "tokens": _TOKENS, "random_weights": is_random, "scaling": True}
    tables = population.measure(name, device=device, dtype=dtype, **options)
    model = workload.model_for(name, device, dtype, is_random)
    same: dict[str, Any] = {"model": model.model, "tokenizer": model.encoder.tokenizer, "max_new_tokens": _TOKENS}
    runs = {
        "A format from examples": bbt_ipt.tune("orders", budget=2 * count, **same),
        "A reward": bbt_ipt.tune("questions", reward="json", budget=20 * count, **same),
    }
    costs = [[job, *(f"{run.record['cost'][key]:,.0f}" for key in _COSTS)] for job, run in runs.items()]
    return f"{tables}\n{markdown_table(['', *_COSTS.values()], costs)}\n"


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True, help="cpu only tries this command out.")
@click.option("--model", "models", multiple=True, default=workload.MODELS, show_default=True)
@click.option("--chat-model", default=CHAT_MODEL, show_default=True, help="For generation and rewards.")
@click.option("--population", "count", default=20, show_default=True)
@click.option("--results", type=Path, default=ROOT / "experiments/benchmarks/results/gpu.md")
def main(device: str, models: tuple[str, ...], chat_model: str, count: int, results: Path) -> None:
    if device != "cpu" and not torch.cuda.is_available():
        raise click.ClickException("torch sees no CUDA GPU. Install a CUDA build of it, on a machine that has one.")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/models", "tests/tuning"]
    tests = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    said = f"The GPU tests: {tests.stdout.strip().splitlines()[-1]}\n\n"
    click.echo(tests.stdout if tests.returncode else said)
    done = []
    for model in models:
        sizes = {"population": count, "device": device, "random_weights": not workload.can_be_had(model)}
        case = engine.Case(model, workload.default_tasks()[0], engine.precisions("auto", device)[-1], **sizes)  # type: ignore[arg-type]
        done.append(engine.measure(case))
        lowest = (
            f"The lowest {key} is {min(own[key] for own in done):.1f}; the aim is {aim}."
            for key, aim in TARGETS.items()
        )
        files.write_text(results, f"{said}{engine.table(done)}\n{' '.join(lowest)}\n")
    files.write_text(results, f"{results.read_text()}\n{generating(chat_model, device, count)}")
    click.echo(results.read_text())
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
