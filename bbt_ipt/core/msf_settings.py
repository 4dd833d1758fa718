"""The settings of MSF."""

from typing import NamedTuple

from bbt_ipt.core.settings import (
    DEFAULT_PROMPT_LENGTH,
    TEMPLATE_HELP,
    TUNED_KINDS,
    Settings,
    Template,
    choice,
    number,
    text,
)


class Recipe(NamedTuple):
    """What MSF for soft prompts adds to the paper's method."""

    noise: float = 0.0
    centre_share: float = 0.0
    """How often a task is trained at a random point between the centre and its code."""
    varies_labels: bool = False
    centring: float = 0.0
    """The share of each label's bias that the loss overlooks."""
    tokens_per_row: int | None = None
    """A batch of longer rows is cut to this many tokens times the batch size."""


RECIPES = {
    "smooth": Recipe(noise=0.3, centre_share=0.3, varies_labels=True, centring=0.7, tokens_per_row=40),
    "plain": Recipe(),
}


class MsfSettings(Settings):
    tune: str | None = choice(None, "What a code becomes.  [default: adapter]", TUNED_KINDS)
    dim: int = number(32, "Dimensions of the subspace.  [default: 100; 32 for prompts; one a style]", 1, 10_000)
    shots: int = number(64, "At most this many rows for each label; twice that without labels.", 1, 1_000_000)
    steps: int | None = number(None, "Steps for the decoder.  [default: 10 a task, or 30 for prompts]", 1, 10**7)
    recipe: str = choice("smooth", "For prompts. plain is the paper's.", RECIPES)
    alpha: float = number(0.1, "Weight of the reconstruction loss.", 0.0, 1e6)
    template: Template | None = text(None, TEMPLATE_HELP, "TEXT")
    max_tokens: int = number(128, "Longer texts lose their middle.", 8, 32_768)
    layers: int | None = number(None, "Top layers that an adapter acts in.  [default: a quarter, at most 3]", 1, 1_000)
    prompt_length: int = number(DEFAULT_PROMPT_LENGTH, "Tokens in the soft prompt.", 1, 1_000)
    hidden: int | None = number(None, "Width of a prompt's decoder.  [default: twice --dim, at least 64]", 1, 4_096)
    prompt_steps: int = number(30, "Steps for each task's own prompt.", 1, 10**7)
    centre_steps: int | None = number(None, "Steps at the prompts' centre.  [default: a sixth of --steps]", 0, 10**7)
    batch_size: int = number(8, "Rows in one step.  [default: 8 for prompts, 16 for LoRAs]", 1, 4_096)

    @property
    def recipe_parts(self) -> Recipe:
        return RECIPES[self.recipe]
