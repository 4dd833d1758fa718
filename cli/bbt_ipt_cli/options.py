"""Flags that several commands share."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from bbt_ipt.core.records import Kind
from bbt_ipt.core.settings import (
    DEVICE_MAPS,
    DTYPES,
    LOSS_NAMES,
    QUANTIZATIONS,
    SENTENCE_MODEL,
    STARTS,
    TUNED_KINDS,
    RunSettings,
    Settings,
)

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)


def group(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def setting(settings: type[Settings], flag: str, kind: Any, text: str) -> Decorator:
    """A flag whose default lives in a settings class. It is None here unless the user gives it."""
    default = settings.model_fields[flag.removeprefix("--").replace("-", "_")].default
    return click.option(flag, type=kind, help=text if default is None else f"{text}  [default: {default}]")


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value not in ((), {})}


def _label_words(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [pair.rpartition("=") for row in csv.reader(values) for pair in row if pair.strip()]
    if not all(label.strip() and word.strip() for label, _, word in pairs):
        raise click.BadParameter("write LABEL=WORD pairs, as in '0=negative,1=positive'.")
    return {label: word for label, _, word in pairs}


def _newlines(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    return value and value.replace("\\n", "\n")


text_column = click.option(
    "--text-column",
    "text_columns",
    multiple=True,
    metavar="NAME",
    help="Column of texts; repeat it for pairs.",
)
encoding = click.option("--encoding", metavar="NAME", help="Encoding of text files.  [default: utf-8]")
no_header = click.option(
    "--no-header",
    "header",
    flag_value=False,
    default=None,
    help="The file has none: name its columns by number from 1.",
)
label_column = click.option("--label-column", metavar="NAME", help="Column of labels or target texts.")
reading = group(
    text_column,
    label_column,
    no_header,
    click.option(
        "--label-words",
        multiple=True,
        callback=_label_words,
        metavar="LABEL=WORD,...",
        help="Words that the model understands, for labels such as 0 and 1.",
    ),
    click.option("--kind", type=click.Choice(get_args(Kind)), help="Inferred unless given."),
    click.option("--metric", metavar="NAME", help="accuracy, macro_f1, matthews, exact_match, token_f1 or rouge_l."),
    encoding,
)
test = click.option("--test", metavar="FILE", help="Test rows. Without any, a fifth of the rows is held out.")
model = click.option("--model", metavar="NAME", help="Hugging Face model id or folder.")
template = click.option(
    "--template", callback=_newlines, help=r"Wording around {text}; may hold {options}, {mask} and \n."
)
hardware = group(
    model,
    click.option("--device", metavar="NAME", help="cpu, cuda, cuda:1, mps.  [default: auto]"),
    click.option("--dtype", type=click.Choice(DTYPES), help="auto uses bfloat16 where it is quick and does no harm."),
    click.option("--quantize", type=click.Choice(QUANTIZATIONS), help="Load the weights in 8 or 4 bits."),
    click.option("--revision", metavar="NAME", help="A branch, tag or commit of the model on the hub."),
    click.option("--device-map", type=click.Choice(DEVICE_MAPS), help="Spread the model over all GPUs."),
)
cuda_graphs = click.option("--cuda-graphs", is_flag=True, default=None, help="Replay passes as CUDA graphs.")
placement = group(
    hardware,
    click.option("--backend", metavar="URL", help="http://HOST:PORT of a server, or dask://HOST:PORT."),
    click.option("--workers", type=int, help="Start a local Dask cluster with this many workers."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
output = group(
    click.option("--out", type=PATH, metavar="DIR", help="Folder to write. Never overwritten."),
    click.option("--resume", is_flag=True, help="Go on with a broken run, report a finished one, or start it."),
    as_json,
)


class _Shots(click.ParamType):
    name = "K|all"

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> int | str:
        return value if value == "all" else click.INT(value, parameter, context)


def sampling(settings: type[Settings]) -> Decorator:
    is_run = settings is RunSettings
    return group(
        setting(
            settings,
            "--shots",
            _Shots() if is_run else int,
            f"Training rows for each label{', or all' * is_run}; twice that without labels.",
        ),
        template,
        *[click.option("--instruction", metavar="TEXT", help="A sentence that describes the task.")] * is_run,
        setting(settings, "--max-tokens", int, "Longer texts lose their middle."),
        setting(settings, "--prompt-length", int, "Tokens in the soft prompt."),
    )


seed = setting(RunSettings, "--seed", int, "Picks the shots and drives the search.")
tuning = group(
    sampling(RunSettings),
    click.option("--subspace", metavar="NAME|DIR|random", help="By default the shipped one, for its model."),
    setting(RunSettings, "--loss", click.Choice(LOSS_NAMES), "What to minimize."),
    click.option("--calibrate/--no-calibrate", default=None, help="Fit label biases and a temperature.  [default: on]"),
    click.option(
        "--readout/--no-readout", default=None, help="Put a closed-form head on top.  [default: on, if calibrated]"
    ),
    click.option("--sentence-model", metavar="NAME|none", help=f"The readout's encoder.  [default: {SENTENCE_MODEL}]"),
    setting(RunSettings, "--test-rows", int, "Test on at most this many rows, the same for every method."),
    setting(RunSettings, "--batch-rows", int, "Rows in each evaluation or gradient step, rotating."),
    setting(RunSettings, "--learning-rate", float, "For gradient methods, in place of the grid."),
)
what_is_tuned = group(
    click.option("--tune", type=click.Choice(TUNED_KINDS), help="[default: prompt, or a named subspace's kind]"),
    click.option("--layers", type=int, help="Top layers that an adapter acts in.  [default: a quarter, at most 3]"),
)
search = group(
    what_is_tuned,
    setting(RunSettings, "--budget", int, "Most evaluations on the training shots.  [default: 120; more for adapters]"),
    setting(RunSettings, "--dim", int, "Dimensions of a random subspace.  [default: 500, or 100 for adapters]"),
    setting(RunSettings, "--start", click.Choice(STARTS), "codes first tries the training tasks' codes."),
    setting(RunSettings, "--population", int, "Points in a generation."),
    setting(RunSettings, "--step-size", float, "First step, in the subspace's units."),
)
steps = setting(RunSettings, "--steps", int, "Gradient steps at each learning rate.")
