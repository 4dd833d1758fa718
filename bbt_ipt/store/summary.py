"""A run's record in a few plain lines. They claim no gain that the test rows can't tell from noise."""

import numpy as np

from bbt_ipt.store.run_record import Gain, Ladder, RunRecord


def summary_of(record: RunRecord) -> list[str]:
    rows, cost = record.rows, record.cost
    lines = []
    if record.ladder and record.test_score is not None:
        low, high = np.percentile(record.test_resamples or [record.test_score], [2.5, 97.5])
        lines.append(
            f"{record.task}: {record.metric} {record.test_score:.1f} on {rows.test} test rows "
            f"(95% interval {low:.1f} to {high:.1f}), by {record.method} with {record.model.name}."
        )
        lines += _parts(record, record.ladder)
    lines += record.notes
    if weakest := record.weakest_labels:
        lines.append(f"Weakest labels by F1: {', '.join(f'{label} ({f1:.0f})' for label, f1 in weakest.items())}.")
    lines.append(
        f"{cost.evaluations:,} evaluation{'s' * (cost.evaluations != 1)} on {rows.train} rows; "
        f"{cost.forward_examples:,} forward and {cost.backward_examples:,} backward examples; "
        f"{cost.seconds:.0f} s, {cost.peak_memory_mb:,.0f} MB."
    )
    return lines


def _parts(record: RunRecord, ladder: Ladder) -> list[str]:
    if ladder.untuned is None:
        return []
    gains, tunes = record.gains, len(record.history) > 1 or bool(record.z) or ladder.tuned != ladder.untuned
    tuning = "search" if record.z else "tuned model"
    lines = [f"The untuned model scores {ladder.untuned:.1f}{', calibrated' * bool(record.calibration)}."]
    if ladder.start not in (None, ladder.untuned):
        lines.append(f"The start scores {ladder.start:.1f}{_against(gains.get('start'), 'the untuned model')}.")
        verdict = _against(gains.get("search_over_start"), "the start")
    else:
        verdict = _against(gains.get("search"), "the untuned model")
    if tunes:
        alone = " alone" * (ladder.untuned_readout is not None)
        lines.append(f"The {tuning}{alone} scores {ladder.tuned:.1f}{verdict}.")
    if ladder.untuned_readout is None:
        return lines if len(lines) > 1 else []
    lines.append(
        f"The readout alone scores {ladder.untuned_readout:.1f}{_against(gains.get('readout'), 'the untuned model')}."
    )
    if tunes and record.search_weight == 0:
        lines.append(f"The result is the readout alone, since the dev rows show no gain from adding the {tuning}.")
    elif tunes:
        both = _against(gains.get("search_over_readout"), "the readout alone")
        lines.append(f"The result mixes the two, and scores {record.test_score:.1f}{both}.")
    return lines


def _against(gain: Gain | None, other: str) -> str:
    if gain is None:
        return ""
    verdict = f"a real {'gain' if gain.points > 0 else 'loss'}" if gain.beyond_noise else "which is within noise"
    return f": {gain.points:+.1f} on {other}, {verdict}"
