"""A tuned model, as users hold it."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from bbt_ipt import folders
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.compute import Compute
from bbt_ipt.errors import BbtIptError
from bbt_ipt.evaluation import calibrated
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.predictors import ROWS_AT_ONCE, Predictor, ProbePredictor, PromptPredictor, decide, private_copy
from bbt_ipt.records import ModelInfo
from bbt_ipt.runs import Run, read_run
from bbt_ipt.tasks.task import Framing, Part, Row
from bbt_ipt.tasks.unlabelled import rows_of_objects

Answer = tuple[str | None, np.ndarray | None]
"""A prediction and its candidates' probabilities. An empty row has neither."""


class Tuned:
    """The result of `tune`, `baseline` or `load`. The model is loaded when it is first needed."""

    def __init__(self, run: Run, compute: Compute, folder: Path | None = None) -> None:
        self._run, self._compute = run, compute
        self._framing = Framing.from_json(run.record["framing"])
        self.folder = folder
        """Where the run is saved, if it is."""

    def __repr__(self) -> str:
        record = self.record
        return f"<Tuned {record['task']} by {record['method']}: {record['metric']} {record['test_score']:.1f}>"

    @property
    def record(self) -> dict[str, Any]:
        """Scores, cost, history and configuration: what run.json holds."""
        return self._run.record

    @property
    def labels(self) -> list[str]:
        """The labels, in the order of `predict_proba`'s columns. Empty unless the task is classification."""
        return list(self._framing.labels)

    @property
    def prompt(self) -> np.ndarray:
        """The soft prompt, [tokens, hidden]."""
        return self._run.prompt.copy()

    def predict(self, inputs: Any) -> list[str | None]:
        """A prediction for each text, or for each row of a data set, data frame or list of dicts.

        An empty text gives None.
        """
        return [prediction for prediction, _ in self._answer(rows_of_objects(inputs, self._framing))]

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """[rows, labels], or [rows, most options] for multiple choice. An empty text gives NaN."""
        if self._framing.kind == "generation":
            raise BbtIptError("A generation task has no labels to give probabilities for. Use predict.")
        rows = [own for _, own in self._answer(rows_of_objects(inputs, self._framing))]
        width = max((len(own) for own in rows if own is not None), default=len(self.labels))
        padded = [np.full(width, np.nan) if own is None else np.pad(own, (0, width - len(own))) for own in rows]
        return np.array(padded).reshape(len(rows), width)

    def save(self, folder: str | Path) -> Path:
        """Writes a run folder. One that holds anything already is refused."""
        folders.check_free(Path(folder))
        self._run.write(Path(folder))
        return Path(folder)

    @classmethod
    def load(cls, run: str | Path, **placement: Any) -> "Tuned":
        """Opens a run folder or hub repository. Takes `model`, `tokenizer`, `device`, `dtype` and `backend`."""
        return cls(read_run(run), Compute(**placement), Path(run) if Path(run).is_dir() else None)

    def export(self, folder: str | Path) -> Path:
        """Writes a PEFT prompt-tuning adapter, with a card whose snippet needs only peft and transformers."""
        from bbt_ipt.export import export_adapter

        return export_adapter(self._run, Path(folder), self._compute)

    def close(self) -> None:
        """Ends the connection to a server or cluster, if there is one."""
        self._compute.close()
        self.__dict__.pop("_predictor", None)

    def _answer(self, rows: Iterable[Row]) -> Iterator[Answer]:
        rows = iter(rows)
        while chunk := list(islice(rows, ROWS_AT_ONCE)):
            part = Part(self._framing, tuple(row for row in chunk if row.text))
            answers = iter(self._answer_part(part) if part.rows else ())
            yield from (next(answers) if row.text else (None, None) for row in chunk)

    def _answer_part(self, part: Part) -> Iterable[Answer]:
        raw, calibration = self._predictor.raw(part), self._predictor.calibration
        predictions = decide(part, raw, calibration)
        if isinstance(raw, list):
            return [(prediction, None) for prediction in predictions]
        return zip(predictions, softmax(calibrated(raw, calibration), axis=-1), strict=True)

    @cached_property
    def _predictor(self) -> Predictor:
        record, weights, name = self.record, self._run.weights, self.record["model"]["name"]
        if record["method"] == "embedding-probe":
            encoder = SentenceEncoder(name, self._compute.device)
            self._check_model(encoder.info)
            return ProbePredictor(encoder, weights)
        prompt = torch.tensor(self._run.prompt)
        if record["method"] == "fine-tuning":
            return PromptPredictor(self._fine_tuned(name, weights), prompt, record["calibration"])
        backend = self._compute.forward_only(name)
        self._check_model(backend.info)
        return PromptPredictor(backend, prompt, record["calibration"])

    def _fine_tuned(self, name: str, weights: Mapping[str, np.ndarray]) -> LocalBackend:
        if not weights:
            raise BbtIptError("This fine-tuning run kept no weights. Repeat its sweep with --keep-weights.")
        if self._compute.backend or self._compute.workers:
            raise BbtIptError("A fine-tuned model has weights of its own and runs here. Leave out --backend.")
        self._check_model(self._compute.local(name).info)
        model = private_copy(self._compute.local(name))
        model.model.load_state_dict({key: torch.tensor(array) for key, array in weights.items()}, strict=False)
        return LocalBackend(model)

    def _check_model(self, info: ModelInfo) -> None:
        if info.fingerprint != self.record["model"]["fingerprint"]:
            raise BbtIptError(
                f"This run was tuned for {self.record['model']['name']}, and the weights of {info.name} are "
                "not those. Name the right model with --model."
            )
