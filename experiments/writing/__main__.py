"""Runs arms on cases, adds the figures to a small file, and writes its tables. It skips what is there."""

from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import CHAT_MODEL
from experiments.writing.cases import CASES, is_combination
from experiments.writing.running import RIVALS_DTYPE, in_own_process, kept, kept_runs, measure

RESULTS = Path(__file__).parent / "results"
_RIVAL = {"dtype": RIVALS_DTYPE}
_GRPO_ANSWERS = 384
"""About what our searches take."""
_RANDOM = {"subspace": "random", "measure": False}
ARMS: dict[str, dict[str, Any]] = {
    "ist": {},
    "ist with the wish": {"wish": True},
    "360M": {"model": CHAT_MODEL.replace("135M", "360M")},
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
    **{f"lora, rate {rate}": {"method": "lora", "steps": 40, "learning_rate": rate} | _RIVAL for rate in (3e-4, 3e-3)},
    "wish in the prompt": {"method": "zero-shot", "system": True},
    "best-of-n": {"method": "best-of-n", "samples": 12} | _RIVAL,
    "grpo": {"method": "grpo", "budget": _GRPO_ANSWERS} | _RIVAL,
    **{
        f"grpo, rate {rate}": {"method": "grpo", "budget": _GRPO_ANSWERS, "learning_rate": rate} | _RIVAL
        for rate in (3e-3, 1e-2)
    },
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
    results, given = results or RESULTS / f"{half}.jsonl", {name: value for name, value in options.items() if value}
    for case in cases or CASES[half][kind]:
        for arm in arms:
            run = partial(in_own_process, partial(measure, kind, case, given | ARMS[arm]))
            kept(results, {"kind": kind, "case": case, "arm": arm}, run)
            files.write_text(results.with_suffix(".md"), tables(kept_runs(results)))


if __name__ == "__main__":
    main()
