"""The one Adam loop, shared by prompt tuning, fine-tuning, gradient IST and both stages of MSF."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adaptation
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Cost
from bbt_ipt.core.run_settings import Descending
from bbt_ipt.core.settings import GRADIENT_BATCH_ROWS, GRADIENT_STEPS
from bbt_ipt.core.validation import Validated
from bbt_ipt.measures.losses import Loss
from bbt_ipt.measures.selection import DevCheck, chosen
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.memory import needing_memory
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import NOT_FINITE, Evaluator

_SECONDS_BETWEEN_CHECKPOINTS = 5.0
_WORK_PER_SAVE = 30  # a fine-tuned model's checkpoint is large, so it is saved less often
_TYPICAL_TOKENS_PER_ROW = 96
_CHECKS_PER_RATE = 3
_MOMENTS = ("exp_avg", "exp_avg_sq")


def batch_rows(total: int, size: int, step: int, *seed: int) -> np.ndarray:
    """The rows of one step, going through shuffled epochs. It needs no state, so resuming is exact."""
    size = min(size, total)
    epoch, offset = divmod(step, total // size)
    return np.random.default_rng([*seed, epoch]).permutation(total)[offset * size : (offset + 1) * size]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    """At each rate."""
    rates: Sequence[float]
    batch_size: int
    checks: int
    seed: int
    start_competes: bool = True
    plain: bool = False
    """Steps along the gradient at a constant rate, in place of Adam's."""

    @classmethod
    def of(cls, settings: Descending, grid: tuple[float, ...], steps: int = GRADIENT_STEPS) -> "Schedule":
        return cls(
            steps=settings.steps or steps,
            rates=(settings.learning_rate,) if settings.learning_rate else grid,
            batch_size=settings.batch_rows or GRADIENT_BATCH_ROWS,
            checks=_CHECKS_PER_RATE,
            seed=settings.seed,
        )

    def batch(self, train: FramedRows, step: int) -> FramedRows:
        return train.take(batch_rows(len(train), self.batch_size, step, self.seed))


def loss_gradients(
    model: FrozenModel, candidate: Adaptation, part: FramedRows, *, loss: Loss, meter: Meter, leaves: Sequence[Tensor]
) -> tuple[float, list[Tensor]]:
    """The mean loss on the rows and its gradient for each leaf. The model's own `.grad` is not touched."""

    def attempt() -> tuple[float, list[Tensor]]:
        sums = [torch.zeros_like(leaf) for leaf in leaves]
        chunks = part.chunks(max(1, model.budget.tokens // _TYPICAL_TOKENS_PER_ROW))
        # A centred loss ties the rows together. So that it is the same on any hardware, all are scored first.
        with torch.set_grad_enabled(len(chunks) == 1):
            whole = model.log_probs(candidate, part.inputs)[0]
        value, slope = loss(whole.detach().cpu().numpy(), part.targets)
        slopes = torch.as_tensor(slope, dtype=whole.dtype, device=whole.device).split([len(chunk) for chunk in chunks])
        for chunk, weights in zip(chunks, slopes, strict=True):
            scores = whole if len(chunks) == 1 else model.log_probs(candidate, chunk.inputs)[0]
            gradients = torch.autograd.grad(scores, leaves, weights[:, : scores.shape[1]], allow_unused=True)
            for summed, gradient in zip(sums, gradients, strict=True):
                summed += 0 if gradient is None else gradient
        return float(value), sums

    meter.charge(forward=len(part), backward=len(part))
    return model.budget.fit(attempt)


def backpropagate(model: FrozenModel, candidate: Adaptation, batch: FramedRows, evaluator: Evaluator) -> float:
    """Adds the gradient of the evaluator's loss to whatever the candidate was computed from."""
    leaf = candidate.values.detach().requires_grad_()
    value, (gradient,) = loss_gradients(
        model,
        candidate.with_values(leaf),
        batch,
        loss=evaluator.objective.loss_of_detail,
        meter=evaluator.meter,
        leaves=[leaf],
    )
    candidate.values.backward(gradient)
    return value


class _Progress(Validated):
    """A checkpoint's notes."""

    done: int
    history: list[DevCheck]
    cost: Cost
    seconds: float


@dataclass(kw_only=True)
class Descent:
    """Runs Adam from the same start at each rate, and leaves the point chosen on dev in `parameters`."""

    description: str
    parameters: Mapping[str, Tensor]
    backward: Callable[[int], float]
    """Fills in the gradients for a step, and returns its loss."""
    check: Callable[[], DevCheck]
    schedule: Schedule
    meter: Meter
    checkpoint: Path | None = None
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    history: list[DevCheck] = field(default_factory=list)
    is_over: Callable[[], bool] = bool
    """Whether to end before the schedule does."""

    def __post_init__(self) -> None:
        self._best, self._optimizer = self._snapshot(), self._new_optimizer()

    def run(self) -> list[DevCheck]:
        start = self._best
        steps = self.schedule.steps
        rates = self.schedule.rates
        checks = self.schedule.checks
        done = self._restore()
        if self.schedule.start_competes and not self.history:
            self.history.append(self.check())
        check_after = {math.ceil(steps * (n + 1) / checks) for n in range(checks)}
        next_save = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        total = steps * len(rates)
        with track(self.description, total) as update:
            for overall in range(done, total):
                rate = rates[overall // steps]
                step = overall % steps
                if step == 0:
                    self._assign(start)
                    self._optimizer = self._new_optimizer()
                loss = self._step(step, rate)
                is_over = self.is_over()
                if is_over or step + 1 in check_after:
                    self._judge(rate, step + 1)
                if is_over:
                    break
                update(overall + 1, f"loss {loss:.3f}")
                if self.checkpoint and (began := time.monotonic()) > next_save:
                    self._save(self.checkpoint, overall + 1)
                    next_save = time.monotonic() + max(
                        _SECONDS_BETWEEN_CHECKPOINTS, _WORK_PER_SAVE * (time.monotonic() - began)
                    )
        self._assign(self._best)
        return self.history

    def _step(self, step: int, rate: float) -> float:
        self._optimizer.zero_grad()
        with torch.enable_grad():
            loss = self.backward(step)
        norm = torch.nn.utils.clip_grad_norm_(list(self.parameters.values()), math.inf if self.schedule.plain else 1.0)
        if not (math.isfinite(loss) and norm.isfinite()):
            raise BbtIptError(NOT_FINITE)
        # Level for half the steps, then down to zero.
        decay = 1.0 if self.schedule.plain else min(1.0, 2 * (1 - step / self.schedule.steps))
        for name, group in zip(self.parameters, self._optimizer.param_groups, strict=True):
            group["lr"] = rate * decay * self.rate_factors.get(name, 1.0)
        with needing_memory("Adam's state", "Tune fewer weights, as prompt tuning does, or use a smaller model."):
            self._optimizer.step()
        return loss

    def _judge(self, rate: float, step: int) -> None:
        check = self.check()
        check.rate = rate
        check.step = step
        self.history.append(check)
        if chosen(self.history) == len(self.history) - 1:
            self._best = self._snapshot()

    def _new_optimizer(self) -> torch.optim.Optimizer:
        return (torch.optim.SGD if self.schedule.plain else torch.optim.Adam)(
            [{"params": [parameter]} for parameter in self.parameters.values()]
        )

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(values[name])

    def _save(self, path: Path, done: int) -> None:
        tensors: files.Arrays = {}
        for name, parameter in self.parameters.items():
            saved = {"value": parameter, "best": self._best[name], **self._optimizer.state[parameter]}
            tensors |= {f"{part}/{name}": tensor.detach().cpu().numpy() for part, tensor in saved.items()}
        progress = _Progress(done=done, history=self.history, cost=self.meter.cost, seconds=self.meter.seconds)
        files.write_arrays(path, tensors, progress.model_dump())

    def _restore(self) -> int:
        if not (self.checkpoint and files.is_whole(self.checkpoint)):
            return 0
        arrays, notes = files.read_arrays(self.checkpoint)
        saved = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self._assign({name: saved[f"value/{name}"] for name in self.parameters})
        self._best = {name: saved[f"best/{name}"] for name in self.parameters}
        for name, parameter in () if self.schedule.plain else self.parameters.items():
            moments = {part: saved[f"{part}/{name}"].to(parameter.device) for part in _MOMENTS}
            self._optimizer.state[parameter] = {"step": saved[f"step/{name}"], **moments}
        progress = _Progress.model_validate_json(json.dumps(notes))
        self.history = progress.history
        self.meter.restore(progress.cost, progress.seconds)
        return progress.done
