"""Chooses how the readout is fitted to many labels, on the training file of clinc-120. Its test files are not read."""

import click
import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.settings import SENTENCE_MODEL
from bbt_ipt.core.templates import for_run
from bbt_ipt.heads.probe import Probe
from bbt_ipt.heads.readout import SENTENCE, STATE, Features, Readout
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.readout import FeatureReader
from experiments.choosing.features import remembered
from experiments.choosing.validation import RESULTS
from experiments.gym import GYM

_KNOWN_LABELS = 100
_POOL_ROWS = 80
_DRAWS = 2
"""The other labels stand for texts that are out of scope, and a label's other rows judge."""


def _read(compute: Compute) -> tuple[Features, np.ndarray]:
    task = load_task(GYM / "large/clinc-120/train.csv", holds_out=False)
    backend = compute.forward_only()
    template = for_run(backend.info, task.kind, len(task.labels), None, None)
    rows = FramedRows(task.framing(template, 256), task.pool)
    untouched = Prompts.none(backend.info.hidden_size)
    encoder = compute.sentence_encoder(SENTENCE_MODEL)
    reader = FeatureReader(backend, untouched, encoder, (STATE, SENTENCE))
    return remembered(["many labels", rows.texts], lambda: dict(reader(rows))), rows.targets


def _judge(features: Features, targets: np.ndarray, shots: int, seed: int) -> dict[str, list[float]]:
    def at(rows: np.ndarray) -> Features:
        return {name: own[rows] for name, own in features.items()}

    generator = np.random.default_rng(seed)
    targets = generator.permutation(targets.max() + 1)[targets]
    by_label = np.array([generator.permutation(np.flatnonzero(targets == own)) for own in np.unique(targets)])
    train = by_label[:_KNOWN_LABELS, :shots].ravel()
    judged = by_label[:, _POOL_ROWS:].ravel()
    logits = {}
    known = targets[judged] < _KNOWN_LABELS
    for strength in (10.0, 100.0, 1000.0):
        probe = Probe.fit(features[SENTENCE][train], targets[train], labels=_KNOWN_LABELS, strength=strength)
        logits[f"probe, C = {strength:g}"] = probe.apply(features[SENTENCE][judged])
    for name, most in (("readout, least squares", _KNOWN_LABELS), ("readout, logistic", 0)):
        head, _ = Readout.fit(at(train), targets[train], labels=_KNOWN_LABELS, most_regressed=most)
        logits[name] = head.apply(at(judged))
    return {
        name: [
            100 * (own.argmax(1) == targets[judged])[known].mean(),
            100 * roc_auc_score(known, softmax(own, 1).max(1)),
        ]
        for name, own in logits.items()
    }


@click.command(help=__doc__)
def main() -> None:
    read = _read(Compute())
    sizes = (8, 32, _POOL_ROWS)
    judged = [[_judge(*read, shots, seed) for seed in range(_DRAWS)] for shots in sizes]
    rows = [
        [name, *(f"{x:.1f}" for draws in judged for x in np.mean([own[name] for own in draws], 0))]
        for name in judged[0][0]
    ]
    table = markdown_table(["Head", *(f"{figure}, {n} rows" for n in sizes for figure in ("Accuracy", "AUROC"))], rows)
    files.write_text(RESULTS / "many-labels.md", table + "\n")
    click.echo(table)


if __name__ == "__main__":
    main()
