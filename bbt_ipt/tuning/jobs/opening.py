"""What a job hands to an optimizer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tuning.search.loop import Course
from bbt_ipt.tuning.search.state import Search


class Opening(NamedTuple):
    search: Search
    """With its start judged, and whatever the job tried before any optimizer."""
    course: Course
    refit: Callable[[np.ndarray], Subspace | None] | None = None
    """Takes the chosen point, and gives the subspace with the directions that it uses measured again, if any."""
    start_check: int = 0
    """Which of the points that were checked on dev counts as the start. What comes after it is the search's share."""
