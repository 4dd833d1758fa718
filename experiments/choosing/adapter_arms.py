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


ARMS = {
    "untuned": Arm("untuned"),
    "random": Arm("random"),
    "principal directions": Arm(steps=0),
    "two stages": Arm("two stages"),
    "reads": Arm(episodes=Episodes("reads")),
    "reads and writes": Arm(episodes=Episodes("both")),
    "whole cores, turned": Arm(episodes=Episodes("all", rate=0.03, turned_share=0.5)),
    "random, d = 100": Arm("random", dim=100, budget=170),
    "reads and writes, d = 100": Arm(dim=100, budget=170, episodes=Episodes("both")),
}
