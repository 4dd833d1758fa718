"""Sets runs side by side. It reads their records alone, and needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bbt_ipt.core import files
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.reports.comparison import formats
from bbt_ipt.reports.comparison.grouping import Group, group_runs
from bbt_ipt.reports.comparison.reading import find_runs
from bbt_ipt.reports.comparison.statistics import analyse
from bbt_ipt.reports.comparison.tables import ReportTable, tables_of
from bbt_ipt.store.folders import check_replaceable


@dataclass
class Comparison:
    _groups: list[Group]
    data: dict[str, Any]
    """Every figure, as `compare --json` prints it."""

    _sources: Sequence[Path] = ()

    @classmethod
    def of(cls, folders: Sequence[str | Path], pairs: Sequence[Sequence[str]] = ()) -> "Comparison":
        results, unread = find_runs(folders)
        groups, apart = group_runs(results)
        names = list(dict.fromkeys(name for group in groups for name in group.methods))
        figures = [analyse(group, [_checked(pair, names) for pair in pairs]) for group in groups]
        named = (result.rows.source.get(key) for result in results if result.rows.source for key in ("path", "test"))
        sources = [Path(name) for name in set(named) if isinstance(name, str)]
        return cls(groups, {"groups": figures, "not_comparable": apart, "unread": unread}, sources)

    @property
    def notes(self) -> list[str]:
        return self._about_runs + [caution for group in self.data["groups"] for caution in group["cautions"]]

    @property
    def _about_runs(self) -> list[str]:
        return [f"Not comparable: {note}" for note in self.data["not_comparable"]] + self.data["unread"]

    @property
    def tables(self) -> list[ReportTable]:
        return [table for group in self.data["groups"] for table in tables_of(group)]

    def write(self, form: Literal["markdown", "latex", "csv", "html"], path: str | Path) -> None:
        check_replaceable(Path(path), self._sources)
        files.write_text(Path(path), getattr(self, form)())

    def save_charts(self, folder: str | Path) -> None:
        """The page's charts, each as PDF and PNG."""
        from bbt_ipt.reports.comparison.charts import save_all

        for number, (group, figures) in enumerate(zip(self._groups, self.data["groups"], strict=True), 1):
            save_all(group, figures, Path(folder), f"group-{number}-" if number > 1 else "")

    def markdown(self) -> str:
        return formats.as_markdown(self.tables, self.notes)

    def latex(self) -> str:
        return formats.as_latex(self.tables, self.notes)

    def csv(self) -> str:
        """One row for each task and method."""
        return formats.as_csv(self.data)

    def html(self) -> str:
        """One page that loads nothing from anywhere."""
        from bbt_ipt.reports.comparison.page import as_html

        return as_html(self._groups, self.data["groups"], self._about_runs)


def _checked(pair: Sequence[str], names: Sequence[str]) -> tuple[str, str]:
    if isinstance(pair, str) or len(pair) != 2 or pair[0] == pair[1] or not set(pair) <= set(names):
        raise BbtIptError(f"--pair takes two different methods of these runs: {', '.join(map(repr, names))}.")
    return pair[0], pair[1]
