"""Settles the GPU path in one go: runs the GPU tests and the benchmark, and writes the table. It needs no network."""

import subprocess
import sys
from pathlib import Path

import click
import torch

from bbt_ipt.core import files
from experiments.benchmarks import engine, workload

ROOT = Path(__file__).parents[1]
TARGETS = {"speedup_vs_peft": 10, "adapter_speedup_vs_peft": 100}


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True, help="cpu only tries this command out.")
@click.option("--model", "models", multiple=True, default=workload.MODELS, show_default=True)
@click.option("--population", default=20, show_default=True)
@click.option("--results", type=Path, default=ROOT / "experiments/benchmarks/results/gpu.md")
def main(device: str, models: tuple[str, ...], population: int, results: Path) -> None:
    if device != "cpu" and not torch.cuda.is_available():
        raise click.ClickException("torch sees no CUDA GPU. Install a CUDA build of it, on a machine that has one.")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/models", "tests/tuning"]
    tests = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    said = f"The GPU tests: {tests.stdout.strip().splitlines()[-1]}\n\n"
    click.echo(tests.stdout if tests.returncode else said)
    done = []
    for model in models:
        sizes = {"population": population, "device": device, "random_weights": not workload.can_be_had(model)}
        case = engine.Case(model, workload.default_tasks()[0], engine.precisions("auto", device)[-1], **sizes)  # type: ignore[arg-type]
        done.append(engine.measure(case))
        lowest = (
            f"The lowest {key} is {min(own[key] for own in done):.1f}; the aim is {aim}."
            for key, aim in TARGETS.items()
        )
        files.write_text(results, f"{said}{engine.table(done)}\n{' '.join(lowest)}\n")
    click.echo(results.read_text())
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
