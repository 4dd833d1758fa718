"""The one Adam loop, shared by prompt tuning, fine-tuning, gradient IST and both stages of MSF."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bbt_ipt import files
from bbt_ipt.errors import BbtIptError
from bbt_ipt.evaluation import NOT_FINITE, Meter
from bbt_ipt.losses import Loss
from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.progress import track
from bbt_ipt.records import Cost
from bbt_ipt.selection import Check, chosen
from bbt_ipt.tasks.task import Part

_SECONDS_BETWEEN_CHECKPOINTS = 5.0
_WORK_PER_SAVE = 30  # a fine-tuned model's checkpoint is large, so it is saved less often
_TYPICAL_TOKENS_PER_ROW = 96
_MOMENTS = ("exp_avg", "exp_avg_sq")


def batch_rows(total: int, size: int, step: int, *seed: int) -> np.ndarray:
    """The rows of one step, going through shuffled epochs. It needs no state, so resuming is exact."""
    size = min(size, total)
    epoch, offset = divmod(step, total // size)
    return np.random.default_rng([*seed, epoch]).permutation(total)[offset * size : (offset + 1) * size]


def loss_gradients(
    model: PromptedModel, prompt: Tensor, part: Part, loss: Loss, meter: Meter, leaves: Sequence[Tensor]
) -> tuple[float, list[Tensor]]:
    """The mean loss on the rows and its gradient for each leaf. The model's own `.grad` is not touched."""

    def attempt() -> tuple[float, list[Tensor]]:
        total, sums = 0.0, [torch.zeros_like(leaf) for leaf in leaves]
        most_rows = max(1, model.token_budget // _TYPICAL_TOKENS_PER_ROW)
        for rows in np.array_split(np.arange(len(part)), math.ceil(len(part) / most_rows)):
            chunk, share = part.take(rows), len(rows) / len(part)
            scores = model.score(prompt[None], chunk.inputs)[0]
            value, slope = loss(scores.detach().cpu().numpy(), chunk.targets)
            weights = torch.as_tensor(slope * share, dtype=scores.dtype, device=scores.device)
            for summed, own in zip(sums, torch.autograd.grad(scores, leaves, weights, allow_unused=True), strict=True):
                summed += 0 if own is None else own
            total += float(value) * share
        return total, sums

    meter.cost.forward_examples += len(part)
    meter.cost.backward_examples += len(part)
    return model.fitting_memory(attempt)


def backpropagate(model: PromptedModel, prompt: Tensor, part: Part, loss: Loss, meter: Meter) -> float:
    """Adds the loss's gradient to whatever the prompt was computed from."""
    leaf = prompt.detach().requires_grad_()
    value, (gradient,) = loss_gradients(model, leaf, part, loss, meter, [leaf])
    prompt.backward(gradient)
    return value


@dataclass
class Descent:
    """Runs Adam from the same start at each rate, and leaves the point chosen on dev in `parameters`."""

    description: str
    parameters: Mapping[str, Tensor]
    backward: Callable[[int], float]
    """Fills in the gradients for a step, and returns its loss."""
    check: Callable[[], Check]
    steps: int
    rates: Sequence[float]
    checks: int
    meter: Meter
    checkpoint: Path | None = None
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    history: list[Check] = field(default_factory=list)
    start_competes: bool = True
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """What else `backward` carries from step to step. It is saved with each checkpoint."""

    def run(self) -> list[Check]:
        start = self._snapshot()
        self._best, self._adam = start, self._new_adam()
        done = self._restore()
        if self.start_competes and not self.history:
            self.history.append(self.check())
        check_after = {math.ceil(self.steps * (n + 1) / self.checks) for n in range(self.checks)}
        next_save = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        total = self.steps * len(self.rates)
        with track(self.description, total) as update:
            for overall in range(done, total):
                rate, step = self.rates[overall // self.steps], overall % self.steps
                if step == 0:
                    self._assign(start)
                    self._adam = self._new_adam()
                loss = self._step(step, rate)
                if step + 1 in check_after:
                    self._judge(rate, step + 1)
                update(overall + 1, f"loss {loss:.3f}")
                if self.checkpoint and (began := time.monotonic()) > next_save:
                    self._save(self.checkpoint, overall + 1)
                    next_save = time.monotonic() + max(
                        _SECONDS_BETWEEN_CHECKPOINTS, _WORK_PER_SAVE * (time.monotonic() - began)
                    )
        self._assign(self._best)
        return self.history

    def _step(self, step: int, rate: float) -> float:
        self._adam.zero_grad()
        with torch.enable_grad():
            loss = self.backward(step)
        norm = torch.nn.utils.clip_grad_norm_(list(self.parameters.values()), 1.0)
        if not (math.isfinite(loss) and norm.isfinite()):
            raise BbtIptError(NOT_FINITE)
        decay = min(1.0, 2 * (1 - step / self.steps))  # level for half the steps, then down to zero
        for name, group in zip(self.parameters, self._adam.param_groups, strict=True):
            group["lr"] = rate * decay * self.rate_factors.get(name, 1.0)
        self._adam.step()
        return loss

    def _judge(self, rate: float, step: int) -> None:
        check = self.check()
        check.rate, check.step = rate, step
        self.history.append(check)
        if chosen(self.history) == len(self.history) - 1:
            self._best = self._snapshot()

    def _new_adam(self) -> torch.optim.Adam:
        return torch.optim.Adam([{"params": [parameter]} for parameter in self.parameters.values()])

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(values[name])

    def _save(self, path: Path, done: int) -> None:
        tensors: files.Arrays = {}
        for name, parameter in self.parameters.items():
            own = {"value": parameter, "best": self._best[name], **self._adam.state[parameter]}
            tensors |= {f"{part}/{name}": tensor.detach().cpu().numpy() for part, tensor in own.items()}
        tensors |= {f"state/{name}": tensor.cpu().numpy() for name, tensor in self.state.items()}
        history = [asdict(check) for check in self.history]
        notes = {
            "done": done,
            "history": history,
            "cost": asdict(self.meter.cost),
            "seconds": self.meter.seconds,
        }
        files.write_arrays(path, tensors, notes)

    def _restore(self) -> int:
        if not (self.checkpoint and self.checkpoint.is_file()):
            return 0
        arrays, notes = files.read_arrays(self.checkpoint)
        saved = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self._assign({name: saved[f"value/{name}"] for name in self.parameters})
        self._best = {name: saved[f"best/{name}"] for name in self.parameters}
        for name, parameter in self.parameters.items():
            moments = {part: saved[f"{part}/{name}"].to(parameter.device) for part in _MOMENTS}
            self._adam.state[parameter] = {"step": saved[f"step/{name}"], **moments}
        for name, tensor in self.state.items():
            tensor.copy_(saved[f"state/{name}"])
        self.history = [Check(**check) for check in notes["history"]]
        self.meter.cost = Cost(**notes["cost"])
        self.meter.credit(notes["seconds"] - self.meter.seconds)
        return notes["done"]
