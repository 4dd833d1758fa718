"""How a run does on labelled rows: overall, label by label, and row by row."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np

from bbt_ipt.core import files, markup
from bbt_ipt.core.progress import log, track
from bbt_ipt.core.records import Generated
from bbt_ipt.core.settings import check_choice
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.measures import content, metrics
from bbt_ipt.measures.json_answers import are_records, json_scores, parsed
from bbt_ipt.store import folders
from bbt_ipt.store.run_record import RunRecord
from bbt_ipt.store.verdict import exact_match_line
from bbt_ipt.tasks.shots import is_among
from bbt_ipt.tasks.task import Row
from bbt_ipt.tuning.rewards.calling import Rewards, mean_reward

SHOWN_PAIRS = 32
_CONFUSED_PAIRS = 20
_FAR_BELOW = 30.0
"""By a soft metric. An answer above it may be a paraphrase, so it is not listed."""
_WRONG_COLUMNS = ("row", "text", "label", "prediction", "confidence")


@dataclass(frozen=True, repr=False)
class Evaluation:
    data: dict[str, Any]
    """The metric with its 95% interval, each label's scores, and the most confused pairs."""
    wrong_rows: list[dict[str, Any]]
    """The most confident first."""
    confusion: Counter[tuple[str, str]]
    """Rows by (label, prediction). Empty unless the task is classification."""
    side_by_side: list[dict[str, Any]] = field(default_factory=list)
    """For generation, the first rows with their answers before and after tuning."""
    kept_files: Sequence[Path] = ()
    """What `write` must not replace."""

    @classmethod
    def of(
        cls, answerer: Answerer, rows: Sequence[Row], numbers: Sequence[int], kept_files: Sequence[Path] = ()
    ) -> "Evaluation":
        record = answerer.record
        answers = []
        with track("Predicting", len(rows)) as update:
            for answer in answerer.answers(rows):
                answers.append(answer)
                update(len(answers), "")
        predictions = [str(answer.prediction) for answer in answers]
        accepted = [row.outputs for row in rows]
        labels = record.framing.labels
        fitted = set(answerer.run.trained_on)
        seen = sum(is_among(row, fitted) for row in rows)
        if seen:
            log.warning("The run was fitted to %d of these %d rows, which flatters the score.", seen, len(rows))
        about = {"task": record.task, "rows": len(rows), "fitted": seen, "labels": [], "confused": [], "findings": []}
        pairs = _side_by_side(answerer, rows, predictions) if record.framing.kind == "generation" else []
        if pairs:
            about["cut"] = sum(answer.generated.cut for answer in answers if answer.generated)
            about["content_kept"] = fmean(content.kept_share(pair["after"], pair["before"]) for pair in pairs)
        if answerer.rewards:
            figures, short = _by_reward(
                answerer.rewards, rows, [answer.generated for answer in answers if answer.generated]
            )
            missed = [
                dict(zip(_WRONG_COLUMNS, (numbers[n], rows[n].text, None, predictions[n], None), strict=True))
                for n in short
            ]
            return cls(about | figures | {"wrong": len(missed)}, missed, Counter(), pairs, kept_files)
        wrong: list[dict[str, Any]] = [
            dict(
                zip(
                    _WRONG_COLUMNS,
                    (number, row.text, row.outputs[0], answer.prediction, answer.confidence),
                    strict=True,
                )
            )
            for number, row, answer in zip(numbers, rows, answers, strict=True)
            if _is_amiss(record, str(answer.prediction), row)
        ]
        confusion = Counter(zip(metrics.truths(predictions, accepted), predictions, strict=True) if labels else ())
        confused = [(*pair, count) for pair, count in confusion.most_common() if pair[0] != pair[1]]
        resamples = metrics.resampled(record.metric, predictions, accepted)
        data = about | _beside_the_score(record, predictions, accepted)
        data |= {
            "metric": record.metric,
            "score": metrics.measure(record.metric, predictions, accepted),
            "interval": metrics.interval(record.metric, resamples, len(predictions)),
            "wrong": len(wrong),
            "labels": [figures._asdict() for figures in metrics.by_label(predictions, accepted, labels)]
            if labels
            else [],
            "confused": [
                dict(zip(("label", "prediction", "rows"), pair, strict=True)) for pair in confused[:_CONFUSED_PAIRS]
            ],
        }
        return cls(data, sorted(wrong, key=lambda own: -(own["confidence"] or 0)), confusion, pairs, kept_files)

    def __repr__(self) -> str:
        return "<Evaluation of {task} on {rows} rows: {metric} {score:.1f}>".format(**self.data)

    def summary(self) -> list[str]:
        """A few plain lines: the score, and what it would hide."""
        data = self.data
        score, low, high = (
            f"{value:.{2 if 'rewards' in data else 1}f}" for value in (data["score"], *data["interval"])
        )
        is_baked = data["metric"] == metrics.RECOVERED
        headline = f"{score}% of the prompt's effect is recovered" if is_baked else f"{data['metric']} is {score}"
        lines = [f"{headline} (95% interval {low} to {high}) on {data['rows']:,} rows{_of_which(data)}."]
        for name, mean in data.get("rewards", {}).items():
            lines.append(f"The reward {name} is {'n/a' if mean is None else format(mean, '.2f')}.")
        if data.get("cut"):
            lines.append(f"{data['cut']} of the answers were cut. --max-new-tokens allows more.")
        return lines + data["findings"]

    @property
    def score(self) -> float:
        return self.data["score"]

    def csv(self) -> str:
        """The wrong rows."""
        writer = csv.writer(text := io.StringIO())
        writer.writerow(_WRONG_COLUMNS)
        for row in self.wrong_rows:
            rounded = row | {"confidence": row["confidence"] and round(row["confidence"], 4)}
            writer.writerow(map(markup.spreadsheet, rounded.values()))
        return text.getvalue()

    def html(self) -> str:
        from bbt_ipt.inference.evaluation_page import as_html

        return as_html(self.data | {"summary": self.summary()}, self.wrong_rows, self.confusion, self.side_by_side)

    def write(self, form: Literal["csv", "html"], path: str | Path) -> None:
        check_choice("form", form, ("csv", "html"))
        folders.check_replaceable(Path(path), self.kept_files)
        with files.replacing(Path(path)) as scratch:
            scratch.write_bytes(getattr(self, form)().encode())


def _of_which(data: dict[str, Any]) -> str:
    count = data["wrong"]
    are = "is" if count == 1 else "are"
    if "rewards" in data:
        return f", of which {count:,} fell short of the best"
    if "lines" in data:
        return f", of which {count:,} {are} far from the prompted model's" if count else ""
    if "exact_match" in data and "json" not in data:
        return f", of which {count:,} {are} far from the reference"
    return f", of which {count:,} {are} wrong"


def _is_amiss(record: RunRecord, prediction: str, row: Row) -> bool:
    if record.metric in metrics.SOFT_METRICS and parsed(row.outputs[0]) is None:
        return metrics.measure(record.metric, [prediction], [row.outputs]) < _FAR_BELOW
    is_json = record.framing.kind == "generation" and parsed(row.outputs[0]) is not None
    matching = metrics.JSON_MATCH if is_json else "exact_match" if record.metric == "exact_match" else "accuracy"
    return not metrics.measure(matching, [prediction], [row.outputs])


def _beside_the_score(record: RunRecord, predictions: list[str], accepted: Sequence[Sequence[str]]) -> dict[str, Any]:
    """What a soft score would hide."""
    figures: dict[str, Any] = {}
    if record.metric in metrics.SOFT_METRICS:
        figures["exact_match"] = metrics.exact_share(record.metric, predictions, accepted)
        figures["findings"] = [exact_match_line(figures["exact_match"])]
    if record.framing.kind == "generation" and are_records(accepted):
        scores = json_scores(predictions, accepted)
        figures |= {"json": scores.model_dump(), "findings": scores.lines()}
    return figures


def _side_by_side(answerer: Answerer, rows: Sequence[Row], predictions: Sequence[str]) -> list[dict[str, Any]]:
    before = answerer.untuned_answers(rows[:SHOWN_PAIRS])
    return [
        {"text": row.text, "before": untuned, "after": tuned, "reference": next(iter(row.outputs), None)}
        for row, untuned, tuned in zip(rows, before, predictions, strict=False)
    ]


def _by_reward(rewards: Rewards, rows: Sequence[Row], answers: Sequence[Generated]) -> tuple[dict[str, Any], list[int]]:
    """The figures, and the rows that fall short of the best reward, the worst first."""
    totals = rewards.total(apart := rewards.apart(rows, answers))
    resamples = metrics.bootstrap(lambda some: mean_reward(totals[some]), len(rows))
    figures = {
        "metric": metrics.REWARD,
        "score": mean_reward(totals),
        "interval": metrics.interval(metrics.REWARD, resamples, len(rows)),
        "rewards": dict(zip(rewards.names, np.ma.masked_invalid(apart).mean(0).tolist(), strict=True)),
    }
    best = np.nanmax(totals, initial=-np.inf)
    return figures, [int(n) for n in totals.argsort(kind="stable") if totals[n] < best or totals[n] == best == 0]
