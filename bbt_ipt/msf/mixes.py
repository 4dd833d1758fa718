"""MSF for LoRAs: the styles and tasks that become its parts, and how well each was learned."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.progress import log, track
from bbt_ipt.core.records import Decoding, Example, Framing
from bbt_ipt.core.templates import default_template, for_writing
from bbt_ipt.measures.metrics import measure
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf.loras import Lesson, LoraTraining, Size
from bbt_ipt.msf.restyling import Restyler
from bbt_ipt.msf.seen import Learned, SeenTask
from bbt_ipt.msf.styles import Style
from bbt_ipt.subspaces.lora import LoraSubspace

MOST_DIM = 84
"""Measured directions take the rest of a search's 100 numbers."""
_STEPS_PER_PART = 11
_CHECKED_REQUESTS = 4
_CHECKED_TOKENS = 64


def with_defaults(settings: MsfSettings, parts: int) -> MsfSettings:
    defaults = {"dim": min(parts, MOST_DIM), "steps": _STEPS_PER_PART * parts, "batch_size": 16}
    return settings.changed(
        **{name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    )


def learn(
    model: FrozenModel, styles: Sequence[Style], tasks: Sequence[SeenTask], settings: MsfSettings, work: Path
) -> Learned:
    if model.info.family == "masked":
        raise BbtIptError(
            "A LoRA subspace is learned by writing answers, which a masked model can't. Use --tune adapter."
        )
    template = settings.template or default_template(model.info, "generation")
    frame = for_writing(model.info.chat_frame)
    framing = Framing("generation", template, settings.max_tokens, chat_frame=frame, multiline=True)
    restyler = Restyler(model, styles, framing, work) if styles else None
    if restyler and (unusable := restyler.drop_unusable()):
        log.warning("No answer of %s fits the styles %s, which are left out.", model.info.name, ", ".join(unusable))
    styles = restyler.styles if restyler else ()

    def draw(part: int, generator: np.random.Generator) -> Lesson:
        if restyler and part < len(styles):
            return restyler.draw(part, generator)
        train = tasks[part - len(styles)].train
        one = train.take([int(generator.integers(len(train)))])
        (row,) = model.encoder.encode(one.inputs, 0)
        return Lesson((part,), row._replace(answers=(row.answers[one.targets[0]],)))

    size = Size(settings.dim, settings.steps or 1, settings.batch_size, settings.seed)
    training = LoraTraining(model, draw, len(styles) + len(tasks), size)
    history = training.run(work / "descent" / "state.safetensors")
    arrays, codes = training.result()
    subspace = LoraSubspace("learned", model.info, {name: torch.from_numpy(x).float() for name, x in arrays.items()})
    with track("Checking each part"):
        candidates = subspace.decode(np.array([np.zeros(settings.dim), *codes]))
        figures = _check_styles(model, restyler, framing, candidates) if restyler else []
        for number, task in enumerate(tasks, 1 + len(styles)):
            evaluator = task.evaluator(model, settings.recipe_parts, Meter())
            start, result = (evaluator.check(candidates[n]).dev_score for n in (0, number))
            figures.append({"start_score": start, "reconstructed_score": result})
    return Learned(arrays, history, [found | {"code": code} for found, code in zip(figures, codes, strict=True)])


def _check_styles(
    model: FrozenModel, restyler: Restyler, framing: Framing, candidates: Adaptation
) -> list[dict[str, Any]]:
    """On requests that training never saw, against the style's function of the model's own answer."""
    pairs = restyler.held_back[:: max(1, len(restyler.held_back) // _CHECKED_REQUESTS)][:_CHECKED_REQUESTS]
    if not pairs:
        raise BbtIptError(f"{model.info.name} ends too few of its sentences to learn styles from. Use a chat model.")
    of_styles = replace(candidates.with_values(candidates.values[: 1 + len(restyler.styles)]), approximate=True)
    inputs = framing.inputs(Example(pair.request) for pair in pairs)
    before, *after = model.generate(of_styles, inputs, Decoding(_CHECKED_TOKENS))
    figures = []
    for style, answers in zip(restyler.styles, after, strict=True):
        wanted = [[restyler.styled([style._replace(needs_an_end=True)], pair) or str(pair.whole)] for pair in pairs]
        start, result = (measure("chrf", [answer.text for answer in side], wanted) for side in (before, answers))
        described = {"name": style.name, "kind": "generation", "category": f"style/{style.slot}", "metric": "chrf"}
        example = pairs[-1].request, before[-1].text, answers[-1].text
        scores = {"start_score": start, "reconstructed_score": result, "example": example}
        figures.append(described | scores | {"labels": (), "row_hashes": ""})
    return figures
