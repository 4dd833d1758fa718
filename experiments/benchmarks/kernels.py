"""Times a population's generation with int8 products and with torch.compile, neither of which the product uses."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import click
import torch
from torch import Tensor, nn

from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.records import Decoding
from bbt_ipt.core.settings import CHAT_MODEL
from bbt_ipt.models.frozen import FrozenModel
from experiments.benchmarks import population, workload


def _as_integers(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return (rows / scales).round_().to(torch.int8), scales


def _int8_product(weight: Tensor, weight_scales: Tensor, x: Tensor) -> Tensor:
    rows, scales = _as_integers(x.flatten(0, -2))
    return torch._int_mm(rows, weight.T).float().mul_(scales).mul_(weight_scales.T).unflatten(0, x.shape[:-1])


def with_int8(model: FrozenModel) -> None:
    """Each token and each output has a scale of its own, which is the finest that such a product allows."""
    for layer in model.model.modules():
        if type(layer) is nn.Linear and layer.bias is None:
            vars(layer)["forward"] = partial(_int8_product, *_as_integers(layer.weight))


def with_compiled_layers(model: FrozenModel) -> None:
    """All of a layer that follows attention. Attention itself is one kernel already."""
    vars(model.path)["_finish"] = torch.compile(model.path._finish, dynamic=True)  # type: ignore[attr-defined]


VARIANTS: dict[str, Callable[[FrozenModel], None]] = {
    "float32": lambda model: None,
    "int8 products": with_int8,
    "torch.compile": with_compiled_layers,
}


def answers_and_seconds(name: str, variant: str, tokens: int) -> tuple[list[tuple[int, ...]], float, float]:
    """The last is for a first call, which pays for any compiling."""
    VARIANTS[variant](model := workload.model_for(name, "cpu", "float32", False))
    work, began = population.work_for(model, 16, 4, tokens), time.perf_counter()
    model.generate(work.candidates, work.inputs, Decoding(2))
    warm = time.perf_counter()
    made = model.generate(work.candidates, work.inputs, work.decoding)
    return [tuple(answer.tokens) for answers in made for answer in answers], time.perf_counter() - warm, warm - began


@click.command(help=__doc__)
@click.option("--model", "name", default=CHAT_MODEL)
@click.option("--tokens", default=48)
@click.option("--results", type=Path, default=Path(__file__).parent / "results" / "kernels.md")
def main(name: str, tokens: int, results: Path) -> None:
    found = {variant: answers_and_seconds(name, variant, tokens) for variant in VARIANTS}
    rows = [
        [
            variant,
            f"{sum(map(len, answers)) / seconds:.0f}",
            f"{first:.0f}",
            f"{fmean(map(tuple.__eq__, answers, found['float32'][0])):.0%}",
        ]
        for variant, (answers, seconds, first) in found.items()
    ]
    table = markdown_table(["", "Tokens a second", "Seconds for a first call", "Answers as in float32"], rows)
    files.write_text(results, f"{name}, {workload.hardware(torch.device('cpu'))}.\n\n{table}\n")
    click.echo(results.read_text())


if __name__ == "__main__":
    main()
