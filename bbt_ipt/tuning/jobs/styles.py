"""What the jobs for generated text share: a LoRA subspace of learned styles, with measured directions after them."""

from collections.abc import Iterable, Sequence

import numpy as np

from bbt_ipt.subspaces.lora import LoraSubspace, NoDirections
from bbt_ipt.tuning.directions.measurer import Measurer
from bbt_ipt.tuning.search.race import COST_OF_A_CODE, Mix, Race
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

RANDOM_DIM = 46
"""As many as the shipped styles, so that a random subspace is their control."""
PRIOR = 0.02
"""A whole style then costs 0.01, in the units of the loss."""
STEP = 0.25
DEV_CHECKS = 2
"""Each takes generating."""
ANSWERED_ROWS = 4
"""For a population, where every row takes a generated answer."""
RUNNERS_UP = 3
_COST_OF_A_VISIBLE_STYLE = 0.08
"""Or a sign-off that nobody asked for would win a race, only because it ends an answer early."""
_PLAIN_SLOTS = ("length", "context", "task")


def measurer_of(trial: ForwardTrial) -> Measurer:
    return Measurer(trial.evaluator.backend, trial.meter, trial.settings.seed)


def random_styles(trial: ForwardTrial) -> LoraSubspace:
    return measurer_of(trial).random(trial.train, trial.settings.dim or RANDOM_DIM)


def styles_of(trial: ForwardTrial, can_do_without: bool) -> LoraSubspace | None:
    """The learned ones. Random ones stand in if they were asked for, or if nothing else could be searched."""
    if isinstance(trial.learned, LoraSubspace):
        return trial.learned
    if can_do_without and trial.settings.subspace is None and trial.settings.dim is None:
        return None
    return random_styles(trial)


def joined(trial: ForwardTrial, parts: Sequence[LoraSubspace | None]) -> LoraSubspace:
    subspace: LoraSubspace = NoDirections.of(trial.info).to(trial.evaluator.backend.device)
    for part in filter(None, parts):
        subspace = subspace.joined(part)
    return subspace


def new_search(trial: ForwardTrial, parts: Sequence[LoraSubspace | None], approximate: bool) -> Search:
    subspace = joined(trial, parts)
    budget = trial.new_budget()
    return Search(
        subspace, trial.evaluator, budget, prior_weight=PRIOR, approximate=approximate, callback=trial.callback
    )


def first_point(trial: ForwardTrial, search: Search, measured_weight: float) -> np.ndarray:
    """No style, or those of the run to go on from. That run's measured directions were of other rows."""
    learned = search.subspace.dim - search.subspace.measured_dim
    styles = trial.init.record.z[:learned] if trial.init else np.zeros(learned)
    return np.pad(styles, (0, search.subspace.measured_dim), constant_values=measured_weight)


def add_directions(search: Search, directions: LoraSubspace) -> None:
    assert isinstance(search.subspace, LoraSubspace)
    search.move_to(search.subspace.joined(directions))


def in_play(search: Search, *points: np.ndarray) -> np.ndarray:
    """The coordinates that are worth an optimizer's time: the measured ones, and those that these points use."""
    dim = search.subspace.dim
    is_measured = np.arange(dim) >= dim - search.subspace.measured_dim
    is_used = np.any([np.pad(point, (0, dim - len(point))) for point in (search.best, *points)], 0)
    return np.flatnonzero(is_measured | is_used)


class Codes:
    """Whole styles, as points of a search's subspace. Its last `context_dim` numbers count as one more."""

    def __init__(self, search: Search, styles: LoraSubspace, context_dim: int = 0) -> None:
        self._search = search
        codes = styles.codes if styles.tasks else np.eye(styles.dim)
        dim = search.subspace.dim
        self._codes = np.pad(codes, ((0, 0), (0, dim - styles.dim)))
        self.slots = [task.category if task.example else "task" for task in styles.tasks]
        self.slots = self.slots or [str(number) for number in range(styles.dim)]
        if context_dim:
            self._codes = np.vstack([self._codes, np.pad(np.ones(context_dim), (dim - context_dim, 0))])
            self.slots.append("context")

    def point(self, mix: Iterable[int]) -> np.ndarray:
        return np.pad(self._codes[sorted(mix)].sum(0), (0, self._search.subspace.dim - self._codes.shape[1]))

    def points(self, mixes: Sequence[Mix]) -> np.ndarray:
        return np.array(list(map(self.point, mixes)))

    def race(self, rows: int, *, reserve: int, seed: int) -> Race:
        """On the first `rows` that the search judges on. `reserve` is the part of the budget that it must leave."""

        def judge(mixes: Sequence[Mix], numbers: Sequence[int]) -> np.ndarray:
            return self._search.losses_by_row(self.points(mixes), numbers, reserve)

        costs = [COST_OF_A_CODE if slot in _PLAIN_SLOTS else _COST_OF_A_VISIBLE_STYLE for slot in self.slots]
        return Race(self.slots, rows, judge, seed, range(rows, len(self._search.evaluator.train)), costs)
