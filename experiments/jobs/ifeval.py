"""Tunes on IFEval's rules with its own checkers and prompts, beside the rule in the system prompt.

The checkers come from the package lm-eval, which needs langdetect, immutabledict and nltk for them.
"""

import importlib
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import bbt_ipt
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from experiments.intervals import Contest
from experiments.jobs import known_facts, records
from experiments.jobs.records import Figures

FOR_CHOOSING: dict[str, dict[str, Any]] = {
    "punctuation:no_comma": {},
    "detectable_format:number_bullet_lists": {"num_bullets": 2},
    "startend:end_checker": {"end_phrase": "Any other questions?"},
    "detectable_format:json_format": {},
    "change_case:english_lowercase": {},
}
FOR_REPORTING: dict[str, dict[str, Any]] = {
    "startend:quotation": {},
    "detectable_format:title": {},
    "detectable_content:postscript": {"postscript_marker": "P.S."},
    "length_constraints:number_words": {"num_words": 25, "relation": "less than"},
    "detectable_format:number_highlighted_sections": {"num_highlights": 1},
    "length_constraints:number_paragraphs": {"num_paragraphs": 2},
    "keywords:existence": {"keywords": ["indeed"]},
    "detectable_content:number_placeholders": {"num_placeholders": 1},
}
RULES = FOR_CHOOSING | FOR_REPORTING
ARMS = ("ours", "in the system prompt", "random control")
_HARMS = {"harmed_at_the_start": "Harmed of 12, at our start", "harmed": "At our result"}
_LONGEST_PROMPT = 100
_TRAINING_PROMPTS = 48
_TEST_PROMPTS = 32
_ANSWER_TOKENS = 64
_SHOWN_ANSWERS = 8


def _rule(kind: str) -> tuple[str, Callable[[str], bool]]:
    """Its wording, and its check."""
    os.environ.setdefault("LOCAL_RANK", "1")  # or the package tries to download a tokenizer that these rules don't use
    checker = importlib.import_module("lm_eval.tasks.ifeval.instructions_registry").INSTRUCTION_DICT[kind](kind)
    wording = checker.build_description(**RULES[kind])
    return wording, lambda answer: bool(answer.strip() and checker.check_following(answer))


def _prompts() -> list[str]:
    """The short ones of IFEval's requests, without their own rules."""
    path = records.SOURCES / "RealGuardrails" / "evals" / "ifeval" / "inputs" / "sys_ifeval.jsonl"
    requests = (json.loads(line)["messages"][-1]["content"] for line in path.read_text(encoding="utf-8").splitlines())
    short = sorted({request for request in requests if len(request) <= _LONGEST_PROMPT})
    return list(map(str, np.random.default_rng(0).permutation(short)))


def measure(model: str, rule: str, arm: str, seed: int, facts: int, budget: int | None, dtype: str) -> Figures:
    wording, check = _rule(rule)

    def follows(completions: list[str]) -> list[float]:
        return [float(check(answer)) for answer in completions]

    name = records.model_named(model)
    prompts = [{"prompt": prompt} for prompt in _prompts()]
    train = prompts[_TEST_PROMPTS:][:_TRAINING_PROMPTS]
    same: dict[str, Any] = {"test": prompts[:_TEST_PROMPTS], "reward": follows, "max_new_tokens": _ANSWER_TOKENS}
    same |= {"dtype": dtype, "seed": seed}
    if arm == "in the system prompt":
        tuned = bbt_ipt.baseline(train, method="zero-shot", system=wording, model=name, **same)
    else:
        own: dict[str, Any] = {"wish": wording} if arm == "ours" else {"subspace": "random", "measure": False}
        tuned = bbt_ipt.tune(train, model=name, budget=budget, **own, **same)
    print(*tuned.summary(), *map(repr, tuned.predict([row["prompt"] for row in prompts[:_SHOWN_ANSWERS]])), sep="\n")
    known = known_facts.known_to(name, None if model == "135M" else 2 * facts)[:facts]
    ladder = tuned.record["ladder"]
    harm = tuned.record["harm"] or {}
    at_the_start = harm.get("harmed_at_the_start")
    return {
        "passed": 100 * tuned.record["test_score"],
        "untuned": 100 * ladder["untuned"] if arm == "ours" else None,
        "start": 100 * ladder["start"] if arm == "ours" else None,
        "harmed": harm.get("harmed"),
        "harmed_at_the_start": harm.get("harmed") if at_the_start is None else at_the_start,
        "kept": known_facts.share_kept(known, list(map(str, tuned.predict(known)))),
        "facts": len(known),
        "answers": tuned.record["cost"]["answers"],
        **records.cost_of(tuned.record),
    }


def _group_of(run: Figures) -> str:
    """The settings were chosen on the 135M model, so there the rules that chose them stand apart."""
    has_chosen = run["model"] == "135M" and run["rule"] in FOR_CHOOSING
    return "135M, the rules that chose the settings" if has_chosen else run["model"]


def tables(runs: list[Figures]) -> str:
    groups = records.grouped(runs, _group_of)
    parts = {
        "Passed": Contest("passed", "rule", *ARMS[:2]).table(groups),
        "Facts kept": Contest("kept", "rule", *ARMS[:2]).table(groups),
        "Each rule": _each_rule(runs),
    }
    return "\n".join(f"## {title}\n\n{table}" for title, table in parts.items())


def _each_rule(runs: list[Figures]) -> str:
    arms = [arm for arm in ARMS if any(run["arm"] == arm for run in runs)]
    rows = [
        [
            *case.values(),
            *(records.mean_of(runs, figure, **case) for figure in ("untuned", "start")),
            *(records.mean_of(runs, figure, arm="ours", **case) for figure in _HARMS),
            *(records.mean_of(runs, figure, arm=arm, **case) for arm in arms for figure in ("passed", "kept")),
        ]
        for case in records.distinct(runs, "model", "rule")
    ]
    headings = [f"{arm.capitalize()}: {figure}" for arm in arms for figure in ("passed", "facts kept")]
    return markdown_table(["Model", "Rule", "Untuned", "Our start", *_HARMS.values(), *headings], rows) + "\n"


@click.command(help=__doc__)
@click.option("--rule", "rules", type=click.Choice(list(RULES)), multiple=True, default=list(FOR_REPORTING))
@click.option("--arm", "arms", type=click.Choice(ARMS), multiple=True, default=ARMS[:2])
@click.option("--model", default="135M")
@click.option("--seed", default=0)
@click.option("--facts", default=40, help="How many known facts each run is asked.")
@click.option("--budget", type=int, help="In answers, in place of the default.")
@click.option("--dtype", default="auto")
@click.option("--timed", is_flag=True, help="Keep the seconds too. Run nothing else beside it.")
@click.option("--results", type=Path, default=records.RESULTS / "ifeval.jsonl")
def main(rules: list[str], arms: list[str], facts: int, dtype: str, timed: bool, results: Path, **options: Any) -> None:
    for rule in rules:
        for arm in arms:
            key: Figures = options | {"rule": rule, "arm": arm}
            run = partial(records.in_own_process, partial(measure, **key, facts=facts, dtype=dtype))
            records.keep(results, key, run, timed)
            files.write_text(results.with_suffix(".md"), tables(records.read(results)))


if __name__ == "__main__":
    main()
