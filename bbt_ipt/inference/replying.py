"""A run's replies in conversations, piece by piece as they are written."""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Literal, NamedTuple

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Decoding, Inputs
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.picking import Answer
from bbt_ipt.models.streaming import Stream
from bbt_ipt.tasks.task import Row

_BROKEN_CHARACTER = "\ufffd"


class TooLong(BbtIptError):
    """The conversation is past the model's context."""


class End(NamedTuple):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    tokens: int


Piece = str | End | Exception
"""Some more text; or how the reply has ended."""


class Reply:
    """It hands each piece to `deliver`, in the model's thread. Any thread may abandon it."""

    def __init__(self, row: Row, decoding: Decoding, stop: Sequence[str], deliver: Callable[[Piece], object]) -> None:
        self.row = row
        self.decoding = decoding
        self.answer: Answer | None = None
        self.is_over = False
        self._stop = [text for text in stop if text]
        self._deliver = deliver
        self._sent = ""

    def abandon(self) -> None:
        self.is_over = True
        if self.answer:
            self.answer.abandon()

    def end(self, how: End | Exception) -> None:
        if not self.is_over:
            self.abandon()
            self._deliver(how)

    def has_come_to(self, text: str, end: End, is_whole: bool) -> None:
        """`text` is all of the answer so far."""
        stop_at = min((text.index(stop) for stop in self._stop if stop in text), default=None)
        if stop_at is not None:
            text = text[:stop_at]
            end = end._replace(reason="stop")
            is_whole = True
        if not is_whole:
            text = self._settled(text)
        if len(text) > len(self._sent) and not self.is_over:
            self._deliver(text[len(self._sent) :])
            self._sent = text
        if is_whole:
            self.end(end)

    def _settled(self, text: str) -> str:
        """Without an end that the next token may turn into a whole character, or into a stop."""
        text = text.rstrip(_BROKEN_CHARACTER)
        begun = (size for stop in self._stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(begun, default=0)]


class Replier:
    """Any thread may ask for a reply. One calls `advance`, and all replies that are under way share a batch."""

    def __init__(self, answerer: Answerer, is_tuned: bool = True, may_shorten: bool = False) -> None:
        if answerer.framing.kind != "generation":
            raise BbtIptError(f"This run does {answerer.framing.kind}, and writes no replies. Use `bbt-ipt predict`.")
        self._answerer = answerer
        self._is_tuned = is_tuned
        self._may_shorten = may_shorten
        self._local: tuple[FrozenModel, Adaptation] | None = answerer.local_writer(is_tuned)
        self._asked: SimpleQueue[Reply] = SimpleQueue()
        self._under_way: list[Reply] = []
        self._stream: Stream | None = None

    @property
    def is_idle(self) -> bool:
        return self._asked.empty() and not self._under_way

    def ask(self, reply: Reply) -> None:
        self._asked.put(reply)

    def advance(self) -> None:
        """About one token of every reply."""
        while not self._asked.empty():
            reply = self._asked.get()
            try:
                if not reply.is_over:
                    self._begin(reply)
            except Exception as error:  # one request must not cost the others their replies
                reply.end(error)
        try:
            if self._stream and not self._stream.is_idle:
                self._stream.advance()
        except Exception as error:
            self._stream = None
            for reply in self._under_way:
                reply.end(error)
        self._under_way = [reply for reply in self._under_way if not reply.is_over]
        if not self._under_way:
            self._stream = None  # it holds the keys and values

    def _begin(self, reply: Reply) -> None:
        if self._local is None:
            return self._answer_whole(reply)
        model, candidate = self._local
        inputs = self._answerer.framing.inputs([reply.row.example()])
        (row,) = model.encoder.encode(inputs, candidate.prompt_length, reply.decoding.max_new_tokens)
        if row.shortened and not self._may_shorten:
            raise TooLong(
                f"The messages are too long for this model's context of {model.encoder.limit:,} tokens. Send fewer."
            )
        stops = model.encoder.stops(inputs.multiline)
        answer = reply.answer = model.new_answer(row, reply.decoding, candidate)
        answer.listener = lambda: _pass_on(reply, answer, model, inputs)
        self._stream = self._stream or Stream(model, candidate, stops)
        self._stream.add(answer)
        self._under_way.append(reply)

    def _answer_whole(self, reply: Reply) -> None:
        """For a model that runs elsewhere, and for a method that does more than generate."""
        generated = self._answerer.whole_answer(reply.row, reply.decoding, self._is_tuned)
        end = End("length" if generated.cut else "stop", 0, len(generated.tokens))
        reply.has_come_to(generated.text, end, is_whole=True)


def _pass_on(reply: Reply, answer: Answer, model: FrozenModel, inputs: Inputs) -> None:
    is_whole = answer.is_over(model.encoder.stops(inputs.multiline))
    if not is_whole and model.encoder.is_before_the_answer(answer.tokens, inputs):
        return
    generated = model.encoder.generated(answer.tokens, inputs)
    end = End("length" if generated.cut else "stop", len(answer.context), len(answer.tokens))
    reply.has_come_to(generated.text, end, is_whole)
