"""Each experiment is some arms, and the claims that compare them."""

from collections.abc import Callable
from typing import NamedTuple

from bbt_ipt.msf.styles import SLOTS, STYLES
from experiments.paper.findings import Claim, Side
from experiments.writing.cases import CASES

SEARCH, ADAM, LORA, CODE, CENTRE = "ist", "adam", "lora", "MSF's code", "centre"
BOTH = (ADAM, SEARCH)
OPTIMIZERS = ("surrogate", "cma", "ng:OnePlusOne")
DIMS, BUDGETS = (5, 10, len(STYLES), 100), (10, 30, 100)
_OF_WORDS = ("opening", "closing", "voice")
SETS = {
    "unseen data": (
        *("sure", "letter", "hope", "sign-off", "end mark"),
        *("json answer", "bullets", "quotes", "html", "lower case"),
    ),
    "unseen combinations": (*CASES["report"]["reward"][:8], "html + title case", "json response + one sentence"),
    "unseen behaviours": (*CASES["report"]["style"][4:], "ticket", "cheers", "arrows", "table row", "print", "source"),
    "real tasks": CASES["report"]["task"],
}
_SEEN, _PAIRS, _NEW, _REAL = SETS
SETS |= {"words": SETS[_SEEN][:5], "forms": SETS[_SEEN][5:]}


class Space(NamedTuple):
    """By default it is the shipped one."""

    dim: int = len(STYLES)
    every: int = 1
    """MSF sees every so many of the styles."""
    slots: tuple[str, ...] = SLOTS
    random_step: float | None = None

    @property
    def name(self) -> str:
        if self.random_step:
            return f"random-step-{self.random_step:g}"
        return f"d{self.dim}-every-{self.every}-{'all' if self.slots == SLOTS else self.slots[0]}"


class Arm(NamedTuple):
    name: str
    cases: str
    methods: tuple[str, ...] = BOTH
    space: Space = Space()
    examples: int = 16
    seeds: tuple[int, ...] = (0,)
    budget: int = BUDGETS[1]


Experiment = tuple[list[Arm], list[Claim]]


def _more(text: str, higher: list[Arm], lower: list[Arm]) -> Claim:
    return Claim(text, Side([arm.name for arm in higher], BOTH), Side([arm.name for arm in lower], BOTH))


def _beats(text: str, arms: list[Arm], higher: str, lower: str, figure: str = "scores") -> Claim:
    names = [arm.name for arm in arms]
    return Claim(text, Side(names, [higher]), Side(names, [lower]), figure)


def main_table() -> Experiment:
    by_set = {
        cases: [Arm(f"{cases}, d = {dim}", cases, (*BOTH, LORA, CENTRE), Space(dim)) for dim in DIMS]
        for cases in (_SEEN, _PAIRS, _NEW, _REAL)
    }
    claims = [
        claim
        for cases, arms in by_set.items()
        for claim in (
            _beats(f"On {cases}, five numbers already gain", arms[:1], SEARCH, CENTRE),
            _more(f"On {cases}, {DIMS[2]} numbers gain more than five", arms[2:3], arms[:1]),
            _beats(f"On {cases}, LoRA beats the search", arms[2:3], LORA, SEARCH),
            _beats(f"On {cases}, Adam beats the search", arms, ADAM, SEARCH),
        )
    ]
    return [arm for arms in by_set.values() for arm in arms], claims


def gap() -> Experiment:
    arms = [Arm(f"{budget} evaluations", _PAIRS, (CODE, *BOTH, *OPTIMIZERS), budget=budget) for budget in BUDGETS]
    claims = [_beats(f"{method} falls short of MSF's code", arms[-1:], CODE, method) for method in (*BOTH, *OPTIMIZERS)]
    return arms, [*claims, _beats("Adam beats the search", arms[-1:], ADAM, SEARCH)]


def task_count() -> Experiment:
    spaces = [Space(len(STYLES[::every]), every) for every in (4, 2, 1)]
    arms = [Arm(f"{space.dim} styles in MSF", _PAIRS, space=space) for space in spaces]
    return arms, [_more("More styles in MSF help", arms[-1:], arms[:1])]


def shots() -> Experiment:
    arms = [Arm(f"{count} examples", _PAIRS, examples=count) for count in (4, 16, 32)]
    return arms, [_more("32 examples are better than 4", arms[-1:], arms[:1])]


def stability() -> Experiment:
    arms = [Arm(_PAIRS, _PAIRS, (*BOTH, LORA), seeds=(0, 1, 2))]
    return arms, [_beats(f"LoRA varies more than {method}", arms, LORA, method, "spreads") for method in BOTH]


def transfer() -> Experiment:
    kinds = {"words": _OF_WORDS, "forms": tuple(slot for slot in SLOTS if slot not in _OF_WORDS)}
    spaces = {kind: Space(sum(style.slot in slots for style in STYLES), slots=slots) for kind, slots in kinds.items()}
    arms = {
        (source, target): Arm(f"{source} to {target}", target, space=spaces[source])
        for source in kinds
        for target in kinds
    }
    same, other = (
        [arm for (source, target), arm in arms.items() if (source == target) == wanted] for wanted in (True, False)
    )
    claims = [_more("A style needs a subspace of its own kind", same, other)]
    centred = [arm._replace(methods=(*BOTH, CENTRE)) for arm in other]
    return same + centred, [*claims, _beats("The other kind's subspace gains something", other, SEARCH, CENTRE)]


def controls() -> Experiment:
    learned = [Arm("learned", _PAIRS, (*BOTH, CENTRE))]
    randoms = [Arm(f"random, step {step:g}", _PAIRS, space=Space(random_step=step)) for step in (0.25, 1.0)]
    claims = [_more(f"The learned subspace beats one that is {arm.name}", learned, [arm]) for arm in randoms]
    return learned + randoms, [*claims, _beats("The search beats the centre", learned, SEARCH, CENTRE)]


EXPERIMENTS: dict[str, Callable[[], Experiment]] = {
    define.__name__.replace("_", "-"): define
    for define in (main_table, gap, task_count, shots, stability, transfer, controls)
}
