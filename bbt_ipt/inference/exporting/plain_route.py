"""PEFT's ordinary way to use an adapter, `generate` on the filled-in template, and what that scores."""

from collections.abc import Sequence
from typing import NamedTuple

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core import files, templates
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import ChatFrame, Decoding, Example, Framing, Inputs
from bbt_ipt.inference.answering import Answerer
from bbt_ipt.measures import metrics
from bbt_ipt.models.encoding import TextEncoder
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.loading import load_again
from bbt_ipt.tasks.shots import sample_of
from bbt_ipt.tasks.task import FramedRows, Row, keys

_MOST_ROWS = 200
_ROOM_FOR_AN_OPTION = 32


class BothScores(NamedTuple):
    rows: int
    ours: float
    plain: float


def filled_template(framing: Framing, encoder: TextEncoder, text: str, options: Sequence[str]) -> str:
    def value(before: str, field: str) -> str:
        listing = templates.list_options(tuple(options), before) if framing.kind != "generation" else ""
        return {templates.TEXT: text, templates.OPTIONS: listing}.get(field, field)

    return "".join(literal + value(literal, field) for literal, field in encoder.pieces(framing.template))


def frame_of(framing: Framing, encoder: TextEncoder) -> ChatFrame:
    """The text before and after the filled-in template, with the system prompt."""
    if not encoder.chat:
        return f"{framing.system}\n" if framing.system else "", ""
    if framing.system:
        before, after = map(encoder.tokenizer.decode, encoder.around(framing))
    else:
        before, after = framing.chat_frame or encoder.default_chat_frame or ("", "")
    return before + encoder.gap(framing.chat_frame, bool(framing.system)), after


def new_tokens(framing: Framing, encoder: TextEncoder) -> int:
    longest_word = max(encoder.spell(framing.words).tokens, default=_ROOM_FOR_AN_OPTION)
    return framing.max_new_tokens or longest_word + 2


def test_rows_of(run: Run) -> tuple[Row, ...]:
    """None, if they have moved or changed."""
    record = run.record
    if not record.rows.source:
        return ()
    try:
        with quietly(log.name):  # how the file is read was told when the run was made
            task = load_again(record.rows.source, record.seed)
    except BbtIptError:
        return ()
    rows = sample_of(task.test, record.config.get("test_rows"))
    return rows if files.digest(keys(rows)) == record.rows.test_digest else ()


def plain_predictions(run: Run, model: FrozenModel, rows: FramedRows) -> list[str]:
    framing = rows.framing
    encoder = model.encoder
    texts = [filled_template(framing, encoder, example.text, example.answers) for example in rows.inputs.examples]
    before, after = frame_of(framing, encoder)
    lead, frame = ("", (before.removesuffix(" "), after)) if encoder.chat else (before, None)
    inputs = Inputs("generation", templates.TEXT, encoder.limit, tuple(Example(lead + text) for text in texts), frame)
    (answers,) = model.generate(run.solution.adaptation, inputs, Decoding(new_tokens(framing, encoder)))
    return [answer.text for answer in answers]


def both_scores(run: Run, compute: Compute, model: FrozenModel, test: Sequence[Row]) -> BothScores:
    rows = FramedRows(run.record.framing, sample_of(tuple(test), _MOST_ROWS))
    plain = plain_predictions(run, model, rows)
    # A text that is no label's word is one and the same wrong answer.
    meant = (
        dict(zip(map(str.casefold, example.answers), rows.answers(row), strict=True))
        for example, row in zip(rows.inputs.examples, rows.rows, strict=True)
    )
    plain = [labels.get(text.casefold(), "") for labels, text in zip(meant, plain, strict=True)]
    ours = [str(answer.prediction) for answer in Answerer(run, compute).answers(rows.rows)]
    return BothScores(
        len(rows), *(metrics.measure("accuracy", predictions, rows.accepted) for predictions in (ours, plain))
    )
