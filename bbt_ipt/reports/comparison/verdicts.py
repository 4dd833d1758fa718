"""What a comparison's figures come to, in sentences."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from bbt_ipt.core.errors import listed
from bbt_ipt.reports.comparison.reading import ComparedRun
from bbt_ipt.reports.comparison.tables import digits


def of_pair(runs: Sequence[tuple[ComparedRun, ComparedRun]], interval: Sequence[float] | None, on: str) -> str:
    """A search that never left its start gets no credit for where that start lies."""
    if not interval or interval[0] <= 0 <= interval[1]:
        return "no clear difference"
    ahead = [pair[interval[1] < 0] for pair in runs]
    name = ahead[0].name
    kept = sum(run.kept_start for run in ahead)
    if kept == len(ahead):
        return f"{name} kept its start; {'that start' if on == 'tuned' else 'its result'} is ahead"
    return f"{name} is better" + (f" (it kept its start in {kept} of {len(ahead)} runs)" if kept else "")


def of_group(figures: dict[str, Any]) -> str:
    whole = [row for row in figures["summary"] if row["slice"] == "all" and row["e_abs"] is not None]
    if not whole:
        return "No method has run on every task, so none can be ranked."
    best, *others = sorted(whole, key=lambda row: -row["e_abs"])
    lead = f"{best['method']} has the highest mean test score, {best['e_abs']:.{digits(figures)}f}"
    earned = _of_gain(best, digits(figures))
    if not others:
        return f"{lead}, and is the only method that has run on every task.{earned}"
    names = {best["method"], others[0]["method"]}
    pair = next((paired for paired in figures["paired"] if {paired["gradient_free"], paired["against"]} == names), None)
    judged = ""
    if pair:
        how = "Paired without the readout" if pair["on"] == "tuned" else "Paired"
        judged = f" {how}: {pair['verdict']}."
    return f"{lead}, against {others[0]['e_abs']:.{digits(figures)}f} for {others[0]['method']}.{judged}{earned}"


def _of_gain(row: dict[str, Any], places: int) -> str:
    if not row["gain"]:
        return ""
    said = f" Tuning with {row['method']} moved the untuned model's score by {row['gain']:+.{places}f}"
    if row["search_share"] == row["gain"]:
        return f"{said}."
    return f"{said}, of which the search's share is {row['search_share']:+.{places}f}."


def cautions(figures: dict[str, Any]) -> list[str]:
    said = []
    for method in figures["methods"]:
        cells = [cell for cell in figures["cells"] if cell["method"] == method]
        kept = [cell for cell in cells if cell["kept_start"]]
        if kept:
            said.append(_of_kept_starts(method, kept, sum(len(cell["seeds"]) for cell in cells), digits(figures)))
        harmed = [cell["task"] for cell in cells if cell["heavy_harm"]]
        if harmed:
            said.append(f"{method} met its reward only with heavy harm to the answers on {listed(harmed)}.")
        below = [cell["task"] for cell in cells if cell["below_majority"]]
        if below:
            said.append(f"{method} scores below the majority answer on {listed(below)}.")
    return said


def _of_kept_starts(method: str, cells: Sequence[dict[str, Any]], runs: int, places: int) -> str:
    lead = f"{method} kept its start in {sum(cell['kept_start'] for cell in cells)} of {runs} runs"
    tasks = listed(cell["task"] for cell in cells)
    of_starts = [cell["gain"] - cell["search_share"] for cell in cells if cell["gain"] is not None]
    if not any(of_starts):
        return f"{lead}, so tuning gained nothing there: {tasks}."
    gain = f"{fmean(of_starts):+.{places}f}"
    return f"{lead}: {tasks}. That start is itself {gain} on the untuned model, and the search added nothing to it."
