"""Times a population's generation beside PEFT's mixed batch, the bare model and llama-server, in one run.

It also times a step of `msf styles` and the measuring of directions, each beside the stock model's passes.
"""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import numpy as np
import torch
import transformers

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.backends.protocol import Expected
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.measuring import AtRandom, FromErrors
from bbt_ipt.core.memory import PeakMemory
from bbt_ipt.core.records import Decoding, Example, Inputs
from bbt_ipt.core.settings import CHAT_MODEL
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf.loras import Lesson, LoraTraining, Size
from bbt_ipt.store.subspaces import shipped_for
from bbt_ipt.subspaces.lora import LoraSubspace
from experiments.benchmarks import peft_population, workload
from experiments.benchmarks.llama_server import serving

_LESSONS = 16


class Work(NamedTuple):
    model: FrozenModel
    subspace: LoraSubspace
    candidates: Adaptation
    inputs: Inputs
    decoding: Decoding


def _prompts(model: FrozenModel, count: int) -> Inputs:
    lines = (files.DATA / "examples" / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    examples = tuple(Example(json.loads(lines[n % len(lines)])["prompt"]) for n in range(count))
    return Inputs("generation", "{text}", 256, examples, model.info.chat_frame, multiline=True)


def _solved(inputs: Inputs) -> Inputs:
    """Any text will do as an answer, where only time counts."""
    return replace(inputs, examples=tuple(replace(one, answers=(f"{one.text} " * 3,)) for one in inputs.examples))


def work_for(model: FrozenModel, population: int, prompts: int, tokens: int) -> Work:
    """The first round of a race: a learned code for each candidate. A model without any gets random ones."""
    inputs = _prompts(model, prompts)
    subspace = shipped_for(model.info, "lora")
    if not isinstance(subspace, LoraSubspace):
        drawn = LocalBackend(model).measure(Prompts.none(model.info.hidden_size), _solved(inputs), AtRandom(0))
        subspace = LoraSubspace.random(model.info, drawn, dim=population, seed=0)
    codes = np.eye(subspace.dim)[np.linspace(0, subspace.dim - 1, population).round().astype(int)]
    candidates = replace(subspace.to(model.device).decode(codes), approximate=True)
    return Work(model, subspace, candidates, inputs, Decoding(tokens))


def _ours(work: Work) -> int:
    made = work.model.generate(work.candidates, work.inputs, work.decoding)
    return sum(len(answer.tokens) for answers in made for answer in answers)


def _rates(contestants: dict[str, Callable[[], int]], repeats: int) -> dict[str, float]:
    """Each gives the tokens of its answers, without padding."""
    counts: dict[str, int] = {}
    timed = {name: partial(lambda name: counts.update({name: contestants[name]()}), name) for name in contestants}
    return {name: counts[name] / seconds for name, seconds in workload.median_seconds(timed, repeats).items()}


def generation(work: Work, stock: Any, repeats: int) -> dict[str, float]:
    """Tokens a second. `stock` is the model as transformers loads it, in the search's precision."""
    model = work.model
    rows = work.model.encoder.encode(work.inputs, 0)
    peer = peft_population.Peer(stock, work.candidates, rows, model.encoder.stops(True), work.decoding.max_new_tokens)
    untuned = replace(Prompts(torch.zeros(len(work.candidates), 0, model.info.hidden_size)), approximate=True)
    _ours(work._replace(decoding=Decoding(2)))
    contestants: dict[str, Callable[[], int]] = {
        "Ours": partial(_ours, work),
        "PEFT's mixed batch": peer.mixed,
        "Our decoder with no adapter": partial(_ours, work._replace(candidates=untuned)),
        "The bare model in transformers": peer.bare,
    }
    return _rates(contestants | ({} if model.device.type == "cpu" else {"A PEFT loop": peer.loop}), repeats)


def on_llama_server(work: Work, gguf: Path) -> float:
    with TemporaryDirectory() as scratch:
        advice = bbt_ipt.export(None, Path(scratch, "basis"), format="gguf", model=work.model.info.name)
        with (
            serving("-m", gguf, *shlex.split(advice.splitlines()[-1])[3:]) as address,
            Compute(work.model.info.name, backend=f"llama.cpp://{address}") as compute,
        ):
            backend = compute.forward_only(expected=Expected(work.model.info, work.subspace, is_tuned=True))

            def tokens() -> int:
                made = backend.generate(work.candidates, work.inputs, work.decoding)
                return sum(len(answer.tokens) for answers in made for answer in answers)

            return _rates({"": tokens}, 1)[""]


def memory(work: Work) -> dict[str, float]:
    many = work.candidates.with_values(work.candidates.values.repeat(10, 1, 1))
    cases = {
        "As timed": work,
        "Ten times the population": work._replace(candidates=many),
        "Ten times the prompts": work._replace(inputs=_prompts(work.model, 10 * len(work.inputs))),
    }
    peaks = {}
    for name, case in cases.items():
        with PeakMemory() as peak:
            _ours(case)
        peaks[name] = peak.megabytes()
    return peaks


def learning(work: Work, stock: Any, repeats: int) -> dict[str, float]:
    """Seconds, for the same rows."""
    model = work.model
    inputs = _solved(_prompts(work.model, _LESSONS))
    rows = model.encoder.encode(inputs, 0)
    training = LoraTraining(
        model, lambda part, _: Lesson((part,), rows[part]), _LESSONS, Size(_LESSONS, 1, _LESSONS, 0)
    )
    peer = peft_population.Peer(stock, work.candidates[0], rows, [0], 1)
    untuned = replace(Prompts.none(model.info.hidden_size), approximate=True)
    contestants: dict[str, Callable[[], object]] = {
        "A step of msf styles, with a code for each row": partial(training.backward, 0),
        "A step of one LoRA of that shape, by PEFT": peer.step,
        "Measuring directions from errors": partial(LocalBackend(model).measure, untuned, inputs, FromErrors()),
        "One forward pass in transformers": peer.forward,
    }
    training.backward(0)
    return workload.median_seconds(contestants, repeats)


def measure(
    name: str,
    *,
    device: str = "auto",
    dtype: str = "auto",
    random_weights: bool = False,
    population: int = 16,
    prompts: int = 4,
    tokens: int = 48,
    repeats: int = 1,
    gguf: Path | None = None,
    scaling: bool = False,
    equal_lengths: bool = False,
) -> str:
    model = workload.model_for(name, device, dtype, random_weights)
    if equal_lengths:  # no answer ends early, so that dropping finished rows gains us nothing
        model.encoder.stops = lambda multiline: [model.encoder.tokenizer.vocab_size - 1]  # type: ignore[method-assign]
    work = work_for(model, population, prompts, tokens)
    precision = str(model.info.precision(approximate=True))
    peaks = memory(work) if scaling else {}

    def stock() -> Any:
        if random_weights:
            return workload.model_for(name, device, precision, random_weights).model
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=precision).to(model.device)

    rates = generation(work, stock(), repeats) | ({"llama-server": on_llama_server(work, gguf)} if gguf else {})
    speeds = [[who, f"{rate:.0f}", f"{rates['Ours'] / rate:.2f}×"] for who, rate in rates.items()]
    parts = [
        f"{name}{' with random weights' * random_weights}, {precision}, {workload.hardware(model.device)}. "
        f"{population} candidates answer {prompts} prompts, "
        f"in {'exactly' if equal_lengths else 'at most'} {tokens} tokens.",
        markdown_table(["", "Tokens a second", "Ours against it"], speeds),
        markdown_table(["", "Seconds"], [[what, f"{s:.2f}"] for what, s in learning(work, stock(), repeats).items()]),
        *([markdown_table(["", "Peak MB"], [[case, f"{peak:,.0f}"] for case, peak in peaks.items()])] if peaks else []),
    ]
    return "\n\n".join(parts) + "\n"


@click.command(help=__doc__)
@click.option("--model", "name", default=CHAT_MODEL)
@click.option("--device", default="auto")
@click.option("--dtype", default="auto", help="The peers get the precision that a search runs in.")
@click.option("--population", default=16)
@click.option("--prompts", default=4)
@click.option("--tokens", default=48)
@click.option("--repeats", default=1, help="The median is reported.")
@click.option("--gguf", type=Path, help="The model's GGUF file, for llama-server.")
@click.option("--scaling", is_flag=True, help="Also measure memory, at ten times the population and the prompts.")
@click.option("--equal-lengths", is_flag=True, help="Every answer runs to the limit of tokens.")
@click.option("--random-weights", is_flag=True, help="For a model whose weights can't be had.")
@click.option("--results", type=Path, default=Path(__file__).parent / "results" / "population.md")
def main(results: Path, **options: Any) -> None:
    files.write_text(results, tables := measure(**options))
    click.echo(tables)


if __name__ == "__main__":
    main()
