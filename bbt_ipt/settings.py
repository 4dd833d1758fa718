"""Every setting with its default and its limits. Light, so that `--help` can import it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from bbt_ipt import templates
from bbt_ipt.errors import BbtIptError

DEFAULT_MODEL = "google/flan-t5-small"
DEFAULT_SUBSPACE = "flan-t5-small"
DEFAULT_PROMPT_LENGTH = 10
PROBE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RANDOM_DIM = 500
GRADIENT_BATCH_ROWS = 16
GRADIENT_STEPS = 60
MOST_LEARNED_DIM = 100

NEVERGRAD = ("CMA", "DiagonalCMA", "TwoPointsDE", "OnePlusOne", "TBPSA", "RandomSearch")
OPTIMIZERS = ("surrogate", "cma", "adam", *(f"ng:{name}" for name in NEVERGRAD))
BASELINES = ("zero-shot", "calibrated", "embedding-probe", "prompt-tuning", "fine-tuning")
GRADIENT_METHODS = ("adam", "prompt-tuning", "fine-tuning")
LOSS_NAMES = ("cross-entropy", "hinge", "metric")
DTYPES = ("auto", "float32", "bfloat16")
STARTS = ("centre", "codes")


class Recipe(NamedTuple):
    """What MSF adds to the paper's method."""

    rate: float = 0.05
    noise: float = 0.0
    centre_share: float = 0.0
    """How often a task is trained at a random point between the centre and its code."""
    varies_labels: bool = False
    centring: float = 0.0
    """The share of each label's bias that the loss overlooks."""
    whitens: bool = False
    tokens_per_row: int | None = None
    """A batch of longer rows is cut to this many tokens times the batch size."""
    splits: bool = False
    """Whether half of the batches are tasks derived from sentence embeddings."""


_SMOOTH = Recipe(
    rate=0.25, noise=0.3, centre_share=0.3, varies_labels=True, centring=0.7, whitens=True, tokens_per_row=40
)
RECIPES = {"smooth": _SMOOTH, "derived": _SMOOTH._replace(splits=True), "plain": Recipe()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_ranges(settings: object, **ranges: tuple[float, float]) -> None:
    for name, (least, most) in ranges.items():
        value = getattr(settings, name)
        kinds = int if isinstance(least, int) else (int, float)
        if value is not None and not (isinstance(value, kinds) and least <= value <= most):
            whole = "a whole number" if kinds is int else "a number"
            raise BbtIptError(f"{_flag(name)} is {value!r}. Give {whole} from {least:,} to {most:,}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise BbtIptError(f"{_flag(name)} {value} is not offered. Choose from {', '.join(choices)}.")


@dataclass(frozen=True, kw_only=True)
class _Common:
    shots: int = 16
    seed: int = 0
    template: str | None = None
    max_tokens: int = 256
    prompt_length: int | None = None
    dim: int | None = None

    def __post_init__(self) -> None:
        _check_ranges(
            self, shots=(1, 1_000_000), seed=(0, 2**32 - 1), max_tokens=(8, 32_768),
            prompt_length=(1, 1_000), dim=(1, 10_000),
        )  # fmt: skip
        if self.template is not None:
            templates.parse(self.template)


@dataclass(frozen=True, kw_only=True)
class MsfSettings(_Common):
    shots: int = 64
    max_tokens: int = 128
    prompt_length: int = DEFAULT_PROMPT_LENGTH
    dim: int = 32
    hidden: int | None = None
    """By default twice `dim`, and at least 64."""
    prompt_steps: int = 30
    steps: int | None = None
    """Of the second stage. By default it grows with the number of tasks."""
    centre_steps: int | None = None
    """After those. By default a sixth as many, and none in the plain recipe."""
    batch_size: int = 8
    alpha: float = 0.1
    recipe: str = "smooth"
    sentence_model: str = PROBE_MODEL

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_ranges(
            self, hidden=(1, 4_096), prompt_steps=(1, 10**7), steps=(1, 10**7), batch_size=(1, 4_096),
            alpha=(0.0, 1e6), centre_steps=(0, 10**7),
        )  # fmt: skip
        check_choice("recipe", self.recipe, RECIPES)


@dataclass(frozen=True, kw_only=True)
class RunSettings(_Common):
    """For `ist` and `baseline`. None stands for a default that depends on the method or the subspace."""

    method: str = "surrogate"
    subspace: str | None = None
    budget: int = 120
    loss: str = "cross-entropy"
    calibrate: bool | None = None
    start: str = "centre"
    population: int | None = None
    step_size: float | None = None
    batch_rows: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    init: str | None = None
    probe_model: str = PROBE_MODEL

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_ranges(
            self, budget=(1, 10**7), population=(2, 10_000), step_size=(1e-6, 100.0), batch_rows=(1, 10**6),
            steps=(1, 10**7), learning_rate=(1e-12, 1e3),
        )  # fmt: skip
        if self.method not in (*BASELINES, "custom"):
            check_choice("optimizer", self.method, OPTIMIZERS)
        check_choice("loss", self.loss, LOSS_NAMES)
        check_choice("start", self.start, STARTS)
        if self.loss == "metric" and self.method in GRADIENT_METHODS:
            raise BbtIptError(f"A metric has no gradient for {self.method} to follow. Use cma, or another --loss.")
        if self.init is not None and self.method != "prompt-tuning":
            raise BbtIptError("--init starts prompt tuning from a run. Use it with --method prompt-tuning.")
