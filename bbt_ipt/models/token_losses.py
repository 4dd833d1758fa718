"""Losses at each token of given answers: against the answer itself, or against the model under a system prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from cachetools import LRUCache
from torch import Tensor

from bbt_ipt.core.adaptation import Adaptation, Prompts
from bbt_ipt.core.progress import track
from bbt_ipt.core.records import Inputs
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.layers.head import OutputHead, soft_capped
from bbt_ipt.models.mapped import low_precision
from bbt_ipt.models.paths.causal import CausalPath
from bbt_ipt.models.paths.packing import Trees, id_tensor
from bbt_ipt.models.teacher_forcing import TeacherForcing

if TYPE_CHECKING:
    from bbt_ipt.models.frozen import FrozenModel

_LOGITS_AT_ONCE = 2**24
_TEACHERS_BYTES = 10**8


class TokenLosses:
    """Differentiable. A row's losses are [K, the tokens of its answer]."""

    def __init__(self, model: "FrozenModel") -> None:
        self._model = model
        self._head = OutputHead(model.model)
        self._teachers: LRUCache[Encoded, Tensor] = LRUCache(_TEACHERS_BYTES, getsizeof=lambda states: states.nbytes)

    def cross_entropies(self, candidates: Adaptation, inputs: Inputs) -> list[Tensor]:
        rows = self._model.encoder.encode(inputs, candidates.prompt_length)
        losses = [list[Tensor]() for _ in rows]
        for numbers, states in self._states(candidates, rows):
            answers = [rows[number].answers[0] for number in numbers]
            right = id_tensor([token for answer in answers for token in answer], self._model.device)
            right = right.repeat(len(states))[:, None]
            parts = zip(self._log_probs(states.flatten(0, 1)), right.split(self._tokens_at_once), strict=True)
            joined = torch.cat([-log_probs.gather(1, words) for log_probs, words in parts]).view(len(states), -1)
            for number, of_the_row in zip(numbers, joined.split(list(map(len, answers)), 1), strict=True):
                losses[number].append(of_the_row)
        return list(map(torch.cat, losses))

    def divergences(self, candidates: Adaptation, inputs: Inputs) -> list[Tensor]:
        """KL(teacher, candidate), where the teacher is the untuned model under each row's `teacher_prompt`."""
        rows = self._model.encoder.encode(inputs, candidates.prompt_length)
        teachers = self._teachers_states(inputs)
        losses = [list[Tensor]() for _ in rows]
        for numbers, states in self._states(candidates, rows):
            theirs = self._log_probs(torch.cat([teachers[number] for number in numbers]))
            parts = []
            for teacher, ours in zip(theirs, states.split(self._tokens_at_once, 1), strict=True):
                odds = teacher.exp()
                parts.append(torch.stack([(odds * (teacher - next(self._log_probs(our)))).sum(1) for our in ours]))
            lengths = [len(rows[number].answers[0]) for number in numbers]
            for number, of_the_row in zip(numbers, torch.cat(parts, 1).split(lengths, 1), strict=True):
                losses[number].append(of_the_row)
        return list(map(torch.cat, losses))

    @torch.inference_mode(False)  # what is kept may later serve backprop
    @torch.no_grad()
    def _teachers_states(self, inputs: Inputs) -> list[Tensor]:
        taught = replace(inputs, examples=tuple(example.as_the_teacher_reads() for example in inputs.examples))
        rows = self._model.encoder.encode(taught, 0)
        found = {row: self._teachers[row] for row in rows if row in self._teachers}
        missing = [row for row in dict.fromkeys(rows) if row not in found]
        original = self._model.original
        untuned = Prompts.none(original.info.hidden_size).to(original.device, original.model.dtype)
        with low_precision(False), original.evaluating():
            for numbers, states in original.token_losses._states(untuned, missing) if missing else ():
                apart = states[0].split([len(missing[number].answers[0]) for number in numbers])
                found |= {
                    missing[number]: of_the_row.clone() for number, of_the_row in zip(numbers, apart, strict=True)
                }
        self._teachers.update(found)
        return [found[row] for row in rows]

    def _states(self, candidates: Adaptation, rows: Sequence[Encoded]) -> Iterator[tuple[list[int], Tensor]]:
        """Some rows' numbers, and what the output layer reads at their answers for some candidates, in their order."""
        model = self._model
        path = self._model.path
        shared = path.shared_tokens(rows)
        sizes = [path.size(row, candidates.prompt_length, len(shared)) for row in rows]
        is_packed = isinstance(path, CausalPath)
        at_once = max(1, model.budget.tokens // (sum(sizes) + len(shared))) if is_packed else 1
        groups = path.group(rows, sizes, model.budget.tokens, pads=True)
        with track("Scoring", len(candidates) * len(rows), is_minor=True) as update:
            done = 0
            for values in candidates.values.split(at_once):
                some = candidates.with_values(values)
                prefix = None
                for numbers in groups:
                    members = [rows[number] for number in numbers]
                    with model.acting(some) as prompts:
                        if isinstance(path, CausalPath):
                            prefix = prefix or path.begin(prompts, id_tensor(shared, model.device))
                            trees = Trees.grow([row.context[len(shared) :] for row in members], members, model.device)
                            states = self._head.scaled(path.leave(path.read(prefix, trees)))
                        else:
                            states = TeacherForcing(model, members).head_inputs()[None]
                    yield numbers, states
                    done += len(some) * len(numbers)
                    update(done, "")

    @property
    def _tokens_at_once(self) -> int:
        return max(1, _LOGITS_AT_ONCE // len(self._head.layer.weight))

    def _log_probs(self, states: Tensor) -> Iterator[Tensor]:
        for some in states.split(self._tokens_at_once):
            logits = self._head.layer(some.to(self._head.layer.weight.device)).float()
            yield soft_capped(logits, self._head.cap).log_softmax(-1).to(self._model.device)
