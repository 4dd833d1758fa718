"""What a run has earned. The summary, `compare`, the pages and the cards all take it from here.

A gain is always counted from the untuned model. The search's share is what it added to its start.
"""

from typing import NamedTuple

from bbt_ipt.store.run_record import Gain, Ladder, RunRecord


class Earned(NamedTuple):
    gain: float
    """Without the readout."""
    of_the_search: float


def earned(ladder: Ladder | None) -> Earned | None:
    """None for a method that reads no language model."""
    if ladder is None or ladder.untuned is None:
        return None
    start = ladder.untuned if ladder.start is None else ladder.start
    return Earned(ladder.tuned - ladder.untuned, ladder.tuned - start)


def verdict_lines(record: RunRecord) -> list[str]:
    """They claim no gain that the test rows can't tell from noise."""
    ladder = record.ladder
    parts = earned(record.ladder)
    shown = record.shown
    if ladder is None or parts is None:
        return []

    def judged(points: float, part: str, on: str) -> str:
        gain = record.gains.get(part)
        return f"{shown(points, '+')} on {on}" + (f", {_in_words(gain, record)}" if gain else "")

    tunes = len(record.history) > 1 or record.subspace is not None or parts.gain != 0
    tuning = "search" if record.subspace else "method"
    calibrated = ", calibrated" if record.calibration else ""
    lines = [f"The untuned model scores {shown(ladder.untuned)}{calibrated}."]
    if tunes:
        who = "The result" if ladder.untuned_readout is None else f"The {tuning} alone"
        lines.append(f"{who} scores {shown(ladder.tuned)}: {judged(parts.gain, 'search', 'the untuned model')}.")
    if tunes and parts.of_the_search != parts.gain:
        share = judged(parts.of_the_search, "search_over_start", "the start")
        lines.append(f"The start, before any search, scores {shown(ladder.start)}. The {tuning}'s share is {share}.")
    if ladder.untuned_readout is None or ladder.untuned is None or record.test_score is None:
        return lines if tunes else []
    of_the_readout = judged(ladder.untuned_readout - ladder.untuned, "readout", "the untuned model")
    lines.append(f"The readout alone scores {shown(ladder.untuned_readout)}: {of_the_readout}.")
    if tunes and record.search_weight == 0:
        lines.append(f"The result is the readout alone, since the dev rows show no gain from adding the {tuning}.")
    elif tunes:
        of_the_mix = judged(record.test_score - ladder.untuned_readout, "search_over_readout", "the readout alone")
        lines.append(f"The result mixes the two, and scores {shown(record.test_score)}: {of_the_mix}.")
    return lines


def _in_words(gain: Gain, record: RunRecord) -> str:
    if gain.points > 0 and record.harm and record.harm.is_heavy:
        return "but only with heavy harm to the answers"
    if gain.beyond_noise:
        return "a real gain" if gain.points > 0 else "a real loss"
    return f"which is within noise on {record.rows.test} test rows" if gain.points else "which is within noise"


def caveat_lines(record: RunRecord) -> list[str]:
    """What a score alone would hide."""
    lines = []
    if record.exact_match is not None:
        lines.append(exact_match_line(record.exact_match))
    if record.json_scores:
        lines += record.json_scores.lines()
    if record.cut_answers:
        lines.append(
            f"{record.cut_answers} of the test answers were cut at {record.framing.max_new_tokens} tokens, "
            "and were scored as they were cut."
        )
    if record.harm:
        lines.append(record.harm.line())
    return lines


def exact_match_line(share: float) -> str:
    return f"The exact match is {share:.0f}%."
