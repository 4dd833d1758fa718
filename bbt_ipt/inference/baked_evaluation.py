"""How a baked run does: against the prompted model on some questions, and line by line of its prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.inference.evaluation import SHOWN_PAIRS, Evaluation
from bbt_ipt.measures import metrics
from bbt_ipt.store.findings import Baked, ThreeAnswers
from bbt_ipt.tasks.shots import is_among
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning.baking.lessons import ANSWER_TOKENS, answered_by_the_teacher
from bbt_ipt.tuning.objectives.divergence import divergences, share_recovered

_LEAST_SHARE = 50.0
"""A question on which less of the effect is recovered is listed."""


def of_a_baked_run(answerer: Answerer, questions: Sequence[Row], kept_files: Sequence[Path]) -> Evaluation:
    """Without questions, it shows what the run found on its own."""
    record = answerer.record
    baked = answerer.run.baked
    if baked is None:
        raise BbtIptError("An export does not hold the prompt, which this needs. Evaluate the run's own folder.")
    about: dict[str, Any] = {
        "task": record.task,
        "metric": record.metric,
        "rows": record.rows.test,
        "score": record.test_score,
        "interval": metrics.interval(record.metric, record.test_resamples, record.rows.test),
        "fitted": 0,
        "wrong": 0,
        "labels": [],
        "confused": [],
        "tokens_saved": record.tokens_saved,
        "lines": [{"line": line, "status": status} for line, status in baked.lines],
    }
    wrong: list[dict[str, Any]] = []
    if questions:
        figures, wrong, answers = _on_questions(answerer, baked, questions)
        about |= figures
        baked = baked.model_copy(update={"answers": answers})
    about["findings"] = [f"{record.tokens_saved:,} tokens are saved in each request.", *baked.status_lines()]
    if record.harm:
        about["harm"] = record.harm.line()
        about["findings"].append(about["harm"])
    pairs = [
        {"text": one.question, "before": one.bare, "after": one.baked, "reference": one.prompted}
        for one in baked.answers
    ]
    return Evaluation(about, wrong, Counter(), pairs, kept_files)


def _on_questions(
    answerer: Answerer, baked: Baked, questions: Sequence[Row]
) -> tuple[dict[str, Any], list[dict[str, Any]], list[ThreeAnswers]]:
    backend = answerer.untuned_backend
    tuned = answerer.plain_predictor
    assert tuned
    framing = replace(answerer.framing, max_new_tokens=answerer.record.config.get("max_new_tokens") or ANSWER_TOKENS)
    rows = FramedRows(framing, tuple(answered_by_the_teacher(backend, baked.prompt, framing, questions)))
    before = divergences(backend, Prompts.none(backend.info.hidden_size), rows)
    after = divergences(tuned.backend, tuned.adaptation, rows)
    predictions = tuned(rows).predictions
    resamples = metrics.bootstrap(lambda some: share_recovered(after[some], before[some]), len(rows))
    wrong = [
        {"row": n + 1, "text": row.text, "label": row.outputs[0], "prediction": predictions[n], "confidence": None}
        for n, row in enumerate(rows.rows)
        if share_recovered(after[n, None], before[n, None]) < _LEAST_SHARE
    ]
    figures = {
        "rows": len(rows),
        "score": share_recovered(after, before),
        "interval": metrics.interval(metrics.RECOVERED, resamples, len(rows)),
        "fitted": sum(is_among(row, set(answerer.run.trained_on)) for row in questions),
        "wrong": len(wrong),
    }
    bare = answerer.untuned_answers(questions[:SHOWN_PAIRS], framing)
    answers = [
        ThreeAnswers(question=row.text, bare=untuned, prompted=row.outputs[0], baked=prediction)
        for row, untuned, prediction in zip(rows.rows, bare, predictions, strict=False)
    ]
    return figures, wrong, answers
