"""Reads the TOML files that users write: task.toml, manifests and sweeps."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, ValidationError

from bbt_ipt.core.errors import BbtIptError, first_line
from bbt_ipt.core.validation import Validated, expectation

Text = Annotated[str | None, Field(description="a text in quotes")]


class TomlTable(Validated):
    """A field's description ends the sentence "It must be ..."."""

    @classmethod
    def read(cls, table: object, where: str) -> Self:
        """A key may be written with dashes, as its flag is."""
        if not isinstance(table, Mapping):
            raise BbtIptError(f"{where} must be a table of its own, with its name in brackets.")
        try:
            return cls.model_validate({key.replace("-", "_"): value for key, value in table.items()})
        except ValidationError as error:
            name, expected = expectation(cls, error)
            cause = f"{name} must be {expected}" if expected else f"it takes no {name!r}"
            raise BbtIptError(f"{where}: {cause}.") from error

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class _AboutLabels(TomlTable):
    kind: Text = None
    metric: Text = None
    label_words: Annotated[dict[str, Any], Field(description='a table, as in { 0 = "bad", 1 = "good" }')] = {}


class TaskFacts(_AboutLabels):
    """A task.toml. Other keys, such as its credit, are for people."""

    category: Text = None
    labels: Annotated[list[Any], Field(description="a list in brackets")] = []


class ReadingKeys(_AboutLabels):
    """The flags that say how to read a task's files."""

    model_config = ConfigDict(extra="forbid")

    text_columns: Annotated[list[str] | str, Field(description="a list of names")] = []
    label_column: Text = None
    encoding: Text = None
    header: Annotated[bool, Field(description="true or false")] = True


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BbtIptError(f"Cannot read {path} as TOML ({first_line(error)}).") from error
