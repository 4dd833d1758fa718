"""How our GGUF LoRAs say what they are. llama-server shows no more of a LoRA than its path and its task's name."""

import re
from collections.abc import Mapping

from pydantic import ValidationError

from bbt_ipt.core import templates
from bbt_ipt.core.records import ChatFrame, Example, Inputs
from bbt_ipt.core.validation import Validated

PROBES = ("Name a colour.", "How do I boil an egg?", "Write one line about the sea.")
LIKELIEST = 5
_LEAST_OVERLAP = 0.4
"""Low, so that quantizing a model does not make it another."""


def probes(frame: ChatFrame | None) -> Inputs:
    return Inputs("generation", templates.TEXT, 64, tuple(map(Example, PROBES)), frame)


class Tag(Validated):
    """As JSON it must stay under the 1,024 bytes that the server reads."""

    of: str
    """The checksum of a subspace or of a run."""
    number: int | None = None
    """Which of a subspace's numbers."""
    likeliest: list[dict[int, float]] = []
    """The untuned model's likeliest first tokens after each probe. They tell it from others of its shape."""

    @classmethod
    def read(cls, task_name: str) -> "Tag | None":
        try:
            return cls.model_validate_json(task_name)
        except ValidationError:
            return None

    def fits(self, theirs: list[Mapping[int, float]]) -> bool:
        pairs = list(zip(self.likeliest, theirs, strict=True))
        shared = sum(min(odds, other.get(token, 0)) for ours, other in pairs for token, odds in ours.items())
        return shared >= _LEAST_OVERLAP * sum(sum(ours.values()) for ours, _ in pairs)


def base_file(model: str) -> str:
    """What commands call the model's own GGUF file."""
    return re.sub(r"[^\w.-]", "_", model.rstrip("/").rpartition("/")[2]) + ".gguf"
