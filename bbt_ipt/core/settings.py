"""Every setting with its default and its limits. Light, so that `--help` can import it."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from bbt_ipt.core import templates
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.validation import Validated, expectation

DEFAULT_MODEL = "google/flan-t5-small"
DEFAULT_SUBSPACE = "flan-t5-small"
DEFAULT_PROMPT_LENGTH = 10
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RANDOM_DIM = 500
ADAPTER_DIM = 100
PROMPT_BUDGET = 120
NO_SENTENCE_MODEL = "none"
GRADIENT_BATCH_ROWS = 16
GRADIENT_STEPS = 60
MOST_LEARNED_DIM = 100

LOSS_NAMES = ("cross-entropy", "hinge", "metric")
DTYPES = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("int8", "int4")
DEVICE_MAPS = ("auto", "balanced", "sequential")
TUNED_KINDS = ("prompt", "adapter")
STARTS = ("centre", "codes")


class Loading(NamedTuple):
    """How a model that is given by name is loaded, here or on a worker."""

    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    revision: str | None = None
    device_map: str | None = None
    cuda_graphs: bool = False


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


BEFORE_THEY_EXISTED = {"readout": False, "tune": "prompt", "edition": 1}
"""Settings that release 0.1 lacked, with the values that describe what it did."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise BbtIptError(f"{flag(name)} {value} is not offered. Choose from {', '.join(choices)}.")


def _between(least: float, most: float) -> Any:
    number = "a whole number" if isinstance(least, int) else "a number"
    return Field(ge=least, le=most, description=f"{number} from {least:,} to {most:,}")


def _one_of(choices: Collection[str]) -> Any:
    return Field(pattern=f"^({'|'.join(choices)})$", description=f"one of {', '.join(choices)}")


def _parsed(template: str) -> str:
    templates.parse(template)
    return template


_Steps = Annotated[int | None, _between(1, 10**7)]
_Shots = Annotated[
    Annotated[int, _between(1, 1_000_000)] | Literal["all"],
    Field(description='a whole number from 1 to 1,000,000, or "all"'),
]
_Name = Annotated[str | None, Field(description="a name or a path")]
_Switch = Annotated[bool | None, Field(strict=False, description="true or false")]


class Settings(Validated):
    """What tuning and MSF have in common."""

    model_config = ConfigDict(extra="forbid")

    seed: Annotated[int, _between(0, 2**32 - 1)] = 0
    template: Annotated[Annotated[str, AfterValidator(_parsed)] | None, Field(description="a text")] = None
    max_tokens: Annotated[int, _between(8, 32_768)] = 256
    prompt_length: Annotated[int | None, _between(1, 1_000)] = None
    dim: Annotated[int | None, _between(1, 10_000)] = None
    tune: Annotated[str | None, _one_of(TUNED_KINDS)] = None
    layers: Annotated[int | None, _between(1, 1_000)] = None
    """How many of the top layers an adapter acts in."""

    @classmethod
    def given(cls, **values: object) -> Self:
        """From a user's flags or keywords."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            name, expected = expectation(cls, error)
            raise BbtIptError(f"{flag(name)} is {values[name]!r}. Give {expected or 'another value'}.") from error

    def changed(self, **values: object) -> Self:
        return self.given(**self.model_dump(exclude_unset=True) | values)


class MsfSettings(Settings):
    shots: Annotated[int, _between(1, 1_000_000)] = 64
    max_tokens: Annotated[int, _between(8, 32_768)] = 128
    prompt_length: Annotated[int, _between(1, 1_000)] = DEFAULT_PROMPT_LENGTH
    dim: Annotated[int, _between(1, 10_000)] = 32
    hidden: Annotated[int | None, _between(1, 4_096)] = None
    """By default twice `dim`, and at least 64."""
    prompt_steps: Annotated[int, _between(1, 10**7)] = 30
    steps: _Steps = None
    """Of the second stage. By default it grows with the number of tasks."""
    centre_steps: Annotated[int | None, _between(0, 10**7)] = None
    """After those. By default a sixth as many, and none in the plain recipe."""
    batch_size: Annotated[int, _between(1, 4_096)] = 8
    alpha: Annotated[float, _between(0.0, 1e6)] = 0.1
    recipe: Annotated[str, _one_of(RECIPES)] = "smooth"
    sentence_model: str = SENTENCE_MODEL
    recipe_changes: dict[str, Any] = Field(default={}, exclude_if=lambda changes: not changes)
    """Fields of `Recipe` to replace, for ablations."""

    @property
    def recipe_parts(self) -> Recipe:
        return RECIPES[self.recipe]._replace(**self.recipe_changes)


class RunSettings(Settings):
    """For `ist` and `baseline`. None stands for a default that depends on the method or the subspace."""

    shots: _Shots = 16
    instruction: Annotated[str | None, Field(pattern=r"\S", max_length=2_000, description="a sentence or a few")] = None
    test_rows: Annotated[int | None, _between(1, 10**6)] = None
    edition: Literal[1, 2] = 2
    """Work that release 0.1 began is of edition 1: its labels are shown as typed, and its search is not bounded."""
    method: str = "surrogate"
    subspace: _Name = None
    budget: _Steps = None
    loss: Annotated[str, _one_of(LOSS_NAMES)] = "cross-entropy"
    calibrate: _Switch = None
    start: Annotated[str, _one_of(STARTS)] = "centre"
    population: Annotated[int | None, _between(2, 10_000)] = None
    step_size: Annotated[float | None, _between(1e-6, 100.0)] = None
    batch_rows: Annotated[int | None, _between(1, 10**6)] = None
    steps: _Steps = None
    learning_rate: Annotated[float | None, _between(1e-12, 1e3)] = None
    init: _Name = None
    probe_model: str = SENTENCE_MODEL
    readout: _Switch = None
    sentence_model: _Name = None

    @property
    def evaluations(self) -> int:
        """The budget. A planned job always has its own."""
        return self.budget or PROMPT_BUDGET
