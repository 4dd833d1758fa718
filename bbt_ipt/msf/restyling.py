"""Makes training rows out of a model's own answers, by rewriting them in mixes of styles."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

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
from bbt_ipt.msf.loras import Lesson
from bbt_ipt.msf.styles import NEVER_TOGETHER, Style, in_styles

_ANSWER_TOKENS, _REQUESTS_AT_ONCE = 48, 128
_FORMS_PER_SUBJECT = 3
_HELD_BACK_EVERY = 25
_OTHER_STYLES = (0, 1, 1, 2, 2, 3)
_MOST_WORDS, _WORDS_WITHOUT_AN_END = 24, 12
_SHARE_WITH_A_SYSTEM_PROMPT = 0.7
"""A short one saves most of the tokens that a chat template's own would take."""
_TRIES = 40
_REFUSAL = re.compile(r"I'm sorry|I apologize|As an AI")


class Answered(NamedTuple):
    request: str
    beginning: str
    whole: str | None
    """Its first sentence or two, as an answer that ends."""


def _answered(request: str, answer: Generated) -> Answered:
    parts = sentences(answer.text.partition("\n")[0])
    ended = [part for part in parts if part.endswith((".", "!", "?"))] if answer.cut else parts
    choices = (" ".join(ended[:count]) for count in (2, 1))
    whole = next(
        (text for text in choices if answer.text.startswith(text) and 0 < len(text.split()) <= _MOST_WORDS), None
    )
    return Answered(request, " ".join(answer.text.split(" ")[:_WORDS_WITHOUT_AN_END]), whole)


class Restyler:
    def __init__(self, model: FrozenModel, styles: Sequence[Style], framing: Framing, work: Path) -> None:
        self._model, self.styles, self._framing = model, styles, replace(framing, multiline=True)
        written = tomllib.loads((files.DATA / "requests.toml").read_text(encoding="utf-8"))
        self._systems = written["systems"] if model.info.chat and not framing.system else []
        requests = written["whole"] + [
            group["forms"][(number * _FORMS_PER_SUBJECT + turn) % len(group["forms"])].format(subject)
            for group in written["groups"]
            for number, subject in enumerate(group["subjects"])
            for turn in range(_FORMS_PER_SUBJECT)
        ]
        answered = [
            pair for pair in self._answer(requests, work) if pair.beginning and not _REFUSAL.match(pair.beginning)
        ]
        self.held_back = [pair for pair in answered[::_HELD_BACK_EVERY] if pair.whole]
        self._answered = [pair for number, pair in enumerate(answered) if number % _HELD_BACK_EVERY]
        self._fitting = [[pair for pair in self._answered if self.styled([style], pair)] for style in styles]

    def _answer(self, requests: list[str], work: Path) -> list[Answered]:
        backend, answers = Journal(LocalBackend(self._model), work, Meter()), list[Generated]()
        untuned = replace(Prompts.none(self._model.info.hidden_size), approximate=True)
        with track("Collecting the model's own answers", len(requests)) as update:
            for first in range(0, len(requests), _REQUESTS_AT_ONCE):
                inputs = self._framing.inputs(map(Example, requests[first : first + _REQUESTS_AT_ONCE]))
                answers += backend.generate(untuned, inputs, Decoding(_ANSWER_TOKENS))[0]
                update(len(answers), "")
        return list(map(_answered, requests, answers))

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
            mix, fitting = [self.styles[n] for n in numbers], min((self._fitting[n] for n in numbers), key=len)
            pair = fitting[generator.integers(len(fitting))]
            if text := self.styled(mix, pair):
                break
        has_system = self._systems and generator.random() < _SHARE_WITH_A_SYSTEM_PROMPT
        earlier = (("system", str(generator.choice(self._systems))),) if has_system else ()
        (row,) = self._model.encoder.encode(self._framing.inputs([Example(pair.request, (str(text),), earlier)]), 0)
        if not any(style.needs_an_end for style in mix) and pair.beginning != pair.whole:
            row = row._replace(answers=(row.answers[0][:-1] or row.answers[0],))  # the model would have gone on
        return Lesson(tuple(numbers), row)

    def _mix(self, first: int, generator: np.random.Generator) -> list[int]:
        numbers = [first]
        for number in generator.permutation(len(self.styles))[: generator.choice(_OTHER_STYLES)].tolist():
            new, others = self.styles[number], [self.styles[n] for n in numbers]
            if all(new.slot != style.slot and {new.name, style.name} not in NEVER_TOGETHER for style in others):
                numbers.append(number)
        return numbers
