"""Tunes on examples beside a PEFT LoRA, and scores by exact match. It skips the runs that its records hold."""

from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import click

import bbt_ipt
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from experiments.intervals import Contest
from experiments.jobs import peft_lora, records
from experiments.jobs.example_tasks import RECORD_TASKS, SYSTEM_PROMPTS, WORD_TASKS, Pair, Split, is_right, split
from experiments.jobs.records import Figures

OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "random control": {"subspace": "random", "measure": False},
}
LORAS = {
    "LoRA": {"epochs": 3, "rate": 1e-3},
    "LoRA, rate 0.0003": {"epochs": 3, "rate": 3e-4},
    "LoRA, rate 0.003": {"epochs": 3, "rate": 3e-3},
    "LoRA, one epoch": {"epochs": 1, "rate": 1e-3},
}


def _chat(task: str, pair: Pair) -> list[dict[str, str]]:
    said = zip(("system", "user", "assistant"), (SYSTEM_PROMPTS[task], *pair), strict=True)
    return [{"role": role, "content": content} for role, content in said]


def _score(task: str, answers: list[str], rows: Split) -> float:
    print(*zip(rows.test[:3], answers, strict=False), sep="\n")
    return 100 * fmean(is_right(task, answer, pair[1]) for answer, pair in zip(answers, rows.test, strict=True))


def measure(model: str, task: str, rows: int, seed: int, arm: str) -> Figures:
    drawn = split(task, rows, seed)
    name = records.model_named(model)
    chats, tests = ([_chat(task, pair) for pair in pairs] for pairs in (drawn.train, drawn.test))
    if arm in LORAS:
        asked = [chat[:-1] for chat in tests]
        trained = peft_lora.train_and_answer(name, chats, asked, tokens=drawn.tokens, seed=seed, **LORAS[arm])
        costs = {key: value for key, value in trained._asdict().items() if key != "answers"}
        return {"score": _score(task, trained.answers, drawn)} | costs
    data, test = ([{"messages": chat} for chat in own] for own in (chats, tests))
    options = {"model": name, "kind": "generation", "max_new_tokens": drawn.tokens, "seed": seed, **OURS[arm]}
    metric = "json_match" if task in RECORD_TASKS else "exact_match"
    tuned = bbt_ipt.tune(data, test=test, metric=metric, **options)
    print(*tuned.summary(), sep="\n")
    print("On dev:", [(round(check["dev_loss"], 3), check["dev_score"]) for check in tuned.record["history"]])
    ladder = tuned.record["ladder"]
    return {
        "score": _score(task, list(map(str, tuned.predict([{"messages": chat[:-1]} for chat in tests]))), drawn),
        "untuned": ladder["untuned"],
        "search": ladder["tuned"] - ladder["start"],
        **records.cost_of(tuned.record),
    }


def _group_of(run: Figures) -> str:
    """The word tasks are taken together, and every other task alone."""
    tasks = "word tasks" if run["task"] in WORD_TASKS else run["task"]
    return f"{run['model']}, {tasks}, {run['rows']} rows"


def tables(runs: list[Figures]) -> str:
    arms = [own["arm"] for own in records.distinct(runs, "arm")]
    cases = records.distinct(runs, "model", "task", "rows")
    parts = ["## Means\n", Contest("score", "task", "ours", "LoRA").table(records.grouped(runs, _group_of))]
    for title, figure in (("Exact match", "score"), ("Seconds", "seconds"), ("Peak MB", "peak_memory_mb")):
        rows = [[*case.values(), *(records.mean_of(runs, figure, arm=arm, **case) for arm in arms)] for case in cases]
        filled = [row for row in rows if any(row[3:])]
        if filled:
            parts.append(f"## {title}\n\n{markdown_table(['Model', 'Task', 'Rows', *arms], filled)}\n")
    return "\n".join(parts)


@click.command(help=__doc__)
@click.option("--task", "tasks", type=click.Choice(list(SYSTEM_PROMPTS)), multiple=True, default=list(WORD_TASKS))
@click.option("--arm", "arms", type=click.Choice([*OURS, *LORAS]), multiple=True, default=["ours", "LoRA"])
@click.option("--model", default="135M")
@click.option("--rows", default=64)
@click.option("--seed", default=0)
@click.option("--timed", is_flag=True, help="Keep the seconds too. Run nothing else beside it.")
@click.option("--results", type=Path, default=records.RESULTS / "examples.jsonl")
def main(tasks: list[str], arms: list[str], timed: bool, results: Path, **options: Any) -> None:
    for task in tasks:
        for arm in arms:
            key: Figures = options | {"task": task, "arm": arm}
            records.keep(results, key, partial(records.in_own_process, partial(measure, **key)), timed)
            files.write_text(results.with_suffix(".md"), tables(records.read(results)))


if __name__ == "__main__":
    main()
