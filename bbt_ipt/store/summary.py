"""A run in a few plain lines."""

from bbt_ipt.measures.metrics import RECOVERED, interval
from bbt_ipt.store.findings import quoted
from bbt_ipt.store.run_record import RunRecord
from bbt_ipt.store.runs import Run
from bbt_ipt.store.verdict import caveat_lines, verdict_lines


def summary_of(run: Run) -> list[str]:
    record = run.record
    shown = run.record.shown
    lines = _headline(record) + verdict_lines(record)
    lines += [f"The reward {one.name} went from {shown(one.untuned)} to {shown(one.tuned)}." for one in record.rewards]
    if run.baked:
        lines += run.baked.answer_lines() + run.baked.status_lines()
    for example in run.examples:
        titles = ("Prompt:", "Before:", "After: ")
        lines += [f"  {title} {quoted(text)}" for title, text in zip(titles, example, strict=True)]
    lines += caveat_lines(record) + record.notes
    if record.weakest_labels:
        weakest = ", ".join(f"{label} ({f1:.0f})" for label, f1 in record.weakest_labels.items())
        lines.append(f"Weakest labels by F1: {weakest}.")
    return [*lines, _cost(record)]


def _headline(record: RunRecord) -> list[str]:
    if record.test_score is None:
        return []
    rows = record.rows.test
    shown = record.shown
    low, high = interval(record.metric, record.test_resamples or [record.test_score], max(1, rows))
    how = f"(95% interval {shown(low)} to {shown(high)}), by {record.method} with {record.model.name}."
    if record.metric != RECOVERED:
        return [f"{record.task}: {record.metric} {shown(record.test_score)} on {rows} test rows {how}"]
    return [
        f"{record.task}: {shown(record.test_score)}% of the prompt's effect is recovered on {rows} new questions {how}",
        f"{record.tokens_saved:,} tokens are saved in each request.",
    ]


def _cost(record: RunRecord) -> str:
    cost = record.cost
    spent = "1 evaluation" if cost.evaluations == 1 else f"{cost.evaluations:,} evaluations"
    spent = f"{cost.answers:,} answers" if cost.answers else spent
    memory = f"{cost.peak_memory_mb:,.0f} MB"
    if 0 < cost.own_memory_mb < cost.peak_memory_mb:
        memory += f", or {cost.own_memory_mb:,.0f} MB apart from mapped files"
    return (
        f"{spent} on {record.rows.fitted or record.rows.train} rows; {cost.forward_examples:,} forward and "
        f"{cost.backward_examples:,} backward examples; {cost.seconds:.0f} s, {memory}."
    )
