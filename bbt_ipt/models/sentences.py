"""Sentence embeddings at unit length, made as the encoder's own sentence-transformers files say."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import cached_file

from bbt_ipt.core.files import Arrays
from bbt_ipt.core.records import SentenceModel, SentenceRecipe
from bbt_ipt.models.identity import describe
from bbt_ipt.models.loading import load_tokenizer, load_weights, loading, model_name, pick_device
from bbt_ipt.models.products import quick_products

_BATCH_ROWS = 32
_MOST_TOKENS = 512
_POOLINGS: dict[str, Any] = {"mean": "mean", "cls": "cls", "max": "max", "lasttoken": "last"}
_PROMPT_NAMES = ("classification", "Classification", "query")


def _file(name: str, path: str) -> str | None:
    return cached_file(
        name, path, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def _settings(name: str, path: str) -> Any:
    return json.loads(Path(found).read_bytes()) if (found := _file(name, path)) else {}


def read_recipe(name: str, limit: int) -> SentenceRecipe:
    """An encoder without such files is averaged."""
    pooling, dense = "mean", []
    for module in _settings(name, "modules.json"):
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            own = _settings(name, f"{folder}/config.json")
            flags = [key.split("_")[2] for key, on in own.items() if key.startswith("pooling_mode_") and on]
            pooling = str(own.get("pooling_mode") or "+".join(flags))
        elif kind == "Dense":
            activation = _settings(name, f"{folder}/config.json")["activation_function"].rpartition(".")[2]
            dense.append((folder, {"Tanh": True, "Identity": False}[activation]))
        elif kind not in ("Transformer", "Normalize"):
            raise ValueError(f"its {kind} module is not supported")
    if pooling not in _POOLINGS:
        raise ValueError(f"its pooling, {pooling}, is not supported")
    general = _settings(name, "config_sentence_transformers.json")
    prompts = general.get("prompts") or {}
    prefix = next((prompts[key] for key in (general.get("default_prompt_name"), *_PROMPT_NAMES) if key in prompts), "")
    most = _settings(name, "sentence_bert_config.json").get("max_seq_length") or SentenceRecipe.max_tokens
    return SentenceRecipe(_POOLINGS[pooling], prefix, min(most, limit, _MOST_TOKENS), tuple(dense))


class SentenceEncoder:
    def __init__(self, name: str, device: str) -> None:
        target = pick_device(device)
        with loading(name), torch.random.fork_rng(devices=[]):
            self._tokenizer = load_tokenizer(name, split_special_tokens=True, padding_side="right")
            model = load_weights("AutoModel", name, dtype=torch.float32)
            positions = getattr(model.config, "max_position_embeddings", _MOST_TOKENS + 2) - 2
            self.recipe = read_recipe(name, positions)
            self._dense = {
                folder: load_file(cached_file(name, f"{folder}/model.safetensors") or "", str(target))
                for folder, _ in self.recipe.dense
            }
        self._model, self.device = model.to(target).eval(), target
        self.info = describe(self._model, model_name(name), "masked")

    @property
    def used(self) -> SentenceModel:
        return SentenceModel(self.info, self.recipe)

    def following(self, recipe: SentenceRecipe) -> "SentenceEncoder":
        """The same weights, used as a saved run used them."""
        twin = copy.copy(self)
        twin.recipe = recipe
        return twin

    def with_weights(self, weights: Arrays) -> "SentenceEncoder":
        """A fine-tuned copy."""
        twin = copy.copy(self)
        twin._model = copy.deepcopy(self._model)
        twin._model.load_state_dict({name: torch.tensor(own) for name, own in weights.items()})
        return twin

    @torch.inference_mode()
    def embed(self, texts: Sequence[str]) -> np.ndarray:
        recipe, order = self.recipe, np.argsort([len(text) for text in texts], kind="stable")
        pooled = []
        for start in range(0, len(texts), _BATCH_ROWS):
            own = [recipe.prefix + texts[number] for number in order[start : start + _BATCH_ROWS]]
            batch = self._tokenizer(
                own, padding=True, truncation=True, max_length=recipe.max_tokens, return_tensors="pt"
            )
            batch = batch.to(self._model.device)
            with quick_products(self.device):
                pooled.append(self._pool(self._model(**batch)[0], batch["attention_mask"][..., None]))
        x = torch.cat(pooled)
        for folder, squashes in recipe.dense:
            x = F.linear(x, self._dense[folder]["linear.weight"], self._dense[folder].get("linear.bias"))
            x = x.tanh() if squashes else x
        return F.normalize(x).cpu().numpy()[order.argsort()].astype(float)

    def _pool(self, states: Tensor, real: Tensor) -> Tensor:
        match self.recipe.pooling:
            case "cls":
                return states[:, 0]
            case "max":
                return states.masked_fill(real == 0, -torch.inf).amax(1)
            case "last":
                return states[torch.arange(len(states)), real.sum((1, 2)) - 1]
        return (states * real).sum(1) / real.sum(1).clamp(min=1)
