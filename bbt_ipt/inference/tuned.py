"""A tuned model, as users hold it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.source import ModelSource
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.inference.labelled_rows import Answer, LabelledRows
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run, read_run
from bbt_ipt.tasks.columns import ReadOptions
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tasks.unlabelled import rows_of_objects
from bbt_ipt.tuning.loading import predictor_of
from bbt_ipt.tuning.methods import find_method
from bbt_ipt.tuning.predictors import ROWS_AT_ONCE, Predictor


class Tuned:
    """The result of `tune`, `baseline` or `load`. The model is loaded when it is first needed."""

    def __init__(self, run: Run, compute: Compute, folder: Path | None = None) -> None:
        self._run, self._compute = run, compute
        self._framing = run.record.framing
        self.folder = folder
        """Where the run is saved, if it is."""

    def __repr__(self) -> str:
        record = self._run.record
        return f"<Tuned {record.task} by {record.method}: {record.metric} {record.test_score:.1f}>"

    @property
    def record(self) -> dict[str, Any]:
        """Scores, cost, history and configuration: what run.json holds."""
        return self._run.document

    @property
    def labels(self) -> list[str]:
        """The labels, in the order of `predict_proba`'s columns. Empty unless the task is classification."""
        return list(self._framing.labels)

    @property
    def prompt(self) -> np.ndarray:
        """The soft prompt, [tokens, hidden]. It has no tokens if an adapter was tuned, or nothing."""
        return self._run.solution.arrays().get("prompt", np.zeros((0, self._run.record.model.hidden_size))).copy()

    def predict(self, inputs: object) -> list[str | None]:
        """A prediction for each text, or for each row of a data set, data frame or list of dicts.

        An empty text gives None.
        """
        return [prediction for prediction, _ in self._answer(rows_of_objects(inputs, self._framing))]

    def predict_proba(self, inputs: object) -> np.ndarray:
        """[rows, labels], or [rows, most options] for multiple choice. An empty text gives NaN."""
        if self._framing.kind == "generation":
            raise BbtIptError("A generation task has no labels to give probabilities for. Use predict.")
        rows = [own for _, own in self._answer(rows_of_objects(inputs, self._framing))]
        width = max((len(own) for own in rows if own is not None), default=len(self.labels))
        padded = [np.full(width, np.nan) if own is None else np.pad(own, (0, width - len(own))) for own in rows]
        return np.array(padded).reshape(len(rows), width)

    def predict_file(
        self, source: str | Path, *, text_columns: str | Sequence[str] = (), encoding: str = "utf-8"
    ) -> LabelledRows:
        """The rows of a file, or the lines of standard input ("-"), each with its prediction.

        Nothing is predicted until the result is iterated, or `write(path)` or `json_lines()` is called on it.
        """
        columns = (text_columns,) if isinstance(text_columns, str) else tuple(text_columns)
        return LabelledRows(str(source), ReadOptions(columns, encoding=encoding), self._framing, self._answer)

    def save(self, folder: str | Path) -> Path:
        """Writes a run folder. One that holds anything already is refused."""
        with folders.filling(Path(folder)) as scratch:
            self._run.write(scratch)
        return Path(folder)

    @classmethod
    def load(cls, run: str | Path, **placement: Any) -> "Tuned":
        """Opens a run folder or hub repository. Takes `model`, `tokenizer`, `device`, `dtype` and `backend`."""
        return cls(read_run(run), Compute(**placement), Path(run) if Path(run).is_dir() else None)

    def export(self, folder: str | Path) -> Path:
        """Writes a PEFT adapter (prompt tuning or LoRA), with a card whose snippet needs only peft and transformers."""
        from bbt_ipt.inference.export import export_adapter

        return export_adapter(self._run, Path(folder), self._compute)

    def close(self) -> None:
        """Ends the connection to a server or cluster, if there is one."""
        self._compute.close()
        self.__dict__.pop("_predictor", None)

    def _answer(self, rows: Iterable[Row]) -> Iterator[Answer]:
        rows = iter(rows)
        while chunk := list(islice(rows, ROWS_AT_ONCE)):
            part = FramedRows(self._framing, tuple(row for row in chunk if row.text))
            answers = iter(self._answer_part(part) if part.rows else ())
            yield from (next(answers) if row.text else (None, None) for row in chunk)

    def _answer_part(self, rows: FramedRows) -> Iterable[Answer]:
        predictions, logits, _ = self._predictor(rows)
        return zip(predictions, softmax(logits, axis=-1) if logits.size else [None] * len(rows), strict=True)

    @cached_property
    def _predictor(self) -> Predictor:
        row, solution = find_method(self._run.record.method), self._run.solution
        if row.trains_weights and not solution.weights:
            raise BbtIptError("This fine-tuning run kept no weights. Repeat its sweep with --keep-weights.")
        if row.trains_weights and (self._compute.backend or self._compute.workers):
            raise BbtIptError("A fine-tuned model has weights of its own and runs here. Leave out --backend.")
        record = self._run.record
        return predictor_of(row, solution, ModelSource(self._compute, record.model, sentences=record.sentence_model))
