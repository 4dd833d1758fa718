"""A pass of the stock model over padded rows, in which it is fed each row's answer."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.tokenizing import Ids

if TYPE_CHECKING:
    from bbt_ipt.models.frozen import FrozenModel


class TeacherForcing:
    """The masks are [rows, positions], of the stack that forms the answer."""

    def __init__(self, model: "FrozenModel", rows: Sequence[Encoded]) -> None:
        self._model = model
        lead = model.encoder.decoder_lead
        before = [lead or row.context for row in rows]
        ids, self.real = self._padded([ids + row.answers[0][:-1] for ids, row in zip(before, rows, strict=True)])
        first = id_tensor([len(ids) - 1 for ids in before], model.device)
        self.answering = self.real & (torch.arange(ids.shape[1], device=model.device) >= first[:, None])
        self.targets = id_tensor([token for row in rows for token in row.answers[0]], model.device)
        self._feed = {"input_ids": ids}
        if lead:
            contexts, mask = self._padded([row.context for row in rows])
            self._feed = {"input_ids": contexts, "attention_mask": mask, "decoder_input_ids": ids}

    def _padded(self, sequences: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        longest = max(map(len, sequences))
        device = self._model.device
        lengths = id_tensor([len(ids) for ids in sequences], device)
        ids = id_tensor([ids + (0,) * (longest - len(ids)) for ids in sequences], device)
        return ids, torch.arange(longest, device=device) < lengths[:, None]

    def head_inputs(self) -> Tensor:
        """[answer tokens, hidden]: what the output layer reads."""
        self.logits(most=1)
        return self.states

    def logits(self, most: int | None = None, **more: Any) -> Tensor:
        """[answer tokens, vocabulary]. The head runs nowhere else, and on only the first `most` of those."""
        model = self._model.model
        owner = threading.get_ident()

        def at_answers(head: Any, given: tuple[Tensor, ...]) -> Tensor | None:
            if threading.get_ident() != owner:
                return None
            self.states = given[0][self.answering.to(given[0].device)]
            return self.states[None, :most]

        with model.get_output_embeddings().register_forward_pre_hook(at_answers), self._model.evaluating():
            return model(**self._feed, **{"use_cache": False} | more).logits[0]
