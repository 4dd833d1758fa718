"""Each experiment is a list of arms. An arm is one subspace, one set of tasks and the methods run on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from experiments.paper.sizes import BART, Size

IST = ("adam", "cma", "surrogate")
RECONSTRUCTED = "reconstructed"
WARM = "prompt-tuning-from-ist"
METHODS = (*IST, "prompt-tuning", "fine-tuning", WARM, RECONSTRUCTED, "zero-shot")


@dataclass(frozen=True)
class Space:
    """A subspace that MSF learns from a split's seen tasks; or BBT's random one."""

    model: str
    split: str
    dim: int
    shots: int
    tasks: int | None
    random: bool = False


@dataclass(frozen=True)
class Arm:
    name: str
    space: Space
    split: str
    side: str
    """"train" for seen tasks, on unseen data; "test" for unseen tasks."""
    shots: int
    seeds: tuple[int, ...]
    methods: tuple[str, ...]
    rows: str = "drawn"
    """"drawn" by each seed; "fixed" for all seeds; or "msf", the very rows that MSF trained on."""


_SIDES = {"train": "unseen data", "test": "unseen tasks"}
_TYPES = ("cls", "noncls")


def _arm(size: Size, name: str, side: str = "test", more: tuple[str, ...] = (), **changes: Any) -> Arm:
    space = replace(Space(size.model, size.split, size.dim, size.msf_shots, size.seen_tasks), **changes)
    methods = ("prompt-tuning", *size.optimizers, *more)
    if size.adapts:  # the gradient baselines take minutes a run, where a search takes seconds
        methods = (*size.optimizers, *[RECONSTRUCTED] * (RECONSTRUCTED in more and side == "train"))
    return Arm(name, space, space.split, side, size.shots, size.seeds, methods)


def _on_msf_rows(arm: Arm) -> Arm:
    return replace(arm, rows="msf", shots=arm.space.shots)


def _over_seeds(size: Size, arms: list[Arm]) -> list[Arm]:
    """With adapters, classification is cheap enough to be repeated."""
    return [replace(arm, seeds=size.stability_seeds) if size.adapts and arm.split != "noncls" else arm for arm in arms]


def dimension(size: Size) -> list[Arm]:
    return [
        _arm(size, f"{shown}, d = {dim}", side, ("fine-tuning",), model=BART, split="random", dim=dim)
        for side, shown in _SIDES.items()
        for dim in size.dims
        if side == "test" or not size.adapts
    ]


def limits(size: Size) -> list[Arm]:
    arms = [_arm(size, shown, side, (RECONSTRUCTED,), model=BART, split="random") for side, shown in _SIDES.items()]
    more_rows = [
        replace(arms[1], name=f"unseen tasks, {4 * size.shots} shots", shots=4 * size.shots, methods=("adam",))
    ]
    return [_on_msf_rows(replace(arms[0], name="MSF's own rows")), *arms, *more_rows * size.adapts]


def task_type(size: Size) -> list[Arm]:
    arms = [
        replace(_arm(size, f"{source} to {target}, d = {dim}", split=source, dim=dim), split=target)
        for source in _TYPES
        for target in _TYPES
        for dim in ((size.dim, size.dims[-1]) if size.dim != size.dims[-1] else (size.dims[0], size.dim))
    ]
    return _over_seeds(size, arms)


def task_map(size: Size) -> list[Arm]:
    arm = _arm(size, "", split="random", dim=size.dim if size.adapts else size.dims[-1], tasks=None)
    return [replace(arm, name=f"unseen {target}", split=target) for target in _TYPES]


def task_count(size: Size) -> list[Arm]:
    return _over_seeds(size, [_arm(size, f"{count} tasks in MSF", tasks=count) for count in size.task_counts])


def shots(size: Size) -> list[Arm]:
    if size.adapts:
        return _over_seeds(size, [replace(_arm(size, f"{k} shots"), shots=k) for k in size.shot_counts])
    return [_on_msf_rows(_arm(size, f"{k} shots", "train", (RECONSTRUCTED,), shots=k)) for k in size.shot_counts]


def stability(size: Size) -> list[Arm]:
    if size.adapts:  # the control's runs serve, so here a seed draws the shots too
        return random_control(size)
    return [replace(_arm(size, "unseen tasks", more=("fine-tuning", WARM)), seeds=size.stability_seeds, rows="fixed")]


def random_control(size: Size) -> list[Arm]:
    return _over_seeds(size, [_arm(size, "learned subspace"), _arm(size, "random subspace", random=True)])


EXPERIMENTS: dict[str, Callable[[Size], list[Arm]]] = {
    define.__name__.replace("_", "-"): define
    for define in (dimension, limits, task_type, task_map, task_count, shots, stability, random_control)
}
