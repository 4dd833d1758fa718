"""Finds the text, label and options columns of a table, and turns its records into rows."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.limits import MOST_OPTIONS
from bbt_ipt.core.records import PART_SEPARATOR, Kind
from bbt_ipt.tasks import chat
from bbt_ipt.tasks.cells import as_answer, as_input, as_label, json_text
from bbt_ipt.tasks.names import (
    ANSWER_NAMES,
    CHAT_NAMES,
    LABEL_NAMES,
    OPTION_NAMES,
    PAIR_NAMES,
    REQUEST_NAMES,
    TEXT_NAMES,
    ReadOptions,
    find_label_column,
    first_column,
    name_key,
)
from bbt_ipt.tasks.tables import SourceTable
from bbt_ipt.tasks.task import Row

_TICKS = re.compile(r"[\[(]\s*(([01](\.0?)?|true|false)\b[\s,.]*){2,}[])]", re.I)
_SCORE = re.compile(r"[01](\.\d*)?|\d\.?\d*e-\d+")
SEVERAL_LABELS = "Rows with several labels are not supported. Make a task of each label, or give --kind generation."


def join_texts(names: Sequence[str], texts: Sequence[str]) -> str:
    if len(texts) == 1 or not any(texts):
        return texts[0]
    return PART_SEPARATOR.join(f"{name.strip().lower()}: {text}" for name, text in zip(names, texts, strict=True))


@dataclass(frozen=True)
class Columns:
    table: SourceTable
    texts: tuple[str, ...]
    text_names: tuple[str, ...]
    """What the model is told that the texts are, whatever this file's header spells."""
    label: str | None
    """It is the text's own column where a conversation ends with its answer."""
    options: str | None
    kind: Kind | None
    is_chat: bool = False
    """Whether the rows are conversations or requests, which may have a system prompt and earlier turns."""
    for_reward: bool = False

    @classmethod
    def find(cls, table: SourceTable, wanted: ReadOptions, labelled: bool = True) -> "Columns":
        first = partial(first_column, table.columns)
        head = table.head()

        def missing(what: str, flag: str) -> BbtIptError:
            return BbtIptError(
                f"{table.name} has no {what} among {listed(table.columns)}. "
                + (
                    f"Name it with {flag}, or give --no-header if the file has none."
                    if wanted.header
                    else f"Give its number with {flag}."
                )
            )

        labelled = labelled and not wanted.for_reward
        label = find_label_column(table.columns, wanted) if labelled else None
        request = _request_column(table, wanted, head, labelled)
        if request:
            label = (label if wanted.label_column else first(ANSWER_NAMES) or label) if labelled else None
            is_whole = any(chat.ends_with_an_answer(row.get(request)) for row in head)
            # Beside a completion, a prompt that ends with an answer has only begun that.
            has_completion = name_key(request) == "prompt" and first(ANSWER_NAMES, [request])
            if labelled and not wanted.label_column and is_whole and not has_completion:
                label = request
        options = first(OPTION_NAMES, [label, *wanted.text_columns]) if not wanted.for_reward else None
        usual = (*((name,) for name in TEXT_NAMES[:2]), *PAIR_NAMES, *((name,) for name in TEXT_NAMES[2:]))
        rest = tuple(column for column in table.columns if column not in (label, options))
        takes_all = table.holds_only_texts or (len(rest) == 1 and (wanted.for_reward or not wanted.header))
        choices = [*usual, ("prompt",)]
        if rest and takes_all:
            choices.append(rest)
        if wanted.text_columns:
            choices = [wanted.text_columns]
        names = (
            (request,)
            if request
            else next((names for names in choices if all(first([n], [label]) for n in names)), None)
        )
        if names is None:
            raise missing(f"text column {listed(wanted.text_columns)}".strip(), "--text-column")
        if labelled and label is None and request and not wanted.label_column:
            raise BbtIptError(
                f"{table.name} has prompts and no answers. Add them, name their --label-column, or give a --reward."
            )
        if labelled and label is None:
            raise missing(f"label column {wanted.label_column or ''}".strip(), "--label-column")
        texts = tuple(str(first([name])) for name in names)
        return cls(table, texts, names, label, options, wanted.kind, bool(request), wanted.for_reward)

    def row(self, number: int, record: Mapping[str, Any]) -> Row:
        """Its answers are as typed. They become labels once the task's kind is known."""
        where = self.table.where(number)
        cell = self._cell(record, self.label)
        columns = self._for_reward(record) if self.for_reward else ""
        if self.is_chat:
            exchange = self._exchange(record, where)
            cell = exchange.answer if self.label == self.texts[0] or chat.answer_messages_in(cell) else cell
        else:
            texts = [as_input(self._cell(record, column), where) for column in self.texts]
            exchange = chat.Exchange(text=join_texts(self.text_names, texts))
        if self.kind != "generation":
            cell = _ticked(cell, str(self.label), where)
        options = _options(self._cell(record, self.options), where)
        is_one = not isinstance(cell, list) or any(isinstance(part, dict | list) for part in cell)
        outputs = dict.fromkeys(filter(None, (as_answer(part, where) for part in ([cell] if is_one else cell))))
        labels = (as_label(output, where) for output in outputs)
        answers = (label if label in options.values() else options.get(label, label) for label in labels)
        return Row(
            exchange.text,
            tuple(answers if options else outputs),
            tuple(dict.fromkeys(options.values())),
            exchange.earlier,
            columns,
            exchange.thought,
            exchange.begun,
            exchange.also_learned,
        )

    def _exchange(self, record: Mapping[str, Any], where: str) -> chat.Exchange:
        messages = self._messages(record, where)
        if self.label == self.texts[0]:
            return chat.of_conversation(messages)
        if self.label is None:
            return chat.of_prompt(messages, goes_on=name_key(self.texts[0]) == "prompt")
        answer = self._cell(record, self.label)
        completion = chat.answer_messages_in(answer)
        if completion:
            return chat.of_prompt_and_completion(messages, chat.read_messages(completion, where))
        if isinstance(answer, str) and name_key(self.texts[0]) == "prompt":
            as_message = chat.read_messages([{"role": "assistant", "content": answer}], where)
            return chat.of_prompt_and_completion(messages, as_message)
        return chat.of_prompt(messages)

    def _messages(self, record: Mapping[str, Any], where: str) -> list[chat.Message]:
        cell = self._cell(record, self.texts[0])
        system = as_input(self._cell(record, "system"), where)
        messages = chat.messages_in(cell)
        if messages is None:
            history = self._cell(record, "history")
            pairs = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
            more = ("input", "context") if name_key(self.texts[0]) == "instruction" else ()
            parts = (as_input(part or None, where) for part in (cell, *(self._cell(record, name) for name in more)))
            said = [*(text for pair in pairs for text in pair), "\n\n".join(filter(None, parts))]
            messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), said)]
        read = chat.read_messages(messages, where)
        return [chat.Message("system", system), *read] if system and read and read[0].role != "system" else read

    def _for_reward(self, record: Mapping[str, Any]) -> str:
        as_messages = self.is_chat and chat.messages_in(self._cell(record, self.texts[0])) is not None
        others = {name: record.get(name) for name in sorted({*self.table.columns, *record} - {*self.texts})}
        return json_text({"as_messages": as_messages, "columns": others})

    def is_rejected(self, record: Mapping[str, Any]) -> bool:
        """Annotation tools keep the labels that were turned down, and preference data the answers."""
        verdict = record.get("answer")
        liked = record.get("label")
        if self.label in ("label", "accept") and verdict in ("reject", "ignore"):
            return True
        if not self.is_chat or self.label is None:
            return False
        is_disliked = name_key(self.label) != "label" and str(liked).lower() == "false"
        if self.label == self.texts[0]:
            is_disliked |= chat.is_false(record.get("kto_tag"))
        return is_disliked or chat.learns_nothing(chat.answer_messages_in(self._cell(record, self.label)))

    def left_out(self, records: Sequence[Mapping[str, Any]]) -> list[str]:
        """The other columns that hold running text in most of these records."""
        read = [*self.texts, self.label, self.options]
        if self.is_chat:
            read += ["system", "history", "input", "context", "rejected"]
        others = (column for column in self.table.columns if column not in read and not self.for_reward)
        holds_text = (
            name for name in others if 2 * sum(_is_running_text(record.get(name)) for record in records) > len(records)
        )
        return list(holds_text)

    @staticmethod
    def _cell(record: Mapping[str, Any], column: str | None) -> Any:
        if column is None or column in record:
            return record.get(column or "\0")
        return next((cell for name, cell in record.items() if name_key(name) == name_key(column)), None)


def _request_column(
    table: SourceTable, wanted: ReadOptions, head: Sequence[Mapping[str, Any]], labelled: bool
) -> str | None:
    """The column of conversations, or of requests that have their answers beside them."""
    first = partial(first_column, table.columns)
    if len(wanted.text_columns) > 1:
        return None
    columns = filter(None, (first([name]) for name in wanted.text_columns or (*CHAT_NAMES, *table.columns)))
    conversations = next((name for name in columns if any(chat.messages_in(row.get(name)) for row in head)), None)
    if conversations:
        return conversations
    named = [name for name in REQUEST_NAMES if not wanted.text_columns or name == name_key(wanted.text_columns[0])]
    return first(named) if first(ANSWER_NAMES) or not (labelled and first(LABEL_NAMES)) else None


def _ticked(cell: Any, column: str, where: str) -> Any:
    """The label, where the cell scores or lists the labels. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.startswith('{"choices":'):
        cell = re.findall(r'"([^"]*)"', cell)[1:]
    elif (
        isinstance(cell, dict)
        and cell
        and name_key(column) not in ANSWER_NAMES
        and all(isinstance(score, bool) or _SCORE.fullmatch(str(score)) for score in cell.values())
    ):
        scores = {label: float(score) for label, score in cell.items()}
        cell = [label for label, score in scores.items() if score >= min(0.5, max(scores.values())) and score > 0]
    elif not _TICKS.fullmatch(str(cell).strip()):
        return cell
    if len(cell) > 1:
        raise BbtIptError(f"{where} has the labels {str(cell)[:40]}. {SEVERAL_LABELS}")
    return cell


def _is_running_text(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_running_text, cell))
    # Some scripts put no spaces between words.
    return isinstance(cell, str) and len(re.findall(r"(?:^|\s)[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{2}", cell)) >= 3


def _options(cell: Any, where: str) -> dict[str, str]:
    """Each option's text, by the letter that an answer may give in its place."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise BbtIptError(f'{where}: write the options as a JSON list, ["a", "b"].') from error
    if isinstance(cell, list) and cell and all(isinstance(item, dict) and "text" in item for item in cell):
        cell = {key: [one.get(key, one.get("id", one["text"])) for one in cell] for key in ("label", "text")}
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        letters = cell.get("label") if isinstance(cell.get("label"), list) else None
        cell = dict(zip((as_label(key, where) for key in letters or cell["text"]), cell["text"], strict=False))
    if isinstance(cell, dict | list) and len(cell) > MOST_OPTIONS:
        raise BbtIptError(f"{where} has {len(cell):,} options, over the limit of {MOST_OPTIONS}. Give fewer.")
    pairs = cell.items() if isinstance(cell, dict) else zip(cell, cell, strict=True) if isinstance(cell, list) else ()
    return {as_label(key, where): text for key, value in pairs if (text := as_label(value, where))}
