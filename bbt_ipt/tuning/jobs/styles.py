"""What the jobs for generated text share: a LoRA subspace of learned styles, with measured directions after them."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from bbt_ipt.core.progress import track
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tuning.directions.measurer import Measurer
from bbt_ipt.tuning.search.race import Mix, Race
from bbt_ipt.tuning.search.state import Search
from bbt_ipt.tuning.trial import ForwardTrial

RANDOM_DIM = 51
"""As many as the shipped styles, so that a random subspace is their control."""
PRIOR = 0.02
"""A whole style then costs 0.01, in the units of the loss."""
STEP = 0.25
DEV_CHECKS = 2
"""Each takes generating."""
ANSWERED_ROWS = 4
"""For a population, where every row takes a generated answer."""
_RUNNERS_UP = 3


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


def new_search(trial: ForwardTrial, parts: Sequence[LoraSubspace | None], approximate: bool) -> Search:
    subspace = reduce(LoraSubspace.joined, filter(None, parts))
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


class StyleRace:
    """Races mixes of whole styles in a search's subspace. Directions from a context run as one more style."""

    def __init__(self, search: Search, styles: LoraSubspace, context_dim: int, *, reserve: int, seed: int) -> None:
        """`reserve` is the part of the budget that the race must leave."""
        self._search = search
        self._reserve = reserve
        dim = search.subspace.dim
        codes = styles.codes if styles.tasks else np.eye(styles.dim)
        self._codes = np.pad(codes, ((0, 0), (0, dim - styles.dim)))
        slots = [task.category if task.example else "task" for task in styles.tasks] or [*map(str, range(styles.dim))]
        if context_dim:
            self._codes = np.vstack([self._codes, np.eye(dim)[styles.dim : styles.dim + context_dim].sum(0)])
            slots.append("context")
        self._race = Race(slots, len(search.evaluator.train), self._judge, seed)

    def winner(self, is_solved: Callable[[], bool], later_entrants: int | None = None) -> np.ndarray:
        with track("Racing the learned codes"):
            return self._point(self._race.run(later_entrants, is_solved))

    def gambles(self, is_stuck: Callable[[], bool]) -> bool:
        with track("Trying random mixes of codes"):
            return self._race.gamble(is_stuck)

    def runners_up(self) -> np.ndarray:
        """Where the next best codes lie."""
        codes = [code for code in self._race.ranking if code not in self._race.best][:_RUNNERS_UP]
        return np.abs(self._codes[codes]).sum(0)

    def _point(self, mix: Mix) -> np.ndarray:
        return np.pad(self._codes[sorted(mix)].sum(0), (0, self._search.subspace.dim - self._codes.shape[1]))

    def _judge(self, mixes: Sequence[Mix], rows: Sequence[int]) -> np.ndarray:
        return self._search.losses_by_row(np.array(list(map(self._point, mixes))), rows, self._reserve)
