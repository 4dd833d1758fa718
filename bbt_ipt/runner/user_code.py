"""The functions and objects that a user hands to a run."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from bbt_ipt.measures.metrics import Metric

if TYPE_CHECKING:
    from bbt_ipt.tuning.rewards.calling import Rewards


class UserCode(NamedTuple):
    optimizer: object = None
    metric: Metric | None = None
    """It stands in for the task's metric on train and dev rows."""
    callback: Callable[[dict[str, Any]], object] | None = None
    rewards: "Rewards | None" = None
