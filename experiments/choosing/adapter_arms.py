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
    "reads": Arm(),
    "reads, no derived labels": Arm(episodes=Episodes(relabelled_share=0)),
    "reads and writes": Arm(episodes=Episodes("both")),
    "whole cores": Arm(episodes=Episodes("all")),
    "random, d = 100": Arm("random", dim=100, budget=220),
    "principal directions, d = 100": Arm(dim=100, steps=0, budget=220),
    "reads, d = 100": Arm(dim=100, budget=220),
}
