"""Each experiment is some arms, and the claims that compare them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from bbt_ipt.msf.styles import STYLES
from experiments.paper.findings import Claim, Side
from experiments.paper.styles.spaces import Space
from experiments.writing.cases import CASES

SEARCH, ADAM, LORA, CODE, CENTRE = "ist", "adam", "lora", "MSF's code", "centre"
MEASURED = "ist with measured directions"
"""What `ist` does by default, and the paper does not."""
BOTH = (ADAM, SEARCH)
OPTIMIZERS = ("surrogate", "cma", "ng:OnePlusOne")
BUDGETS = {ADAM: (10, 20, 40)} | dict.fromkeys((SEARCH, *OPTIMIZERS), (40, 80, 160))
"""In passes over the training rows. Outside the gap's curve, a method has its middle one."""
RATES, SMALL_SPACES_RATE, LORAS_STEPS = {ADAM: 0.03, LORA: 1e-3}, 0.1, 16
SEEN, PAIRS, NEW, REAL = "unseen data", "unseen combinations", "unseen behaviours", "real tasks"
SETS = {
    "words": ("letter", "sign-off"),
    "forms": ("json answer", "lower case"),
    PAIRS: (*CASES["report"]["reward"][:8], "html + title case", "json response + one sentence"),
    NEW: (*CASES["report"]["style"][4:], "ticket", "cheers", "arrows", "table row", "print", "source"),
    REAL: ("active_to_passive", "negation", "kilt_trex", "lama-trex"),
    "choosing": ("sure + hope", "yaml"),
    "choosing in a small subspace": ("quotes", "emoji"),
}
SETS |= {SEEN: SETS["words"] + SETS["forms"], "some pairs": SETS[PAIRS][:4], "most pairs": SETS[PAIRS][:6]}
_IN_PAIRS = tuple(name for pair in SETS[PAIRS] for name in pair.split(" + "))
SPACES = (Space("d5", 5, _IN_PAIRS), Space("d10", 10, _IN_PAIRS), Space(), Space("d100", 100))
"""The small ones learn only the styles that are asked for, which is to their advantage."""
_OF_WORDS = ("opening", "closing", "voice")


class Arm(NamedTuple):
    name: str
    cases: str = "some pairs"
    methods: tuple[str, ...] = BOTH
    space: Space = Space()
    examples: int = 6
    """A quarter of them, rounded up, are for dev."""
    seeds: tuple[int, ...] = (0,)
    budget: int | None = None
    rate: float | None = None


Experiment = tuple[list[Arm], list[Claim]]


def _more(text: str, higher: list[Arm], lower: list[Arm]) -> Claim:
    return Claim(text, Side([arm.name for arm in higher], BOTH), Side([arm.name for arm in lower], BOTH))


def _beats(text: str, arms: list[Arm], higher: str, lower: str, figure: str = "scores") -> Claim:
    names = [arm.name for arm in arms]
    return Claim(text, Side(names, [higher]), Side(names, [lower]), figure)


def _only(name: str, styles: Iterable[str]) -> Space:
    return Space(name, len(kept := tuple(styles)), kept)


def rates() -> Experiment:
    """It chooses the learning rates, on cases that no other experiment has."""
    grid = {ADAM: (0.03, 0.1, 0.3), LORA: (1e-3, 3e-3)}
    arms = [Arm(f"rate {rate}", "choosing", (method,), rate=rate) for method in grid for rate in grid[method]]
    small = Arm("", "choosing in a small subspace", (ADAM,), SPACES[1])
    return [*arms, *(small._replace(name=f"d = 10, rate {rate}", rate=rate) for rate in grid[ADAM])], []


def main_table() -> Experiment:
    def arm(cases: str, space: Space) -> Arm:
        return Arm(f"{cases}, d = {space.dim}", cases, (*BOTH, LORA, CENTRE), space)

    by_set = {cases: [arm(cases, space) for space in SPACES] for cases in (SEEN, PAIRS, NEW)}
    real = [arm(REAL, Space())._replace(examples=8)]
    claims = [
        claim
        for cases, arms in by_set.items()
        for claim in (
            _beats(f"On {cases}, five numbers already gain", arms[:1], SEARCH, CENTRE),
            _more(f"On {cases}, {len(STYLES)} numbers gain more than five", arms[2:3], arms[:1]),
            _beats(f"On {cases}, LoRA beats the search", arms[2:3], LORA, SEARCH),
            _beats(f"On {cases}, Adam beats the search", arms, ADAM, SEARCH),
        )
    ]
    claims += [_beats(f"On {REAL}, {name} beats the search", real, name.lower(), SEARCH) for name in ("LoRA", "Adam")]
    beyond = [own._replace(name=f"{own.cases}, measured", methods=(MEASURED, LORA)) for own in (by_set[NEW][2], *real)]
    claims += [_beats(f"On {own.cases}, LoRA beats measured directions", [own], LORA, MEASURED) for own in beyond]
    return [*(own for arms in by_set.values() for own in arms), *real, *beyond], claims


def gap() -> Experiment:
    code = Arm(CODE, "most pairs", (CODE,))
    curves = {
        method: [Arm(f"{method}, {budget} passes", "most pairs", (method,), budget=budget) for budget in budgets]
        for method, budgets in BUDGETS.items()
    }
    ends = {method: Side([arms[-1].name], [method]) for method, arms in curves.items()}
    claims = [Claim(f"{method} falls short of MSF's code", Side([CODE], [CODE]), end) for method, end in ends.items()]
    wider = [Arm("all pairs", PAIRS, (CODE, *BOTH))]
    claims += [_beats(f"On all pairs, at its usual budget, {own} falls short", wider, CODE, own) for own in BOTH]
    return [code, *(arm for arms in curves.values() for arm in arms), *wider], claims


def task_count() -> Experiment:
    spaces = [*(_only(f"every-{every}", Space().styles[::every]) for every in (4, 2)), Space()]
    arms = [Arm(f"{space.dim} styles", space=space) for space in spaces]
    return arms, [_more("More styles help", arms[-1:], arms[:1])]


def shots() -> Experiment:
    arms = [Arm(f"{count} examples", examples=count) for count in (3, 6, 16)]
    return arms, [_more("Sixteen examples are better than three", arms[-1:], arms[:1])]


def stability() -> Experiment:
    arms = [Arm("three seeds", methods=(*BOTH, LORA), seeds=(0, 1, 2))]
    return arms, [_beats(f"LoRA varies more than {method}", arms, LORA, method, "spreads") for method in BOTH]


def transfer() -> Experiment:
    spaces = [
        _only(kind, (style.name for style in STYLES if (style.slot in _OF_WORDS) == (kind == "words")))
        for kind in ("words", "forms")
    ]
    same, other = (
        [
            Arm(f"{source.name} to {target.name}", target.name, (*BOTH, CENTRE), source)
            for source, target in zip(spaces, targets, strict=True)
        ]
        for targets in (spaces, spaces[::-1])
    )
    return same + other, [
        _more("A style needs a subspace of its own kind", same, other),
        _beats("The other kind's subspace gains something", other, SEARCH, CENTRE),
    ]


def controls() -> Experiment:
    learned = [Arm("learned")]
    steps = (0.25, 1, 4)
    randoms = [Arm(f"random, step {step:g}", space=Space(f"random-{step:g}", random_step=step)) for step in steps]
    claims = [_more(f"The learned subspace beats one that is {arm.name}", learned, [arm]) for arm in randoms]
    wider = [Arm("learned, all pairs", PAIRS, (SEARCH, CENTRE))]
    return learned + randoms + wider, [*claims, _beats("The search beats the centre", wider, SEARCH, CENTRE)]


EXPERIMENTS: dict[str, Callable[[], Experiment]] = {
    define.__name__.replace("_", "-"): define
    for define in (rates, main_table, gap, task_count, shots, stability, transfer, controls)
}
