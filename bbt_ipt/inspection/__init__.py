"""What was understood of a task, a subspace or a run."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bbt_ipt import files, folders
from bbt_ipt.compute import Compute
from bbt_ipt.errors import BbtIptError, UnusableTask
from bbt_ipt.progress import log
from bbt_ipt.settings import DEFAULT_PROMPT_LENGTH, RunSettings
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import Framing, Task
from bbt_ipt.templates import default_template

_MOST_ROWS_TOKENIZED = 5000


def kind_of(path: Any) -> str:
    if not isinstance(path, str | Path):
        return "task"
    place = Path(path) if Path(path).exists() else files.DATA / "subspaces" / path
    for kind, record in (("subspace", "subspace.json"), ("run", "run.json")):
        if (place / record).is_file() or (place.name == record and place.is_file()):
            return kind
    if (place / folders.CONFIG).is_file() and (place / folders.WORK).is_dir():
        raise BbtIptError(f"{path} is not finished. Run its command again with --resume.")
    return "task"


def of_task(task: Task, settings: RunSettings, compute: Compute) -> dict[str, Any]:
    from bbt_ipt.models.loading import load_encoder

    encoder = load_encoder(compute.name()) if isinstance(compute.model, str | None) else compute.local().encoder
    template = settings.template or default_template(encoder, task.kind, len(task.labels))
    framing = Framing.of(task, template, settings.max_tokens)
    rows = task.pool + task.dev + task.test
    sample = rows[:: -(-len(rows) // _MOST_ROWS_TOKENIZED)]
    train, dev = draw_shots(task, settings.shots, settings.seed)
    counts = [Counter(row.outputs[0] for row in part) for part in (task.pool + task.dev, task.test)]
    facts = {
        "type": "task",
        "name": task.name,
        "kind": task.kind,
        "metric": task.metric,
        "text_columns": list(task.text_columns),
        "label_column": task.label_column,
        "rows": {
            "pool": len(task.pool + task.dev),
            "test": len(task.test),
            "train": len(train),
            "dev": len(dev),
        },
        "labels": [
            {"label": label, "word": word, "pool": counts[0][label], "test": counts[1][label]}
            for label, word in zip(framing.labels, framing.words, strict=True)
        ],
        "model": compute.name(),
        "template": template,
    }
    try:
        length = settings.prompt_length or DEFAULT_PROMPT_LENGTH
        encoded = encoder.encode(framing.inputs(sample), length, framing.max_new_tokens)
    except UnusableTask as error:
        return facts | {"problem": str(error)}
    return facts | {
        "example": {"input": encoder.tokenizer.decode(encoded[0].context), "output": sample[0].outputs[0]},
        "shortened": sum(row.shortened for row in encoded),
        "of_rows": len(sample),
    }


def of_subspace(path: str | Path, runs: Sequence[str | Path], plot: Path | None) -> dict[str, Any]:
    from bbt_ipt.inspection import task_map
    from bbt_ipt.subspace import load_subspace

    subspace = load_subspace(path)
    placed = task_map.place_runs(subspace, runs) if runs else []
    if plot:
        task_map.draw(subspace, placed, plot)
    return {"type": "subspace", **subspace.record, "runs": placed, "plot": plot and str(plot)}


def of_run(path: str | Path, plot: Path | None, task: Any, compute: Compute) -> dict[str, Any]:
    from bbt_ipt.runs import read_run

    record = read_run(path).record
    if plot and not record["z"]:
        log.info("A %s run has no path in a subspace, so there is no slice to draw.", record["method"])
        plot = None
    if plot:
        from bbt_ipt.inspection import loss_slice

        try:
            loss_slice.draw(record, task, compute, plot)
        except loss_slice.MissingIngredient as error:
            log.warning("No slice is drawn. %s", error)
            plot = None
    return {"type": "run", **record, "plot": plot and str(plot)}
