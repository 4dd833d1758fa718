"""A system prompt to bake, and the user's own questions for it, as a task."""

from dataclasses import replace
from pathlib import Path

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.measures.metrics import RECOVERED
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.rows import read_rows
from bbt_ipt.tasks.sources import open_source
from bbt_ipt.tasks.tables import check_size
from bbt_ipt.tasks.task import Row, Task

MOST_PROMPT_CHARACTERS = 200_000


def read_prompt(path: Path, encoding: str) -> str:
    if not path.is_file():
        raise BbtIptError(f"There is no file {path}. Give a text file that holds the system prompt.")
    if path.stat().st_size > 4 * MOST_PROMPT_CHARACTERS:
        raise _too_long()
    try:
        return path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise BbtIptError(f"{path} is not {encoding} text. Save it as plain UTF-8, or give its --encoding.") from error


def _too_long() -> BbtIptError:
    return BbtIptError(f"The prompt is over {MOST_PROMPT_CHARACTERS:,} characters, past any context here. Shorten it.")


def prompt_task(prompt: str | Path, questions: object, test: object, options: ReadOptions) -> Task:
    """A `Path` is read. A string is the prompt itself."""
    if not isinstance(prompt, str | Path):
        raise BbtIptError(f"The prompt is a {type(prompt).__name__}. Give its text, or the Path of its file.")
    text = read_prompt(prompt, options.encoding) if isinstance(prompt, Path) else prompt
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if not text:
        raise BbtIptError("The prompt is empty, so there is nothing to bake. Write the system prompt into it.")
    if "\0" in text:
        raise BbtIptError("The prompt is not plain text. Save it as UTF-8, or give its --encoding.")
    if len(text) > MOST_PROMPT_CHARACTERS:
        raise _too_long()
    tests = questions_of(test, options)
    return Task(
        name=prompt.stem if isinstance(prompt, Path) else "prompt",
        kind="generation",
        metric=RECOVERED,
        pool=tuple(row for row in questions_of(questions, options) if row not in tests),
        test=tests,
        text_columns=("prompt",),
        is_chat=True,
        prompt=text,
    )


def questions_of(source: object, options: ReadOptions) -> tuple[Row, ...]:
    """A log may hold answers and the system prompt itself. Only what was asked counts."""
    if source is None:
        return ()
    if isinstance(source, str | Path):
        check_size(Path(source))
    options = replace(options, for_reward=True)
    _, located = read_rows(open_source(source, options).train, options)
    rows = (Row(row.text, earlier=tuple(turn for turn in row.earlier if turn[0] != "system")) for _, row in located)
    return tuple(dict.fromkeys(rows))
