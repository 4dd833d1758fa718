"""Questions that an untuned model gets right, and that neither MSF nor a search ever sees."""

import json
import re
import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from tempfile import gettempdir

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.protocol import Backend
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.limits import MOST_TEXT_TOKENS
from bbt_ipt.core.records import Decoding, Example, Inputs
from bbt_ipt.core.templates import for_writing
from experiments.jobs.records import SOURCES

ANSWER_TOKENS = 40
_CAPITALS = SOURCES / "function_vectors" / "dataset_files" / "abstractive" / "country-capital.json"
_UNTUNED_TOKENS = 20
"""A fact that comes later than this is not counted as known. A style gets more, to have room for its opening."""


@cache
def _facts() -> dict[str, str]:
    """Each question, with a pattern for its answer."""
    written = tomllib.loads((Path(__file__).parent / "facts.toml").read_text(encoding="utf-8"))
    capitals = json.loads(_CAPITALS.read_text(encoding="utf-8"))
    seen = "".join((files.DATA / name).read_text(encoding="utf-8") for name in ("requests.toml", "ordinary.toml"))
    return written | {
        f"What is the capital of {row['input']}?": re.escape(row["output"])
        for row in capitals
        if row["input"] not in seen and row["output"] not in row["input"]
    }


def is_right(question: str, answer: str) -> bool:
    return bool(re.search(rf"\b(?:{_facts()[question]})\b", answer, re.IGNORECASE))


def answers_of(
    backend: Backend, adaptation: Adaptation, questions: Sequence[str], tokens: int, system: str | None = None
) -> list[str]:
    earlier = (("system", system),) if system else ()
    asked = tuple(Example(question, (), earlier) for question in questions)
    frame = for_writing(backend.info.chat_frame)
    inputs = Inputs("generation", "{text}", MOST_TEXT_TOKENS, asked, frame, multiline=True)
    return [answer.text for answer in backend.generate(adaptation, inputs, Decoding(tokens))[0]]


def known_to(model: str, most: int | None = None) -> list[str]:
    """In a fixed random order. With `most`, only so many questions are tried."""
    questions = list(map(str, np.random.default_rng(0).permutation(list(_facts()))))[:most]
    kept = Path(gettempdir()) / f"bbt-ipt-known-{files.digest([model, questions])}.json"
    if not kept.is_file():
        backend = Compute(model).forward_only()
        answers = answers_of(backend, Prompts.none(backend.info.hidden_size), questions, _UNTUNED_TOKENS)
        files.write_json(kept, [asked for asked, said in zip(questions, answers, strict=True) if is_right(asked, said)])
    return json.loads(kept.read_text(encoding="utf-8"))


def share_kept(questions: Sequence[str], answers: Sequence[str]) -> float:
    pairs = list(zip(questions, answers, strict=True))
    print(*[pair for pair in pairs if not is_right(*pair)][:3], sep="\n")
    return 100 * fmean(is_right(*pair) for pair in pairs)
