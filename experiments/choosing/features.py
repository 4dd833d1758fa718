"""One pass over a task's rows, kept on disk, so that many heads can be tried on the same features."""

import os
from collections.abc import Callable
from pathlib import Path

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.settings import SENTENCE_MODEL
from bbt_ipt.tasks.task import FramedRows

CACHE = Path(os.environ.get("BBT_IPT_CACHE") or Path.home() / ".cache" / "bbt-ipt") / "features"


def remembered(key: object, make: Callable[[], files.Arrays]) -> files.Arrays:
    path = CACHE / f"{files.digest(key)}.safetensors"
    if not path.is_file():
        files.write_arrays(path, make())
    return files.read_arrays(path)[0]


def model_features(compute: Compute, rows: FramedRows, adaptation: Adaptation | None = None) -> files.Arrays:
    """The scores and the states, by default of the untuned model."""

    def make() -> files.Arrays:
        backend = compute.forward_only()
        return backend.states(adaptation or Prompts.none(backend.info.hidden_size), rows.inputs)._asdict()

    return remembered([compute.placement.name(), adaptation and adaptation.digest(), rows.inputs.key], make)


def sentence_features(compute: Compute, texts: list[str]) -> files.Arrays:
    return remembered(texts, lambda: {"sentence": compute.sentence_encoder(SENTENCE_MODEL).embed(texts)})
