"""Times the scoring engine against a loop over PEFT's forward pass: the same rows, prompts and precision."""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.records import Inputs
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.products import has_bfloat16
from experiments.benchmarks import adapters, matrix_rate, workload
from experiments.benchmarks.reference_loops import ReferenceLoops

_FLOAT32_TOLERANCE = 1e-3  # the loops' own rounding, on padded batches, is about 1e-4


class Case(NamedTuple):
    model: str
    task: str
    dtype: str
    rows: int = 32
    prompt_length: int = 20
    population: int = 20
    repeats: int = 3
    device: str = "auto"
    random_weights: bool = False
    scaling: bool = False

    def load(self) -> tuple[FrozenModel, Prompts, Inputs]:
        model = workload.model_for(self.model, self.device, self.dtype, self.random_weights)
        prompts = workload.benchmark_prompts(model, self.population, self.prompt_length)
        return model, prompts, workload.benchmark_inputs(self.task, model.info, self.rows)


def _timed(score: Callable[[Prompts], Any], prompts: Prompts, repeats: int) -> dict[str, Any]:
    first = np.asarray(score(prompts[0]))
    with PeakMemory() as memory:
        seconds = workload.median_seconds({"": partial(score, prompts)}, repeats)[""]
    return {"rate": len(prompts) / seconds, "megabytes": memory.megabytes(), "scores": first}


def time_ours(case: Case) -> dict[str, Any]:
    model, prompts, inputs = case.load()
    score = partial(LocalBackend(model).log_probs, inputs=inputs)
    figures = _timed(score, prompts, case.repeats)
    figures["more"] = {
        "hardware": workload.hardware(model.device),
        "device": model.device.type,
        "useful_gflops": matrix_rate.useful_flops(model, prompts[0], inputs) * figures["rate"] / 1e9,
        "routines": matrix_rate.rates(model.device, model.model.dtype),
        "adapter_evaluations_per_second": adapters.evaluations_per_second(model, inputs, case.repeats),
    }
    if case.scaling:
        figures["more"]["ten_times"] = scaling(model, prompts, inputs)
    return figures


def time_loops(case: Case) -> list[dict[str, Any]]:
    model, prompts, inputs = case.load()
    loops = ReferenceLoops(model, inputs, case.prompt_length)
    # A loop's cost is the same for every candidate, so one of them gives its rate.
    scorers = (lambda own: loops.score(own.values), lambda own: loops.score(own.values, only_answers=True))
    return [_timed(score, prompts[0], case.repeats) for score in scorers]


def in_own_process(work: Callable[[Case], Any], case: Case) -> Any:
    """So that neither side has the other's memory, or its allocator's state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, case).result()


def measure(case: Case) -> dict[str, Any]:
    ours = in_own_process(time_ours, case)
    peft, bbt = in_own_process(time_loops, case)
    sides = {"ours": ours, "peft": peft, "bbt": bbt}
    more = ours["more"]
    difference = max(float(np.abs(ours["scores"] - own["scores"]).max()) for own in (peft, bbt))
    if case.dtype == "float32" and difference > _FLOAT32_TOLERANCE:
        raise BbtIptError(f"The scores of {case.model} differ from PEFT's by {difference:.2g}.")
    return {
        **case._asdict() | {"task": Path(case.task).name} | more,
        "speedup_vs_peft": ours["rate"] / peft["rate"],
        "speedup_vs_bbt": ours["rate"] / bbt["rate"],
        "adapter_speedup_vs_peft": more["adapter_evaluations_per_second"] / peft["rate"],
        "share_of_peak": more["useful_gflops"] / max(more["routines"].values()),
        "matrix_product_gflops": max(more["routines"].values()),
        "evaluations_per_second": {name: own["rate"] for name, own in sides.items()},
        "peak_memory_mb": {name: own["megabytes"] for name, own in sides.items()},
        "largest_score_difference": difference,
    }


def scaling(model: FrozenModel, prompts: Prompts, inputs: Inputs) -> dict[str, dict[str, float]]:
    """Time and peak memory at ten times the rows and the population, as multiples."""
    backend = LocalBackend(model)
    measured = {}
    cases = {
        "base": (prompts, inputs),
        "rows": (prompts, inputs.take(list(range(len(inputs))) * 10)),
        "population": (Prompts(prompts.values.repeat(10, 1, 1)), inputs),
    }
    for name, case in cases.items():
        with PeakMemory() as memory:
            seconds = workload.median_seconds({"": partial(backend.log_probs, *case)}, 3 if name == "base" else 1)[""]
        measured[name] = np.array([seconds, memory.megabytes()])
    base = measured.pop("base")
    return {name: dict(zip(("time", "memory"), (own / base).tolist(), strict=True)) for name, own in measured.items()}


def table(results: list[dict[str, Any]]) -> str:
    rows = [
        [
            Path(r["model"]).name + " (random weights)" * r["random_weights"],
            r["task"],
            r["dtype"],
            f"{r['evaluations_per_second']['ours']:.2f}",
            *(f"{r[key]:.1f}x" for key in ("speedup_vs_peft", "speedup_vs_bbt")),
            f"{r['share_of_peak']:.0%} of {r['matrix_product_gflops']:.0f}",
            f"{r['adapter_evaluations_per_second'] / r['evaluations_per_second']['ours']:.0f}x",
            f"{r['adapter_speedup_vs_peft']:.0f}x",
            ", ".join(f"{r['peak_memory_mb'][name]:.0f}" for name in ("ours", "peft")),
        ]
        for r in results
    ]
    header = ["Model", "Task", "Precision", "Prompts a second", "Against PEFT", "Against BBT", "Share of best GFLOP/s"]
    header += ["An adapter against a prompt", "An adapter against PEFT", "Peak MB: ours, PEFT"]
    extras = ("ten_times",)
    more = [f"{r['model']}, {r['dtype']}, {key}: {r[key]}" for r in results for key in extras if key in r]
    return "\n\n".join([markdown_table(header, rows), results[0]["hardware"], *more]) + "\n"


def precisions(dtype: str, device: str) -> list[str]:
    on_gpu = device != "cpu" and torch.cuda.is_available()
    return ["float32", *["bfloat16"] * (on_gpu or has_bfloat16())] if dtype == "auto" else [dtype]


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, help="[default: one of each family]")
@click.option("--task", "tasks", multiple=True, help="[default: labels of one token, then labels of several]")
@click.option("--rows", default=32, show_default=True)
@click.option("--prompt-length", default=20, show_default=True)
@click.option("--population", default=20, show_default=True)
@click.option("--repeats", default=3, show_default=True, help="The median is reported.")
@click.option("--device", default="auto")
@click.option("--dtype", default="auto", help="auto times float32, and bfloat16 where that is native.")
@click.option("--random-weights", is_flag=True, help="Time the real configs where weights can't be had.")
@click.option("--scaling", is_flag=True, help="Also time ten times the rows and the population.")
@click.option("--quick", is_flag=True, help="About two minutes: 16 rows, 3 prompts, one task, the quickest precision.")
@click.option("--results", type=Path, help="A .json file to write, with its table beside it.")
@click.option("--json", "as_json", is_flag=True)
def main(
    models: tuple[str, ...], tasks: tuple[str, ...], quick: bool, results: Path | None, as_json: bool, **flags: Any
) -> None:
    dtypes = precisions(flags.pop("dtype"), flags["device"])[-1 if quick else 0 :]
    flags |= {"rows": 16, "population": 3} if quick else {}
    tasks = tasks or workload.default_tasks()[: 1 if quick else None]
    done = []
    for case in (Case(m, t, d, **flags) for m in models or workload.MODELS for t in tasks for d in dtypes):
        click.echo(f"Timing {case.model} on {Path(case.task).name} in {case.dtype}", err=True)
        try:
            done.append(measure(case))
        except BbtIptError as error:
            raise click.ClickException(str(error)) from error
        if results:
            files.write_text(results, json.dumps(done) + "\n")
            files.write_text(results.with_suffix(".md"), table(done))
    click.echo(json.dumps(done, indent=1) if as_json else table(done))


if __name__ == "__main__":
    main()
