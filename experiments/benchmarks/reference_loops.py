"""What the engine is timed against: one padded batch for each candidate, through PEFT.

They get our token ids ready-made, and read every label from one forward pass, as a careful user would.
"""

import torch
from peft import PromptTuningConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Inputs
from bbt_ipt.inference.peft_files import TASK_TYPES
from bbt_ipt.models.frozen import FrozenModel


class ReferenceLoops:
    def __init__(self, model: FrozenModel, inputs: Inputs, prompt_length: int) -> None:
        rows, device = model.encoder.encode(inputs, prompt_length), model.device
        if any(len(answer) > 1 for answer in rows[0].answers) or inputs.kind != "classification":
            raise BbtIptError("The reference loops need a classification task whose labels are one token each.")
        self._model, self._family = model.model, model.info.family
        self._labels = [answer[0] for answer in rows[0].answers]
        contexts = [torch.tensor(row.context) for row in rows]
        self._batch = {
            "input_ids": pad_sequence(contexts, batch_first=True).to(device),
            "attention_mask": pad_sequence([torch.ones_like(ids) for ids in contexts], batch_first=True).to(device),
        }
        places = [
            prompt_length + (row.first_mask if self._family == "masked" else len(row.context) - 1) for row in rows
        ]
        if self._family == "seq2seq":
            self._batch["decoder_input_ids"] = torch.tensor([model.encoder.decoder_lead] * len(rows), device=device)
            places = [-1] * len(rows)
        self._at_answers = torch.arange(len(rows), device=device), torch.tensor(places, device=device)
        config = PromptTuningConfig(
            task_type=TASK_TYPES[self._family], num_virtual_tokens=prompt_length, num_transformer_submodules=1
        )
        self._peft = get_peft_model(model.model, config).eval()
        self._head = next(child for name, child in self._model.named_children() if name in ("lm_head", "cls"))

    @torch.inference_mode()
    def peft(self, prompts: Tensor) -> Tensor:
        return torch.stack([self._read(self._logits(prompt)[self._at_answers]) for prompt in prompts]).cpu()

    @torch.inference_mode()
    def bbt(self, prompts: Tensor) -> Tensor:
        """The same loop, with the head applied only at the answer position."""
        with self._head.register_forward_pre_hook(lambda _, states: states[0][self._at_answers][:, None]):
            return torch.stack([self._read(self._logits(prompt)[:, 0]) for prompt in prompts]).cpu()

    def _logits(self, prompt: Tensor) -> Tensor:
        self._peft.prompt_encoder["default"].embedding.weight.copy_(prompt)
        return self._peft(**self._batch, **({} if self._family == "masked" else {"use_cache": False})).logits

    def _read(self, logits: Tensor) -> Tensor:
        return logits[:, self._labels].float().log_softmax(-1)
