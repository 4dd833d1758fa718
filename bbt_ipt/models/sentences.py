"""Sentence embeddings for the probe baseline: the mean of an encoder's states, at unit length."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from bbt_ipt.models.identity import describe
from bbt_ipt.models.loading import loading, model_name, pick_device

_BATCH_ROWS = 32
_MOST_TOKENS = 256


class SentenceEncoder:
    def __init__(self, name: str, device: str) -> None:
        target = pick_device(device)
        with loading(name), torch.random.fork_rng(devices=[]):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, split_special_tokens=True, trust_remote_code=False
            )
            model = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        self._model = model.to(target).eval()
        self.info = describe(self._model, model_name(name), "masked")

    @torch.inference_mode()
    def embed(self, texts: Sequence[str]) -> np.ndarray:
        order = np.argsort([len(text) for text in texts], kind="stable")
        means = []
        for start in range(0, len(texts), _BATCH_ROWS):
            own = [texts[number] for number in order[start : start + _BATCH_ROWS]]
            batch = self._tokenizer(own, padding=True, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt")
            batch = batch.to(self._model.device)
            means.append((self._model(**batch)[0] * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(means)).cpu().numpy()[order.argsort()].astype(float)
