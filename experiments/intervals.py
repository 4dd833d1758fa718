"""95% intervals by Student's t, for means of a few seeds or a few cases."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from scipy import stats

from bbt_ipt.core.markup import markdown_table

Run = Mapping[str, Any]
_FEWEST_CASES = 3
"""An interval from two is wider than the scale."""
_HOW_TO_READ = (
    "The difference has a 95% interval over the cases, which speaks of new cases like these. "
    "Where there are several seeds, ± gives a mean's 95% interval over them."
)


def reach_of(values: Sequence[float]) -> float | None:
    """How far the interval goes to either side of the mean. One value has none."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else None


def _over_seeds(runs: Iterable[Run], figure: str) -> str:
    """The mean of each seed's mean, as a table's cell."""
    means = list(_means_by("seed", runs, figure).values())
    reach = reach_of(means)
    return f"{fmean(means):.0f}" + ("" if reach is None else f" ± {reach:.0f}")


class Contest(NamedTuple):
    """One figure of two arms, on the same cases and seeds."""

    figure: str
    case: str
    """The key that tells one case from another."""
    ours: str
    rival: str

    def table(self, groups: Mapping[str, Sequence[Run]]) -> str:
        """A row for each group of cases."""
        paired = {name: self._paired(runs) for name, runs in groups.items()}
        rows = [[name, *self._cells(runs)] for name, runs in paired.items() if runs]
        headings = ["Cases", "How many", "Seeds", self.ours, self.rival, "Difference"]
        return f"{markdown_table(headings, rows)}\n\n{_HOW_TO_READ}\n"

    def _paired(self, runs: Sequence[Run]) -> list[Run]:
        """Only the seeds that have both arms on every case. The mean of any other would be of other things."""
        arms = (self.ours, self.rival)
        own = [run for run in runs if run["arm"] in arms]
        whole = len(arms) * len({run[self.case] for run in own})
        seeds = [run["seed"] for run in own]
        return [run for run in own if seeds.count(run["seed"]) == whole]

    def _cells(self, runs: Sequence[Run]) -> list[str]:
        ours, theirs = ([run for run in runs if run["arm"] == arm] for arm in (self.ours, self.rival))
        higher, lower = (_means_by(self.case, own, self.figure) for own in (ours, theirs))
        gaps = [higher[case] - lower[case] for case in higher]
        gap = fmean(gaps)
        reach = reach_of(gaps) if len(gaps) >= _FEWEST_CASES else None
        return [
            str(len(gaps)),
            str(len({run["seed"] for run in runs})),
            _over_seeds(ours, self.figure),
            _over_seeds(theirs, self.figure),
            f"{gap:+.0f}" + ("" if reach is None else f" ({gap - reach:+.0f} to {gap + reach:+.0f})"),
        ]


def _means_by(key: str, runs: Iterable[Run], figure: str) -> dict[Any, float]:
    values: dict[Any, list[float]] = {}
    for run in runs:
        if run.get(figure) is not None:
            values.setdefault(run[key], []).append(run[figure])
    return {name: fmean(own) for name, own in values.items()}
