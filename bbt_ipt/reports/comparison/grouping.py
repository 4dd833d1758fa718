"""Decides which runs may stand in one table and which may be averaged, and names the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bbt_ipt.reports.comparison.reading import ComparedRun
from bbt_ipt.tuning.methods import METHODS, OWN_OPTIMIZER

Key = TypeVar("Key", bound=Hashable)
_SET_BY_THE_KIND_OF_TASK = ("start", "measure")
"""One command gives these other values on another kind of task, and is still one method."""


@dataclass
class Group:
    """Runs of one model with one number of shots."""

    model: str
    shots: int | str | None
    results: list[ComparedRun]

    @property
    def title(self) -> str:
        return self.model + (f", {self.shots}-shot" if self.shots else "")

    @property
    def tasks(self) -> list[str]:
        return sorted({result.task for result in self.results})

    @property
    def methods(self) -> dict[str, ComparedRun]:
        """A sample run under each name: simple baselines, then searches, then gradient methods."""
        order = list(METHODS)
        ranked = sorted(
            self.results, key=lambda r: (order.index(r.method if r.method in order else OWN_OPTIMIZER), r.name)
        )
        return {result.name: result for result in ranked}

    def cell(self, task: str, name: str) -> dict[int, ComparedRun]:
        return {result.seed: result for result in self.results if (result.task, result.name) == (task, name)}


def split_by(results: Iterable[ComparedRun], key: Callable[[ComparedRun], Key]) -> dict[Key, list[ComparedRun]]:
    parts: dict[Key, list[ComparedRun]] = defaultdict(list)
    for result in results:
        parts[key(result)].append(result)
    return parts


def _some(results: Sequence[ComparedRun]) -> str:
    more = f" and {len(results) - 3} more" if len(results) > 3 else ""
    return ", ".join(str(result.folder) for result in results[:3]) + more


def group_runs(results: Sequence[ComparedRun]) -> tuple[list[Group], list[str]]:
    probes = [result for result in results if result.row.needs == "encoder"]
    others = (result for result in results if result.row.needs != "encoder")
    # A run that knows only its model's fingerprint joins the others that have it.
    weights = {r.model.fingerprint: r.model.weights for r in results if r.model.weights}
    arenas = split_by(
        others, lambda r: (r.model.weights or weights.get(r.model.fingerprint) or r.model.fingerprint, r.shots)
    )
    groups = [Group(members[0].model.name, shots, members) for (_, shots), members in arenas.items()]
    # The probe brings its own encoder, so it stands beside every model.
    for shots, of_the_shots in split_by(probes, lambda r: r.shots).items():
        if not any(group.shots == shots for group in groups):
            groups.append(Group("embedding probe", shots, []))
        for group in groups:
            group.results += [result.model_copy() for result in of_the_shots if group.shots == shots]
    groups.sort(key=lambda group: -len(group.results))
    notes = [
        f"{_some(group.results)}: another model or number of shots ({group.title}, not {groups[0].title}); "
        "shown in tables of their own."
        for group in groups[1:]
    ]
    for group in groups:
        _keep_majority(group, notes, "other test rows or metric", lambda r: r.task, _test_rows)
        _keep_majority(group, notes, "other shots", lambda r: (r.task, r.seed), lambda r: r.rows.shots_digest)
        _name_methods(group, notes)
        _keep_majority(group, notes, "other label words", lambda r: r.task, lambda r: str(r.framing.words))
        _drop_repeats(group, notes)
    return groups, notes


def _test_rows(result: ComparedRun) -> Hashable:
    return result.rows.test_digest, result.metric, str([result.config.get(key) for key in ("reward", "reward_weights")])


def _keep_majority(
    group: Group,
    notes: list[str],
    what: str,
    scope: Callable[[ComparedRun], Hashable],
    mark: Callable[[ComparedRun], Hashable],
) -> None:
    kept = []
    for alike in split_by(group.results, scope).values():
        usual = Counter(map(mark, alike)).most_common(1)[0][0]
        kept += [result for result in alike if mark(result) == usual]
        odd = [result for result in alike if mark(result) != usual]
        if odd:
            notes.append(f"{_some(odd)}: {what} than the rest of {odd[0].task}; left out.")
    group.results = kept


def _values(key: str, results: Sequence[ComparedRun]) -> set[Hashable]:
    """A task that can have no readout does not make its method another, nor does a run that recorded no precision."""
    values = {result.settings().get(key) for result in results}
    return values - {None} if key in ("readout", "dtype") else values


def _varies(key: str, results: Sequence[ComparedRun]) -> bool:
    alike = split_by(results, lambda r: r.framing.kind if key in _SET_BY_THE_KIND_OF_TASK else None)
    return any(len(_values(key, some)) > 1 for some in alike.values())


def _name_methods(group: Group, notes: list[str]) -> None:
    for base, of_the_base in split_by(group.results, lambda r: r.label or r.method).items():
        varying = [key for key in of_the_base[0].settings() if _varies(key, of_the_base)]
        for result in of_the_base:
            marks = [_show(key, result) for key in varying if result.settings().get(key) is not None]
            result.name = f"{base} ({', '.join(marks)})" if marks else base
        if varying:
            notes.append(f"runs of {base} differ in {', '.join(varying)}; each setting has its own row.")
    # A method that does better without calibration goes without by default, which is no unfairness.
    alike = (r for r in group.results if r.row.tunes and r.row.calibrates_by_default)
    tuned = split_by(alike, lambda r: r.config.get("calibrate"))
    if True in tuned and False in tuned:
        notes.append(
            f"only some tuned methods are calibrated: not {', '.join(sorted({r.name for r in tuned[False]}))}."
        )
    searches = split_by((r for r in group.results if r.subspace), lambda r: r.settings()["subspace"])
    if len(searches) > 1:
        uses = (
            f"{_show('subspace', search[0])} for {', '.join(sorted({r.name for r in search}))}"
            for search in searches.values()
        )
        notes.append(f"the searches use different subspaces: {'; '.join(uses)}.")


def _show(key: str, result: ComparedRun) -> str:
    value = result.settings()[key]
    used = result.subspace
    if key == "subspace" and used:
        return f"random d={used.dim}" if used.checksum == "random" else f"{Path(used.name).name} {used.checksum[:4]}"
    if key == "readout":
        return "readout" if value else "no readout"
    if key == "measure":
        return "not measured"
    if key == "tune":
        return str(value)
    if key == "calibrate":
        return "calibrated" if value else "not calibrated"
    return f"{key.replace('_', ' ')} {value}"


def _drop_repeats(group: Group, notes: list[str]) -> None:
    cells = split_by(group.results, lambda r: (r.task, r.name, r.seed)).values()
    notes += [
        f"{_some(cell[1:])}: the same task, method and seed as {cell[0].folder}; left out."
        for cell in cells
        if cell[1:]
    ]
    group.results = [cell[0] for cell in cells]
