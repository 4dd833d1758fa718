"""Chooses what the readout reads, on seen tasks. Spare rows of the pool stand in for test rows."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

import click
import numpy as np
from scipy.special import softmax

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files
from bbt_ipt.core.markup import markdown_table
from bbt_ipt.core.records import Framing
from bbt_ipt.core.templates import default_template, list_options
from bbt_ipt.heads.evidence import Prior, regress
from bbt_ipt.heads.probe import Probe
from bbt_ipt.heads.readout import CONTRAST, LIKENESS, SCORES, SENTENCE, STATE, Features, Readout
from bbt_ipt.measures import metrics
from bbt_ipt.measures.calibration import Calibration
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import draw_shots
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.readout import are_pairs, pair_features
from experiments.choosing.features import model_features, sentence_features
from experiments.choosing.validation import HELD_OUT_CLASSIFICATION, RESULTS
from experiments.gym import GYM

# The readout uses no subspace, so any seen task will do beside those held out of MSF.
TASKS = (
    *HELD_OUT_CLASSIFICATION,
    *("emo", "glue-qqp", "glue-mnli", "tweet_eval-irony", "medical_questions_pairs", "ade_corpus_v2-classification"),
    "blimp-anaphor_number_agreement",
)
CHOICE_TASKS = ("commonsense_qa", "qasc", "social_i_qa", "superglue-copa")
_DRAWS = 5
_ROWS_PER_LABEL = 32
_CHOICE_ROWS = 64
_ALL = (SCORES, STATE, SENTENCE, LIKENESS, CONTRAST)

Head = Callable[[Features, np.ndarray, Features], np.ndarray]
"""(training features, their targets, other features) -> logits"""


def _readout(names: tuple[str, ...], prior: Prior, train: Features, targets: np.ndarray, other: Features) -> np.ndarray:
    kept = {name: train[name] for name in names if name in train}
    return Readout.fit(kept, targets, labels=targets.max() + 1, prior=prior)[0].apply(other)


def _calibrated(train: Features, targets: np.ndarray, other: Features) -> np.ndarray:
    return Calibration.fit(train[SCORES].astype(float), targets).apply(other[SCORES])


def _probe(strength: float, train: Features, targets: np.ndarray, other: Features) -> np.ndarray:
    return Probe.fit(train[SENTENCE], targets, labels=targets.max() + 1, strength=strength).apply(other[SENTENCE])


HEADS: dict[str, Head] = {
    "calibrated scores": _calibrated,
    **{f"probe, C = {strength:g}": partial(_probe, strength) for strength in (1.0, 10.0, 100.0)},
    **{" + ".join(_ALL[:count]): partial(_readout, _ALL[:count], Prior()) for count in range(2, 6)},
    "all but the state": partial(_readout, (SCORES, *_ALL[2:]), Prior()),
    "all, prior twice as wide": partial(_readout, _ALL, Prior(width=3.0)),
    "all, prior half as wide": partial(_readout, _ALL, Prior(width=0.75)),
    "all, firm slope": partial(_readout, _ALL, Prior(slope_width=0.1)),
}


def _framed(name: str, compute: Compute) -> FramedRows:
    task = load_task(GYM / "tasks" / name)
    draws = (draw_shots(task, shots, 0) for shots in (16, max(32, 160 // (len(task.labels) or 5))))
    rows = tuple(dict.fromkeys(row for shots in draws for row in (*shots.train, *shots.dev)))
    return FramedRows(task.framing(default_template(compute.text_encoder(), task.kind, len(task.labels)), 256), rows)


def _features(rows: FramedRows, compute: Compute) -> Features:
    def embed(texts: list[str]) -> np.ndarray:
        return sentence_features(compute, texts)["sentence"]

    read = model_features(compute, rows)
    pairs = pair_features(embed, rows.texts) if are_pairs(rows.texts) else {}
    return {SCORES: read["scores"], STATE: read["states"], SENTENCE: embed(rows.texts), **pairs}


def _splits(groups: np.ndarray, each: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for generator in map(np.random.default_rng, range(_DRAWS)):
        shuffled = (generator.permutation(np.flatnonzero(groups == group)) for group in np.unique(groups))
        train = np.concatenate([own[: min(each, len(own) * 2 // 3)] for own in shuffled])
        yield train, np.setdiff1d(np.arange(len(groups)), train)


def _judge(head: Head, rows: FramedRows, features: Features) -> tuple[float, float]:
    scores = []
    errors = []
    for train, other in _splits(rows.targets, _ROWS_PER_LABEL):
        sides = [{name: values[side] for name, values in features.items()} for side in (train, other)]
        odds = softmax(head(sides[0], rows.targets[train], sides[1]), -1)
        judged = rows.take(other)
        scores.append(metrics.measure("macro_f1", judged.choose(odds), judged.accepted))
        errors.append(metrics.calibration_error(odds.max(-1), odds.argmax(-1) == judged.targets))
    return fmean(scores), fmean(errors)


def _option_states(rows: FramedRows, compute: Compute) -> np.ndarray:
    """[N, C, hidden]. Two answers that part just after an option give the state that has read it."""
    asked = tuple(
        Row(f"{row.text}\nOPTIONS:\n{list_options(row.options, chr(10))}", ("",), (f"{option} yes", f"{option} no"))
        for row in rows.rows
        for option in row.options
    )
    framing = Framing("choice", "{text}", 256)
    return model_features(compute, FramedRows(framing, asked))["states"].reshape(len(rows), rows.inputs.width, -1)


def _judge_choice(rows: FramedRows, compute: Compute) -> list[float]:
    """The accuracy of the scores alone, and with a head in which each option is one example."""
    rows = rows.take([n for n, row in enumerate(rows.rows) if len(row.options) == rows.inputs.width])
    scores = model_features(compute, rows)["scores"].astype(float)
    states = _option_states(rows, compute)
    options = sentence_features(compute, [option for row in rows.rows for option in row.options])["sentence"]
    options = options.reshape(*scores.shape, -1)
    likeness = (options * sentence_features(compute, rows.texts)["sentence"][:, None]).sum(-1, keepdims=True)
    states = states / (states.std((0, 1)) + np.median(states.std((0, 1))))
    wanted = np.eye(scores.shape[1])[rows.targets][..., None]
    levelled = [x - x.mean(1, keepdims=True) for x in (wanted, scores[..., None], states, options, likeness)]
    wanted, offsets, *blocks = (x / np.square(x).sum(-1).mean() ** 0.5 for x in levelled)
    results = []
    for train, other in _splits(np.zeros(len(rows)), _CHOICE_ROWS):
        y, s, *own = (x[train].reshape(-1, x.shape[-1]) for x in (wanted, offsets, *blocks))
        fit = regress(own, np.hstack([s, -s]), np.hstack([y, -y]), Prior())
        logits = fit.slope * offsets[..., 0] + sum(x @ w[:, 0] for x, w in zip(blocks, fit.weights, strict=True))
        results.append([100 * (x[other].argmax(-1) == rows.targets[other]).mean() for x in (scores, logits)])
    return np.mean(results, 0).tolist()


@click.command(help=__doc__)
def main() -> None:
    compute = Compute()
    tasks = [(rows, _features(rows, compute)) for rows in (_framed(name, compute) for name in TASKS)]
    table = []
    for name, head in HEADS.items():
        scores, errors = zip(*(_judge(head, *task) for task in tasks), strict=True)
        table.append([name, *(f"{x:.1f}" for x in (*scores, fmean(scores))), f"{fmean(errors):.3f}"])
    choice = [[name, *(f"{x:.1f}" for x in _judge_choice(_framed(name, compute), compute))] for name in CHOICE_TASKS]
    text = markdown_table(["Head", *TASKS, "Mean", "Calibration error"], table)
    text += "\n\n" + markdown_table(["Choice task", "Scores alone", "With a state for each option"], choice)
    files.write_text(RESULTS / "readout.md", text + "\n")
    click.echo(text)


if __name__ == "__main__":
    main()
