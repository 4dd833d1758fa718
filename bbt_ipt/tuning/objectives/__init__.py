"""What a search minimizes. An objective is one file, and one row here under the name that `--loss` takes."""

from typing import NamedTuple

from bbt_ipt.backends import Ability


class ObjectiveRow(NamedTuple):
    implementation: str
    """As "module:class"."""
    has_gradient: bool = False
    generation_needs: Ability | None = "score"
    """What it asks of a backend for a generation task. None if it can't judge one."""


_HERE = "bbt_ipt.tuning.objectives"
OBJECTIVES = {
    "cross-entropy": ObjectiveRow(f"{_HERE}.likelihood:CrossEntropy", has_gradient=True),
    "hinge": ObjectiveRow(f"{_HERE}.likelihood:Hinge", has_gradient=True, generation_needs=None),
    "metric": ObjectiveRow(f"{_HERE}.metric:MetricObjective", generation_needs="generate"),
}
