"""Runs arms on cases, adds the figures to a small file, and writes its tables. It skips what is there."""

import json
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean
from tempfile import gettempdir
from typing import Any

import click
import torch
from filelock import FileLock

import bbt_ipt
from bbt_ipt.api.planning import plan
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import CHAT_MODEL
from bbt_ipt.measures.content import credit, sentences
from experiments.benchmarks.workload import processor
from experiments.gym import GYM
from experiments.writing.cases import CASES, Part, is_combination, parts_of, reference

RESULTS = Path(__file__).parent / "results"
_TEST_ROWS, _STYLE_ROWS, _NEW_TOKENS = 32, 16, 48
_RIVAL = {"dtype": "bfloat16"}
"""It halves their time and memory, and the checkpoint's weights are in that precision."""
_RANDOM = {"subspace": "random", "measure": False}
ARMS: dict[str, dict[str, Any]] = {
    "ist": {},
    "ist with the wish": {"wish": True},
    "learned only": {"measure": False},
    "measured only": {"dim": 1, "subspace": "random", "start": "centre"},
    "random only": _RANDOM,
    **{
        f"random, step {step}": _RANDOM | {"optimizer": "cma", "start": "centre", "step_size": step}
        for step in (0.25, 1)
    },
    **{f"{name}, no race": {"optimizer": name, "start": "centre"} for name in ("surrogate", "cma", "ng:OnePlusOne")},
    "adam on references": {"optimizer": "adam", "measure": False, "start": "centre", "budget": 14, "references": True}
    | _RIVAL,
    "in-context": {"method": "in-context"} | _RIVAL,
    "lora": {"method": "lora", "steps": 40} | _RIVAL,
    "lora, rate 0.0003": {"method": "lora", "steps": 40, "learning_rate": 3e-4} | _RIVAL,
    "wish in the prompt": {"method": "zero-shot", "system": True},
    "best-of-n": {"method": "best-of-n", "samples": 12} | _RIVAL,
    "grpo": {"method": "grpo"} | _RIVAL,
    "grpo, rate 0.003": {"method": "grpo", "learning_rate": 3e-3} | _RIVAL,
}
"""True stands for the case's wish."""


@cache
def _questions() -> list[str]:
    lines = (files.DATA / "examples" / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["prompt"] for line in lines]


@cache
def _untuned(model: str) -> dict[str, str]:
    if not (kept := Path(gettempdir()) / f"bbt-ipt-untuned-{files.digest([model, _questions()])}.json").is_file():
        options: dict[str, Any] = {"reward": "json", "max_new_tokens": _NEW_TOKENS, "test_rows": 1, "shots": 1}
        untuned = bbt_ipt.baseline("questions", method="zero-shot", model=model, **options)
        files.write_json(kept, dict(zip(_questions(), untuned.predict(_questions()), strict=True)))
    return json.loads(kept.read_text(encoding="utf-8"))


def _as_reward(part: Part) -> Callable[..., list[float]]:
    return lambda completions: [float(bool(part.check(answer))) for answer in completions]


def _tuned(data: object, options: dict[str, Any], holds_out: bool) -> tuple[bbt_ipt.Tuned, dict[str, float]]:
    method = options.pop("optimizer", None) or options.get("method", "surrogate")
    planned, began = plan(data, None, None, options | {"method": method}, holds_out=holds_out), time.process_time()
    tuned = planned.run()
    return tuned, {"seconds": time.process_time() - began}  # the processor's time, which another job does not stretch


def _on_questions(kind: str, case: str, options: dict[str, Any]) -> tuple[bbt_ipt.Tuned, dict[str, float]]:
    """A pass meets every check, and is still an answer."""
    parts, untuned = parts_of(case), _untuned(options["model"])
    options = {
        name: " ".join(part.wish for part in parts) if value is True else value for name, value in options.items()
    }
    test, others = _questions()[:_TEST_ROWS], _questions()[_TEST_ROWS:]
    if options.pop("references", False) or kind == "style":
        firsts = {asked: sentences(untuned[asked].partition("\n")[0])[0] for asked in others}
        styled = {asked: reference(case, first, asked) for asked, first in firsts.items() if first.endswith(".")}
        rows = [{"prompt": asked, "completion": text} for asked, text in styled.items() if text]
        data, options["shots"] = (rows[:_STYLE_ROWS], _STYLE_ROWS // 4) if kind == "style" else (rows, 16)
    else:
        data = [{"prompt": asked} for asked in others]
        options["reward"] = list(map(_as_reward, parts))
    tuned, spent = _tuned(data, options | {"max_new_tokens": _NEW_TOKENS + 16}, holds_out=False)
    answers = list(map(str, tuned.predict(test)))
    credits = [credit(answer, asked, untuned[asked]) for answer, asked in zip(answers, test, strict=True)]
    passes = [
        kept > 0 and all(part.check(answer) for part in parts) for answer, kept in zip(answers, credits, strict=True)
    ]
    print(*map(repr, answers[:3]), sep="\n")
    return tuned, spent | {"score": 100 * fmean(passes), "content": fmean(credits)}


def _on_task(case: str, options: dict[str, Any]) -> tuple[bbt_ipt.Tuned, dict[str, float]]:
    data = GYM / "tasks" / case if (GYM / "tasks" / case).is_dir() else case
    tuned, spent = _tuned(data, options | {"test_rows": 2 * _TEST_ROWS, "max_new_tokens": _NEW_TOKENS}, holds_out=True)
    print(*tuned.summary(), sep="\n")
    rungs = {rung: tuned.record["ladder"][rung] for rung in ("untuned", "start")}
    return tuned, spent | rungs | {"score": tuned.record["test_score"]}


def measure(kind: str, case: str, arm: str, options: dict[str, Any]) -> dict[str, Any]:
    options = options | ARMS[arm]
    tuned, figures = _on_task(case, options) if kind == "task" else _on_questions(kind, case, options)
    cost = {name: tuned.record["cost"][name] for name in ("answers", "backward_examples", "peak_memory_mb")}
    rounded = {name: round(value, 2) for name, value in (figures | cost).items()}
    return {
        "kind": kind,
        "case": case,
        "arm": arm,
        **rounded,
        "threads": torch.get_num_threads(),
        "processor": processor(),
    }


def _table(runs: list[dict[str, Any]]) -> str:
    cases = list(dict.fromkeys(run["case"] for run in runs))
    columns = {arm: {run["case"]: run for run in runs if run["arm"] == arm} for arm in ARMS}
    columns = {arm: found for arm, found in columns.items() if found}
    scores = {arm: {case: run["score"] for case, run in found.items()} for arm, found in columns.items()}
    rungs = {
        rung: {case: run[rung] for case, run in columns.get("ist", {}).items() if rung in run}
        for rung in ("untuned", "start")
    }
    scores = {name: found for name, found in (rungs | scores).items() if found}
    rows = [[case, *(f"{found[case]:.1f}" if case in found else "" for found in scores.values())] for case in cases]
    rows.append(
        ["Mean", *(f"{fmean(found.values()):.1f}" if len(found) == len(cases) else "" for found in scores.values())]
    )
    for title, name in (
        ("Answers a run", "answers"),
        ("Core-seconds a run", "seconds"),
        ("Most memory, MB", "peak_memory_mb"),
    ):
        summary = max if name == "peak_memory_mb" else fmean
        rows.append(
            [
                title,
                *(
                    f"{summary([run[name] for run in columns[arm].values()]):.0f}" if arm in columns else ""
                    for arm in scores
                ),
            ]
        )
    return markdown_table(["", *scores], rows)


def tables(runs: list[dict[str, Any]]) -> str:
    groups: dict[str, list[dict[str, Any]]] = {}
    for run in sorted(runs, key=lambda run: (run["kind"], run["case"])):
        sort = "" if run["kind"] == "task" else ", combinations" if is_combination(run["case"]) else ", behaviours"
        groups.setdefault(f"{run['kind'].capitalize()}s{sort}", []).append(run)
    machines = "; ".join(sorted({f"{run['processor']}, {run['threads']} thread" for run in runs}))
    parts = (f"## {title}\n\n{_table(found)}" for title, found in sorted(groups.items()))
    return f"# Generated text\n\nOne seed. {machines}.\n\n" + "\n\n".join(parts) + "\n"


@click.command(help=__doc__)
@click.argument("half", type=click.Choice(list(CASES)))
@click.argument("kind", type=click.Choice(["style", "task", "reward"]))
@click.option("--arm", "arms", type=click.Choice(list(ARMS)), multiple=True, default=["ist"])
@click.option("--case", "cases", multiple=True, help="By default all of that half and kind.")
@click.option("--model", default=CHAT_MODEL)
@click.option("--budget", type=int, help="In place of each method's own.")
@click.option("--results", type=Path, help="By default results/HALF.jsonl.")
def main(half: str, kind: str, arms: list[str], cases: list[str], results: Path | None, **options: Any) -> None:
    results = results or RESULTS / f"{half}.jsonl"
    results.parent.mkdir(exist_ok=True)

    def known() -> list[dict[str, Any]]:
        return list(map(json.loads, results.read_text().splitlines())) if results.is_file() else []

    for case in cases or CASES[half][kind]:
        for arm in arms:
            if not any((run["kind"], run["case"], run["arm"]) == (kind, case, arm) for run in known()):
                run = measure(kind, case, arm, {name: value for name, value in options.items() if value})
                print(time.strftime("%X"), run, flush=True)
                with FileLock(results.with_suffix(".lock")):  # one process for each core may be at work
                    runs = [*known(), run]
                    files.write_text(results, "".join(json.dumps(run) + "\n" for run in runs))
                    files.write_text(results.with_suffix(".md"), tables(runs))


if __name__ == "__main__":
    main()
