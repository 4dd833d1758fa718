"""The arms that `adapters.py` compares."""

from typing import Any, NamedTuple

from bbt_ipt.msf.episodes import Episodes
from bbt_ipt.tuning.search import SearchRules


class Arm(NamedTuple):
    source: str = "episodes"
    """Or "two stages", "random" or "untuned"."""
    dim: int = 32
    steps: int = 900
    episodes: Episodes = Episodes()
    rules: SearchRules = SearchRules()
    optimizer: str = "surrogate"
    budget: int = 100
    search: dict[str, Any] = {}


_WIDE = Arm(dim=100, budget=170)

ARMS = {
    "untuned": Arm("untuned"),
    "random": Arm("random"),
    "principal directions": Arm(steps=0),
    "two stages": Arm("two stages"),
    "reads": Arm(episodes=Episodes("reads")),
    "reads and writes": Arm(episodes=Episodes("both")),
    "random, d = 100": _WIDE._replace(source="random"),
    "reads, d = 100": _WIDE,
    "reads, d = 100, prior 3": _WIDE._replace(rules=SearchRules(adapter_prior_strength=3.0)),
    "reads, d = 100, reach 2.5": _WIDE._replace(rules=SearchRules(reach=2.5)),
    "reads, d = 100, bfloat16": _WIDE._replace(rules=SearchRules(rough_adapters=True)),
    "reads, d = 100, 400 evaluations": _WIDE._replace(budget=400),
    **{
        f"reads, d = 100, cma, step {step}": _WIDE._replace(optimizer="cma", budget=2000, search={"step_size": step})
        for step in (0.15, 0.4)
    },
}
