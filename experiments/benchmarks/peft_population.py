"""A population as a careful user of PEFT would run it: an adapter for each candidate, and token ids ready-made."""

from collections.abc import Sequence
from typing import Any

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from bbt_ipt.core.adaptation import Adaptation, Loras
from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.tokenizing import Ids


class Peer:
    def __init__(
        self, stock: Any, candidates: Adaptation, rows: Sequence[Encoded], stops: list[int], tokens: int
    ) -> None:
        assert isinstance(candidates, Loras)
        self._rows = rows
        self._stops = stops
        self._names = [f"candidate{n}" for n in range(len(candidates))]
        rank = candidates.basis.core_shape[1]
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=candidates.basis.places, task_type="CAUSAL_LM")
        stock.generation_config = GenerationConfig(max_new_tokens=tokens, eos_token_id=stops, pad_token_id=stops[0])
        self._model = peft.get_peft_model(stock, config, self._names[0], autocast_adapter_dtype=False)
        for name in self._names[1:]:
            self._model.add_adapter(name, config, autocast_adapter_dtype=False)
        for number, name in enumerate(self._names):
            for place, (down, up) in candidates[number].factors().items():
                layer = stock.get_submodule(place)
                layer.lora_A[name].weight.data.copy_(down)
                layer.lora_B[name].weight.data.copy_(up)
        self._model.eval()

    def mixed(self) -> int:
        return self._count(self.answers())

    def answers(self) -> list[list[int]]:
        return self._generate(len(self._names), adapter_names=[name for name in self._names for _ in self._rows])

    def bare(self) -> int:
        with self._model.disable_adapter():
            return self._count(self._generate(len(self._names)))

    def loop(self) -> int:
        tokens = 0
        for name in self._names:
            self._model.set_adapter(name)
            tokens += self._count(self._generate(1))
        return tokens

    def step(self) -> None:
        self._loss().backward()

    @torch.no_grad()
    def forward(self) -> None:
        self._loss()

    def _loss(self) -> torch.Tensor:
        """The head runs only as far back as the longest answer."""
        batch = self._padded([row.context + row.answers[0] for row in self._rows])
        longest = max(len(row.answers[0]) for row in self._rows)
        logits = self._model(**batch, use_cache=False, logits_to_keep=longest + 1).logits[:, :-1]
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), batch["input_ids"][:, -longest:].flatten()
        )

    def _padded(self, sequences: Sequence[Ids]) -> dict[str, torch.Tensor]:
        sides = {"input_ids": sequences, "attention_mask": [(1,) * len(ids) for ids in sequences]}
        return {
            name: pad_sequence(list(map(torch.tensor, own)), batch_first=True, padding_side="left").to(
                self._model.device
            )
            for name, own in sides.items()
        }

    @torch.inference_mode()
    def _generate(self, copies: int, **more: Any) -> list[list[int]]:
        batch = self._padded([row.context for row in self._rows] * copies)
        made = self._model.generate(**batch, **more)[:, batch["input_ids"].shape[1] :].tolist()
        return [ids[: next((n + 1 for n, token in enumerate(ids) if token in self._stops), None)] for ids in made]

    @staticmethod
    def _count(answers: list[list[int]]) -> int:
        return sum(map(len, answers))
