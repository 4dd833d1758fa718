"""MSF through the real model: a LoRA in every layer, whose gates are linear in z, trained by backprop.

A row may show several parts at once, such as two styles, and its z is then the sum of their codes. So the codes learn
to add up, and a search can find a mix one part at a time.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Basis, Loras
from bbt_ipt.core.meter import Meter
from bbt_ipt.measures.selection import DevCheck
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.places import find_places, hooked, last_places, updating
from bbt_ipt.models.teacher_forcing import TeacherForcing
from bbt_ipt.subspaces.record import TrainingCheck
from bbt_ipt.tuning.gradient import Descent, Schedule, batch_rows

_MOST_WEIGHTS = 2_300_000
_RANKS = (8, 32)
"""In half precision, a subspace then stays under 5 MB wherever rank 8 allows that."""
_RATES = {"up": 0.008, "down": 0.04, "gates": 0.07, "codes": 0.02}
_FIRST_GATES = 0.6
_NOISE = 0.03
_NOISE_ON_A_CODE = 0.06
_HOLDING = 1.0
"""In nats a token, for a LoRA that writes as much as its layer does."""
_TOKENS_PER_ROW = 25
_STEPS_DRAWN_TOGETHER = 2
_CHECKS = 4
_CHECKED_ROWS = 64


class Odds(NamedTuple):
    """The likeliest tokens at one place of an answer, and their probabilities."""

    tokens: tuple[int, ...]
    probabilities: tuple[float, ...]


class Lesson(NamedTuple):
    parts: tuple[int, ...]
    row: Encoded
    kept: tuple[Odds | None, ...] = ()
    """For each token of a restyled answer that the style leaves alone, what is to be predicted there."""


def _length(lesson: Lesson) -> int:
    return len(lesson.row.context) + len(lesson.row.answers[0])


def _cross_entropy(logits: Tensor, lessons: Sequence[Lesson]) -> Tensor:
    """Against the model's own odds where a lesson has them. Plain targets would make it too sure of its guesses."""
    wanted = [
        (lesson.kept[place] if lesson.kept else None) or Odds((token,), (1.0,))
        for lesson in lessons
        for place, token in enumerate(lesson.row.answers[0])
    ]
    tokens = pad_sequence([torch.tensor(odds.tokens) for odds in wanted], batch_first=True)
    weights = pad_sequence([torch.tensor(odds.probabilities) for odds in wanted], batch_first=True)
    log_probs = logits.gather(1, tokens.to(logits.device)) - logits.logsumexp(1, keepdim=True)
    return -(weights.to(logits.device) * log_probs).sum()


def _held_tokens(lessons: Sequence[Lesson], batch: TeacherForcing) -> Tensor | None:
    """Where a style has nothing to do: in the request, where facts are recalled, and before the words that it keeps."""
    if not any(lesson.kept for lesson in lessons):
        return None
    is_restyled = torch.tensor([bool(lesson.kept) for lesson in lessons], device=batch.real.device)
    is_kept = [bool(odds) for lesson in lessons for odds in lesson.kept or [None] * len(lesson.row.answers[0])]
    is_held = batch.real & is_restyled[:, None]
    is_held[batch.answering] = torch.tensor(is_kept, device=is_held.device)
    return is_held


def _disturbance(changed: Tensor, output: Tensor, is_held: Tensor) -> Tensor:
    """The LoRA's share of a layer's output, squared, and summed over the held tokens."""
    shape = (*is_held.shape, -1)
    change = (changed - output).view(shape).float().square().sum(-1)
    size = output.detach().view(shape).float().square().sum(-1)
    return (change / (size + 1e-9))[is_held.to(change.device)].sum()


Draw = Callable[[int, np.random.Generator], Lesson]
"""Gives a row that shows this part, and maybe others."""


class Size(NamedTuple):
    dim: int
    steps: int
    batch_size: int
    seed: int


class LoraTraining:
    def __init__(self, model: FrozenModel, draw: Draw, parts: int, size: Size) -> None:
        self._model = model
        self._draw = draw
        self._parts = parts
        self._size = size
        stock = self._model.model
        is_split = model.info.family == "seq2seq"
        self._places = last_places(self._model.adapters.places)
        self._places |= last_places(find_places(stock, stock.get_encoder())) if is_split else {}
        self._names = sorted(self._places)
        generator = np.random.default_rng([size.seed, 0])
        self._checked = [draw(number % parts, generator) for number in range(_CHECKED_ROWS)]
        self._scales = self._measure_scales()
        fixed = "codes" if size.dim >= parts else None  # each part then has a number of its own
        self._weights = {
            name: torch.tensor(first, dtype=torch.float32, device=model.device).requires_grad_(name != fixed)
            for name, first in self._first_weights(generator).items()
        }
        self.meter = Meter()

    def _first_weights(self, generator: np.random.Generator) -> files.Arrays:
        places = self._places
        dim = self._size.dim
        rank = int(np.clip(_MOST_WEIGHTS // sum(p.inputs + p.outputs for p in places.values()), *_RANKS))
        codes = (
            np.eye(dim)[: self._parts]
            if dim >= self._parts
            else generator.standard_normal((self._parts, dim)) / dim**0.5
        )
        return (
            {f"down/{name}": generator.standard_normal((rank, place.inputs)) for name, place in places.items()}
            | {f"up/{name}": np.zeros((place.outputs, rank)) for name, place in places.items()}
            | {"gates": _FIRST_GATES * generator.standard_normal((dim, len(places), rank)), "codes": codes}
        )

    @torch.no_grad()
    def _measure_scales(self) -> dict[str, Tensor]:
        """So that one rate suits every layer and model."""
        scales: dict[str, Tensor] = {}

        def watch(name: str, x: Tensor, output: Tensor) -> None:
            # The first token's activations can be a thousand times the others'.
            read, written = (
                (side[:, side.shape[1] > 1 :] if side.ndim > 2 else side).float().flatten(0, -2).square().mean(0)
                for side in (x, output)
            )
            scales[f"down/{name}"] = 2 / (read.sqrt() + read.sqrt().mean() + 1e-9) / len(read) ** 0.5
            scales[f"up/{name}"] = written.mean().sqrt()

        with hooked(self._places, watch):
            TeacherForcing(self._model, [lesson.row for lesson in self._checked[:16]]).logits(most=1)
        usual = torch.stack([scales[f"up/{name}"].cpu() for name in self._names]).median()
        return scales | {f"up/{name}": (scales[f"up/{name}"] * usual).sqrt() for name in self._names}

    def run(self, checkpoint: Path) -> list[TrainingCheck]:
        learned = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        schedule = Schedule(
            steps=self._size.steps,
            rates=[1.0],
            batch_size=self._size.batch_size,
            checks=_CHECKS,
            seed=self._size.seed,
            start_competes=False,
        )
        history = Descent(
            description="Learning the subspace",
            parameters=learned,
            backward=self.backward,
            check=self._check,
            schedule=schedule,
            meter=self.meter,
            checkpoint=checkpoint,
            rate_factors={name: _RATES[name.partition("/")[0]] for name in learned},
        ).run()
        return [TrainingCheck(step=check.step, dev_loss=check.dev_loss, dev_score=check.dev_score) for check in history]

    def _basis(self) -> Basis:
        rank = self._weights["gates"].shape[2]
        scaled = {name: self._weights[name] * scale.to(self._model.device) for name, scale in self._scales.items()}
        return Basis(
            files.unnest("down/", scaled), {name: up / rank**0.5 for name, up in files.unnest("up/", scaled).items()}
        )

    def _loss(self, lessons: Sequence[Lesson], generator: np.random.Generator | None) -> Tensor:
        """Summed over the answers' tokens. Each row has its own z."""
        shown = np.zeros((len(lessons), self._parts), np.float32)
        for number, lesson in enumerate(lessons):
            shown[number, list(lesson.parts)] = 1
        noise = np.zeros((len(lessons), self._size.dim), np.float32)
        if generator:  # so that a search finds smooth ground
            shown *= 1 + _NOISE_ON_A_CODE * generator.standard_normal(shown.shape, np.float32)
            noise = _NOISE * generator.standard_normal(noise.shape, np.float32)
        codes = self._weights["codes"]
        gates = self._weights["gates"]
        z = torch.from_numpy(shown).to(codes) @ codes + torch.from_numpy(noise).to(codes)
        batch = TeacherForcing(self._model, [lesson.row for lesson in lessons])
        loras = Loras(torch.tensordot(z, gates, 1), self._basis())
        update = updating(loras)
        is_held = _held_tokens(lessons, batch)
        disturbances: list[Tensor] = []

        def adapted(name: str, x: Tensor, output: Tensor) -> Tensor | None:
            changed = update(name, x, output)
            if changed is not None and is_held is not None:
                disturbances.append(_disturbance(changed, output, is_held))
            return changed

        # On a CPU the fused attention's backward pass is several times slower than the plain one's.
        attention = sdpa_kernel(SDPBackend.MATH) if codes.is_cpu else nullcontext()
        with hooked(self._places, adapted), self._model.precision_for(replace(loras, approximate=True)), attention:
            logits = batch.logits()
        loss = _cross_entropy(logits.float(), lessons)
        return loss + _HOLDING * torch.stack(disturbances).mean() if disturbances else loss

    def _chunks(self, lessons: Sequence[Lesson]) -> list[list[Lesson]]:
        """Of similar lengths, so that little is padding."""
        ordered = sorted(lessons, key=_length)
        tokens = sum(map(_length, lessons))
        count = min(len(ordered), math.ceil(3 * tokens / self._model.budget.tokens))
        return [[ordered[n] for n in part] for part in np.array_split(np.arange(len(ordered)), count)]

    def _lessons(self, step: int) -> list[Lesson]:
        """A few steps' rows are drawn together and dealt by length, so that little is padding."""
        size = self._size.batch_size
        seed = self._size.seed
        pool, place = divmod(step, _STEPS_DRAWN_TOGETHER)
        generator = np.random.default_rng([seed, 2, pool])
        count = _STEPS_DRAWN_TOGETHER * size
        firsts = (batch_rows(self._parts, 1, turn, seed)[0] for turn in range(pool * count, (pool + 1) * count))
        drawn = sorted((self._draw(int(first), generator) for first in firsts), key=_length)
        first = size * generator.permutation(_STEPS_DRAWN_TOGETHER)[place]
        return drawn[first : first + size]

    def backward(self, step: int) -> float:
        size = self._size.batch_size
        lessons = self._lessons(step)
        generator = np.random.default_rng([self._size.seed, 1, step])

        def attempt() -> float:
            total = 0.0
            for weight in self._weights.values():
                weight.grad = None
            for chunk in self._chunks(lessons):
                (loss := self._loss(chunk, generator) / (size * _TOKENS_PER_ROW)).backward()
                total += loss.item()
            return total

        return self._model.budget.fit(attempt)

    @torch.no_grad()
    def _check(self) -> DevCheck:
        total = sum(self._loss(chunk, None).item() for chunk in self._chunks(self._checked))
        loss = total / sum(len(lesson.row.answers[0]) for lesson in self._checked)
        return DevCheck(loss, 100 * math.exp(-loss), spent=self.meter.spent())

    @torch.no_grad()
    def result(self) -> tuple[files.Arrays, list[list[float]]]:
        """The subspace's weights, and each part's code."""
        arrays = self._basis().arrays() | {"gates": self._weights["gates"].cpu().numpy()}
        codes = [[round(number, 4) for number in code] for code in self._weights["codes"].tolist()]
        return {name: array.astype(np.float16) for name, array in arrays.items()}, codes
