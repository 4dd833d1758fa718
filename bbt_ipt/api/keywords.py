"""The keywords that the public functions share, and how they are dealt out."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.placement import Placement
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.settings import flag
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tuning.methods import setting_fields

if TYPE_CHECKING:
    from bbt_ipt.tuning.rewards.calling import Rewards

PathLike = str | Path
READING, PLACEMENT = (
    [field.name for field in fields(record) if field.name != "for_reward"] for record in (ReadOptions, Placement)
)


class Keywords(NamedTuple):
    reading: ReadOptions
    compute: Compute
    settings: dict[str, Any]
    rewards: "Rewards | None" = None


def split_keywords(options: Mapping[str, object], settings: Collection[str] = ()) -> Keywords:
    """Deals keywords out to what takes them. None stands for the default. By default, `settings` are the methods'."""
    settings = settings or setting_fields()
    unknown = set(options).difference(READING, PLACEMENT, settings)
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")

    def given(names: Collection[str]) -> dict[str, Any]:
        return {k: _plain(v) for k, v in options.items() if k in names and v is not None}

    chosen = given(settings)
    rewards = None
    if chosen.get("reward"):
        from bbt_ipt.tuning.rewards.calling import Rewards

        weights = chosen.get("reward_weights")
        rewards = Rewards.given(chosen["reward"], weights, chosen.get("reward_timeout"))
        chosen |= {"reward": list(rewards.names), "reward_weights": weights and list(weights)}
    elif idle := {"reward_weights", "reward_timeout", "guard", "wish"} & set(chosen):
        raise BbtIptError(f"{flag(min(idle))} goes with --reward. Give one, or leave it out.")
    return Keywords(
        ReadOptions(**given(READING), for_reward=bool(rewards)), Compute(**given(PLACEMENT)), chosen, rewards
    )


def _plain(value: Any) -> Any:
    """A grid search hands over numpy's numbers."""
    return str(value) if isinstance(value, Path) else value.item() if isinstance(value, np.generic) else value
