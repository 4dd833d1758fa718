"""A tuned model, as users hold it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.placement import Placement
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.files import Arrays
from bbt_ipt.core.progress import log
from bbt_ipt.core.records import Decoding
from bbt_ipt.inference.answering import Answer, Answerer
from bbt_ipt.inference.baked_evaluation import of_a_baked_run
from bbt_ipt.inference.evaluation import Evaluation
from bbt_ipt.inference.labelled_rows import LabelledRows
from bbt_ipt.inference.openai_protocol import ChatRequest
from bbt_ipt.inference.replying import Piece, Replier, Reply
from bbt_ipt.measures.metrics import RECOVERED, REWARD
from bbt_ipt.store import folders
from bbt_ipt.store.runs import Run, Solution, read_document, read_run
from bbt_ipt.store.summary import summary_of
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.objects import Labelled
from bbt_ipt.tasks.prompts import questions_of
from bbt_ipt.tasks.task import Row
from bbt_ipt.tasks.to_evaluate import labelled_table, rows_to_evaluate
from bbt_ipt.tasks.unlabelled import rows_of_objects
from bbt_ipt.tuning.rewards.calling import Rewards


class Tuned:
    """The result of `tune`, `baseline` or `load`. The model is loaded when it is first needed."""

    def __init__(
        self, run: Run, compute: Compute, folder: Path | None = None, test_rows: Sequence[Row] = (), **answering: Any
    ) -> None:
        self._run = run
        self._compute = compute
        self._test_rows = test_rows
        self._answering = answering
        self._answerer = Answerer(run, compute, **answering)
        self._framing = run.record.framing
        self.folder = folder
        """Where the run is saved, if it is."""

    def __repr__(self) -> str:
        record = self._run.record
        score = "" if record.test_score is None else f": {record.metric} {record.shown(record.test_score)}"
        return f"<Tuned {record.task} by {record.method}{score}>"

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

    def summary(self) -> list[str]:
        """A few plain lines: the score, what each part earned, and the cost."""
        return summary_of(self._run)

    def predict(self, inputs: object, *, abstain: float | None = None) -> list[str | None]:
        """A prediction for each text, or for each row of a data set, data frame or list of dicts.

        An empty text gives None. So do the least sure rows with `abstain`, the share of ordinary rows to decline.
        """
        given = list(map(self._answerer.fields(abstain=abstain), self._answers(inputs)))
        cut = sum(bool(answer.get("cut")) for answer in given)
        if cut:
            log.warning("The limit of tokens cut %d of the answers. load(..., max_new_tokens=N) allows more.", cut)
        return [answer["prediction"] for answer in given]

    def chat(self, messages: str | Sequence[dict[str, Any]], *, untuned: bool = False) -> Iterator[str]:
        """The reply to a text or to OpenAI-style messages, piece by piece as it is written.

        With `untuned` it is the reply of the model as it was. A conversation past the context loses its oldest turns.
        """
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        pieces: deque[Piece] = deque()
        replier = Replier(self._answerer, is_tuned=not untuned, may_shorten=True)
        decoding = Decoding(self._answerer.framing.max_new_tokens)
        replier.ask(Reply(ChatRequest(messages=turns).row(), decoding, (), pieces.append))
        while not replier.is_idle:
            replier.advance()
            while pieces:
                piece = pieces.popleft()
                if isinstance(piece, Exception):
                    raise piece
                if isinstance(piece, str):
                    yield piece
                elif piece.reason == "length":
                    log.warning("An answer was cut at the limit of tokens. --max-new-tokens allows more.")

    def predict_proba(self, inputs: object) -> np.ndarray:
        """[rows, labels], or [rows, most options] for multiple choice. An empty text gives NaN."""
        if self._framing.kind == "generation":
            raise BbtIptError("A generation task has no labels to give probabilities for. Use predict.")
        rows = [answer.probabilities for answer in self._answers(inputs)]
        width = max((len(row) for row in rows if row is not None), default=len(self.labels))
        padded = [np.full(width, np.nan) if row is None else np.pad(row, (0, width - len(row))) for row in rows]
        return np.array(padded).reshape(len(rows), width)

    def predict_file(
        self,
        source: str | Path,
        *,
        text_columns: str | Sequence[str] = (),
        encoding: str = "utf-8",
        header: bool = True,
        top_k: int | None = None,
        abstain: float | None = None,
    ) -> LabelledRows:
        """The rows of a file, or the lines of standard input ("-"), each with its prediction.

        Nothing is predicted until the result is iterated, or `write(path)` or `json_lines()` is called on it.
        """
        options = ReadOptions(cast(Any, text_columns), encoding=encoding, header=header)
        return LabelledRows(str(source), options, self._answerer, top_k=top_k, abstain=abstain)

    def evaluate(
        self,
        data: object = None,
        labels: object = None,
        *,
        text_columns: str | Sequence[str] = (),
        label_column: str | None = None,
        encoding: str = "utf-8",
        header: bool = True,
    ) -> Evaluation:
        """Scores labelled rows, in any form that `tune` takes. A baked run takes questions, or shows its own."""
        options = ReadOptions(
            cast(Any, text_columns),
            label_column,
            encoding=encoding,
            header=header,
            for_reward=bool(self._answerer.rewards),
        )
        record = self._run.record
        if record.metric == RECOVERED:
            questions = () if data is None else questions_of(data, options)
            return of_a_baked_run(self._answerer, questions, self._kept_files(data))
        if data is None:
            raise BbtIptError("Only a baked run can be evaluated without rows. Give a file of them.")
        if record.metric == REWARD and not self._answerer.rewards:
            raise BbtIptError(
                "A saved run never runs code or opens files by itself. Name its rewards again with --reward."
            )
        table = labelled_table(Labelled(data, labels) if labels is not None else data, record.framing, options)
        return Evaluation.of(
            self._answerer,
            *rows_to_evaluate(table, record.framing, options, record.rows.label_column),
            kept_files=self._kept_files(data),
        )

    def save(self, folder: str | Path) -> Path:
        """Writes a run folder. One that holds anything already is refused."""
        with folders.filling(Path(folder)) as scratch:
            self._run.write(scratch)
        return Path(folder)

    @classmethod
    def load(cls, run: str | Path, **placement: Any) -> "Tuned":
        """Opens a run folder or hub repository. It takes the keywords of `bbt_ipt.load`."""
        saved = read_run(run)
        answering = {"max_new_tokens": placement.pop("max_new_tokens", None)}
        reward, weights = (placement.pop(name, None) for name in ("reward", "reward_weights"))
        if reward:
            rewards = Rewards.given(reward, weights)
            then = [one.weight for one in saved.record.rewards]
            same_count = weights is None and len(then) == len(rewards.names)
            answering["rewards"] = replace(rewards, weights=tuple(then)) if same_count else rewards
        return cls(
            saved,
            Compute.for_run(saved.record.model, **placement),
            Path(run) if Path(run).is_dir() else None,
            **answering,
        )

    def export(self, folder: str | Path, *, format: str = "peft", test: object = None) -> Path:
        """Writes a PEFT adapter, a "merged" model, or a "gguf" LoRA, which is one file. It is tried, and has a card.

        For labels, an adapter's card scores the ordinary `generate` on the run's test rows, or else on `test`.
        """
        from bbt_ipt.inference.exporting import export_run

        rows = self._test_rows
        if test is not None:
            record = self._run.record
            options = ReadOptions()
            table = labelled_table(test, record.framing, options)
            rows = rows_to_evaluate(table, record.framing, options, record.rows.label_column)[0]
        return export_run(self._run, format, Path(folder), self._compute, rows)

    def close(self) -> None:
        """Ends the connection to a server or cluster, if there is one."""
        self._compute.close()
        self._answerer = Answerer(self._run, self._compute, **self._answering)

    def check_output(self, path: str | Path, data: object = None) -> None:
        """Refuses a file name under which `data`, or anything of the run's, would be lost."""
        folders.check_replaceable(Path(path), self._kept_files(data))

    def _kept_files(self, data: object) -> list[Path]:
        return [*self._run.source_files, *([Path(data)] if isinstance(data, str | Path) else [])]

    def _answers(self, inputs: object) -> Iterator[Answer]:
        return self._answerer.answers(rows_of_objects(inputs, self._framing))

    def __reduce__(self) -> tuple:
        """Only plain data, so that it opens in later releases. A model that was named is loaded again."""
        placement = dict(vars(self._compute.placement))
        return type(self)._unpickle, (self._run.document, self._run.solution.arrays(), placement, self.folder)

    @classmethod
    def _unpickle(cls, written: dict[str, Any], arrays: Arrays, placement: dict[str, Any], folder: Path) -> "Tuned":
        record, document = read_document(Path("The pickled run"), written)
        known = {field.name: placement[field.name] for field in fields(Placement) if field.name in placement}
        return cls(Run(record, document, Solution.read(record, arrays)), Compute(**known), folder)
