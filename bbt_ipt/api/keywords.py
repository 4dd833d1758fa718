"""The keywords that the public functions share, and how they are dealt out."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.placement import Placement
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tuning.methods import setting_fields

PathLike = str | Path
READING, PLACEMENT = ([field.name for field in fields(record)] for record in (ReadOptions, Placement))


class Keywords(NamedTuple):
    reading: ReadOptions
    compute: Compute
    settings: dict[str, Any]


def split_keywords(options: Mapping[str, object], settings: Collection[str] = ()) -> Keywords:
    """Deals keywords out to what takes them. None stands for the default. By default, `settings` are the methods'."""
    settings = settings or setting_fields()
    if unknown := set(options).difference(READING, PLACEMENT, settings):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")

    def given(names: Collection[str]) -> dict[str, Any]:
        return {k: _plain(v) for k, v in options.items() if k in names and v is not None}

    return Keywords(ReadOptions(**given(READING)), Compute(**given(PLACEMENT)), given(settings))


def _plain(value: Any) -> Any:
    """A grid search hands over numpy's numbers."""
    return str(value) if isinstance(value, Path) else value.item() if isinstance(value, np.generic) else value
