"""A run in a few plain lines. They claim no gain that the test rows can't tell from noise."""

from bbt_ipt.measures.metrics import interval
from bbt_ipt.store.run_record import Ladder, RunRecord
from bbt_ipt.store.runs import Run

_SHOWN_CHARACTERS = 160


def summary_of(run: Run) -> list[str]:
    record, lines = run.record, []
    rows, cost, shown = record.rows, record.cost, record.shown
    if record.ladder and record.test_score is not None:
        low, high = interval(record.metric, record.test_resamples or [record.test_score], max(1, rows.test))
        lines.append(
            f"{record.task}: {record.metric} {shown(record.test_score)} on {rows.test} test rows "
            f"(95% interval {shown(low)} to {shown(high)}), by {record.method} with {record.model.name}."
        )
        lines += _parts(record, record.ladder)
    lines += [f"The reward {one.name} went from {shown(one.untuned)} to {shown(one.tuned)}." for one in record.rewards]
    for example in run.examples:
        lines += [
            f"  {title} {_quoted(text)}" for title, text in zip(("Prompt:", "Before:", "After: "), example, strict=True)
        ]
    if record.content_kept is not None:
        lines.append(
            f"On ordinary requests, {record.content_kept:.0%} of its words are in the untuned model's answer too."
        )
    lines += record.notes
    if weakest := record.weakest_labels:
        lines.append(f"Weakest labels by F1: {', '.join(f'{label} ({f1:.0f})' for label, f1 in weakest.items())}.")
    spent = (
        f"{cost.answers:,} answers"
        if cost.answers
        else f"{cost.evaluations:,} evaluation{'s' * (cost.evaluations != 1)}"
    )
    lines.append(
        f"{spent} on {rows.train} rows; {cost.forward_examples:,} forward and {cost.backward_examples:,} backward "
        f"examples; {cost.seconds:.0f} s, {cost.peak_memory_mb:,.0f} MB."
    )
    return lines


def _quoted(text: str) -> str:
    """Line breaks and control characters are spelled out. The end is shown, since a style may lie there."""
    half = _SHOWN_CHARACTERS // 2
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}")


def _parts(record: RunRecord, ladder: Ladder) -> list[str]:
    if ladder.untuned is None:
        return []

    def scores(who: str, score: float | None, part: str, other: str = "the untuned model") -> str:
        if (gain := record.gains.get(part)) is None:
            return f"{who} scores {record.shown(score)}."
        verdict = f"a real {'gain' if gain.points > 0 else 'loss'}" if gain.beyond_noise else "which is within noise"
        return f"{who} scores {record.shown(score)}: {record.shown(gain.points, '+')} on {other}, {verdict}."

    tunes = len(record.history) > 1 or bool(record.z) or ladder.tuned != ladder.untuned
    tuning = "search" if record.z else "method"
    who = f"The {tuning}{' alone' * (ladder.untuned_readout is not None)}"
    lines = [f"The untuned model scores {record.shown(ladder.untuned)}{', calibrated' * bool(record.calibration)}."]
    if ladder.start not in (None, ladder.untuned):
        lines.append(scores("The start, before any search,", ladder.start, "start"))
        lines += [scores(who, ladder.tuned, "search_over_start", "the start")] * tunes
    elif tunes:
        lines.append(scores(who, ladder.tuned, "search"))
    if ladder.untuned_readout is None:
        return lines if len(lines) > 1 else []
    lines.append(scores("The readout alone", ladder.untuned_readout, "readout"))
    if tunes and record.search_weight == 0:
        lines.append(f"The result is the readout alone, since the dev rows show no gain from adding the {tuning}.")
    elif tunes:
        lines.append(
            scores("The result mixes the two, and", record.test_score, "search_over_readout", "the readout alone")
        )
    return lines
