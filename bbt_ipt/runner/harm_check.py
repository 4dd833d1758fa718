"""Ordinary questions show what tuning costs. A search on a reward watches some, and a finished fit is asked others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Framing
from bbt_ipt.measures.content import kept_share
from bbt_ipt.measures.harm import HARMED, Harm, harm_of, is_heavy, is_right
from bbt_ipt.runner.plan import Plan
from bbt_ipt.store.findings import HarmedAnswer, HarmFound
from bbt_ipt.tasks.ordinary import ordinary_rows, right_word
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.predictors import ModelPredictor, Predictor

_ORDINARY_TOKENS = 28


def watched_rows(backend: Backend, framing: Framing, count: int) -> tuple[Row, ...]:
    """Those that the untuned model gets right come first, since only a right answer can be lost."""
    asked = FramedRows(replace(framing, max_new_tokens=_ORDINARY_TOKENS), ordinary_rows("watched")[: 2 * count])
    if not asked.rows:
        return ()
    answers = ModelPredictor(backend, Prompts.none(backend.info.hidden_size))(asked).predictions
    are_wrong = [not is_right(answer, right_word(text)) for answer, text in zip(answers, asked.texts, strict=True)]
    return asked.take(np.argsort(are_wrong, kind="stable")[:count].tolist()).rows


def harm_figures(
    plan: Plan, predictors: Mapping[str, Predictor], framing: Framing, test_answers: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """The fields of a run's record. Both mappings are by the rungs of the ladder."""
    ordinary = FramedRows(replace(framing, max_new_tokens=_ORDINARY_TOKENS), ordinary_rows("reported"))
    if predictors["tuned"] is predictors["untuned"]:
        return {"harm": HarmFound(questions=len(ordinary), harmed=0, mean=0.0, is_heavy=False)}

    @cache
    def answers_of(rung: str) -> list[str]:
        return predictors[rung](ordinary).predictions

    def harms_of(rung: str) -> list[Harm]:
        rights = map(right_word, ordinary.texts)
        return list(map(harm_of, answers_of(rung), ordinary.texts, answers_of("untuned"), rights))

    rewards = plan.user_code.rewards
    has_moved = predictors["start"] not in (predictors["tuned"], predictors["untuned"])
    with track("Asking ordinary questions"):
        before = answers_of("untuned")
        after = answers_of("tuned")
        harms = harms_of("tuned")
        at_the_start = harms_of("start") if rewards and has_moved else None
        if plan.task.prompt:  # what a baked prompt itself changes is no harm
            prompted = replace(ordinary, framing=replace(ordinary.framing, system=plan.task.prompt))
            of_the_teacher = predictors["untuned"](prompted).predictions
            harms = list(map(min, harms, map(harm_of, after, ordinary.texts, of_the_teacher)))
    amounts = [harm.amount for harm in harms]
    prompts = [row.text for row in plan.task.test]
    on_test = map(harm_of, test_answers["tuned"], prompts, test_answers["untuned"])
    worst = int(np.argmax(amounts))
    example = HarmedAnswer(
        question=ordinary.texts[worst], before=before[worst], after=after[worst], kind=harms[worst].kind
    )
    found = HarmFound(
        questions=len(harms),
        harmed=_count_harmed(harms),
        harmed_at_the_start=_count_harmed(at_the_start) if at_the_start else None,
        mean=fmean(amounts),
        is_heavy=bool(rewards) and is_heavy(amounts, [harm.amount for harm in on_test]),
        worst=example if amounts[worst] else None,
    )
    return {"harm": found, "content_kept": fmean(map(kept_share, after, before))}


def _count_harmed(harms: Sequence[Harm]) -> int:
    return sum(harm.amount >= HARMED for harm in harms)
