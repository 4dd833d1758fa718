"""A comparison's figures as tables of plain text, which every output format then escapes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from bbt_ipt.reports.comparison.reading import COSTS, RUNGS

_NO_FIGURE = "n/a"


class ReportTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    best: frozenset[tuple[int, int]] = frozenset()
    """The cells to set in bold, by row and column."""


def number(value: float | None, pattern: str = "{:.1f}") -> str:
    return _NO_FIGURE if value is None else pattern.format(value)


def digits(group: dict[str, Any]) -> int:
    """A reward is usually between 0 and 1."""
    return 1 + any(task["metric"] == "reward" for task in group["tasks"])


def with_spread(mean: float | None, spread: float | None, places: int = 1) -> str:
    return "missing" if mean is None else f"{mean:.{places}f}" + ("" if spread is None else f" ± {spread:.{places}f}")


def _highest(values: Iterable[float | None], places: int) -> list[int]:
    """By what is shown. A lone figure is the best of nothing."""
    shown = {place: round(value, places) for place, value in enumerate(values) if value is not None}
    return [place for place, value in shown.items() if value == max(shown.values())] if len(shown) > 1 else []


def tables_of(group: dict[str, Any]) -> Iterator[ReportTable]:
    return map(_without_empty_columns, _all_tables(group))


def _without_empty_columns(table: ReportTable) -> ReportTable:
    """Many figures exist only for labels, or only beside a certain baseline."""
    kept = [column for column in range(len(table.header)) if {row[column] for row in table.rows} != {_NO_FIGURE}]
    return table._replace(
        header=[table.header[column] for column in kept],
        rows=[[row[column] for column in kept] for row in table.rows],
        best=frozenset((row, kept.index(column)) for row, column in table.best),
    )


def _all_tables(group: dict[str, Any]) -> Iterator[ReportTable]:
    yield _scores(group)
    # A slice that holds every task says nothing new, so it only adds to the first table's title.
    whole = [label for label, tasks in group["slices"].items() if tasks == group["slices"]["all"]]
    yield _summary(group, "all", ", ".join(whole))
    yield from (_summary(group, label, label) for label in group["slices"] if label not in whole)
    if any(row["ladder"]["untuned"] is not None for row in group["summary"]):
        yield _ladder(group)
    if any(pair["shown"] for pair in group["paired"]):
        yield _paired(group)
    yield _cost(group)
    if group["gap"]:
        yield _gap(group)


def _scores(group: dict[str, Any]) -> ReportTable:
    cells = {(cell["task"], cell["method"]): cell for cell in group["cells"]}

    def show(cell: dict[str, Any]) -> str:
        missing = ", ".join(map(str, cell["missing_seeds"])) if cell["seeds"] else ""
        marks = [f"seed {missing} missing"] if missing else []
        if cell["below_majority"]:
            marks.append("below majority")
        kept = cell["kept_start"]
        if kept:
            seeds = len(cell["seeds"])
            marks.append(f"kept its start {kept}/{seeds}" if seeds > 1 else "kept its start")
        return with_spread(cell["mean"], cell["spread"], digits(group)) + (f" ({', '.join(marks)})" if marks else "")

    rows = [
        [
            task["task"] + (" (seen)" if task["seen"] else ""),
            task["metric"] or "",
            number(task["majority_score"]),
            *(show(cells[task["task"], method]) for method in group["methods"]),
        ]
        for task in group["tasks"]
    ]
    note = "Mean ± standard deviation over seeds."
    if any(task["majority_score"] is not None for task in group["tasks"]):
        note += " Majority always answers the commonest test label."
    header = ["task", "metric", "majority", *group["methods"]]
    best = frozenset(
        (row, header.index("majority") + 1 + column)
        for row, task in enumerate(group["tasks"])
        for column in _highest((cells[task["task"], method]["mean"] for method in group["methods"]), digits(group))
    )
    return ReportTable(f"Test scores: {group['title']}", header, rows, note, best)


def _summary(group: dict[str, Any], label: str, shown: str) -> ReportTable:
    summaries = [row for row in group["summary"] if row["slice"] == label]
    rows = [
        [
            row["method"],
            f"{row['tasks']}/{row['of_tasks']}",
            with_spread(row["e_abs"], row["spread"], digits(group)),
            number(row["e_abs_uncalibrated"], f"{{:.{digits(group)}f}}"),
            *(number(row[key], "{:.0f}%") for key in ("e_rel", "e_rel_fine_tuning", "gain_recovered")),
        ]
        for row in summaries
    ]
    header = ["method", "tasks", "E_abs", "calibration off", "E_rel", "E_rel (fine-tuning)", "gain recovered"]
    note = ""
    if label == "all" and all(row["gain_recovered"] is None for row in summaries):
        note = "E_rel and gain need prompt-tuning runs; gain also needs zero-shot, at least a point below them."
    for key, name in (("e_rel_left_out", "prompt tuning"), ("e_rel_fine_tuning_left_out", "fine-tuning")):
        left_out = max(row[key] for row in summaries)
        if left_out:
            note += f" E_rel leaves out {left_out} of the tasks, on which {name} scores about zero."
    if any(row["kept_start"] and row["gain_recovered"] is None for row in summaries):
        note += " A method that always kept its start recovered no gain."
    best = frozenset(
        (row, header.index("E_abs")) for row in _highest((row["e_abs"] for row in summaries), digits(group))
    )
    return ReportTable(f"Summary of tasks: {shown}", header, rows, note.strip(), best)


def _ladder(group: dict[str, Any]) -> ReportTable:
    """Only classification has a readout, so among other tasks it gets rows of its own."""
    labels = ["all", "classification"] if {"classification", "other"} <= set(group["slices"]) else ["all"]
    rows = [
        [
            row["method"] + ("" if row["slice"] == "all" else f", {row['slice']}"),
            *(number(row["ladder"][rung], f"{{:.{digits(group)}f}}") for rung in RUNGS),
            number(row["calibration_error"], "{:.3f}"),
        ]
        for row in group["summary"]
        if row["slice"] in labels
    ]
    header = ["method", "untuned", "start", "tuned", "untuned + readout", "tuned + readout", "calibration error"]
    note = "Means over the tasks. Searches are compared on tuned, and so are E_rel and the gain recovered."
    return ReportTable("What each part bought", header, rows, note)


def _paired(group: dict[str, Any]) -> ReportTable:
    rows = [
        [
            pair["gradient_free"],
            pair["against"],
            pair["on"],
            str(pair["pairs"]),
            f"{pair['difference']:+.{digits(group)}f}",
            " to ".join(f"{end:+.{digits(group)}f}" for end in pair["interval"] or ()) or "too few runs",
            pair["verdict"],
        ]
        for pair in group["paired"]
        if pair["shown"]
    ]
    header = ["method", "against", "on", "pairs", "difference", "95% interval", "verdict"]
    return ReportTable(
        "Paired differences", header, rows, "Pairs share their shots. The bootstrap draws tasks, seeds and test rows."
    )


def _cost(group: dict[str, Any]) -> ReportTable:
    rows = [[row["method"], *(f"{row[key]:,.0f}" for key in COSTS)] for row in group["cost"]]
    header = ["method", "evaluations", "forward examples", "backward examples", "seconds", "peak memory (MB)"]
    note = "Means for one run, and the highest peak. Examples count tuning and dev; seconds count testing too."
    return ReportTable("Cost", header, rows, note)


def _gap(group: dict[str, Any]) -> ReportTable:
    rows = [
        [
            row["task"],
            row["method"],
            *(number(row[key]) for key in ("reconstructed_score", "score")),
            f"{row['gap']:+.1f}",
            f"{row['shots_seen_by_msf']:.0f}",
        ]
        for row in group["gap"]
    ]
    header = ["task", "optimizer", "MSF's code", "IST", "gap", "shots that MSF saw"]
    return ReportTable(
        "Optimization gap on seen tasks", header, rows, "A positive gap is a point in the subspace that IST missed."
    )
