"""Decides which runs may stand in one table and which may be averaged, and names the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from bbt_ipt.comparison.reading import Result
from bbt_ipt.settings import GRADIENT_METHODS

Key = TypeVar("Key", bound=Hashable)
_FIRST = ("zero-shot", "calibrated", "embedding-probe")


@dataclass
class Group:
    """Runs of one model with one number of shots."""

    model: str
    shots: int | None
    results: list[Result]

    @property
    def title(self) -> str:
        return self.model + (f", {self.shots}-shot" if self.shots else "")

    @property
    def tasks(self) -> list[str]:
        return sorted({result.task for result in self.results})

    @property
    def methods(self) -> dict[str, Result]:
        """A sample run under each name: simple baselines, then searches, then gradient methods."""
        order = (*_FIRST, None, *GRADIENT_METHODS)
        ranked = sorted(self.results, key=lambda r: (order.index(r.method if r.method in order else None), r.name))
        return {result.name: result for result in ranked}

    def cell(self, task: str, name: str) -> dict[int, Result]:
        return {result.seed: result for result in self.results if (result.task, result.name) == (task, name)}


def split_by(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    parts: dict[Key, list[Result]] = defaultdict(list)
    for result in results:
        parts[key(result)].append(result)
    return parts


def _some(results: Sequence[Result]) -> str:
    more = f" and {len(results) - 3} more" if len(results) > 3 else ""
    return ", ".join(str(result.folder) for result in results[:3]) + more


def group_runs(results: Sequence[Result]) -> tuple[list[Group], list[str]]:
    probes = [result for result in results if result.method == "embedding-probe"]
    others = (result for result in results if result.method != "embedding-probe")
    arenas = split_by(others, lambda r: (r.get("model", "fingerprint"), r.get("config", "shots")))
    groups = [Group(own[0].get("model", "name") or "unknown model", shots, own) for (_, shots), own in arenas.items()]
    # The probe brings its own encoder, so it stands beside every model.
    for shots, own in split_by(probes, lambda r: r.get("config", "shots")).items():
        if not any(group.shots == shots for group in groups):
            groups.append(Group("embedding probe", shots, []))
        for group in groups:
            group.results += [replace(result) for result in own if group.shots == shots]
    groups.sort(key=lambda group: -len(group.results))
    notes = [
        f"{_some(group.results)}: another model or number of shots ({group.title}, not {groups[0].title}); "
        "shown in tables of their own."
        for group in groups[1:]
    ]
    for group in groups:
        _keep_majority(group, notes, "other test rows or metric", lambda r: r.task, _test_rows)
        _keep_majority(group, notes, "other shots", lambda r: (r.task, r.seed), lambda r: r.get("rows", "shots_digest"))
        _name_methods(group, notes)
        _keep_majority(group, notes, "other label words", lambda r: r.task, lambda r: str(r.get("framing", "words")))
        _drop_repeats(group, notes)
    return groups, notes


def _test_rows(result: Result) -> Hashable:
    return result.get("rows", "test_digest"), result.get("metric")


def _keep_majority(
    group: Group,
    notes: list[str],
    what: str,
    scope: Callable[[Result], Hashable],
    mark: Callable[[Result], Hashable],
) -> None:
    kept = []
    for own in split_by(group.results, scope).values():
        usual = Counter(map(mark, own)).most_common(1)[0][0]
        kept += [result for result in own if mark(result) == usual]
        if odd := [result for result in own if mark(result) != usual]:
            notes.append(f"{_some(odd)}: {what} than the rest of {odd[0].task}; left out.")
    group.results = kept


def _name_methods(group: Group, notes: list[str]) -> None:
    for base, own in split_by(group.results, lambda r: r.get("label") or r.method).items():
        varying = [key for key in own[0].settings() if len({r.settings().get(key) for r in own}) > 1]
        for result in own:
            marks = [_show(key, result) for key in varying if result.settings().get(key) is not None]
            result.name = f"{base} ({', '.join(marks)})" if marks else base
        if varying:
            notes.append(f"runs of {base} differ in {', '.join(varying)}; each setting has its own row.")
    tuned = split_by((r for r in group.results if r.method not in _FIRST), lambda r: r.get("config", "calibrate"))
    if True in tuned and False in tuned:
        notes.append(
            f"only some tuned methods are calibrated: not {', '.join(sorted({r.name for r in tuned[False]}))}."
        )
    searches = split_by((r for r in group.results if r.get("subspace")), lambda r: r.settings()["subspace"])
    if len(searches) > 1:
        uses = (
            f"{_show('subspace', own[0])} for {', '.join(sorted({r.name for r in own}))}" for own in searches.values()
        )
        notes.append(f"the searches use different subspaces: {'; '.join(uses)}.")


def _show(key: str, result: Result) -> str:
    value: Any = result.settings()[key]
    if key == "subspace":
        checksum, dim = value
        return (
            f"random d={dim}" if checksum == "random" else f"{Path(result.get('subspace', 'name')).name} {checksum[:4]}"
        )
    if key == "calibrate":
        return "calibrated" if value else "not calibrated"
    return f"{key.replace('_', ' ')} {value}"


def _drop_repeats(group: Group, notes: list[str]) -> None:
    cells = split_by(group.results, lambda r: (r.task, r.name, r.seed)).values()
    notes += [
        f"{_some(own[1:])}: the same task, method and seed as {own[0].folder}; left out." for own in cells if own[1:]
    ]
    group.results = [own[0] for own in cells]
