"""The linearized model. At z = 0 a score's slope in an adapter's core does not depend on the subspace.

So one backward pass for each row and answer is kept, and learning never runs the model again.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adapters, Basis
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import track
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.survey import idle_adapter
from bbt_ipt.subspaces.adapter import FIRST_SIZE, READS, WRITES
from bbt_ipt.tasks.task import FramedRows
from bbt_ipt.tuning.evaluation import NOT_FINITE

_ROWS_AT_ONCE = 32
_ROWS_FOR_BASIS = 1200
_SMALLEST = 1e-12


def principal_basis(model: FrozenModel, parts: Sequence[FramedRows], layers: int | None) -> Basis:
    """It reads what varies most among a task's rows, and writes what moves answers most."""
    idle = idle_adapter(model, layers)
    each = max(4, _ROWS_FOR_BASIS // len(parts))
    inputs = defaultdict(list)
    gradients = defaultdict(list)
    sizes = defaultdict(list)
    with track("Finding principal directions", len(parts)) as update:
        for done, part in enumerate(parts, 1):
            flows = _flows(model, idle, part.chunks(min(each, _ROWS_AT_ONCE))[0])
            for name, (x, gradient, size) in flows.items():
                inputs[name].append(x)
                gradients[name].append(gradient / (gradient.norm(dim=1, keepdim=True) + _SMALLEST))
                sizes[name].append(size.mean())
            update(done, "")
    written = FIRST_SIZE * max(float(torch.stack(size).mean()) for size in sizes.values())
    up = {
        name: _principal(torch.cat(layer_gradients), WRITES).T * layer_gradients[0].shape[1] ** 0.5 * written
        for name, layer_gradients in gradients.items()
    }
    return Basis({name: _reading(layer_inputs) for name, layer_inputs in inputs.items()}, up)


def _flows(model: FrozenModel, idle: Adapters, rows: FramedRows) -> dict[str, list[Tensor]]:
    """By place and row: the input, the right answer's gradient at the output, and the output's size."""
    with torch.no_grad():
        model.log_probs(idle, rows.inputs)  # reads the texts in batches
    seen: list[tuple[str, Tensor, Tensor, Tensor]] = []
    flows = defaultdict(list)

    def watch(name: str, x: Tensor, output: Tensor) -> None:
        seen.append((name, x.detach().flatten(0, -2).float(), output.detach().float().square().mean().sqrt(), output))

    for number, target in enumerate(rows.targets):
        with torch.enable_grad(), model.adapters.watched(watch):
            score = model.log_probs(idle.with_values(idle.values.clone().requires_grad_()), rows.inputs.take([number]))
            at_outputs = torch.autograd.grad(score[0, 0, target], [output for *_, output in seen])
        for (name, x, size, _), gradient in zip(seen, at_outputs, strict=True):
            by_position = gradient.flatten(0, -2).float()
            matters = by_position.norm(dim=1) + _SMALLEST
            flows[name].append((matters @ x / matters.sum(), by_position.sum(0), size))
        seen.clear()
    return {name: [torch.stack(part).cpu() for part in zip(*flow, strict=True)] for name, flow in flows.items()}


def _principal(rows: Tensor, count: int) -> Tensor:
    if not rows.isfinite().all():
        raise BbtIptError(NOT_FINITE)
    values, vectors = torch.linalg.eigh(rows.double() @ rows.double().T)
    found = (vectors / values.clamp(min=_SMALLEST).sqrt())[:, values > 1e-9 * values[-1]].flip(1)[
        :, :count
    ].T @ rows.double()
    return torch.nn.functional.pad(found.float(), (0, 0, 0, count - len(found)))


def _reading(by_task: list[Tensor]) -> Tensor:
    """The mean input, then directions across it. Each reads numbers of about 1."""
    x = torch.cat(by_task)
    mean = x.mean(0)
    along = mean / (mean @ mean + _SMALLEST)
    within = torch.cat([task_inputs - task_inputs.mean(0) for task_inputs in by_task])
    directions = _principal(within - torch.outer(within @ mean, along), READS - 1)
    return torch.vstack([along, directions / ((x @ directions.T).square().mean(0).sqrt()[:, None] + _SMALLEST)])


def slopes_of(model: FrozenModel, basis: Basis, rows: FramedRows) -> files.Arrays:
    """ "scores" [N, C], and their "slopes" [N, C, places, writes, reads] in half precision."""
    basis = basis.to(model.device)
    width = rows.inputs.width
    scores = np.full((len(rows), width), -np.inf, np.float32)
    slopes = np.zeros((len(rows), width, *basis.core_shape), np.float16)
    for number, example in enumerate(rows.inputs.examples):
        if number % _ROWS_AT_ONCE == 0:
            with torch.no_grad():
                model.log_probs(
                    Adapters.zeros(basis), rows.inputs.take(range(number, min(len(rows), number + _ROWS_AT_ONCE)))
                )
        # With a candidate for each answer, one backward pass gives every answer's slope.
        count = len(example.answers)
        cores = Adapters.zeros(basis, count).values.requires_grad_()
        with torch.enable_grad():
            right = model.log_probs(Adapters(cores, basis), rows.inputs.take([number]))[:, 0].diagonal()
            (gradient,) = torch.autograd.grad(right.sum(), cores)
        if not gradient.isfinite().all():
            raise BbtIptError(NOT_FINITE)
        scores[number, :count] = right.detach().cpu()
        slopes[number, :count] = gradient.clamp(-6e4, 6e4).cpu()
    return {"scores": scores, "slopes": slopes}
