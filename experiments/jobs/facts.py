"""Asks each style of a subspace some facts that the untuned model knows, and counts those that stay right."""

from functools import partial
from pathlib import Path
from statistics import fmean

import click

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.store.subspaces import load_subspace, shipped_styles
from experiments.jobs import known_facts, records
from experiments.jobs.records import Figures
from experiments.jobs.style_checks import CHECKS


def measure(backend: Backend, style: str, code: Adaptation, questions: list[str]) -> Figures:
    answers = known_facts.answers_of(backend, code, questions, known_facts.ANSWER_TOKENS)
    passed = 100 * fmean(bool(CHECKS[style](answer)) for answer in answers) if style in CHECKS else None
    return {"kept": known_facts.share_kept(questions, answers), "passed": passed, "questions": len(questions)}


def table(runs: list[Figures]) -> str:
    cases = [*records.distinct(runs, "model"), *records.distinct(runs, "model", "style")]
    rows = [
        [case["model"], case.get("style", "All"), *(records.mean_of(runs, key, **case) for key in ("kept", "passed"))]
        for case in cases
    ]
    return markdown_table(["Model", "Style", "Facts kept", "Answers in the style"], rows) + "\n"


@click.command(help=__doc__)
@click.option("--model", default="135M")
@click.option("--subspace", "folder", help="By default the shipped one.")
@click.option("--style", "styles", multiple=True, help="By default all.")
@click.option("--questions", default=40, help="For each style. The styles take turns through all the known facts.")
@click.option("--results", type=Path, default=records.RESULTS / "facts.jsonl")
def main(model: str, folder: str | None, styles: list[str], questions: int, results: Path) -> None:
    name = records.model_named(model)
    known = known_facts.known_to(name)
    click.echo(f"The model knows {len(known)} facts.")
    subspace = load_subspace(folder) if folder else shipped_styles(name)
    backend = Compute(name).forward_only()
    for number, task in enumerate(subspace.tasks):
        if task.name in styles or not styles:
            asked = [known[(number * questions + turn) % len(known)] for turn in range(min(questions, len(known)))]
            run = partial(measure, backend, task.name, subspace.decode(subspace.codes[number, None]), asked)
            records.keep(results, {"model": model, "style": task.name}, run)
    files.write_text(results.with_suffix(".md"), table(records.read(results)))


if __name__ == "__main__":
    main()
