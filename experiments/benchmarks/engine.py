"""Times the scoring engine against loops over PEFT's forward pass, on the same rows and prompts."""

import json
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import click
import numpy as np
import torch
import transformers
from scipy.stats import spearmanr
from torch.utils.flop_counter import FlopCounterMode

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.records import Inputs
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.loading import LOADERS, load_encoder, load_model, pick_device, pick_dtype, wrap_model
from experiments.benchmarks import workload
from experiments.benchmarks.reference_loops import ReferenceLoops

MODELS = ("google/flan-t5-small", "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct")
_CANDIDATES_FOR_LOOPS = 4
_CPU_MATRIX_SIZE, _GPU_MATRIX_SIZE = 2048, 8192
_FLOAT32_TOLERANCE = 1e-3  # the loops' own rounding, on padded batches, is about 1e-4


def matrix_product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s that products sustain (their median), at the best of a few sizes."""
    largest, rates = _GPU_MATRIX_SIZE if device.type == "cuda" else _CPU_MATRIX_SIZE, []
    for size in (largest // 2, largest * 3 // 4, largest):
        left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
        products = {str(n): partial(torch.mm, left, right.T if n % 2 else right, out=out) for n in range(12)}
        rates.append(2 * size**3 / median(workload.median_seconds(products, 1).values()))
    return max(rates)


def useful_flops(model: FrozenModel, prompt: Prompts, inputs: Inputs) -> int:
    """The engine's own matrix products. It multiplies no padding, so all are useful; attention is left out."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.score(prompt, inputs)
    counts = counter.get_flop_counts()["Global"]
    return sum(count for op, count in counts.items() if "attention" not in str(op))


def _load(name: str, device: str, dtype: str, random_weights: bool) -> FrozenModel:
    if not random_weights:
        return load_model(name, device, dtype)
    encoder, target = load_encoder(name), pick_device(device)
    torch.manual_seed(0)
    model = getattr(transformers, LOADERS[encoder.family]).from_config(transformers.AutoConfig.from_pretrained(name))
    return wrap_model(model.to(target, pick_dtype(dtype, target)).eval(), encoder.tokenizer)


def against_loops(model: FrozenModel, prompts: Prompts, inputs: Inputs, repeats: int) -> dict[str, Any]:
    backend, loops = LocalBackend(model), ReferenceLoops(model, inputs, prompts.prompt_length)
    # A loop's cost is the same for every candidate, so a few of them give its rate.
    few = prompts.values[:_CANDIDATES_FOR_LOOPS]
    runs: dict[str, Callable[[], Any]] = {
        "ours": partial(backend.score, prompts, inputs),
        "peft": partial(loops.peft, few),
        "bbt": partial(loops.bbt, few),
    }
    backend.score(prompts[0], inputs)
    loops.peft(few[:1])
    scores: dict[str, np.ndarray] = {}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    peaks = {}
    for _ in range(repeats):
        for name, run in runs.items():
            with PeakMemory() as memory:
                began = time.perf_counter()
                scores[name] = np.asarray(run())
                seconds[name].append(time.perf_counter() - began)
            peaks[name] = memory.megabytes()
    per_second = {name: len(scores[name]) / median(own) for name, own in seconds.items()}
    difference = max(float(np.abs(scores["ours"][: len(few)] - scores[name]).max()) for name in ("peft", "bbt"))
    if model.model.dtype == torch.float32 and difference > _FLOAT32_TOLERANCE:
        raise BbtIptError(f"The scores of {model.info.name} differ from PEFT's by {difference:.2g}.")
    rate, peak = (
        useful_flops(model, prompts[0], inputs) * per_second["ours"],
        matrix_product_rate(model.device, model.model.dtype),
    )
    return {
        "speedup_vs_peft": per_second["ours"] / per_second["peft"],
        "speedup_vs_bbt": per_second["ours"] / per_second["bbt"],
        "share_of_peak": rate / peak,
        "evaluations_per_second": per_second,
        "peak_memory_mb": peaks,
        "useful_gflops": rate / 1e9,
        "matrix_product_gflops": peak / 1e9,
        "largest_score_difference": difference,
    }


def on_gpu(model: FrozenModel, exact: FrozenModel, prompts: Prompts, inputs: Inputs) -> dict[str, float]:
    """Whether bfloat16 ranks candidates as float32 does, and what CUDA graphs gain."""
    score = partial(LocalBackend(model).score, prompts, inputs)
    agreement = spearmanr(score()[..., 0].mean(1), LocalBackend(exact).score(prompts, inputs)[..., 0].mean(1))[0]
    eager = workload.median_seconds({"": score}, 5)[""]
    model.cuda_graphs = True
    graphed = workload.median_seconds({"": score}, 5)[""]
    return {"rank_agreement_with_float32": float(agreement), "cuda_graphs_speedup": eager / graphed}


def scaling(model: FrozenModel, prompts: Prompts, inputs: Inputs) -> dict[str, dict[str, float]]:
    """Time and peak memory at ten times the rows and the population, as multiples."""
    backend, measured = LocalBackend(model), {}
    backend.score(prompts[0], inputs)
    cases = {
        "base": (prompts, inputs),
        "rows": (prompts, inputs.take(list(range(len(inputs))) * 10)),
        "population": (Prompts(prompts.values.repeat(10, 1, 1)), inputs),
    }
    for name, case in cases.items():
        with PeakMemory() as memory:
            seconds = workload.median_seconds({"": partial(backend.score, *case)}, 3 if name == "base" else 1)[""]
        measured[name] = np.array([seconds, memory.megabytes()])
    base = measured.pop("base")
    return {name: dict(zip(("time", "memory"), (own / base).tolist(), strict=True)) for name, own in measured.items()}


def _table(results: list[dict[str, Any]]) -> str:
    rows = [
        [
            r["model"],
            f"{r['evaluations_per_second']['ours']:.2f}",
            f"{r['speedup_vs_peft']:.2f}x",
            f"{r['speedup_vs_bbt']:.2f}x",
            f"{r['share_of_peak']:.0%} of {r['matrix_product_gflops']:.0f} GFLOP/s",
            " / ".join(f"{mb:.0f}" for mb in r["peak_memory_mb"].values()),
            f"{r['largest_score_difference']:.0e}",
        ]
        for r in results
    ]
    header = [
        "model",
        "evaluations/s",
        "vs PEFT",
        "vs BBT",
        "useful work",
        "MB: ours / PEFT / BBT",
        "score difference",
    ]
    more = [f"{r['model']} {key}: {r[key]}" for r in results for key in ("ten_times", "gpu") if key in r]
    return "\n".join([markdown_table(header, rows), results[0]["hardware"], *more])


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, default=MODELS, show_default=True)
@click.option("--task", default=str(workload.DEFAULT_TASK), help="By default the gym's rotten_tomatoes.")
@click.option("--rows", default=32, show_default=True)
@click.option("--prompt-length", default=20, show_default=True)
@click.option("--population", default=20, show_default=True)
@click.option("--repeats", default=1, show_default=True, help="The median is reported.")
@click.option("--device", default="auto")
@click.option("--dtype", default="auto")
@click.option("--random-weights", is_flag=True, help="Time the real configs where weights can't be had.")
@click.option("--scaling", "with_scaling", is_flag=True, help="Also time ten times the rows and the population.")
@click.option("--json", "as_json", is_flag=True)
def main(
    models: tuple[str, ...],
    task: str,
    rows: int,
    prompt_length: int,
    population: int,
    repeats: int,
    device: str,
    dtype: str,
    random_weights: bool,
    with_scaling: bool,
    as_json: bool,
) -> None:
    results = []
    for name in models:
        click.echo(f"Timing {name}", err=True)
        try:
            model = _load(name, device, dtype, random_weights)
            work = (
                workload.benchmark_prompts(model, population, prompt_length),
                workload.benchmark_inputs(task, model.info, rows),
            )
            result = {"model": name, "device": model.device.type, "hardware": workload.hardware(model.device)}
            result |= {"random_weights": random_weights} | against_loops(model, *work, repeats)  # type: ignore[arg-type]
        except BbtIptError as error:
            raise click.ClickException(str(error)) from error
        extras: dict[str, Any] = {"ten_times": scaling(model, *work)} if with_scaling else {}
        if model.device.type == "cuda":
            extras["gpu"] = on_gpu(model, _load(name, device, "float32", random_weights), *work)
        results.append(result | extras)
        del model
    click.echo(json.dumps(results, indent=1) if as_json else _table(results))


if __name__ == "__main__":
    main()
