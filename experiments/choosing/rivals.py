"""Tunes each rival's settings on the tasks that chose ours. Spare rows of the pool stand in for test rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.runner.execution import execute
from bbt_ipt.runner.planning import make_plan
from bbt_ipt.tuning.methods import METHODS, settings_from
from experiments.choosing import validation
from experiments.gym import GYM

CASES = ("sms_spam", "ag_news as true or false", "tweet_eval-sentiment")
_MEZO_RATES = (3e-4, 1e-3, 3e-3, 0.01, 0.03)


def _prompts(method: str, rate: float, steps: int = 60, **more: Any) -> dict[str, Any]:
    return {"method": method, "learning_rate": rate, "steps": steps, **more}


ARMS: dict[str, dict[str, Any]] = {
    **{f"prompt tuning, label words, rate {r}": _prompts("prompt-tuning", r, calibrate=True) for r in (0.1, 0.3)},
    "prompt tuning, label words, rate 0.3, not calibrated": _prompts("prompt-tuning", 0.3, calibrate=False),
    **{f"lora, rate {r}": {"method": "lora", "learning_rate": r, "steps": 40} for r in (1e-3, 3e-3, 1e-2)},
    "lora, rate 0.001, not calibrated": {"method": "lora", "learning_rate": 1e-3, "steps": 40, "calibrate": False},
    **{f"mezo, rate {r}": {"method": "mezo", "learning_rate": r, "steps": 60} for r in _MEZO_RATES},
    **{f"bbt, step {step}": {"method": "bbt", "step_size": step, "budget": 105} for step in (0.3, 1.0, 3.0)},
    **{f"setfit, 10 pairs, rate {r}": {"method": "setfit", "learning_rate": r} for r in (2e-5, 1e-4, 3e-4)},
}


def _judge(compute: Compute, arm: str, case: str) -> dict[str, float]:
    evaluator = validation.evaluator_for(case, GYM, compute)
    task = validation.task_of(case, GYM)
    # With the validation rows as dev, each arm stops at its best check, which favours the rivals a little.
    rows = {"pool": evaluator.train.rows, "dev": evaluator.dev.rows, "test": evaluator.dev.rows}
    shared = {"shots": "all", "max_tokens": evaluator.train.framing.max_tokens, "readout": False}
    settings, _ = settings_from(shared | ARMS[arm])
    trains_on_dev = not METHODS[settings.method].uses_dev
    if trains_on_dev:
        rows["dev"] = evaluator.train.rows
    record = execute(make_plan(replace(task, **rows), settings, compute.placement), compute).record  # type: ignore[arg-type]
    figures = {"score": record.test_score or 0, "train_loss": record.train_loss}
    return figures if trains_on_dev else figures | {"loss": min(check.dev_loss for check in record.history[-3:])}


@click.command(help=__doc__)
@click.option("--only", default="", help="The arms whose names begin so.")
@click.option("--case", "cases", multiple=True, default=CASES, type=click.Choice(list(validation.CASES)))
@click.option("--results", type=Path, default=validation.RESULTS / "rivals.json")
def main(only: str, cases: tuple[str, ...], results: Path) -> None:
    table = validation.judge_all(_judge, [arm for arm in ARMS if arm.startswith(only)], cases, Compute(), results)
    files.write_text(results.with_suffix(".md"), table + "\n")
    click.echo(table)


if __name__ == "__main__":
    main()
