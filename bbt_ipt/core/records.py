"""Plain records that every layer shares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from bbt_ipt.core.limits import MOST_ANSWER_TOKENS

Kind = Literal["classification", "choice", "generation"]
Family = Literal["seq2seq", "masked", "causal"]
ChatFrame = tuple[str, str]
"""What a chat model reads before and after the user's turn. Where one is wanted, None is the tokenizer's default."""
Turn = tuple[str, str]
"""A role, which is "system", "user" or "assistant", and what it says."""
PART_SEPARATOR = " [SEP] "
"""Between the parts of a row that has several texts."""


def trimmed(fields: tuple, fewest: int) -> tuple:
    """Without the empty fields at its end, so that a digest does not depend on what a row has no use for."""
    return fields if len(fields) == fewest or fields[-1] else trimmed(fields[:-1], fewest)


@dataclass(frozen=True)
class Example:
    """A text and its candidate answers. A generation row has one (its reference) or none."""

    text: str
    answers: tuple[str, ...] = ()
    earlier: tuple[Turn, ...] = ()
    """The conversation before the text, from its system prompt on."""
    thought: str = ""
    """What comes before the reference, if the chat template writes thoughts."""
    begun: str = ""
    """The beginning of the answer, where the prompt holds that. It ends with any space before the reference."""
    is_unfinished: bool = False
    """Whether the reference was cut short, so that no end of the answer is to be learned after it."""
    teacher_prompt: str = ""
    """If given, what is wanted is not the reference itself, but the model's odds along it under this system prompt."""

    def as_the_teacher_reads(self) -> "Example":
        turns = tuple(turn for turn in self.earlier if turn[0] != "system")
        return replace(self, earlier=(("system", self.teacher_prompt), *turns), teacher_prompt="")

    @property
    def key(self) -> tuple:
        return trimmed(
            (self.text, self.answers, self.earlier, self.thought, self.begun, self.is_unfinished, self.teacher_prompt),
            2,
        )


@dataclass(frozen=True)
class Inputs:
    """All that a model needs besides a prompt. Hashable, so that tokenized batches can be cached."""

    kind: Kind
    template: str
    max_tokens: int
    examples: tuple[Example, ...]
    chat_frame: ChatFrame | None = None
    multiline: bool = False

    @property
    def key(self) -> tuple:
        """For digests."""
        examples = [example.key for example in self.examples]
        return trimmed((self.kind, self.template, self.max_tokens, examples, self.chat_frame, self.multiline), 4)

    def __len__(self) -> int:
        return len(self.examples)

    def take(self, rows: Iterable[int]) -> "Inputs":
        return replace(self, examples=tuple(self.examples[row] for row in rows))

    @property
    def width(self) -> int:
        return max(len(example.answers) for example in self.examples)


@dataclass(frozen=True)
class Framing:
    """How a task's rows are put to a model. It is saved with every run."""

    kind: Kind
    template: str
    max_tokens: int
    labels: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    """What the model is asked to say for each label."""
    max_new_tokens: int = 0
    text_columns: tuple[str, ...] = ()
    chat_frame: ChatFrame | None = None

    system: str | None = None
    """For the rows that have no system prompt of their own."""
    multiline: bool = False
    """Whether answers hold line breaks, so that one can't end an answer."""

    def inputs(self, examples: Iterable[Example]) -> Inputs:
        def with_system(example: Example) -> Example:
            lacks_one = self.system and not (example.earlier and example.earlier[0][0] == "system")
            return replace(example, earlier=(("system", str(self.system)), *example.earlier)) if lacks_one else example

        framed = tuple(map(with_system, examples))
        return Inputs(self.kind, self.template, self.max_tokens, framed, self.chat_frame, self.multiline)


@dataclass(frozen=True)
class ModelInfo:
    """What can be known of a model without its weights."""

    name: str
    family: Family
    hidden_size: int
    embedding_scale: float
    fingerprint: str
    """Of the embeddings alone."""
    chat: bool = False
    weights: str | None = None
    """Of all layers, and the same in any precision."""
    dtype: str | None = None
    chat_frame: ChatFrame | None = None
    embedding_signs: str | None = None
    """Quantizing keeps these, and changes the layers so much that a quantized model has no `weights`."""
    quantized: str | None = None
    search_dtype: str | None = None
    """For approximate scores, if that is not `dtype`."""
    revision: str | None = None
    thinking_frame: ChatFrame | None = None
    """If the chat template can ask for a thought, and does not in `chat_frame`."""
    context_tokens: int | None = None
    default_system_tokens: int = 0
    """How many tokens more a request with no system prompt has than one with an empty one."""

    def same_weights(self, other: "ModelInfo") -> bool:
        """By the most telling mark that both have."""
        marks = ((getattr(self, name), getattr(other, name)) for name in ("weights", "embedding_signs", "fingerprint"))
        return next((ours == theirs for ours, theirs in marks if ours and theirs), False)

    def precision(self, approximate: bool = False) -> str | None:
        return self.quantized or (approximate and self.search_dtype) or self.dtype


class Decoding(NamedTuple):
    """How answers are generated."""

    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    seed: int = 0
    top_p: float = 1.0


class Generated(NamedTuple):
    text: str
    """Without the white space around it."""
    cut: bool = False
    """Whether it was stopped at the limit of tokens."""
    tokens: Sequence[int] = ()
    as_written: str = ""
    """Where that differs from `text`: with the white space, and with any thought."""
    shortened: bool = False
    """Whether the model read only a part of the prompt."""

    @property
    def completion(self) -> str:
        """What a reward gets. A space at the start only parts the answer from its prompt, so it is left out."""
        return (self.as_written or self.text).lstrip(" ")

    @classmethod
    def of_text(cls, text: str) -> "Generated":
        """For a text that no model wrote here. Its words stand in for tokens."""
        return cls(text, False, range(1 + len(text.split())))


class Spelling(NamedTuple):
    """What a tokenizer makes of some texts."""

    tokens: list[int]
    readable: list[bool]
    """Whether it knows most of the text's characters."""
    writable: list[bool]
    """Whether a model could write the text, with every character and line break."""
    longest_answer: int = MOST_ANSWER_TOKENS
    """The most tokens of a reference that the model is taught."""


@dataclass(frozen=True)
class SentenceRecipe:
    """How an encoder's states become one vector."""

    pooling: Literal["own", "mean", "cls", "max", "last"] = "mean"
    """The first is the encoder's own modules, on a text that loses its middle. With the others it loses its end."""
    prefix: str = ""
    max_tokens: int = 256
    dense: tuple[tuple[str, bool], ...] = ()
    """The linear layers after pooling: each one's folder, and whether tanh follows."""


@dataclass(frozen=True)
class SentenceModel:
    info: ModelInfo
    recipe: SentenceRecipe


@dataclass
class Cost:
    evaluations: int = 0
    dev_evaluations: int = 0
    forward_examples: int = 0
    backward_examples: int = 0
    answers: int = 0
    """Generated for the search."""
    search_seconds: float = 0.0
    seconds: float = 0.0
    peak_memory_mb: float = 0.0
    own_memory_mb: float = 0.0
    """Without mapped files, such as the checkpoint, which the system can drop and read again."""
    requests: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
