"""How a run does on labelled rows: overall, label by label, and row by row."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bbt_ipt.core import files, markup
from bbt_ipt.core.progress import track
from bbt_ipt.core.settings import check_choice
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.measures import metrics
from bbt_ipt.tasks.task import Row

_CONFUSED_PAIRS = 20
_WRONG_COLUMNS = ("row", "text", "label", "prediction", "confidence")


@dataclass(frozen=True, repr=False)
class Evaluation:
    data: dict[str, Any]
    """The metric with its 95% interval, each label's scores, and the most confused pairs."""
    wrong_rows: list[dict[str, Any]]
    """The most confident first."""
    confusion: Counter[tuple[str, str]]
    """Rows by (label, prediction). Empty unless the task is classification."""

    @classmethod
    def of(cls, answerer: Answerer, rows: Sequence[Row], numbers: Sequence[int]) -> "Evaluation":
        record, answers = answerer.record, []
        with track("Predicting", len(rows)) as update:
            for answer in answerer.answers(rows):
                answers.append(answer)
                update(len(answers), "")
        predictions, accepted = [str(own.prediction) for own in answers], [row.outputs for row in rows]
        labels, matching = record.framing.labels, "exact_match" if record.framing.kind == "generation" else "accuracy"
        wrong: list[dict[str, Any]] = [
            dict(zip(_WRONG_COLUMNS, (number, row.text, row.outputs[0], own.prediction, own.confidence), strict=True))
            for number, row, own in zip(numbers, rows, answers, strict=True)
            if not metrics.measure(matching, [str(own.prediction)], [row.outputs])
        ]
        confusion = Counter(zip(metrics.truths(predictions, accepted), predictions, strict=True) if labels else ())
        confused = [(*pair, count) for pair, count in confusion.most_common() if pair[0] != pair[1]]
        data = {
            "task": record.task,
            "metric": record.metric,
            "score": metrics.measure(record.metric, predictions, accepted),
            "interval": np.percentile(metrics.resampled(record.metric, predictions, accepted), [2.5, 97.5]).tolist(),
            "rows": len(rows),
            "wrong": len(wrong),
            "labels": [own._asdict() for own in metrics.by_label(predictions, accepted, labels)] if labels else [],
            "confused": [
                dict(zip(("label", "prediction", "rows"), own, strict=True)) for own in confused[:_CONFUSED_PAIRS]
            ],
        }
        return cls(data, sorted(wrong, key=lambda own: -(own["confidence"] or 0)), confusion)

    def __repr__(self) -> str:
        return "<Evaluation of {task} on {rows} rows: {metric} {score:.1f}>".format(**self.data)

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

        return as_html(self.data, self.wrong_rows, self.confusion)

    def write(self, form: Literal["csv", "html"], path: str | Path) -> None:
        check_choice("form", form, ("csv", "html"))
        with files.replacing(Path(path)) as scratch:
            scratch.write_bytes(getattr(self, form)().encode())
