"""What was understood of a task, a subspace or a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.placement import Placement
from bbt_ipt.core import templates
from bbt_ipt.core.errors import BbtIptError, UnusableTask
from bbt_ipt.core.progress import log
from bbt_ipt.core.run_settings import SubspaceSettings
from bbt_ipt.core.settings import CHAT_MODEL
from bbt_ipt.store import folders
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import FramedRows, Task
from bbt_ipt.tasks.unreadable import warn_if_unreadable
from bbt_ipt.tuning.methods import warn_of_idle

_MOST_ROWS_TOKENIZED = 5000
_READING = {"test", "reward", *ReadOptions.__annotations__}
FRAMING = {"model", "tokenizer", "shots", "seed", "template", "instruction", "max_tokens", "prompt_length", "system"}
_USED_FOR = {
    "rows": _READING,
    "task": _READING | FRAMING,
    "subspace": {"runs", "plot"},
    "run": {"task", "plot", *Placement.__annotations__},
}


def kind_of(path: object) -> str:
    if not isinstance(path, str | Path):
        return "task"
    place = Path(path) if Path(path).exists() else folders.SHIPPED / path
    for kind, record in (("subspace", folders.SUBSPACE_RECORD), ("run", folders.RUN_RECORD)):
        if (place / record).is_file() or (place.name == record and place.is_file()):
            return kind
    if folders.is_unfinished(place):
        raise BbtIptError(f"{path} is not finished. Run its command again with --resume.")
    return "task"


def check_applies(what: str, given: set[str]) -> None:
    if what == "run" and "test" in given:
        raise BbtIptError("inspect scores nothing. For a run's score on other rows, use `bbt-ipt evaluate RUN FILE`.")
    warn_of_idle(given - _USED_FOR[what], f"Inspecting {'rows' if what == 'rows' else f'a {what}'}")


def of_task(task: Task, settings: SubspaceSettings, compute: Compute) -> dict[str, Any]:
    default = CHAT_MODEL if task.is_chat else None
    encoder = compute.text_encoder(default)
    template = templates.for_run(encoder, task.kind, len(task.labels), settings.template, settings.instruction)
    framing = task.framing(template, settings.max_tokens, encoder.chat_frame)
    framing = replace(framing, system=settings.system)
    rows = task.pool + task.dev + task.test
    sample = rows[:: -(-len(rows) // _MOST_ROWS_TOKENIZED)]
    train, dev, _ = draw_shots(task, settings.shots, settings.seed)
    warn_if_unreadable(encoder.spell([row.text for row in sample]), compute.placement.name(default))
    counts = [Counter(row.outputs[0] for row in part if task.labels) for part in (task.pool + task.dev, task.test)]
    facts = {
        "type": "task",
        "name": task.name,
        "kind": task.kind,
        "metric": task.metric,
        "text_columns": list(task.text_columns),
        "label_column": task.label_column,
        "rows": {"pool": len(task.pool + task.dev), "test": len(task.test), "train": len(train), "dev": len(dev)},
        "labels": [
            {"label": label, "word": word, "pool": counts[0][label], "test": counts[1][label]}
            for label, word in zip(framing.labels, framing.words, strict=True)
        ],
        "model": compute.placement.name(default),
        "template": template,
    }
    try:
        length = settings.prompt_length or 0
        encoded = encoder.encode(FramedRows(framing, sample).inputs, length, framing.max_new_tokens)
    except UnusableTask as error:
        return facts | {"problem": str(error)}
    return facts | {
        "example": {
            "input": encoder.tokenizer.decode(encoded[0].context),
            "output": next(iter(sample[0].outputs), None),
        },
        "shortened": sum(row.shortened for row in encoded),
        "of_rows": len(sample),
    }


def of_subspace(path: str | Path, runs: Sequence[str | Path], plot: Path | None) -> dict[str, Any]:
    from bbt_ipt.reports.inspection import task_map
    from bbt_ipt.store.subspaces import find_subspace, load_subspace, read_subspace_record

    folder = find_subspace(path)
    subspace = load_subspace(folder)
    document = read_subspace_record(folder)[1]
    placed = task_map.place_runs(subspace, runs) if runs else []
    if plot:
        task_map.draw(subspace, placed, plot)
    return {"type": "subspace", **document, "runs": placed, "plot": plot and str(plot)}


def of_run(path: str | Path, plot: Path | None, task: object, compute: Compute) -> dict[str, Any]:
    from bbt_ipt.store.runs import read_run
    from bbt_ipt.store.summary import summary_of

    run = read_run(path)
    if plot and not run.record.z:
        log.info("A %s run has no path in a subspace, so there is no slice to draw.", run.record.method)
        plot = None
    if plot:
        from bbt_ipt.reports.inspection import loss_slice

        try:
            loss_slice.draw(run, task, compute, plot)
        except loss_slice.MissingIngredient as error:
            log.warning("No slice is drawn. %s", error)
            plot = None
    return {"type": "run", **run.document, "summary": summary_of(run), "plot": plot and str(plot)}
