"""Makes rows to learn from for a reward: a point's own answers, rewritten in the way that the reward likes best."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Generated
from bbt_ipt.tasks.ordinary import some_requests
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.rewards.drafts import drafts, usual_drafts
from bbt_ipt.tuning.rewards.rewriting import Rewrite, best_rewrite
from bbt_ipt.tuning.search.budget import Budget
from bbt_ipt.tuning.trial import ForwardTrial

_MOST_EVERYDAY_ROWS = 96
_BUDGET_PER_EVERYDAY_ROW = 8
_EVERYDAY_TOKENS = 36


class Drafted(NamedTuple):
    value: float
    """The mean worth of the answers to the user's prompts."""
    rows: FramedRows
    originals: list[str]
    """Each row's answer before it was rewritten."""

    @property
    def only_deletes(self) -> bool:
        """Whether some marks were struck from the answers, which went on as before."""
        after = "".join(row.outputs[0] for row in self.rows.rows)
        before = "".join(self.originals)
        left = set(after)
        return after == "".join(character for character in before if character in left)


class Drafter:
    def __init__(self, trial: ForwardTrial, objective: RewardObjective, budget: Budget) -> None:
        assert trial.measuring
        self._trial = trial
        self._objective = objective
        self._budget = budget
        self._rows = trial.measuring
        wish = trial.settings.wish
        self._drafts = [*drafts(objective.rewards.names, wish), *usual_drafts(wish)]

    def drafted(self, candidate: Adaptation, to_beat: float = -np.inf) -> Drafted | None:
        """None unless a rewrite of the candidate's answers is worth more than `to_beat`."""
        rows = self._rows
        answers = self._answers(candidate, rows)
        self._objective.know_untuned(self._trial.evaluator.backend, candidate, rows)

        def worth(numbers: Sequence[int], texts: Sequence[str]) -> np.ndarray:
            return self._objective.worth_of_texts(rows.take(numbers).rows, texts)

        with track("Drafting better answers"):
            rewrite, before, after = best_rewrite(self._drafts, answers, worth)
        value = float(after.mean())
        if not rewrite.steps or value <= to_beat:
            return None
        pairs = [(rows.rows[number], answers[number]) for number in np.flatnonzero(after >= before)]
        pairs += self._everyday_answers(candidate)
        solved = tuple(_rewritten(row, answer, rewrite) for row, answer in pairs)
        return Drafted(value, replace(rows, rows=solved), [answer.text for _, answer in pairs])

    def _everyday_answers(self, candidate: Adaptation) -> list[tuple[Row, Generated]]:
        """Rewritten like the others, they show the fit many names and numbers that are to stay as they are."""
        settings = self._trial.settings
        count = min(_MOST_EVERYDAY_ROWS, settings.budget // _BUDGET_PER_EVERYDAY_ROW)
        if not (self._objective.guards and count):
            return []
        framing = self._rows.framing
        brief = replace(framing, max_new_tokens=min(_EVERYDAY_TOKENS, framing.max_new_tokens))
        asked = FramedRows(brief, some_requests(count, settings.seed))
        return list(zip(asked.rows, self._answers(candidate, asked), strict=True))

    def _answers(self, candidate: Adaptation, rows: FramedRows) -> list[Generated]:
        self._budget.pay_for_answers(len(rows))
        return generate(self._trial.evaluator.backend, candidate, rows)[0]


def _rewritten(row: Row, answer: Generated, rewrite: Rewrite) -> Row:
    text, is_unfinished = rewrite.of(answer)
    return row._replace(outputs=(text,), is_unfinished=is_unfinished)
