"""Bakes system prompts, beside backprop, the prompt kept, and no prompt. The test questions are not the run's own."""

import re
import tomllib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

import bbt_ipt
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import SAMPLE_PROMPT
from bbt_ipt.models.products import has_bfloat16
from bbt_ipt.store.runs import read_run
from experiments.intervals import Contest
from experiments.jobs import records
from experiments.jobs.known_facts import answers_of
from experiments.jobs.records import Figures

CASES = tomllib.loads((Path(__file__).parent / "prompts.toml").read_text(encoding="utf-8"))
_QUICKER_DTYPE = "bfloat16" if has_bfloat16() else "float32"
ARMS: dict[str, dict[str, Any]] = {"ours": {}, "backprop": {"backprop": True, "dtype": _QUICKER_DTYPE}}
ANSWER_TOKENS = 48
_COLUMNS = {
    "recovered": "Effect recovered",
    "start": "Before the search",
    "fourth_turn": "At the fourth turn",
    "right": "Right answers",
    "right_with_the_prompt": "With the prompt",
    "right_with_none": "With no prompt",
    "seconds": "Seconds",
    "own_memory_mb": "MB, without mapped files",
}
_FOURTH_TURNS = 4
_KEPT = "the prompt kept"


def prompt_of(case: str) -> str:
    given = CASES[case]["prompt"]
    if given == "sample":
        return SAMPLE_PROMPT.read_text(encoding="utf-8")
    if given.startswith("fabric:"):
        folder = records.SOURCES / "fabric" / "data" / "patterns" / given.removeprefix("fabric:")
        return (folder / "system.md").read_text(encoding="utf-8")
    return given


def questions_of(case: str) -> list[str]:
    return [question for question, _ in CASES[case]["questions"]]


def share_right(case: str, answers: Sequence[object]) -> float:
    patterns = [rf"\b(?:{pattern})(?!\d)" for _, pattern in CASES[case]["questions"]]
    right = [re.search(pattern, str(answer), re.IGNORECASE) for pattern, answer in zip(patterns, answers, strict=True)]
    return 100 * sum(map(bool, right)) / len(right)


def _fourth_turns(questions: list[str], answers: Sequence[str]) -> list[dict[str, Any]]:
    turns = [
        {"role": role, "content": said}
        for pair in zip(questions, answers, strict=True)
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]
    return [{"messages": turns[2 * first : 2 * first + 7]} for first in range(_FOURTH_TURNS)]


def _untuned(name: str, case: str) -> Figures:
    backend = Compute(name).forward_only()
    untuned = Prompts.none(backend.info.hidden_size)
    prompted, bare = (
        answers_of(backend, untuned, questions_of(case), ANSWER_TOKENS, system) for system in (prompt_of(case), None)
    )
    return {"right_with_the_prompt": share_right(case, prompted), "right_with_none": share_right(case, bare)}


def measure(model: str, case: str, seed: int, arm: str, work: Path) -> Figures:
    name = records.model_named(model)
    questions = questions_of(case)
    folder = work / f"{Path(model).name}-{case}-{arm}-{seed}"
    test = [{"prompt": asked} for asked in questions]
    tuned = bbt_ipt.bake(prompt_of(case), test=test, model=name, seed=seed, out=folder, resume=True, **ARMS[arm])
    answers = read_run(folder).test_predictions
    print(*tuned.summary(), *zip(questions, answers, strict=True), sep="\n")
    return {
        "recovered": tuned.record["test_score"],
        "start": tuned.record["ladder"]["start"] if arm == "ours" else None,
        "fourth_turn": tuned.evaluate(_fourth_turns(questions, answers)).data["score"],
        "right": share_right(case, answers),
        "tokens_saved": tuned.record["tokens_saved"],
        **records.cost_of(tuned.record),
        **(_untuned(name, case) if arm == "ours" else {}),
    }


def _against_the_prompt(runs: list[Figures]) -> str:
    baked = [run for run in runs if run["arm"] == "ours"]
    kept = [run | {"arm": _KEPT, "right": run["right_with_the_prompt"]} for run in baked]
    groups = records.grouped(baked + kept, lambda run: run["model"])
    return Contest("right", "case", "ours", _KEPT).table(groups)


def tables(runs: list[Figures]) -> str:
    rows = [
        [*case.values(), *(records.mean_of(runs, figure, **case) for figure in _COLUMNS)]
        for case in records.distinct(runs, "model", "case", "arm")
    ]
    each = markdown_table(["Model", "Prompt", "Method", *_COLUMNS.values()], rows)
    return f"## Right answers\n\n{_against_the_prompt(runs)}\n## Each prompt\n\n{each}\n"


@click.command(help=__doc__)
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@click.option("--arm", "arms", type=click.Choice(list(ARMS)), multiple=True, default=list(ARMS))
@click.option("--model", default="360M")
@click.option("--seed", default=0)
@click.option("--work", type=Path, default=Path("runs/baking"), help="For the run folders.")
@click.option("--timed", is_flag=True, help="Keep the seconds too. Run nothing else beside it.")
@click.option("--results", type=Path, default=records.RESULTS / "baking.jsonl")
def main(cases: list[str], arms: list[str], work: Path, timed: bool, results: Path, **options: Any) -> None:
    for case in cases:
        for arm in arms:
            key: Figures = options | {"case": case, "arm": arm}
            records.keep(results, key, partial(records.in_own_process, partial(measure, **key, work=work)), timed)
            files.write_text(results.with_suffix(".md"), tables(records.read(results)))


if __name__ == "__main__":
    main()
