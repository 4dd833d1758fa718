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
from bbt_ipt.tasks.ordinary import some_requests
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.directions.measurer import MOST_MEASURED_DIM, Measurer, with_wish
from bbt_ipt.tuning.jobs.styles import add_directions
from bbt_ipt.tuning.objectives.reward import RewardObjective
from bbt_ipt.tuning.predictors import generate
from bbt_ipt.tuning.rewards.drafts import drafts, named_words, usual_drafts
from bbt_ipt.tuning.rewards.rewriting import Rewrite, best_rewrite
from bbt_ipt.tuning.search.budget import OutOfBudget
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

_MOST_ROUNDS = 3
_LEAST_SHARE_IMPROVED = 0.25
_TRIED_ROWS = 3
_WEIGHING_ROWS = 8
_MOST_EVERYDAY_ROWS = 96
_BUDGET_PER_EVERYDAY_ROW = 8
_EVERYDAY_TOKENS = 36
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


class _Drafted(NamedTuple):
    """Rewritten answers of one point, to be taught."""

    value: float
    """On the few rows that drafts are tried on."""
    rows: FramedRows
    originals: list[str]

    @property
    def only_deletes(self) -> bool:
        """Whether some marks were struck from the answers, which went on as before. To curb those is then enough."""
        after = "".join(row.outputs[0] for row in self.rows.rows)
        before = "".join(self.originals)
        left = set(after)
        return after == "".join(character for character in before if character in left)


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
        self._of_the_untuned: _Drafted | None = None
        self._words = named_words(names, wish)
        self._passes = 0
        self._weighing = range(min(prompts, _WEIGHING_ROWS))

    def mend_the_untuned(self) -> None:
        """The least change that could meet the reward: the model's own answers, with only what a draft changes."""
        untuned = np.zeros_like(self._search.best)
        with suppress(OutOfBudget):
            drafted = self._drafted_at(untuned, to_beat=-np.inf)
            self._of_the_untuned = drafted
            if drafted and drafted.only_deletes:
                self._improves_by_contrast(drafted.rows, _answered(drafted.rows, drafted.originals))
            elif drafted:
                self._improves_by_mending(drafted, untuned)
            if not self._objective.is_nearly_met:
                self._improves_by_words()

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
        point = self._search.best
        plain = self._of_the_untuned
        # On a tie the untuned answers win, as they bring no other style along.
        styled = self._drafted_at(point, to_beat=plain.value if plain else -np.inf) if point.any() else None
        self._drafts = []
        if styled is None:
            return plain is not None and self._improves_by_imitating(plain, np.zeros_like(point))
        # Demonstrations teach more than the errors alone do, and change more of what answers say. So they come second.
        has_improved = self._improves_by_mending(styled, point)
        if self._objective.is_met:
            return has_improved
        point = np.pad(point, (0, self._search.subspace.dim - len(point)))
        return self._improves_by_imitating(styled, point) or has_improved

    def _drafted_at(self, point: np.ndarray, to_beat: float) -> _Drafted | None:
        """None unless a rewrite of that point's answers is worth more than `to_beat`, and helps many of them."""
        rows = self._trial.measuring
        assert rows
        self._pay_for_answers(len(rows))
        self._objective.know_untuned(self._backend, self._at(point), rows)
        (answers,) = generate(self._backend, self._at(point), rows)
        some = rows.chunks(_TRIED_ROWS)[0]

        def worth(texts: Sequence[str]) -> np.ndarray:
            return self._worth(replace(some, rows=some.rows * (len(texts) // len(some))), texts)

        with track("Drafting better answers"):
            rewrite, value = best_rewrite(self._drafts, answers[: len(some)], worth)
        if not rewrite.steps or value <= to_beat:
            return None
        texts = [rewrite.of(answer).text for answer in answers]
        gains = self._worth(rows, texts) - self._objective.worth(rows.rows, answers)
        if np.mean(gains > 0) < _LEAST_SHARE_IMPROVED:
            return None
        pairs = [(rows.rows[number], answers[number]) for number in np.flatnonzero(gains >= 0)]
        pairs += self._everyday_answers(point)
        solved = tuple(_rewritten(row, answer, rewrite) for row, answer in pairs)
        return _Drafted(value, replace(rows, rows=solved), [answer.text for _, answer in pairs])

    def _everyday_answers(self, point: np.ndarray) -> list[tuple[Row, Generated]]:
        """Rewritten like the others, they show the fit many names and numbers that are to stay as they are."""
        settings = self._trial.settings
        count = min(_MOST_EVERYDAY_ROWS, settings.budget // _BUDGET_PER_EVERYDAY_ROW)
        if not (self._objective.guards and count):
            return []
        self._pay_for_answers(count)
        framing = self._rows.framing
        brief = replace(framing, max_new_tokens=min(_EVERYDAY_TOKENS, framing.max_new_tokens))
        asked = FramedRows(brief, some_requests(count, settings.seed))
        return list(zip(asked.rows, generate(self._backend, self._at(point), asked)[0], strict=True))

    def _improves_by_mending(self, drafted: _Drafted, point: np.ndarray) -> bool:
        errors = self._measurer.errors(drafted.rows, self._at(point), drafted.originals)
        add_directions(self._search, errors)
        points = [np.pad(point, (0, errors.dim), constant_values=weight) for weight in _ERROR_WEIGHTS]
        return self._improves(points, self._weighing)

    def _improves_by_imitating(self, drafted: _Drafted, point: np.ndarray) -> bool:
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
        losses = self._search.losses_by_row(np.array(points), [*rows, *ordinary[: len(rows) // 2]]).mean((1, 2))
        return self._search.consider(points[losses.argmin()])


def _rewritten(row: Row, answer: Generated, rewrite: Rewrite) -> Row:
    text, is_unfinished = rewrite.of(answer)
    return row._replace(outputs=(text,), is_unfinished=is_unfinished)


def _inserted(words: Sequence[str], text: str, generator: np.random.Generator) -> str:
    """Each at a random place, and early enough that the fit sees what comes after it."""
    parts = text.split(" ")
    for word in words:
        parts.insert(generator.integers(1, max(2, 2 * len(parts) // 3)), word)
    return " ".join(parts)


def _answered(rows: FramedRows, texts: Sequence[str]) -> FramedRows:
    return replace(rows, rows=tuple(row._replace(outputs=(text,)) for row, text in zip(rows.rows, texts, strict=True)))
