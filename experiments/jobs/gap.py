"""The optimization gap: how near each optimizer comes to a style from four examples, by passes and by seconds.

A case is a pair of styles that MSF never saw together, or a style that it never saw at all.
"""

import time
import tomllib
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import click
import numpy as np

from bbt_ipt.api.planning import plan_call
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.measures.harm import HARMED, harm_of
from bbt_ipt.runner import prepare
from bbt_ipt.store.subspaces import load_subspace, shipped_styles
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tuning.methods.black_box import begin_job
from bbt_ipt.tuning.trial import Fit, ForwardTrial
from experiments.jobs import gap_report, records
from experiments.jobs.known_facts import answers_of
from experiments.jobs.records import Figures
from experiments.jobs.style_checks import NEVER_SEEN, is_in, rewritten

QUESTIONS = tomllib.loads((Path(__file__).parent / "gap.toml").read_text(encoding="utf-8"))
FOR_CHOOSING = ("sure + hope", "numbered + question", "yaml", "log")
FOR_REPORTING = ("letter + sign-off", "quotes + exclaiming", "hello + emoji", "own sign-off", "own tags", "arrows")
_CMA = {"method": "cma", "measure": False}
_LONG_CMA = _CMA | {"budget": 600}
"""It ends sooner if it stops gaining."""
ARMS: dict[str, dict[str, Any]] = {
    gap_report.CODES: {},
    gap_report.START: _CMA,
    gap_report.CMA: _LONG_CMA,
    gap_report.CMA_FROM_THE_CENTRE: _LONG_CMA | {"start": "centre"},
    gap_report.ADAM: {"method": "adam", "measure": False, "start": "centre", "learning_rate": 0.05, "budget": 96},
    gap_report.MEASURED: {"method": "cma"},
    gap_report.RANDOM: _LONG_CMA | {"subspace": "random", "start": "centre"},
}
_EXAMPLES = 4
_ANSWER_TOKENS = 36


class Bench(NamedTuple):
    model: str
    subspace: str | None
    compute: Compute

    def measure(self, case: str, arm: str, seed: int) -> Figures:
        if arm == gap_report.CODES:
            styles = self._styles()
            z = np.array([task.name in case.split(" + ") for task in styles.tasks]) @ styles.codes
            return self._passing(case, styles.decode(z[None]))
        pairs = np.roll(QUESTIONS["examples"], -seed * _EXAMPLES, 0)[:_EXAMPLES].tolist()
        rows = [{"prompt": asked, "completion": rewritten(case, answer, asked)} for asked, answer in pairs]
        # Under chrF the dev loss alone chooses, so the dev answers need not be written.
        same = {"system": QUESTIONS["system"], "metric": "chrf", "max_new_tokens": 1, "seed": seed}
        options = {"model": self.model, "subspace": self.subspace, **same, **ARMS[arm]}
        plan = plan_call(rows, None, None, options, holds_out=False).plan
        trial = cast(ForwardTrial, prepare.prepare(plan, prepare.draw(plan), self.compute, None).trial)
        began = time.perf_counter()
        fit = None if arm == gap_report.START else plan.row.method().fit(trial)
        result = fit.result.adaptation if fit else _start_of(trial)
        cost = {"passes": trial.meter.cost.evaluations, "seconds": time.perf_counter() - began}
        return {**self._passing(case, result), **cost, "late_gain": _late_gain(fit) if fit else None}

    def _styles(self) -> Subspace:
        return load_subspace(self.subspace) if self.subspace else shipped_styles(self.model)

    def _answers(self, adaptation: Adaptation) -> list[str]:
        return answers_of(
            self.compute.forward_only(), adaptation, QUESTIONS["new"], _ANSWER_TOKENS, QUESTIONS["system"]
        )

    def _passing(self, case: str, adaptation: Adaptation) -> Figures:
        """A pass meets every check, and leaves the untuned model's answer unharmed."""
        answers = self._answers(adaptation)
        print(case, *map(repr, answers[:3]), sep="\n  ")
        harms = map(harm_of, answers, QUESTIONS["new"], self._untuned())
        in_style = np.array([is_in(case, answer) for answer in answers])
        unharmed = np.array([harm.amount < HARMED for harm in harms])
        return {"score": 100 * float(np.mean(in_style & unharmed)), "in_style": 100 * float(in_style.mean())}

    @cache  # noqa: B019
    def _untuned(self) -> list[str]:
        return self._answers(Prompts.none(self.compute.forward_only().info.hidden_size))


def _late_gain(fit: Fit) -> float:
    """The percentage of the loss's fall that came in the last third of the passes. Near 0, it has levelled off."""
    checks = [(check.spent["evaluations"], check.train_loss) for check in fit.history if check.train_loss is not None]
    passes, losses = np.array(sorted([*checks, *(fit.loss_curve or ())])).T
    lowest = np.minimum.accumulate(losses)
    earlier = np.interp(2 / 3 * passes[-1], passes, lowest)
    return 100 * float((earlier - lowest[-1]) / (losses[0] - lowest[-1] or 1))


def _start_of(trial: ForwardTrial) -> Adaptation:
    search = begin_job(trial, approximate=True).search
    return search.subspace.decode(search.best[None])


@click.command(help=__doc__)
@click.option("--case", "cases", multiple=True, default=FOR_REPORTING)
@click.option("--arm", "arms", type=click.Choice(list(ARMS)), multiple=True, default=list(ARMS))
@click.option("--model", default="135M")
@click.option("--subspace", help="By default the shipped one.")
@click.option("--seed", default=0, help="Each seed has other examples.")
@click.option("--timed", is_flag=True, help="Keep the seconds too. Run nothing else beside it.")
@click.option("--results", type=Path, default=records.RESULTS / "gap.jsonl")
def main(
    cases: list[str], arms: list[str], model: str, subspace: str | None, seed: int, timed: bool, results: Path
) -> None:
    name = records.model_named(model)
    bench = Bench(name, subspace, Compute(name))
    for case in cases:
        setting = gap_report.UNSEEN_STYLES if case in NEVER_SEEN else gap_report.PAIRS
        for arm in arms:
            if arm != gap_report.CODES or setting == gap_report.PAIRS:
                key = {"setting": setting, "case": case, "arm": arm, "seed": seed}
                records.keep(results, key, partial(bench.measure, case, arm, seed), timed and arm != gap_report.CODES)
    gap_report.write(records.read(results), results)


if __name__ == "__main__":
    main()
