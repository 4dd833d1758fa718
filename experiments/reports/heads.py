"""What a model's own states add to its scores, and what the probe gains from the dev rows too. Only for reporting.

It is `baseline --method readout --sentence-model none`, but all seeds share one pass over the test rows.
"""

import json
import tomllib
from pathlib import Path
from statistics import fmean

import click
import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import SENTENCE_MODEL
from bbt_ipt.core.templates import default_template
from bbt_ipt.heads.probe import Probe
from bbt_ipt.heads.readout import SCORES, STATE, Readout
from bbt_ipt.measures import metrics
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.measures.losses import cross_entropy
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import Shots, draw_shots, sample_of
from bbt_ipt.tasks.task import FramedRows, Row, Task
from bbt_ipt.tuning.methods.embedding_probe import STRENGTHS
from experiments.gym import GYM
from experiments.reports.unseen import RESULTS

TASKS = tomllib.loads((Path(__file__).parent / "classification.toml").read_text())["tasks"]


class _Rows:
    """Every row that some seed needs, each read once."""

    def __init__(self, task: Task, template: str, draws: list[Shots], test: tuple[Row, ...], compute: Compute) -> None:
        frame = compute.local().info.chat_frame if template != "{text}" else None
        rows = tuple(dict.fromkeys([*(row for draw in draws for row in draw.train + draw.dev), *test]))
        self.all, self._metric = FramedRows(task.framing(template, 256, frame), rows), task.metric
        self._numbers = {row: number for number, row in enumerate(rows)}

    def at(self, rows: tuple[Row, ...]) -> list[int]:
        return [self._numbers[row] for row in rows]

    def score(self, logits: np.ndarray, numbers: list[int]) -> float:
        own = self.all.take(numbers)
        return metrics.measure(self._metric, own.choose(logits[numbers]), own.accepted)


def own_states(task: Task, draws: list[Shots], test: tuple[Row, ...], compute: Compute) -> dict[str, list[float]]:
    backend = compute.forward_only()
    rows = _Rows(task, default_template(backend.info, task.kind, len(task.labels)), draws, test, compute)
    features = dict(
        zip((SCORES, STATE), backend.states(Prompts.none(backend.info.hidden_size), rows.all.inputs), strict=True)
    )
    scores, targets, calibrated, read_out = features[SCORES].astype(float), rows.all.targets, [], []
    for draw in draws:
        train, both = rows.at(draw.train), rows.at(draw.train + draw.dev)
        head = Readout.fit({name: own[both] for name, own in features.items()}, targets[both], labels=len(task.labels))
        calibrated.append(rows.score(Calibration.fit(scores[train], targets[train]).apply(scores), rows.at(test)))
        read_out.append(rows.score(head[0].apply(features), rows.at(test)))
    return {"calibrated zero-shot": calibrated, "with its own states": read_out}


def refitted_probe(task: Task, draws: list[Shots], test: tuple[Row, ...], compute: Compute) -> dict[str, list[float]]:
    rows = _Rows(task, "{text}", draws, test, compute)
    embeddings, targets, scores = compute.sentence_encoder(SENTENCE_MODEL).embed(rows.all.texts), rows.all.targets, []

    def logits(numbers: list[int], strength: float) -> np.ndarray:
        fitted = Probe.fit(embeddings[numbers], targets[numbers], labels=len(task.labels), strength=strength)
        return fitted.apply(embeddings)

    for draw in draws:
        dev, tried = rows.at(draw.to_choose_on(by_label=True)), [logits(rows.at(draw.train), own) for own in STRENGTHS]
        checks = [DevCheck(float(cross_entropy(own[dev], targets[dev])[0]), rows.score(own, dev)) for own in tried]
        scores.append(rows.score(logits(rows.at(draw.train + draw.dev), STRENGTHS[chosen(checks)]), rows.at(test)))
    return {"probe, refitted on train and dev": scores}


@click.command(help=__doc__)
@click.option("--model", help="Without one, the probe is measured.")
@click.option("--seeds", default=3, show_default=True)
@click.option("--test-rows", type=int)
@click.option(
    "--task", "names", multiple=True, default=[str(GYM / "tasks" / name) for name in TASKS], show_default=False
)
@click.option("--results", type=Path, default=RESULTS / "heads.json")
def main(model: str | None, seeds: int, test_rows: int | None, names: tuple[str, ...], results: Path) -> None:
    done = json.loads(results.read_text()) if results.is_file() else {}
    own = done.setdefault(f"{Path(model or SENTENCE_MODEL).name} ({seeds} seeds, {test_rows or 'all'} test rows)", {})
    compute = Compute(model)
    for task in (task for task in map(load_task, names) if task.name not in own):
        draws, test = [draw_shots(task, 16, seed) for seed in range(seeds)], sample_of(task.test, test_rows)
        scores = (own_states if model else refitted_probe)(task, draws, test, compute)
        own[task.name] = {head: [round(x, 2) for x in values] for head, values in scores.items()}
        files.write_text(results, json.dumps(done) + "\n")
    rows = []
    for name, by_task in done.items():
        for head in next(iter(by_task.values())):
            means = [fmean(heads[head]) for heads in by_task.values()]
            rows.append([name, head, *(f"{x:.1f}" for x in (fmean(means), *means))])
    files.write_text(results.with_suffix(".md"), markdown_table(["Model", "Head", "Mean", *own], rows) + "\n")
    click.echo(results.with_suffix(".md").read_text())


if __name__ == "__main__":
    main()
