"""Writes a run in a format that needs nothing of ours. A format is one file with a `write`, and one row here."""

from collections.abc import Sequence
from pathlib import Path

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.settings import check_choice
from bbt_ipt.inference.exporting import as_gguf, as_merged, as_peft
from bbt_ipt.inference.exporting.export import Export
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.task import Row

FORMATS = {"peft": as_peft.write, "merged": as_merged.write, "gguf": as_gguf.write}


def export_run(run: Run, form: str, out: Path, compute: Compute, test_rows: Sequence[Row] = ()) -> Path:
    check_choice("format", form, FORMATS)
    compute.placement.require("weights", "An export", "Export where the model can be loaded")
    FORMATS[form](Export(run, compute, test_rows), out)
    return out
