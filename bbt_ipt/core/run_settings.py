"""Each method's settings. A method takes the fields of its class, and no others."""

from typing import Annotated, Literal

from pydantic import Field

from bbt_ipt.core.limits import MOST_NEW_TOKENS, MOST_TEXT_TOKENS
from bbt_ipt.core.settings import (
    SENTENCE_MODEL,
    TEMPLATE_HELP,
    TUNED_KINDS,
    Settings,
    Template,
    choice,
    number,
    switch,
    text,
)


class RunSettings(Settings):
    """What every method has."""

    method: str = "surrogate"
    shots: Annotated[int, Field(ge=1, le=1_000_000)] | Literal["all"] = Field(
        default=16,
        title="Training rows for each label, or all; twice that without labels.",
        description='a whole number from 1 to 1,000,000, or "all"',
    )
    test_rows: int | None = number(None, "Test on at most this many rows, the same for every method.", 1, 10**6)


class Shortening(RunSettings):
    max_tokens: int = number(
        256, "Longer texts lose their middle.  [default: 256; no limit for generation]", 8, MOST_TEXT_TOKENS
    )


class _Batching(RunSettings):
    batch_rows: int | None = number(None, "Rows in each evaluation or gradient step, rotating.", 1, 10**6)


class Descending(_Batching):
    steps: int | None = number(None, "Gradient steps at each learning rate.", 1, 10**7)
    learning_rate: float | None = number(None, "For gradient methods, in place of the grid.", 1e-12, 1e3)


class Prompting(RunSettings):
    prompt_length: int | None = number(None, "Tokens in the soft prompt.", 1, 1_000)


class WarmStarting(RunSettings):
    init: str | None = text(None, "Go on from this run's result.", "RUN")


class Budgeted(RunSettings):
    budget: int | None = number(None, "Most evaluations; with a reward, most generated answers.", 1, 10**7)


class _Projecting(Budgeted):
    dim: int | None = number(None, "Dimensions of a random subspace.  [default: 100, or 500 for prompts]", 1, 10_000)


class _Sampling(RunSettings):
    population: int | None = number(None, "Candidates in a population.", 2, 10_000)
    step_size: float | None = number(None, "First step, in the subspace's units.", 1e-6, 100.0)


class ProbeSettings(RunSettings):
    probe_model: str = text(SENTENCE_MODEL, "The encoder of the embedding probe or SetFit.")


class SetFitSettings(ProbeSettings, Descending, Shortening):
    pass


class ModelSettings(Shortening):
    """For every method that asks a language model."""

    instruction: str | None = text(
        None, "A sentence that describes the task.", "TEXT", "a sentence or a few", pattern=r"\S", max_length=2_000
    )
    template: Template | None = text(None, TEMPLATE_HELP, "TEXT")
    system: str | None = text(
        None, "A system prompt, for rows that have none.", "TEXT", pattern=r"\S", max_length=100_000
    )
    max_new_tokens: int | None = number(
        None, "The longest answer.  [default: 256, or as the rows need]", 1, MOST_NEW_TOKENS
    )
    reward: list[str] | None = text(
        None, "Judge answers by this, with no references. Repeatable.", "FILE.py:FUNCTION|BUILT_IN[=VALUE]"
    )
    reward_weights: list[float] | None = text(
        None, "One for each reward.  [default: 1 each]", "A,B", "a list of numbers"
    )
    reward_timeout: float | None = number(None, "Seconds that one call of a reward may take.  [default: 60]", 0.01, 1e6)
    guard: bool | None = switch("Keep empty answers, echoes and loops from winning a reward.  [default: on]")
    subspace: str | None = text(None, "By default the shipped one, for its model.", "NAME|DIR|random")
    calibrate: bool | None = switch("Fit label biases and a temperature.  [default: on]")
    readout: bool | None = switch("Put a closed-form head on top.  [default: on, if calibrated]")
    sentence_model: str | None = text(None, f"The readout's encoder.  [default: {SENTENCE_MODEL}]", "NAME|none")

    @property
    def is_guarded(self) -> bool:
        return self.guard is not False


class TuningSettings(ModelSettings, _Batching):
    loss: str = text("cross-entropy", "What to minimize.")


class WeightSettings(TuningSettings, Descending):
    pass


class PromptTuningSettings(WeightSettings, Prompting, WarmStarting):
    pass


class BbtSettings(TuningSettings, _Projecting, _Sampling, Prompting):
    pass


class SubspaceSettings(TuningSettings, _Projecting, Prompting, WarmStarting):
    """For IST, with any optimizer."""

    tune: str | None = choice(None, "What a code becomes.  [default: adapter, or a named subspace's kind]", TUNED_KINDS)
    layers: int | None = number(None, "Top layers that an adapter acts in.  [default: a quarter, at most 3]", 1, 1_000)
    start: str | None = choice(
        None, "codes first tries the learned codes.  [default: codes for generation]", ("centre", "codes")
    )
    minutes: float | None = number(None, "End the search once the run has taken this long.", 0.0, 1e6)
    measure: bool | None = switch("For generation, add directions measured from the rows.  [default: on]")
    wish: str | None = text(
        None, "What a reward wants, in words. Directions are measured from it.", "TEXT", max_length=2_000
    )


class SearchSettings(SubspaceSettings, _Sampling):
    pass


class AdamSettings(SubspaceSettings, Descending):
    pass


class BestOfNSettings(ModelSettings, Budgeted):
    samples: int | None = number(None, "Answers for each prompt in best-of-n.  [default: 8, or the budget's]", 1, 1_000)


class GrpoSettings(ModelSettings, Budgeted):
    learning_rate: float | None = Descending.model_fields["learning_rate"]  # type: ignore[assignment]


NOT_FOR_BAKING = (
    *("system", "template", "instruction", "shots", "max_tokens", "loss", "init", "prompt_length", "layers"),
    *("reward", "reward_weights", "reward_timeout", "guard", "wish", "calibrate", "readout", "sentence_model"),
)


def warm_start_of(settings: RunSettings) -> str | None:
    """The run that `--init` names."""
    return settings.init if isinstance(settings, WarmStarting) else None
