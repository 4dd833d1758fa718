"""What a comparison's figures come to, in sentences."""

from collections.abc import Sequence
from typing import Any

from bbt_ipt.core.errors import listed
from bbt_ipt.reports.comparison.reading import ComparedRun
from bbt_ipt.reports.comparison.tables import digits


def of_pair(runs: Sequence[tuple[ComparedRun, ComparedRun]], interval: Sequence[float] | None, on: str) -> str:
    """A search that never left its start gets no credit for where that start lies."""
    if not interval or interval[0] <= 0 <= interval[1]:
        return "no clear difference"
    ahead = [pair[interval[1] < 0] for pair in runs]
    name, kept = ahead[0].name, sum(run.kept_start for run in ahead)
    if kept == len(ahead):
        return f"{name} kept its start; {'that start' if on == 'tuned' else 'its result'} is ahead"
    return f"{name} is better" + (f" (it kept its start in {kept} of {len(ahead)} runs)" if kept else "")


def of_group(figures: dict[str, Any]) -> str:
    whole = [row for row in figures["summary"] if row["slice"] == "all" and row["e_abs"] is not None]
    if not whole:
        return "No method has run on every task, so none can be ranked."
    best, *others = sorted(whole, key=lambda row: -row["e_abs"])
    lead = f"{best['method']} has the highest mean test score, {best['e_abs']:.{digits(figures)}f}"
    if not others:
        return f"{lead}, and is the only method that has run on every task."
    names = {best["method"], others[0]["method"]}
    pair = next((own for own in figures["paired"] if {own["gradient_free"], own["against"]} == names), None)
    judged = f" Paired{' without the readout' * (pair['on'] == 'tuned')}: {pair['verdict']}." if pair else ""
    return f"{lead}, against {others[0]['e_abs']:.{digits(figures)}f} for {others[0]['method']}.{judged}"


def cautions(figures: dict[str, Any]) -> list[str]:
    said = []
    for method in figures["methods"]:
        cells = [cell for cell in figures["cells"] if cell["method"] == method]
        if kept := [cell for cell in cells if cell["kept_start"]]:
            count, runs = sum(cell["kept_start"] for cell in kept), sum(len(cell["seeds"]) for cell in cells)
            tasks = listed(cell["task"] for cell in kept)
            said.append(f"{method} kept its start in {count} of {runs} runs, so tuning gained nothing there: {tasks}.")
        if below := [cell["task"] for cell in cells if cell["below_majority"]]:
            said.append(f"{method} scores below the majority answer on {listed(below)}.")
    return said
