"""Conversations as people keep them: OpenAI's and TRL's messages, and ShareGPT's."""

import json
from typing import Any

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.limits import MOST_TURNS
from bbt_ipt.core.records import Turn
from bbt_ipt.tasks.cells import as_answer, as_input, is_blank

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}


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


def turns_of(messages: list[Any], where: str) -> list[Turn]:
    """An answer at the end that has the weight 0 is not to be learned, and is left out with its question."""
    if len(messages) > MOST_TURNS:
        raise BbtIptError(f"{where} has {len(messages):,} turns, over the limit of {MOST_TURNS}. Keep the last ones.")
    turns = [_turn(message, where) for message in messages]
    while len(turns) > 3 and str(messages[len(turns) - 1].get("weight")) in ("0", "0.0"):
        del turns[-2:]
    return [(role, said) for role, said in turns if said or role != "system"]


def _turn(message: Any, where: str) -> Turn:
    if not isinstance(message, dict):
        raise BbtIptError(f'{where} has a turn that is not an object such as {{"role": "user", "content": "Hi"}}.')
    role = _role(message)
    if message.get("tool_calls") or message.get("function_call") or role.startswith(("tool", "function", "observ")):
        raise BbtIptError(f"{where} has a tool call, and only text can be learned. Remove the rows that have one.")
    if role not in _ROLES:
        raise BbtIptError(f"{where} has the role {role[:40]!r}. Use system, user and assistant.")
    content = next((message[key] for key in ("content", "value") if not is_blank(message.get(key))), "")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if other := next((part["type"] for part in content if not str(part["type"]).endswith("text")), None):
            raise BbtIptError(f"{where} holds {other!r} content, and only text can be learned. Remove such rows.")
        content = "\n".join(str(part.get("text") or "") for part in content)
    return _ROLES[role], (as_answer if _ROLES[role] == "assistant" else as_input)(content, where)


def last_exchange(turns: list[Turn], wants_answer: bool) -> tuple[tuple[Turn, ...], str, str]:
    """What came before, the user's last text, and the answer to it if there is one.

    Where an answer is wanted, a question at the end that has none gives way to the exchange before it.
    """
    roles = [role for role, _ in turns]
    asked = [number for number, role in enumerate(roles) if role == "user"]
    answered = [number for number in asked if roles[number + 1 : number + 2] == ["assistant"]]
    if not asked:
        return (), "", turns[-1][1] if roles[-1:] == ["assistant"] else ""
    last = answered[-1] if wants_answer and answered else asked[-1]
    return tuple(turns[:last]), turns[last][1], turns[last + 1][1] if last in answered else ""
