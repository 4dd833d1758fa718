"""Prompt tuning: one task's soft prompt, by backprop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bbt_ipt.evaluation import Evaluator
from bbt_ipt.gradient import Descent, backpropagate, batch_rows
from bbt_ipt.models.prompted import PromptedModel
from bbt_ipt.selection import Check


@dataclass(frozen=True)
class Schedule:
    steps: int
    rates: Sequence[float]
    """In units of the model's embedding scale, so that one grid suits every model."""
    batch_size: int
    checks: int
    seed: int
    start_competes: bool = True


def initial_prompt(model: PromptedModel, length: int, seed: int) -> Tensor:
    """Gaussian, at the embeddings' scale. Real tokens would be copied into generated text."""
    drawn = np.random.default_rng(seed).standard_normal((length, model.info.hidden_size), dtype=np.float32)
    return torch.from_numpy(drawn * model.info.embedding_scale).to(model.device)


def tune_prompt(
    model: PromptedModel,
    evaluator: Evaluator,
    start: Tensor,
    schedule: Schedule,
    checkpoint: Path | None,
    description: str = "Prompt tuning",
    on_train: bool = True,
) -> tuple[Tensor, list[Check]]:
    """`on_train` also scores each checked prompt on all the shots, for its loss and calibration."""
    scale, train = model.info.embedding_scale, evaluator.train
    start = start.to(model.device)
    change = start.new_zeros(start.shape).requires_grad_()

    def backward(step: int) -> float:
        batch = train.take(batch_rows(len(train), schedule.batch_size, step, schedule.seed))
        return backpropagate(model, start + scale * change, batch, evaluator.smooth_loss, evaluator.meter)

    def check() -> Check:
        return (evaluator.evaluate_and_check if on_train else evaluator.check)(start + scale * change.detach())

    history = Descent(
        description, {"change": change}, backward, check,
        schedule.steps, schedule.rates, schedule.checks, evaluator.meter, checkpoint,
        start_competes=schedule.start_competes,
    ).run()  # fmt: skip
    return start + scale * change.detach(), history
