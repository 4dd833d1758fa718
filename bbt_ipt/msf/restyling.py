"""Makes training rows out of a model's own answers, by rewriting them in mixes of styles."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bbt_ipt.backends.journal import Journal
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Decoding, Example, Framing, Generated
from bbt_ipt.measures.content import sentences
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.teacher_forcing import TeacherForcing
from bbt_ipt.models.tokenizing import Ids
from bbt_ipt.msf.loras import Lesson, Odds
from bbt_ipt.msf.styles import NEVER_TOGETHER, RESPELLING_SLOTS, Style, in_styles
from bbt_ipt.tasks.ordinary import everyday_requests

_ANSWER_TOKENS = 56
_REQUESTS_AT_ONCE = 128
_HELD_BACK_EVERY = 25
_OTHER_STYLES = (0, 1, 1, 2, 2, 3)
_MOST_WORDS = 24
_WORDS_WITHOUT_AN_END = 12
_SHARE_WITH_A_SYSTEM_PROMPT = 0.65
"""A short one saves most of the tokens that a chat template's own would take."""
_SHARE_OF_LONG_ANSWERS = 0.15
_LIKELIEST = 32
_TRIES = 40
_REFUSAL = re.compile(r"I'm sorry|I apologize|As an AI")


class Answered(NamedTuple):
    request: str
    system: str | None
    beginning: str
    whole: str | None
    """Its first sentences, as an answer that ends."""
    tokens: tuple[int, ...]


def answered(request: str, system: str | None, answer: Generated, is_long: bool) -> Answered:
    """Most answers are taught in brief, which is cheap. A long one shows that a style lasts."""
    parts = sentences(answer.text.partition("\n")[0])
    ended = [part for part in parts if part.endswith((".", "!", "?"))] if answer.cut else parts
    most_words = _ANSWER_TOKENS if is_long else _MOST_WORDS
    choices = (" ".join(ended[:count]) for count in range(len(ended) if is_long else 2, 0, -1))
    fitting = (text for text in choices if answer.text.startswith(text) and 0 < len(text.split()) <= most_words)
    beginning = " ".join(answer.text.split(" ")[: _ANSWER_TOKENS if is_long else _WORDS_WITHOUT_AN_END])
    return Answered(request, system, beginning, next(fitting, None), tuple(answer.tokens))


def _example(request: str, system: str | None, *answers: str) -> Example:
    return Example(request, answers, (("system", system),) if system else ())


class Restyler:
    def __init__(self, model: FrozenModel, styles: Sequence[Style], framing: Framing, work: Path) -> None:
        self._model = model
        self._framing = replace(framing, multiline=True)
        self.styles = styles
        written = tomllib.loads((files.DATA / "requests.toml").read_text(encoding="utf-8"))
        self._systems = written["systems"] if model.info.chat and not framing.system else []
        requests = list(everyday_requests())
        usable = [
            pair for pair in self._answer(requests, work) if pair.beginning and not _REFUSAL.match(pair.beginning)
        ]
        self.held_back = [pair for pair in usable[::_HELD_BACK_EVERY] if pair.whole]
        self._answered = [pair for number, pair in enumerate(usable) if number % _HELD_BACK_EVERY]
        self._fitting = [[pair for pair in self._answered if self.styled([style], pair)] for style in styles]
        self._odds = cache(self._own_odds)

    def _answer(self, requests: list[str], work: Path) -> list[Answered]:
        backend = Journal(LocalBackend(self._model), work, Meter())
        untuned = replace(Prompts.none(self._model.info.hidden_size), approximate=True)
        generator = np.random.default_rng(0)
        systems = [self._some_system_prompt(generator) for _ in requests]
        answers: list[Generated] = []
        examples = list(map(_example, requests, systems))
        with track("Collecting the model's own answers", len(requests)) as update:
            for first in range(0, len(requests), _REQUESTS_AT_ONCE):
                inputs = self._framing.inputs(examples[first : first + _REQUESTS_AT_ONCE])
                answers += backend.generate(untuned, inputs, Decoding(_ANSWER_TOKENS))[0]
                update(len(answers), "")
        return list(map(answered, requests, systems, answers, generator.random(len(requests)) < _SHARE_OF_LONG_ANSWERS))

    def _some_system_prompt(self, generator: np.random.Generator) -> str | None:
        has_one = self._systems and generator.random() < _SHARE_WITH_A_SYSTEM_PROMPT
        return str(generator.choice(self._systems)) if has_one else None

    @torch.no_grad()
    def _own_odds(self, pair: Answered) -> list[Odds]:
        """What the untuned model expects at each token of its answer."""
        (row,) = self._model.encoder.encode(self._framing.inputs([_example(pair.request, pair.system)]), 0)
        logits = TeacherForcing(self._model, [row._replace(answers=(pair.tokens,))]).logits()
        top = logits.float().topk(min(_LIKELIEST, logits.shape[1]))
        return list(map(Odds, map(tuple, top.indices.tolist()), map(tuple, top.values.softmax(1).tolist())))

    def _kept(self, mix: Sequence[Style], pair: Answered, restyled: Ids) -> tuple[Odds | None, ...]:
        """The first token of a run of kept ones is the style's doing, and so is the end of a sentence."""
        kept: list[Odds | None] = [None] * len(restyled)
        respells = any(style.slot in RESPELLING_SLOTS for style in mix)
        runs = SequenceMatcher(None, pair.tokens, restyled, autojunk=False).get_matching_blocks()
        for first_own, first_restyled, length in runs:
            for step in range(1, length - 1):
                token = restyled[first_restyled + step]
                kept[first_restyled + step] = Odds((token,), (1.0,)) if respells else self._odds(pair)[first_own + step]
        return tuple(kept)

    @staticmethod
    def styled(mix: Sequence[Style], pair: Answered) -> str | None:
        answer = pair.whole if any(style.needs_an_end for style in mix) else pair.beginning
        return answer and in_styles(mix, answer, pair.request)

    def drop_unusable(self) -> list[str]:
        """The names of the styles that fit none of this model's answers."""
        names = [style.name for style, pairs in zip(self.styles, self._fitting, strict=True) if not pairs]
        self.styles, self._fitting = [s for s in self.styles if s.name not in names], list(filter(None, self._fitting))
        if not self.styles:
            raise BbtIptError(f"{self._model.info.name} wrote no answer that a style fits. Use a chat model.")
        return names

    def draw(self, first: int, generator: np.random.Generator) -> Lesson:
        for tries in range(_TRIES + 1):
            numbers = self._mix(first, generator) if tries < _TRIES else [first]
            mix = [self.styles[n] for n in numbers]
            fitting = min((self._fitting[n] for n in numbers), key=len)
            pair = fitting[generator.integers(len(fitting))]
            text = self.styled(mix, pair)
            if text:
                break
        (row,) = self._model.encoder.encode(self._framing.inputs([_example(pair.request, pair.system, str(text))]), 0)
        if not any(style.needs_an_end for style in mix) and pair.beginning != pair.whole:
            row = row._replace(answers=(row.answers[0][:-1] or row.answers[0],))  # the model would have gone on
        return Lesson(tuple(numbers), row, self._kept(mix, pair, row.answers[0]))

    def _mix(self, first: int, generator: np.random.Generator) -> list[int]:
        numbers = [first]
        for number in generator.permutation(len(self.styles))[: generator.choice(_OTHER_STYLES)].tolist():
            new = self.styles[number]
            others = [self.styles[n] for n in numbers]
            if all(new.slot != style.slot and {new.name, style.name} not in NEVER_TOGETHER for style in others):
                numbers.append(number)
        return numbers
