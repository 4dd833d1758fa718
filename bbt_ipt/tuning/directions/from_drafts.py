"""For a reward, finds better answers than the model's, and measures directions to them.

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
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.directions.drafting import Drafted, Drafter
from bbt_ipt.tuning.directions.measurer import MOST_MEASURED_DIM, Measurer, with_wish
from bbt_ipt.tuning.jobs.styles import add_directions
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.rewards.drafts import named_words
from bbt_ipt.tuning.search.budget import OutOfBudget
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

_MOST_ROUNDS = 3
_ROWS_FOR_A_WORD = 3
_WEIGHING_ROWS = 8
_MOST_DEMONSTRATIONS = 40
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
        self._drafter = Drafter(trial, self._objective, search.budget)
        self._of_the_untuned: Drafted | None = None
        self._has_imitated = False
        self._words = named_words(self._objective.rewards.names, trial.settings.wish)
        self._passes = 0
        self._weighing = range(min(prompts, _WEIGHING_ROWS))

    def mend_the_untuned(self) -> None:
        """The least change that could meet the reward: the model's own answers, with only what a draft changes."""
        if not self._has_room():
            return
        untuned = np.zeros_like(self._search.best)
        with suppress(OutOfBudget):
            drafted = self._drafter.drafted(self._at(untuned))
            self._of_the_untuned = drafted
            if drafted and drafted.only_deletes:  # to curb those marks is then enough
                self._improves_by_contrast(drafted.rows, _answered(drafted.rows, drafted.originals))
            elif drafted:
                self._improves_by_mending(drafted, untuned)
            if not self._objective.is_nearly_met:
                self._improves_by_words()

    def run(self) -> None:
        with suppress(OutOfBudget):
            for _ in range(_MOST_ROUNDS):
                if self._objective.is_met or not self._has_room():
                    break
                if not (self._improves_by_drafts() or self._improves_by_words() or self._improves_by_sampling()):
                    break

    def _has_room(self) -> bool:
        return self._search.subspace.dim + MOST_MEASURED_DIM <= MOST_LEARNED_DIM

    def _at(self, z: np.ndarray) -> Adaptation:
        return self._search.candidates(z[None])

    def _answers_at(self, z: np.ndarray) -> list[Generated]:
        """The search has asked for these before, so they cost nothing."""
        return generate(self._backend, self._at(z), self._trial.evaluator.train)[0][: len(self._rows)]

    def _improves_by_drafts(self) -> bool:
        if self._has_imitated:
            return False
        self._has_imitated = True
        point = self._search.best
        plain = self._of_the_untuned
        # On a tie the untuned answers win, as they bring no other style along.
        to_beat = plain.value if plain else -np.inf
        styled = self._drafter.drafted(self._at(point), to_beat) if point.any() else None
        if styled is None:
            return plain is not None and self._improves_by_imitating(plain, np.zeros_like(point))
        # Demonstrations teach more than the errors alone do, and change more of what answers say. So they come second.
        has_improved = self._improves_by_mending(styled, point)
        if self._objective.is_met:
            return has_improved
        point = np.pad(point, (0, self._search.subspace.dim - len(point)))
        return self._improves_by_imitating(styled, point) or has_improved

    def _improves_by_mending(self, drafted: Drafted, point: np.ndarray) -> bool:
        errors = self._measurer.errors(drafted.rows, self._at(point), drafted.originals)
        add_directions(self._search, errors)
        points = [np.pad(point, (0, errors.dim), constant_values=weight) for weight in _ERROR_WEIGHTS]
        return self._improves(points, self._weighing)

    def _improves_by_imitating(self, drafted: Drafted, point: np.ndarray) -> bool:
        context = self._measurer.demonstrations(drafted.rows.chunks(_MOST_DEMONSTRATIONS)[0], self._at(point))
        add_directions(self._search, context)
        with_context = self._at(np.append(point, np.ones(context.dim)))
        errors = self._measurer.errors(drafted.rows, with_context, drafted.originals)
        add_directions(self._search, errors)
        endings = [np.repeat(weights, (context.dim, errors.dim)) for weights in _CONTEXT_AND_ERROR_WEIGHTS]
        return self._improves([np.append(point, ending) for ending in endings], self._weighing)

    def _improves_by_words(self) -> bool:
        """Each named word is put into the answers and taken out of them, to see which way the reward leans."""
        words = self._words
        self._words = []
        if not words:
            return False
        some = self._rows.rows[:_ROWS_FOR_A_WORD]
        generator = np.random.default_rng([self._trial.settings.seed, 4])
        anywhere = re.compile(rf" ?\b(?:{'|'.join(words)})\b", re.IGNORECASE)
        bare = [anywhere.sub("", answer.text).strip() for answer in self._answers_at(self._search.best)]

        def having(forms: Sequence[str], texts: Sequence[str]) -> list[str]:
            return [_inserted(forms, text, generator) for text in texts]

        worth = self._objective.worth_of_texts
        usual = worth(some, bare[: len(some)])
        gains = {word: worth(some, having([word], bare[: len(some)])) - usual for word in words}
        wanted = [word for word in words if gains[word].max() > _TELLING_GAIN]
        banned = [word for word in words if gains[word].min() < -_TELLING_GAIN and word not in wanted]
        if not (wanted or banned):
            return False
        capitals = [word.capitalize() for word in banned]
        worse = having(banned + capitals, bare)
        if capitals:
            worse = [f"{capitals[number % len(capitals)]} {text}" for number, text in enumerate(worse)]
        return self._improves_by_pairs(list(map(Pair, range(len(bare)), having(wanted, bare), worse)))

    def _improves_by_sampling(self) -> bool:
        return self._improves_by_pairs(self._sampled_pairs())

    def _improves_by_pairs(self, pairs: Sequence[Pair]) -> bool:
        if not pairs:
            return False
        rows = self._rows.take([pair.row for pair in pairs])
        better = _answered(rows, [pair.better for pair in pairs])
        worse = _answered(rows, [pair.worse for pair in pairs])
        return self._improves_by_contrast(better, worse)

    def _improves_by_contrast(self, better: FramedRows, worse: FramedRows) -> bool:
        words = self._measurer.contrast(better, worse, self._at(self._search.best))
        if words is None:
            return False
        points = [np.append(self._search.best, weight) for weight in _CONTRAST_WEIGHTS]
        add_directions(self._search, words)
        return self._improves(points, self._weighing)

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
                self._search.budget.pay_for_answers(len(rows))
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
        losses = self._search.losses_by_row(np.array(points), [*rows, *ordinary[: len(rows) // 2]]).mean((1, 2))
        return self._search.consider(points[losses.argmin()])


def _inserted(words: Sequence[str], text: str, generator: np.random.Generator) -> str:
    """Each at a random place, and early enough that the fit sees what comes after it."""
    parts = text.split(" ")
    for word in words:
        parts.insert(generator.integers(1, max(2, 2 * len(parts) // 3)), word)
    return " ".join(parts)


def _answered(rows: FramedRows, texts: Sequence[str]) -> FramedRows:
    return replace(rows, rows=tuple(row._replace(outputs=(text,)) for row, text in zip(rows.rows, texts, strict=True)))
