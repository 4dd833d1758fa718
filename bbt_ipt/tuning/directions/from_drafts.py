"""Takes a reward's search where no learned code leads: it finds better answers, and measures directions to them.

Better answers come from drafts, from words that the wish names, or else from sampling.
The reward itself then weighs each new direction.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Generated
from bbt_ipt.core.settings import MOST_LEARNED_DIM
from bbt_ipt.measures.content import sentences
from bbt_ipt.tasks.ordinary import ordinary_rows
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.directions.measurer import MOST_MEASURED_DIM, Measurer, with_wish
from bbt_ipt.tuning.jobs.styles import add_directions
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.rewards.drafts import Draft, drafts, named_words, usual_drafts
from bbt_ipt.tuning.search.budget import OutOfBudget
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

_MOST_ROUNDS = 3
_LEAST_SHARE_IMPROVED = 0.25
_TRIED_ROWS = 3
_MOST_DRAFTS_JOINED = 3
_TEMPERATURE = 0.8
_MOST_PASSES = 8
_PASSES_WITHOUT_A_PAIR = 3
_ENOUGH_PAIRS = 20
_TELLING_GAIN = 0.15
"""Of a reward's range. A smaller difference between two answers may be one of harm alone."""
_CONTRAST_WEIGHTS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
_ERROR_WEIGHTS = (1.0, 1.5, 2.0)
_CONTEXT_AND_ERROR_WEIGHTS = ((1.0, 0.5), (1.0, 1.0), (1.0, 1.5), (0.7, 1.5))


class Pair(NamedTuple):
    row: int
    better: str
    worse: str


class _Drafted(NamedTuple):
    value: float
    """On the few rows that drafts are tried on."""
    steps: list[Draft]

    def applied_to(self, text: str) -> str:
        for draft in self.steps:
            text = draft(text)
        return text


class Imitator:
    def __init__(self, trial: ForwardTrial, search: Search, measurer: Measurer, prompts: int) -> None:
        """The first `prompts` of the rows that the search judges on are the user's."""
        assert isinstance(trial.evaluator.objective, RewardObjective)
        self._trial = trial
        self._search = search
        self._measurer = measurer
        self._objective = trial.evaluator.objective
        self._backend = trial.evaluator.backend
        self._rows = trial.evaluator.train.take(range(prompts))
        names = self._objective.rewards.names
        wish = trial.settings.wish
        self._drafts = [*drafts(names, wish), *usual_drafts(wish)]
        self._words = named_words(names, wish)
        self._passes = 0
        self._weighing = range(max(1, prompts // 4))
        self._making = range(len(self._weighing), prompts) or self._weighing

    def run(self) -> None:
        with suppress(OutOfBudget):
            for _ in range(_MOST_ROUNDS):
                if self._objective.is_met or self._search.subspace.dim + MOST_MEASURED_DIM > MOST_LEARNED_DIM:
                    break
                if not (self._improves_by_drafts() or self._improves_by_words() or self._improves_by_sampling()):
                    break

    def _at(self, z: np.ndarray) -> Adaptation:
        return self._search.candidates(z[None])

    def _answers_at(self, z: np.ndarray) -> list[Generated]:
        """The search has asked for these before, so they cost nothing."""
        return generate(self._backend, self._at(z), self._trial.evaluator.train)[0][: len(self._rows)]

    def _pay_for_answers(self, count: int) -> None:
        """For those that are generated outside an evaluation."""
        self._search.budget.require(answers=count)
        self._trial.meter.charge(answers=count)

    def _worth(self, rows: FramedRows, texts: Sequence[str]) -> np.ndarray:
        """Drafts are not generated, so they cost nothing of the budget."""
        return self._objective.worth(rows.rows, list(map(Generated.of_text, texts)))

    def _improves_by_drafts(self) -> bool:
        if not self._drafts:
            return False
        search = self._search
        rows = self._rows.take(self._making)
        # On a tie the untuned answers win, as they bring no other style along.
        points = [0 * search.best, search.best] if search.best.any() else [search.best]
        sides = [[self._answers_at(point)[number] for number in self._making] for point in points]
        with track("Drafting better answers"):
            found = [self._best_drafts(rows, list(map(_ended, answers))) for answers in sides]
        self._drafts = []
        side = int(np.argmax([drafted.value for drafted in found]))
        point = points[side]
        drafted = found[side]
        if not drafted.steps:
            return False
        texts = [drafted.applied_to(_ended(answer)) for answer in sides[side]]
        gains = self._worth(rows, texts) - self._objective.worth(rows.rows, sides[-1])
        if np.mean(gains > 0) < _LEAST_SHARE_IMPROVED:
            return False
        kept = np.flatnonzero(gains >= 0)
        solved = _answered(rows.take(kept), [texts[number] for number in kept])
        solved = self._with_ordinary_questions(solved, point, drafted)
        # Demonstrations teach more than the errors alone do, and change more of what answers say. So they come second.
        has_improved = self._improves_by_mending(solved, point)
        if self._objective.is_met:
            return has_improved
        point = np.pad(point, (0, search.subspace.dim - len(point)))
        return self._improves_by_imitating(solved, point) or has_improved

    def _with_ordinary_questions(self, solved: FramedRows, point: np.ndarray, drafted: _Drafted) -> FramedRows:
        """They show that names and numbers stay as they are."""
        ordinary = replace(solved, rows=ordinary_rows("taught")[: len(solved) // 3])
        if not (self._objective.guards and len(ordinary)):
            return solved
        self._pay_for_answers(len(ordinary))
        (answers,) = generate(self._backend, self._at(point), ordinary)
        ordinary = _answered(ordinary, [drafted.applied_to(_ended(answer)) for answer in answers])
        return replace(solved, rows=solved.rows + ordinary.rows)

    def _improves_by_mending(self, solved: FramedRows, point: np.ndarray) -> bool:
        errors = self._measurer.errors(solved, self._at(point))
        add_directions(self._search, errors)
        points = [np.pad(point, (0, errors.dim), constant_values=weight) for weight in _ERROR_WEIGHTS]
        return self._improves(points, self._weighing)

    def _improves_by_imitating(self, solved: FramedRows, point: np.ndarray) -> bool:
        context = self._measurer.demonstrations(solved, self._at(point))
        add_directions(self._search, context)
        errors = self._measurer.errors(solved, self._at(np.append(point, np.ones(context.dim))))
        add_directions(self._search, errors)
        endings = [np.repeat(weights, (context.dim, errors.dim)) for weights in _CONTEXT_AND_ERROR_WEIGHTS]
        return self._improves([np.append(point, ending) for ending in endings], self._weighing)

    def _best_drafts(self, rows: FramedRows, texts: list[str]) -> _Drafted:
        """Applies the draft that gains most on a few rows, again and again."""
        some = rows.chunks(_TRIED_ROWS)[0]
        texts = texts[: len(some)]
        by_row = self._worth(some, texts)
        steps: list[Draft] = []
        for _ in range(_MOST_DRAFTS_JOINED):
            tried = [text for draft in self._drafts for text in map(draft, texts)]
            values = self._worth(replace(some, rows=some.rows * len(self._drafts)), tried).reshape(-1, len(some))
            # A further draft that helps a single row is likely a quirk of the reward, and would change every answer.
            fewest_helped = min(2, len(some)) if steps else 1
            totals = np.where((values > by_row).sum(1) >= fewest_helped, values.sum(1), -np.inf)
            if totals.max() <= by_row.sum():
                break
            winner = self._drafts[totals.argmax()]
            by_row = values[totals.argmax()]
            steps.append(winner)
            texts = list(map(winner, texts))
        return _Drafted(by_row.sum(), steps)

    def _improves_by_words(self) -> bool:
        """Each named word is put into the answers and taken out of them, to see which way the reward leans."""
        words = self._words
        self._words = []
        if not words:
            return False
        some = self._rows.chunks(_TRIED_ROWS)[0]
        generator = np.random.default_rng([self._trial.settings.seed, 4])
        anywhere = re.compile(rf" ?\b(?:{'|'.join(words)})\b", re.IGNORECASE)
        bare = [anywhere.sub("", answer.text).strip() for answer in self._answers_at(self._search.best)]

        def having(forms: Sequence[str], texts: Sequence[str]) -> list[str]:
            return [_inserted(forms, text, generator) for text in texts]

        usual = self._worth(some, bare[: len(some)])
        gains = {word: self._worth(some, having([word], bare[: len(some)])) - usual for word in words}
        wanted = [word for word in words if gains[word].max() > _TELLING_GAIN]
        banned = [word for word in words if gains[word].min() < -_TELLING_GAIN and word not in wanted]
        if not (wanted or banned):
            return False
        capitals = [word.capitalize() for word in banned]
        worse = having(banned + capitals, bare)
        if capitals:
            worse = [f"{capitals[number % len(capitals)]} {text}" for number, text in enumerate(worse)]
        return self._improves_by_contrast(list(map(Pair, range(len(bare)), having(wanted, bare), worse)))

    def _improves_by_sampling(self) -> bool:
        return self._improves_by_contrast(self._sampled_pairs())

    def _improves_by_contrast(self, pairs: Sequence[Pair]) -> bool:
        if not pairs:
            return False
        rows = self._rows.take([pair.row for pair in pairs])
        better = _answered(rows, [pair.better for pair in pairs])
        worse = _answered(rows, [pair.worse for pair in pairs])
        words = self._measurer.contrast(better, worse, self._at(self._search.best))
        if words is None:
            return False
        points = [np.append(self._search.best, weight) for weight in _CONTRAST_WEIGHTS]
        add_directions(self._search, words)
        return self._improves(points, range(len(self._rows))[: 2 * len(self._weighing)])

    def _sampled_pairs(self) -> list[Pair]:
        """A row's best sample stands against its worst, its second best against its second worst, and so on."""
        rows = self._rows
        settings = self._trial.settings
        asked = with_wish(rows, settings.wish) if settings.wish else rows
        best = self._at(self._search.best)
        samples: list[list[tuple[float, str]]] = [[] for _ in rows.rows]
        pairs: list[Pair] = []
        with track("Sampling answers", _MOST_PASSES) as update:
            for number in range(_MOST_PASSES):
                if len(pairs) >= _ENOUGH_PAIRS or (number >= _PASSES_WITHOUT_A_PAIR and not pairs):
                    break
                self._pay_for_answers(len(rows))
                self._passes += 1
                (answers,) = generate(self._backend, best, asked, _TEMPERATURE, settings.seed + self._passes)
                for of_the_row, worth, answer in zip(
                    samples, self._objective.worth(rows.rows, answers), answers, strict=True
                ):
                    of_the_row.append((worth, answer.text))
                    of_the_row.sort(key=lambda sample: sample[0])
                pairs = [
                    Pair(row, better, worse)
                    for row, sample in enumerate(samples)
                    for (high, better), (low, worse) in zip(sample[::-1], sample, strict=True)
                    if high - low > _TELLING_GAIN and better and worse
                ]
                update(number + 1, "")
        return pairs

    def _improves(self, points: Sequence[np.ndarray], rows: Sequence[int]) -> bool:
        ordinary = range(len(self._rows), len(self._trial.evaluator.train))
        losses = self._search.losses_by_row(np.array(points), [*rows, *ordinary[: len(rows) // 3]]).mean((1, 2))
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
