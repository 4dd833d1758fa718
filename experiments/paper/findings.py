"""Each claim that an experiment tests, with its effect, a 95% interval over tasks, and a verdict."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from scipy import stats

from experiments.intervals import reach_of
from experiments.paper.definitions import IST, RECONSTRUCTED

_NEGLIGIBLE = 2.0


class Side(NamedTuple):
    """Each task's mean over these arms and methods."""

    arms: Sequence[str]
    methods: Sequence[str] = IST


class Claim(NamedTuple):
    text: str
    higher: Side
    lower: Side
    figure: str = "scores"


def judged(claim: str, effect: float, interval: Sequence[float] | None) -> dict[str, Any]:
    verdict = "too small to tell"
    if interval and (interval[0] > 0 or interval[1] < 0):
        verdict = "holds" if interval[0] > 0 else "the opposite holds"
    elif interval and interval[1] < _NEGLIGIBLE:
        verdict = f"under {_NEGLIGIBLE:g} points, if at all"
    return {"claim": claim, "effect": effect, "interval": interval, "verdict": verdict}


def tested(claim: Claim, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    def by_task(side: Side) -> dict[str, float]:
        own = [row.get(claim.figure, {}) for row in rows if row["arm"] in side.arms and row["method"] in side.methods]
        return {task: fmean(row[task] for row in own if task in row) for some in own for task in some}

    higher = by_task(claim.higher)
    lower = by_task(claim.lower)
    gaps = [higher[task] - lower[task] for task in higher if task in lower]
    if not gaps:
        return None
    reach = reach_of(gaps)
    return judged(claim.text, fmean(gaps), None if reach is None else [fmean(gaps) - reach, fmean(gaps) + reach])


def _dimension(arms: list[str]) -> Iterator[Claim]:
    unseen = [arm for arm in arms if arm.startswith("unseen tasks")]
    least, most = (arm.partition(", ")[2] for arm in (unseen[0], unseen[-1]))
    yield Claim(f"IST gains on unseen tasks at {least}", Side(unseen[:1]), Side(unseen[:1], ["zero-shot"]))
    yield Claim(f"It gains more at {most}", Side(unseen[-1:]), Side(unseen[:1]))


def _limits(arms: list[str]) -> Iterator[Claim]:
    own = arms[:1]
    unseen = arms[2:3]
    code = [RECONSTRUCTED]
    yield Claim("On MSF's own rows, Adam falls short of MSF's code", Side(own, code), Side(own, ["adam"]))
    yield Claim("IST does better on MSF's own rows than on new ones", Side(own), Side(arms[1:2]))
    yield Claim("An unseen task's prompt reconstructs badly", Side(unseen, ["prompt-tuning"]), Side(unseen, code))
    yield Claim("With four times the rows, Adam finds more in the subspace", Side(arms[3:]), Side(unseen, ["adam"]))


def _task_type(arms: list[str]) -> Iterator[Claim]:
    def to(target: str, source: str = "") -> list[str]:
        return [arm for arm in arms if f" to {target}," in arm and arm.startswith(source)]

    yield Claim("A larger d helps classification", Side(to("cls")[1::2]), Side(to("cls")[::2]))
    yield Claim("A larger d hurts the other types", Side(to("noncls")[::2]), Side(to("noncls")[1::2]))
    yield Claim("Classification prefers a subspace of its type", Side(to("cls", "cls")), Side(to("cls", "noncls")))
    yield Claim("So do the other types", Side(to("noncls", "noncls")), Side(to("noncls", "cls")))


def _more_is_better(arms: list[str]) -> Iterator[Claim]:
    yield Claim(f"IST does better with {arms[-1]} than with {arms[0]}", Side(arms[-1:]), Side(arms[:1]))


def _stability(arms: list[str]) -> Iterator[Claim]:
    yield Claim("Prompt tuning varies more than IST", Side(arms, ["prompt-tuning"]), Side(arms), "spreads")
    yield Claim("IST varies more in a random subspace than in a learned one", Side(arms[1:]), Side(arms[:1]), "spreads")


def _random_control(arms: list[str]) -> Iterator[Claim]:
    yield Claim("The learned subspace beats a random one", Side(arms[:1]), Side(arms[1:]))


_CLAIMS = {
    "dimension": _dimension,
    "limits": _limits,
    "task-type": _task_type,
    "task-count": _more_is_better,
    "shots": _more_is_better,
    "stability": _stability,
    "random-control": _random_control,
}


def _of_neighbours(row: dict[str, Any]) -> dict[str, Any]:
    """In points of the share of tasks."""
    tasks = row["tasks"]
    chance = row["by_chance"] / row["tasks"]
    interval = [100 * (end - chance) for end in stats.binomtest(row["alike"], tasks).proportion_ci(method="wilson")]
    return judged(f"Neighbours are alike in: {row['sort']}", 100 * (row["alike"] / tasks - chance), interval)


def of(name: str, data: dict[str, Any]) -> list[dict[str, Any]]:
    """A claim whose arms this size lacks is left out."""
    if "neighbours" in data:
        return list(map(_of_neighbours, data["neighbours"]))
    rows = data["scores"]
    arms, searched = (
        list(dict.fromkeys(row["arm"] for row in rows if row["method"] == method)) for method in ("adam", "surrogate")
    )
    gradients = Claim("Adam beats the surrogate", Side(searched, ["adam"]), Side(searched, ["surrogate"]))
    return [found for claim in (*_CLAIMS[name](arms), gradients) if (found := tested(claim, rows))]
