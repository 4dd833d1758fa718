"""Conversations as people keep them: OpenAI's and TRL's messages, and ShareGPT's."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.limits import MOST_TURNS
from bbt_ipt.core.records import Turn
from bbt_ipt.tasks.cells import as_answer, as_input, is_blank

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}
_TEXT_KEYS = ("content", "value", "text")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_LEARNING_KEYS = ("weight", "train", "training", "trainable")


def answer_messages_in(cell: Any) -> list[Any] | None:
    """An answer's cell may also hold a single message, with no list around it."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        cell = next(iter(messages_in(f"[{cell}]") or ()), cell)
    is_message = isinstance(cell, dict) and _ROLES.get(_role(cell)) == "assistant" and cell.keys() & set(_TEXT_KEYS)
    return [cell] if is_message else messages_in(cell)


def messages_in(cell: Any) -> list[Any] | None:
    """None unless the cell is a conversation. A spreadsheet holds one as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and ('"role"' in cell or '"from"' in cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return None
    is_one = isinstance(cell, list) and cell and isinstance(cell[0], dict) and {"role", "from"} & cell[0].keys()
    return cell if is_one else None


def ends_with_an_answer(cell: Any) -> bool:
    last = (messages_in(cell) or [{}])[-1]
    return isinstance(last, dict) and _ROLES.get(_role(last)) == "assistant"


def _role(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


class Message(NamedTuple):
    role: str
    said: str
    thought: str = ""
    is_learned: bool = True
    """False for an answer with the weight 0, or with "train" false."""
    spaces: tuple[str, str] = ("", "")
    """The white space that was before and after it."""


class Exchange(NamedTuple):
    earlier: tuple[Turn, ...] = ()
    text: str = ""
    answer: str = ""
    thought: str = ""
    begun: str = ""
    also_learned: tuple[tuple[int, str], ...] = ()


def read_messages(messages: list[Any], where: str) -> list[Message]:
    if len(messages) > MOST_TURNS:
        raise BbtIptError(f"{where} has {len(messages):,} turns, over the limit of {MOST_TURNS}. Keep the last ones.")
    read = (_message(message, where) for message in messages)
    return [message for message in read if message.said or message.role != "system"]


def _is_learned(message: dict[str, Any]) -> bool:
    return not any(is_false(message.get(key)) for key in _LEARNING_KEYS)


def is_false(cell: Any) -> bool:
    return str(cell).strip().lower() in ("false", "0", "0.0")


def learns_nothing(cell: Any) -> bool:
    """Whether it is a conversation whose answers are all marked as not to be learned."""
    answers = [
        one for one in messages_in(cell) or () if isinstance(one, dict) and _ROLES.get(_role(one)) == "assistant"
    ]
    return bool(answers) and not any(map(_is_learned, answers))


def _message(message: Any, where: str) -> Message:
    if not isinstance(message, dict):
        raise BbtIptError(f'{where} has a turn that is not an object such as {{"role": "user", "content": "Hi"}}.')
    role = _role(message)
    if message.get("tool_calls") or message.get("function_call") or role.startswith(("tool", "function", "observ")):
        raise BbtIptError(f"{where} has a tool call, and only text can be learned. Remove the rows that have one.")
    if role not in _ROLES:
        raise BbtIptError(f"{where} has the role {role[:40]!r}. Use system, user and assistant.")
    content = _first_of(message, _TEXT_KEYS)
    thought = _first_of(message, _THOUGHT_KEYS)
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        content, thought_in_parts = _joined(content, where)
        thought = thought or thought_in_parts
    said = (as_answer if _ROLES[role] == "assistant" else as_input)(content, where)
    typed = content if isinstance(content, str) else said
    spaces = typed.removesuffix(typed.lstrip()), typed.removeprefix(typed.rstrip())
    return Message(_ROLES[role], said, as_answer(thought, where), _is_learned(message), spaces)


def _first_of(fields: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((fields[key] for key in keys if not is_blank(fields.get(key))), "")


def _joined(parts: list[dict[str, Any]], where: str) -> tuple[str, str]:
    """The text and the thought of a message that comes in parts."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        kind = str(part["type"])
        if kind not in _THOUGHT_KEYS and not kind.endswith("text"):
            raise BbtIptError(f"{where} holds {kind!r} content, and only text can be learned. Remove such rows.")
        (thoughts if kind in _THOUGHT_KEYS else texts).append(str(_first_of(part, (*_TEXT_KEYS, *_THOUGHT_KEYS))))
    return "\n".join(texts), "\n".join(thoughts)


def of_conversation(messages: list[Message]) -> Exchange:
    """Its last answer that is to be learned, with what came before. Earlier answers are learned too."""
    answers = [
        place
        for place, (before, message) in enumerate(pairwise(messages), 1)
        if (before.role, message.role) == ("user", "assistant") and message.is_learned
    ]
    if not answers:
        return of_prompt(messages)
    *others, last = answers
    also_learned = tuple((place, messages[place].thought) for place in others if messages[place].said)
    answer = messages[last]
    return of_prompt(messages[:last])._replace(answer=answer.said, thought=answer.thought, also_learned=also_learned)


def of_prompt(messages: list[Message], goes_on: bool = False) -> Exchange:
    """The user's last text, with what came before. With `goes_on`, an answer after it is one that has been begun."""
    asked = [place for place, message in enumerate(messages) if message.role == "user"]
    if not asked:
        return Exchange(answer=messages[-1].said if messages and messages[-1].role == "assistant" else "")
    earlier = tuple((message.role, message.said) for message in messages[: asked[-1]])
    is_begun = goes_on and messages[-1].role == "assistant"
    return Exchange(earlier, messages[asked[-1]].said, begun=messages[-1].said if is_begun else "")


def of_prompt_and_completion(prompt: list[Message], completion: list[Message]) -> Exchange:
    """As under TRL, only the completion's answers are learned."""
    if prompt and completion and prompt[-1].role == completion[0].role == "assistant":
        rest = completion[0]
        asked = of_prompt(prompt, goes_on=True)
        return asked._replace(answer=rest.said, begun=asked.begun + prompt[-1].spaces[1] + rest.spaces[0])
    return of_conversation([*(message._replace(is_learned=False) for message in prompt), *completion])
