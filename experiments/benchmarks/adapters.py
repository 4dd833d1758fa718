"""What one evaluation of an adapter costs, against one of a soft prompt on the same rows."""

import json
from functools import partial

import click
import numpy as np

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.settings import ADAPTER_DIM, DEFAULT_PROMPT_LENGTH
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.loading import load_model
from bbt_ipt.subspaces.adapter import AdapterSubspace
from experiments.benchmarks import workload
from experiments.benchmarks.engine import MODELS

_GENERATION = 14
_PROMPTS = 4  # their cost is linear in their number


def evaluation_cost(model: FrozenModel, task: str, rows: int, repeats: int) -> dict[str, float]:
    backend, inputs = LocalBackend(model), workload.benchmark_inputs(task, model.info, rows)
    subspace = AdapterSubspace.random(model.info, backend.survey(inputs, None), dim=ADAPTER_DIM, seed=0)
    z = np.random.default_rng(0).standard_normal((_GENERATION, ADAPTER_DIM))
    prompts = workload.benchmark_prompts(model, _PROMPTS, DEFAULT_PROMPT_LENGTH)
    backend.score(subspace.decode(z), inputs)
    contestants = {
        "adapter": lambda: backend.score(subspace.decode(z), inputs),
        "prompt": partial(backend.score, prompts, inputs),
    }
    seconds = workload.median_seconds(contestants, repeats)
    adapter, prompt = 1000 * seconds["adapter"] / _GENERATION, 1000 * seconds["prompt"] / _PROMPTS
    return {"adapter_ms": round(adapter, 3), "prompt_ms": round(prompt, 3), "ratio": round(prompt / adapter, 2)}


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, default=MODELS, show_default=True)
@click.option("--task", default=str(workload.DEFAULT_TASK), help="By default the gym's rotten_tomatoes.")
@click.option("--rows", default=32, show_default=True)
@click.option("--repeats", default=3, show_default=True, help="The median is reported.")
def main(models: tuple[str, ...], task: str, rows: int, repeats: int) -> None:
    click.echo(json.dumps({name: evaluation_cost(load_model(name), task, rows, repeats) for name in models}, indent=1))


if __name__ == "__main__":
    main()
