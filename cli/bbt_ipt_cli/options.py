"""Flags that several commands share."""

import csv
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import click

from bbt_ipt.core.records import Kind
from bbt_ipt.core.run_settings import ModelSettings
from bbt_ipt.core.settings import DEVICE_MAPS, DTYPES, QUANTIZATIONS, flag
from bbt_ipt.tuning.objectives import OBJECTIVES

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)
_SECTIONS = {
    "Rows and wording": "seed shots test_rows instruction template max_tokens system max_new_tokens",
    "Rewards": "reward reward_weights reward_timeout guard wish samples",
    "Calibration and the readout": "calibrate readout sentence_model",
}


def group(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Flag(click.Option):
    """An option, with the heading that `--help` shows it under."""

    def __init__(self, *names: Any, section: str, **more: Any) -> None:
        super().__init__(*names, **more)
        self.section = section


class Grouped(click.Command):
    """Its help begins with the flags that most people need."""

    def __init__(self, *arguments: Any, first: Sequence[str] = (), **more: Any) -> None:
        super().__init__(*arguments, **more)
        self._first = first

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        lines = {option: line for option in self.get_params(context) if (line := option.get_help_record(context))}
        first = (option for name in self._first for option in list(lines) if option.name == name)
        sections = {"Most used": [lines.pop(option) for option in first]}
        for option, line in lines.items():
            sections.setdefault(getattr(option, "section", "More"), []).append(line)
        for title in sorted(filter(sections.get, sections), key=lambda title: title == "More"):
            with formatter.section(title):
                formatter.write_dl(sections[title])


class _Shots(click.ParamType):
    name = "K|all"

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> int | str:
        return value if value == "all" else click.INT(value, parameter, context)


def settings(fields: Mapping[str, Any], *, leave_out: Sequence[str] = ()) -> Decorator:
    """A flag for each setting. It is None unless the user gives it."""
    return group(*(_setting(name, field) for name, field in fields.items() if field.title and name not in leave_out))


def _setting(name: str, field: Any) -> Decorator:
    extra = field.json_schema_extra or {}
    kinds = {field.annotation, *get_args(field.annotation)}
    choices = OBJECTIVES if name == "loss" else extra.get("choices")
    kind = click.Choice(choices) if choices else _Shots() if Literal["all"] in kinds else None
    shows_default = field.default is not None and "[default" not in field.title
    return click.option(
        f"{flag(name)}/--no-{flag(name)[2:]}" if bool in kinds else flag(name),
        cls=Flag,
        section=next((title for title, names in _SECTIONS.items() if name in names.split()), "Tuning"),
        type=kind or next((number for number in (int, float) if number in kinds), None),
        default=None,
        multiple=name == "reward",
        metavar=None if choices else extra.get("metavar"),
        callback={"TEXT": _newlines, "A,B": _numbers}.get(extra.get("metavar", "")),
        help=f"{field.title}  [default: {field.default}]" if shows_default else field.title,
    )


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value not in ((), {})}


def _label_words(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [pair.rpartition("=") for row in csv.reader(values) for pair in row if pair.strip()]
    if not all(label.strip() and word.strip() for label, _, word in pairs):
        raise click.BadParameter("write LABEL=WORD pairs, as in '0=negative,1=positive'.")
    return {label: word for label, _, word in pairs}


def _numbers(context: click.Context, parameter: click.Parameter, value: str | None) -> list[float] | None:
    return None if value is None else [click.FLOAT(number, parameter, context) for number in value.split(",")]


def _newlines(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    return value and value.replace("\\n", "\n")


_of_files = partial(click.option, cls=Flag, section="Reading files")
_of_model = partial(click.option, cls=Flag, section="The model, and where it runs")
text_column = _of_files(
    "--text-column", "text_columns", multiple=True, metavar="NAME", help="Column of texts; repeat it for pairs."
)
encoding = _of_files("--encoding", metavar="NAME", help="Encoding of text files.  [default: utf-8]")
no_header = _of_files(
    "--no-header",
    "header",
    flag_value=False,
    default=None,
    help="The file has none: name its columns by number from 1.",
)
label_column = _of_files("--label-column", metavar="NAME", help="Column of labels or target texts.")
reading = group(
    text_column,
    label_column,
    no_header,
    _of_files(
        "--label-words",
        multiple=True,
        callback=_label_words,
        metavar="LABEL=WORD,...",
        help="Words that the model understands, for labels such as 0 and 1.",
    ),
    _of_files("--kind", type=click.Choice(get_args(Kind)), help="Inferred unless given."),
    _of_files(
        "--metric",
        metavar="NAME",
        help="accuracy, macro_f1, matthews, exact_match, token_f1, rouge_l, chrf or json_match.",
    ),
    encoding,
)
test = _of_files("--test", metavar="FILE", help="Test rows. Without any, a fifth of the rows is held out.")
model = _of_model("--model", metavar="NAME", help="Hugging Face model id or folder.")
hardware = group(
    model,
    _of_model("--device", metavar="NAME", help="cpu, cuda, cuda:1, mps.  [default: auto]"),
    _of_model("--dtype", type=click.Choice(DTYPES), help="auto uses bfloat16 where it is quick and does no harm."),
    _of_model("--quantize", type=click.Choice(QUANTIZATIONS), help="Load the weights in 8 or 4 bits."),
    _of_model("--revision", metavar="NAME", help="A branch, tag or commit of the model on the hub."),
    _of_model("--device-map", type=click.Choice(DEVICE_MAPS), help="Spread the model over all GPUs."),
)
placement = group(
    hardware,
    _of_model("--backend", metavar="URL", help="HOST:PORT after http://, llama.cpp://, vllm:// or dask://."),
    _of_model("--workers", type=int, help="Start a local Dask cluster with this many workers."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
output = group(
    click.option("--out", type=PATH, metavar="DIR", help="Folder to write. Never overwritten."),
    click.option("--resume", is_flag=True, help="Go on with a broken run, report a finished one, or start it."),
    as_json,
)
answering = settings(
    {name: ModelSettings.model_fields[name] for name in ("max_new_tokens", "reward", "reward_weights")}
)
