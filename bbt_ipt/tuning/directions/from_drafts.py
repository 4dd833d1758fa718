"""Takes a reward's search where no learned code leads: it finds better answers, and measures directions to them.

Better answers come from drafts, from words that the wish names, or else from sampling.
The reward itself then weighs each new direction.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Generated
from bbt_ipt.core.settings import MOST_LEARNED_DIM
from bbt_ipt.measures.content import credit, sentences
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.directions.measurer import MOST_MEASURED_DIM, Measurer, with_wish
from bbt_ipt.tuning.jobs.styles import add_directions
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.rewards.drafts import drafts, named_words
from bbt_ipt.tuning.search.budget import OutOfBudget
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

_MOST_ROUNDS, _LEAST_SHARE_IMPROVED = 3, 0.25
_TRIED_ROWS, _MOST_DRAFTS_JOINED = 3, 3
_TEMPERATURE, _PASSES, _ENOUGH_PAIRS = 0.8, (3, 8), 20
"""Sampling ends after the first number of passes if no answer has differed in reward."""
_CONTRAST_WEIGHTS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
_CONTEXT_AND_ERROR_WEIGHTS = ((1.0, 0.5), (1.0, 1.0), (1.0, 1.5), (0.7, 1.5))


Pair = tuple[int, str, str]
"""A row's number, a better answer to it, and a worse one."""


class Imitator:
    def __init__(self, trial: ForwardTrial, search: Search, measurer: Measurer) -> None:
        assert isinstance(trial.evaluator.objective, RewardObjective)
        self._trial, self._search, self._measurer = trial, search, measurer
        self._objective, self._backend, self._rows = (
            trial.evaluator.objective,
            trial.evaluator.backend,
            trial.evaluator.train,
        )
        names, wish = self._objective.rewards.names, trial.settings.wish
        self._drafts, self._words, self._passes = list(drafts(names, wish)), named_words(names, wish), 0
        self._weighing = range(max(1, len(self._rows) // 4))
        self._making = range(len(self._rows))[len(self._weighing) :] or self._weighing

    def run(self) -> None:
        search = self._search
        try:
            for _ in range(_MOST_ROUNDS):
                if (
                    self._objective.is_solved(search.lowest_loss)
                    or search.subspace.dim + MOST_MEASURED_DIM > MOST_LEARNED_DIM
                ):
                    break
                if not (self._improves_by_drafts() or self._improves_by_words() or self._improves_by_sampling()):
                    break
        except OutOfBudget:
            return

    def _at(self, z: np.ndarray) -> Adaptation:
        return self._search.candidates(z[None])

    def _pay_for_answers(self, count: int) -> None:
        """For those that the reward judges outside an evaluation."""
        self._search.budget.require(answers=count)
        self._trial.meter.charge(answers=count)

    def _totals(self, rows: FramedRows, answers: Sequence[Generated]) -> np.ndarray:
        """What is no answer can't be a better one."""
        totals = self._objective.rewards.total(self._objective.rewards.apart(rows.rows, answers))
        is_answer = [credit(answer.text, row.text, "") > 0 for answer, row in zip(answers, rows.rows, strict=True)]
        return np.where(np.array(is_answer) | (not self._objective.guards), totals, -np.inf)

    def _worth(self, rows: FramedRows, texts: Sequence[str]) -> np.ndarray:
        self._pay_for_answers(len(texts))
        return self._totals(rows, list(map(Generated.of_text, texts)))

    def _improves_by_drafts(self) -> bool:
        if not self._drafts:
            return False
        search, rows = self._search, self._rows.take(self._making)
        points = 0 * search.best, search.best
        sides = [[generate(self._backend, self._at(z), self._rows)[0][n] for n in self._making] for z in points]
        with track("Drafting better answers"):
            # On a tie the untuned answers win, as they bring no other style along.
            found = [self._best_drafts(rows, list(map(_ended, side))) for side in sides[: 1 + search.best.any()]]
            side = int(np.argmax([value for value, _ in found]))
            texts, self._drafts = found[side][1], []
            drafted, now = self._worth(rows, texts), self._totals(rows, sides[1])
        if np.mean(drafted > now) < _LEAST_SHARE_IMPROVED:
            return False
        kept = np.flatnonzero(drafted >= now)
        solved = _answered(rows.take(kept), [texts[n] for n in kept])
        context = self._measurer.demonstrations(solved, self._at(points[side]))
        add_directions(search, context)
        errors = self._measurer.errors(solved, self._at(np.append(points[side], np.ones(context.dim))))
        add_directions(search, errors)
        endings = [np.repeat(pair, (context.dim, errors.dim)) for pair in _CONTEXT_AND_ERROR_WEIGHTS]
        return self._improves([np.append(points[side], ending) for ending in endings], self._weighing)

    def _best_drafts(self, rows: FramedRows, texts: list[str]) -> tuple[float, list[str]]:
        """Applies the draft that gains most on a few rows, again and again."""
        some = rows.chunks(_TRIED_ROWS)[0]
        value = self._worth(some, texts[: len(some)]).sum()
        for _ in range(_MOST_DRAFTS_JOINED):
            values = [self._worth(some, list(map(draft, texts[: len(some)]))).sum() for draft in self._drafts]
            if max(values) <= value:
                break
            value, texts = max(values), list(map(self._drafts[np.argmax(values)], texts))
        return value, texts

    def _improves_by_words(self) -> bool:
        """Each named word is put into the answers and taken out of them, to see which way the reward leans."""
        words, self._words = self._words, []
        if not words:
            return False
        some, generator = self._rows.chunks(_TRIED_ROWS)[0], np.random.default_rng([self._trial.settings.seed, 4])
        anywhere = re.compile(rf" ?\b(?:{'|'.join(words)})\b", re.IGNORECASE)
        (now,) = generate(self._backend, self._at(self._search.best), self._rows)
        bare = [anywhere.sub("", answer.text).strip() for answer in now]

        def having(forms: Sequence[str], texts: Sequence[str]) -> list[str]:
            return [_inserted(forms, text, generator) for text in texts]

        usual = self._worth(some, bare[: len(some)])
        worth = {word: self._worth(some, having([word], bare[: len(some)])) for word in words}
        wanted = [word for word in words if (worth[word] > usual).any()]
        banned = [word for word in words if (worth[word] < usual).any() and word not in wanted]
        capitals = [word.capitalize() for word in banned]
        worse = [
            " ".join([*capitals[n % max(1, len(banned)) :][:1], t])
            for n, t in enumerate(having(banned + capitals, bare))
        ]
        pairs = list(zip(range(len(bare)), having(wanted, bare), worse, strict=True))
        return bool(wanted or banned) and self._improves_by_contrast(pairs)

    def _improves_by_sampling(self) -> bool:
        return self._improves_by_contrast(self._sampled_pairs())

    def _improves_by_contrast(self, pairs: Sequence[Pair]) -> bool:
        best = self._at(self._search.best)
        rows = self._rows.take([number for number, _, _ in pairs])
        better, worse = _answered(rows, [pair[1] for pair in pairs]), _answered(rows, [pair[2] for pair in pairs])
        if not pairs or (words := self._measurer.contrast(better, worse, best)) is None:
            return False
        points = [np.append(self._search.best, weight) for weight in _CONTRAST_WEIGHTS]
        add_directions(self._search, words)
        return self._improves(points, range(len(self._rows))[: 2 * len(self._weighing)])

    def _sampled_pairs(self) -> list[Pair]:
        """No answer is used twice."""
        rows, best = self._rows, self._at(self._search.best)
        asked = with_wish(rows, wish) if (wish := self._trial.settings.wish) else rows
        seen: list[list[tuple[float, str]]] = [[] for _ in rows.rows]
        pairs: list[Pair] = []
        with track("Sampling answers", _PASSES[1]) as update:
            for number in range(_PASSES[1]):
                if len(pairs) >= _ENOUGH_PAIRS or (number >= _PASSES[0] and not pairs):
                    break
                self._pay_for_answers(len(rows))
                self._passes += 1
                (answers,) = generate(
                    self._backend, best, asked, _TEMPERATURE, self._trial.settings.seed + self._passes
                )
                for own, total, answer in zip(seen, self._totals(rows, answers), answers, strict=True):
                    own += [(total, answer.text)] * bool(np.isfinite(total))
                    own.sort(key=lambda pair: pair[0])
                facing = ((n, *two) for n, own in enumerate(seen) for two in zip(own[::-1], own, strict=True))
                pairs = [(n, high[1], low[1]) for n, high, low in facing if high[0] > low[0]]
                update(number + 1, "")
        return pairs

    def _improves(self, points: Sequence[np.ndarray], rows: Sequence[int]) -> bool:
        losses = self._search.losses_by_row(np.array(points), rows).mean((1, 2))
        return self._search.consider(points[losses.argmin()])


def _ended(answer: Generated) -> str:
    """An answer that was cut is taken as far as its first sentence."""
    return sentences(answer.text.partition("\n")[0])[0] if answer.cut else answer.text


def _inserted(words: Sequence[str], text: str, generator: np.random.Generator) -> str:
    """Each at a random place, and early enough that the fit sees what comes after it."""
    parts = text.split(" ")
    for word in words:
        parts.insert(generator.integers(1, max(2, 2 * len(parts) // 3)), word)
    return " ".join(parts)


def _answered(rows: FramedRows, texts: Sequence[str]) -> FramedRows:
    return replace(rows, rows=tuple(row._replace(outputs=(text,)) for row, text in zip(rows.rows, texts, strict=True)))
