"""From final states to answer scores, touching as little of the output head as the scores allow."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.layers.head import soft_capped
from bbt_ipt.models.mapped import low_precision
from bbt_ipt.models.paths.packing import Answers, Step, fork, id_tensor
from bbt_ipt.models.products import quick_products

_LOGITS_AT_ONCE = {"cpu": 2**19}
"""On a CPU, what stays in cache."""
_FEWEST_WORDS = 256
_MOST_WORDS = 8192


def normalize(totals: Tensor) -> Tensor:
    """Log-probabilities over the candidates. A lone reference keeps its own."""
    return totals.log_softmax(-1) if totals.shape[-1] > 1 else totals


def _denominators(states: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    """In float32 whatever the model's precision: a bfloat16 logit can be a quarter of a nat off."""
    words = min(_MOST_WORDS, max(_FEWEST_WORDS, _LOGITS_AT_ONCE.get(states.device.type, 2**26) // len(states)))
    blocks = (slice(first, first + words) for first in range(0, len(weight), words))
    logits = (
        F.linear(states, weight[block].float(), None if bias is None else bias[block].float()) for block in blocks
    )
    with quick_products(states.device), low_precision(False):
        return torch.stack([soft_capped(logit, cap).logsumexp(-1) for logit in logits]).logsumexp(0)


class AnswerScorer:
    def __init__(self, answers: Answers, width: int, device: torch.device) -> None:
        steps = [step for row in answers for answer in row for step in answer]
        longest = max(len(answer) for row in answers for answer in row)
        real = torch.zeros(len(answers), width, longest, dtype=torch.bool).numpy()
        for number, row in enumerate(answers):
            for candidate, answer in enumerate(row):
                real[number, candidate, : len(answer)] = True
        is_step = torch.from_numpy(real).to(device)
        self._slots = (is_step.flatten().cumsum(0) - 1).view_as(is_step)
        self._weights = torch.tensor([step.weight for step in steps], device=device)[self._slots] * is_step
        self._absent = ~is_step[..., 0]
        self._readers = id_tensor([step.reader for step in steps], device)
        self._tokens = id_tensor([step.token for step in steps], device)
        forks = (row[0][fork([tuple(step.token for step in answer) for answer in row])] for row in answers)
        self._forks = id_tensor([step.reader for step in forks], device)
        self._index_denominators(steps, device)
        self._steps = steps
        self._rivals: Tensor | None = None

    def among_rivals(self) -> None:
        """From now on a token competes only with those that other answers have in its place, not with all words."""
        places: dict[int, dict[int, int]] = defaultdict(dict)
        for number, step in enumerate(self._steps):
            if step.needs_denominator:
                places[step.reader][step.token] = number
        rivals = [list(places[reader].values()) for reader in sorted(places)]
        most = max(map(len, rivals), default=0)
        self._rivals = id_tensor([rival + [-1] * (most - len(rival)) for rival in rivals], self._full.device)

    def _index_denominators(self, steps: list[Step], device: torch.device) -> None:
        full = sorted({step.reader for step in steps if step.needs_denominator})
        place = {reader: number + 1 for number, reader in enumerate(full)}
        self._full = id_tensor(full, device)
        self._denominator_of = id_tensor([place.get(step.reader, 0) for step in steps], device)

    def at_forks(self, states: Tensor) -> Tensor:
        """[K, readers, hidden] -> [K, rows, hidden]"""
        return states.index_select(1, self._forks)

    def __call__(self, states: Tensor, weight: Tensor, bias: Tensor | None = None, cap: float | None = None) -> Tensor:
        """states [K, readers, hidden] and the head's weights -> [K, rows, C], reduced in float32."""
        logits = (states.index_select(1, self._readers).float() * weight[self._tokens].float()).sum(-1)
        if bias is not None:
            logits = logits + bias[self._tokens].float()
        logits = soft_capped(logits, cap)
        if len(self._full):
            if self._rivals is None:
                denominators = _denominators(
                    states.index_select(1, self._full).flatten(0, 1).float(), weight, bias, cap
                )
            else:
                denominators = F.pad(logits, (0, 1), value=-torch.inf)[:, self._rivals].logsumexp(-1)
            logits = logits - F.pad(denominators.view(len(states), -1), (1, 0))[:, self._denominator_of]
        totals = (logits[:, self._slots] * self._weights).sum(-1)
        return normalize(totals.masked_fill(self._absent, -torch.inf))
