"""The keywords that the public functions share, and how they are dealt out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.records import Kind
from bbt_ipt.core.settings import RunSettings, Settings
from bbt_ipt.tasks.columns import ReadOptions

PathLike = str | Path


class Reading(TypedDict, total=False):
    text_columns: str | Sequence[str]
    label_column: str
    label_words: Mapping[Any, str]
    kind: Kind
    metric: str
    encoding: str
    header: bool


class Placement(TypedDict, total=False):
    model: Any
    tokenizer: Any
    device: str
    dtype: str
    backend: str
    workers: int
    cuda_graphs: bool
    quantize: str
    revision: str
    device_map: str


class _Sampling(Reading, Placement, total=False):
    seed: int
    template: str
    max_tokens: int
    prompt_length: int
    dim: int
    tune: str
    layers: int
    sentence_model: str


class Tuning(_Sampling, total=False):
    shots: int | Literal["all"]
    instruction: str
    test_rows: int
    subspace: PathLike
    budget: int
    loss: str
    calibrate: bool
    readout: bool
    start: str
    population: int
    step_size: float
    batch_rows: int
    steps: int
    learning_rate: float
    init: PathLike
    probe_model: str


class Learning(_Sampling, total=False):
    shots: int
    hidden: int
    prompt_steps: int
    steps: int
    centre_steps: int
    batch_size: int
    alpha: float
    recipe: str


class Keywords(NamedTuple):
    reading: ReadOptions
    compute: Compute
    settings: dict[str, object]


def split_keywords(options: Mapping[str, object], settings: type[Settings] = RunSettings) -> Keywords:
    """Deals keywords out to what takes them. None stands for the default."""
    reading, placement = ({own.name for own in fields(cls) if own.name[0] != "_"} for cls in (ReadOptions, Compute))
    if unknown := set(options).difference(reading, placement, settings.model_fields):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")

    def given(names: Collection[str]) -> dict[str, Any]:
        return {k: _plain(v) for k, v in options.items() if k in names and v is not None}

    return Keywords(ReadOptions(**given(reading)), Compute(**given(placement)), given(settings.model_fields))


def _plain(value: Any) -> Any:
    """A grid search hands over numpy's numbers."""
    return str(value) if isinstance(value, Path) else value.item() if isinstance(value, np.generic) else value
