"""How large each experiment is."""

from dataclasses import dataclass, replace
from pathlib import Path

from bbt_ipt.core.settings import DEFAULT_MODEL

BART = "facebook/bart-base"


@dataclass(frozen=True)
class Size:
    model: str
    prompt_length: int
    prompt_steps: int
    msf_steps_per_task: int
    seen_tasks: int | None
    """How many tasks MSF trains on; None for all of the split's."""
    tuned_tasks: int | None
    """How many seen, and how many unseen, tasks each arm tunes."""
    seeds: tuple[int, ...]
    stability_seeds: tuple[int, ...]
    """With adapters, also for every arm that is cheap enough."""
    msf_shots: int
    """MSF's cost goes by its steps, so it can have more shots than the methods that are tuned."""
    shots: int
    shot_counts: tuple[int, ...]
    task_counts: tuple[int, ...]
    dim: int
    dims: tuple[int, ...]
    budget: int
    gradient_steps: int
    fine_tuning_steps: int
    max_tokens: int
    test_rows: int | None
    split: str
    splits: Path | None = None
    """The folder of split files; None for `splits`, beside the suite."""
    tune: str = "prompt"
    optimizers: tuple[str, ...] = ("adam", "cma", "surrogate")
    seen_tuned_tasks: int | None = None
    """In place of `tuned_tasks`, on the seen side."""
    adam_budget: int | None = None
    """In place of `budget`, and all at Adam's likeliest rate. A pass with gradients costs about three without."""

    @property
    def adapts(self) -> bool:
        return self.tune == "adapter"


SIZES = {
    "smoke": Size(
        model=DEFAULT_MODEL,
        prompt_length=2,
        prompt_steps=1,
        msf_steps_per_task=1,
        seen_tasks=3,
        tuned_tasks=1,
        seeds=(0,),
        stability_seeds=(0, 1),
        msf_shots=1,
        shots=1,
        shot_counts=(1, 2),
        task_counts=(2, 3),
        dim=2,
        dims=(2, 3),
        budget=4,
        gradient_steps=1,
        fine_tuning_steps=1,
        max_tokens=32,
        test_rows=4,
        split="random",
    ),
    "cpu": Size(
        model=DEFAULT_MODEL,
        prompt_length=10,
        prompt_steps=20,
        msf_steps_per_task=10,
        seen_tasks=12,
        tuned_tasks=3,
        seeds=(0,),
        stability_seeds=(0, 1, 2),
        msf_shots=16,
        shots=4,
        shot_counts=(4, 16),
        task_counts=(6, 12, 24),
        dim=5,
        dims=(5, 10),
        budget=32,
        gradient_steps=15,
        fine_tuning_steps=9,
        max_tokens=48,
        test_rows=80,
        split="cls",
        splits=Path(__file__).parent / "short_splits",
    ),
    "paper": Size(
        model=BART,
        prompt_length=100,
        prompt_steps=100_000,
        msf_steps_per_task=1_000,
        seen_tasks=None,
        tuned_tasks=None,
        seeds=(0, 1, 2),
        stability_seeds=tuple(range(10)),
        msf_shots=16,
        shots=16,
        shot_counts=(16, 32, 64),
        task_counts=(20, 40, 60, 80, 100),
        dim=5,
        dims=(5, 10, 50, 100),
        budget=8_000,
        gradient_steps=100_000,
        fine_tuning_steps=100_000,
        max_tokens=512,
        test_rows=None,
        split="random",
    ),
}
SIZES["adapters"] = replace(
    SIZES["cpu"],
    tune="adapter",
    optimizers=("adam", "surrogate"),
    seen_tasks=24,
    tuned_tasks=None,
    seen_tuned_tasks=4,
    shots=16,
    shot_counts=(4, 16, 32),
    dim=10,
    dims=(5, 10, 50, 100),
    budget=150,
    adam_budget=50,
    max_tokens=64,
    test_rows=150,
    splits=Path(__file__).parent / "adapter_splits",
)
SIZES["smoke-adapters"] = replace(
    SIZES["smoke"], tune="adapter", optimizers=("adam", "surrogate"), budget=10, adam_budget=8
)
