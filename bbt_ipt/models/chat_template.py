"""A conversation's ids, as the tokenizer's chat template and so every server gives them."""

import re
import uuid
from collections.abc import Collection, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from bbt_ipt.core.errors import UnusableTask, first_line
from bbt_ipt.core.records import ChatFrame, Example, Turn
from bbt_ipt.core.templates import for_writing
from bbt_ipt.core.thoughts import CLOSING, OPENING, split_thought
from bbt_ipt.models.tokenizing import Ids, Tokenizing

_QUESTION = "qzq"
_ANSWER = "zqz"
_THOUGHT = "qqz"
_STEADY_DATE = date(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_HIDDEN = re.compile(r"( ?)(qz[0-9a-f]{32}zq)")
_CHECKED_TURNS = 4


class _Hidden:
    """Texts that spell a special token. A placeholder stands in for each until the rest has been tokenized."""

    def __init__(self, tokenizing: Tokenizing) -> None:
        self._tokenizing = tokenizing
        self._placeholders: dict[str, str] = {}

    def hide(self, text: str) -> str:
        if not self._tokenizing.spells_a_special_token(text):
            return text
        return self._placeholders.setdefault(text, f"qz{uuid.uuid4().hex}zq")

    def ids(self, rendered: str) -> Ids:
        if not self._placeholders:
            return self._tokenizing.trusted(rendered)
        texts = {placeholder: text for text, placeholder in self._placeholders.items()}
        first, *rest = _HIDDEN.split(rendered)
        ids = self._tokenizing.trusted(first)
        # A space before a text goes with its first word, as it does when nothing is hidden.
        for space, placeholder, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            ids += self._tokenizing.plain(space + texts.get(placeholder, placeholder))
            ids += self._tokenizing.trusted(after)
        return ids


class ChatTemplate:
    """`thinks` says whether a model that can think is asked to. Today's date is held still in any case."""

    def __init__(self, tokenizing: Tokenizing, thinks: bool) -> None:
        self._tokenizing = tokenizing
        written = tokenizing.tokenizer.get_chat_template()
        steady = _TODAY.sub(lambda call: repr(_STEADY_DATE.strftime(call[2])), written)
        self.options = {"enable_thinking": thinks, "thinking": thinks}
        self._settings: dict[str, Any] = {"chat_template": steady, **self.options}
        self._checked_roles: set[tuple[str, ...]] = set()
        self._bare_prompt = self._render([_message("user", _QUESTION)])
        before, _, after = self._bare_prompt.partition(_QUESTION)
        self.frame: ChatFrame = before, after

    def has_frame(self, frame: ChatFrame) -> bool:
        """A run's frame lacks a space before the text, which goes with the text's first word."""
        return for_writing(frame) == for_writing(self.frame)

    @cached_property
    def opens_a_thought(self) -> bool:
        return self._bare_prompt.rstrip().endswith(OPENING)

    @cached_property
    def knows_thoughts(self) -> bool:
        return self.opens_a_thought or CLOSING in self._settings["chat_template"] or self.writes_thought_fields

    @cached_property
    def writes_thought_fields(self) -> bool:
        return _THOUGHT in self._exchange(_ANSWER, dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT))

    @cached_property
    def answer_header(self) -> str:
        """What the template puts between the generation prompt and an answer that has no thought."""
        return self._continuation(_ANSWER, "").partition(_ANSWER)[0]

    @cached_property
    def after_an_answer(self) -> str:
        return self._exchange(_ANSWER, {}).partition(_ANSWER)[2]

    def prompt(self, turns: Sequence[Turn], begun: str = "") -> Ids:
        """The turns end with the user's. `begun` is the beginning of the answer, if the prompt holds one."""
        self._check_keeps_turns(turns)
        hidden = _Hidden(self._tokenizing)
        rendered = self._render([_message(role, hidden.hide(said)) for role, said in turns])
        return hidden.ids(rendered + self.answer_header + hidden.hide(begun.rstrip()) if begun else rendered)

    def written(self, turns: Sequence[Turn]) -> str:
        return self._render([_message(role, said) for role, said in turns])

    def around(self, earlier: Sequence[Turn], gap: str) -> tuple[Ids, Ids]:
        """The ids before and after the user's last text. `gap` is left out in front of that."""
        self._check_keeps_turns([*earlier, ("user", "")])
        hidden = _Hidden(self._tokenizing)
        place = uuid.uuid4().hex
        messages = [_message(role, hidden.hide(said)) for role, said in earlier]
        before, _, after = self._render([*messages, _message("user", place)]).partition(place)
        return hidden.ids(before.removesuffix(gap)), hidden.ids(after)

    def answer(self, example: Example, end: Ids, stops: Collection[int]) -> Ids:
        """All that follows the prompt, up to the token that ends the turn."""
        hidden = _Hidden(self._tokenizing)
        prompt = self._bare_prompt
        if example.begun:
            said = example.begun.rstrip()
            prompt += self.answer_header + hidden.hide(said)
            rest = hidden.hide(example.begun.removeprefix(said) + example.answers[0]) + self.after_an_answer
        else:
            rest = self._continuation(hidden.hide(example.answers[0]), hidden.hide(example.thought))
        before = hidden.ids(prompt)
        whole = hidden.ids(prompt + rest)
        # The model can't take back the prompt's last token, even if the whole text would have another there.
        ids = whole[len(before) :] if whole[: len(before)] == before else hidden.ids(rest)
        ending = next((place for place, token in enumerate(ids) if token in stops), None)
        return ids + end if ending is None else ids[: ending + 1]

    def _continuation(self, answer: str, thought: str) -> str:
        """What makes a whole exchange of the generation prompt."""
        inline, said = split_thought(answer)
        fields = dict.fromkeys(_THOUGHT_FIELDS, thought or inline) if thought or inline else {}
        whole = self._exchange(said, fields) if fields and self.writes_thought_fields else self._exchange(answer, {})
        if whole.startswith(self._bare_prompt) and whole != self._bare_prompt:
            return whole.removeprefix(self._bare_prompt)
        if self.opens_a_thought:  # left open, it would be taken to hold the answer
            return f"{thought or inline}\n{CLOSING}\n\n{said}{self.after_an_answer}"
        return answer + self.after_an_answer

    def _exchange(self, answer: str, fields: dict[str, str]) -> str:
        return self._render([_message("user", _QUESTION), _message("assistant", answer) | fields], is_open=False)

    def _render(self, messages: list[dict[str, str]], is_open: bool = True) -> str:
        try:
            return self._tokenizing.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=is_open, **self._settings
            )
        except TemplateError as error:
            raise UnusableTask(
                f"This model's chat template refuses the conversation ({first_line(error)}). "
                "Change the turns; a system prompt can go into --instruction."
            ) from error

    def _check_keeps_turns(self, turns: Sequence[Turn]) -> None:
        roles = tuple(role for role, _ in turns)
        if len(roles) > _CHECKED_TURNS:  # its beginning stands for a long conversation
            roles = roles[: _CHECKED_TURNS - (len(roles) - _CHECKED_TURNS) % 2]
        if roles in self._checked_roles:
            return
        rendered = self._render([_message(role, f"{_QUESTION}{n}") for n, role in enumerate(roles)])
        if any(f"{_QUESTION}{n}" not in rendered for n in range(len(roles))):
            raise UnusableTask("This model's chat template drops turns. Put a system prompt into --instruction.")
        self._checked_roles.add(roles)


def default_frame(tokenizer: Any) -> ChatFrame:
    """With none of our options."""
    rendered = tokenizer.apply_chat_template([_message("user", _QUESTION)], tokenize=False, add_generation_prompt=True)
    before, _, after = rendered.partition(_QUESTION)
    return before, after


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
