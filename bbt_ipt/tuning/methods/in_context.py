"""In-context learning (Brown et al., 2020): solved rows stand before each text. Dev picks their form and number."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, zip_longest

import numpy as np

from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core import templates
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.records import Turn
from bbt_ipt.core.run_settings import RunSettings
from bbt_ipt.measures.selection import chosen
from bbt_ipt.store.runs import Solution
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.directions.measurer import after_the_system_prompt, as_turns
from bbt_ipt.tuning.methods.base import Method, RowTotals
from bbt_ipt.tuning.predictors import Predictor
from bbt_ipt.tuning.trial import Fit, ForwardTrial

_TOKEN_LIMITS = (150, 400)
"""For all the demonstrations together. With the text, the larger fills the 512 tokens that most small models know."""
_TURN_LIMITS = (300, 1200)
_LONGEST_CHARACTERS = 600
_ROOM_FOR_THEM = 512
_SAVED_AS = "demonstrations"
_PASSES_PER_ROW = 7


class InContext(Method[ForwardTrial]):
    def fit(self, trial: ForwardTrial) -> Fit:
        evaluator = trial.evaluator
        untuned = Prompts.none(trial.info.hidden_size)
        history = []
        solutions = []
        for lead, shown in dict(_leads(trial)).items():
            # The model can copy a demonstration's label, so other rows set the calibration.
            others = [n for n, row in enumerate(evaluator.train.rows) if row not in shown]
            train = evaluator.train.take(others) if others else evaluator.train
            led = replace(evaluator, train=_led(train, lead), dev=_led(evaluator.dev, lead))
            history.append(led.evaluate_and_check(untuned))
            saved = np.frombuffer(json.dumps(lead).encode(), np.uint8)
            solutions.append(Solution(untuned, history[-1].calibration, {_SAVED_AS: saved}))
        start = Solution(untuned, replace(evaluator, meter=Meter()).evaluate_and_check(untuned).calibration)
        return Fit(history=history, start=start, result=solutions[chosen(history)])

    def load(self, solution: Solution, source: ModelSource) -> Predictor:
        predict = super().load(solution, source)
        if _SAVED_AS not in solution.weights:
            return predict
        lead = json.loads(solution.weights[_SAVED_AS].tobytes())
        return lambda rows: predict(_led(rows, lead))

    def passes(self, settings: RunSettings, rows: RowTotals) -> float:
        return _PASSES_PER_ROW * (2 * len(_TOKEN_LIMITS) * (rows.train + rows.dev) + rows.test)


def _led(rows: FramedRows, lead: str | Sequence[Turn]) -> FramedRows:
    """They go into the text and not the template, which is parsed. A chat model's answers go in as turns."""
    if not isinstance(lead, str):
        turns = tuple((role, said) for role, said in lead)
        return replace(
            rows, rows=tuple(row._replace(earlier=after_the_system_prompt(turns, row.earlier)) for row in rows.rows)
        )
    framing = replace(rows.framing, max_tokens=rows.framing.max_tokens + _ROOM_FOR_THEM)
    return FramedRows(framing, tuple(row._replace(text=lead + row.text) for row in rows.rows))


def _leads(trial: ForwardTrial) -> Iterator[tuple[str | tuple[Turn, ...], frozenset[Row]]]:
    """Each is as many demonstrations as fit a limit, but at least one."""
    rows = FramedRows(trial.train.framing, _labels_in_turn(trial.evaluator.train))
    if trial.info.chat and rows.framing.kind == "generation":
        totals = list(
            accumulate(trial.evaluator.backend.spell([row.text + row.outputs[0] for row in rows.rows]).tokens)
        )
        for limit in _TURN_LIMITS:
            shown = rows.rows[: max(1, sum(total <= limit for total in totals))]
            yield as_turns(shown), frozenset(shown)
        return
    for in_full in (False, True):
        texts = [_demonstration(rows.take([number]), in_full) for number in range(len(rows))]
        totals = list(accumulate(trial.evaluator.backend.spell(texts).tokens))
        for limit in _TOKEN_LIMITS:
            count = max(1, sum(total <= limit for total in totals))
            order = np.random.default_rng([trial.settings.seed, count]).permutation(count)
            yield "".join(texts[number] for number in order), frozenset(rows.rows[:count])


def _labels_in_turn(rows: FramedRows) -> tuple[Row, ...]:
    by_label = defaultdict(list)
    for row in rows.rows:
        by_label[row.outputs[0] if rows.framing.labels else ""].append(row)
    return tuple(filter(None, chain.from_iterable(zip_longest(*by_label.values()))))


def _demonstration(row: FramedRows, in_full: bool) -> str:
    """With the template's wording after the text, or with the answer alone."""
    (example,), half = row.inputs.examples, _LONGEST_CHARACTERS // 2
    text = example.text if len(example.text) <= 2 * half else f"{example.text[:half]} {example.text[-half:]}"
    answer = example.answers[row.targets[0]]
    pieces = templates.parse(row.framing.template)
    after = pieces[pieces.index(templates.TEXT) + 1 :] if in_full else ("\nAnswer:",)
    return f"{text}{_filled(after, example.answers, answer)}\n\n"


def _filled(pieces: Sequence[str], options: tuple[str, ...], answer: str) -> str:
    text = ""
    for piece in pieces:
        text += {templates.OPTIONS: templates.list_options(options, text), templates.MASK: answer}.get(piece, piece)
    return text if templates.MASK in pieces else text + (" " if text.endswith(":") else "\n") + answer
