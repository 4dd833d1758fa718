"""The arms that `adapters.py` compares."""

from typing import Any, NamedTuple

from bbt_ipt.core.settings import ADAPTER_DIM
from bbt_ipt.msf.episodes import Episodes
from bbt_ipt.tuning.search import SearchRules


class Arm(NamedTuple):
    source: str = "episodes"
    """Or "two stages", "random" or "untuned"."""
    dim: int = ADAPTER_DIM
    steps: int = 900
    episodes: Episodes = Episodes()
    rules: SearchRules = SearchRules()
    optimizer: str = "surrogate"
    budget: int = 200
    search: dict[str, Any] = {}


_LOOSE = SearchRules(adapter_prior_strength=1.0)

ARMS = {
    "untuned": Arm("untuned"),
    "the defaults": Arm(),
    "random": Arm("random"),
    "two stages": Arm("two stages"),
    "principal directions": Arm(steps=0),
    "learns the reads only": Arm(episodes=Episodes("reads")),
    "prior 1": Arm(rules=_LOOSE),
    "random, prior 1": Arm("random", rules=_LOOSE),
    "d = 32": Arm(dim=32, budget=100),
    "random, d = 32": Arm("random", dim=32, budget=100),
    "reach 2.5": Arm(rules=SearchRules(reach=2.5)),
    "whole labels": Arm(rules=SearchRules(rough_adapters=False)),
    **{f"cma, step {step}": Arm(optimizer="cma", budget=2000, search={"step_size": step}) for step in (0.15, 0.4)},
}
