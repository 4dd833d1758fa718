"""Sentence embeddings at unit length, by sentence-transformers."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils import cached_file

from bbt_ipt.core.files import Arrays
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import SentenceModel, SentenceRecipe
from bbt_ipt.models.identity import describe
from bbt_ipt.models.loading import IF_THERE, check_safetensors, load_tokenizer, loading, model_name, pick_device
from bbt_ipt.models.products import quick_products

_MOST_TOKENS = 512
SPARE_TOKENS = 4
"""For the special tokens, and for words that are split anew where a text is cut."""
_PROMPT_NAMES = ("classification", "Classification", "query")


def _load(name: str, device: torch.device) -> Any:
    check_safetensors(name)
    listing = cached_file(name, "modules.json", **IF_THERE)
    for module in json.loads(Path(listing).read_bytes()) if listing else ():
        if not module["type"].startswith("sentence_transformers."):
            raise ValueError("it brings code of its own")
        if module["type"].endswith("Dense"):
            check_safetensors(name, f"{module['path']}/")
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(
        name,
        device=str(device),
        model_kwargs={"dtype": torch.float32, "use_safetensors": True},
        processor_kwargs={"split_special_tokens": True},
    ).eval()


class SentenceEncoder:
    def __init__(self, name: str, device: str) -> None:
        self.device = pick_device(device)
        with loading(name), quietly("sentence_transformers"), torch.random.fork_rng(devices=[]):
            self._tokenizer = load_tokenizer(name, split_special_tokens=True)
            self._model = _load(name, self.device)
        prompts = self._model.prompts
        body = self._model[0].auto_model
        prefix = next(filter(None, map(prompts.get, (self._model.default_prompt_name, *_PROMPT_NAMES))), "")
        positions = getattr(body.config, "max_position_embeddings", _MOST_TOKENS + 2) - 2
        self.recipe = SentenceRecipe("own", prefix, min(self._model.max_seq_length, positions, _MOST_TOKENS))
        self.info = describe(body, model_name(name), "masked")

    @property
    def used(self) -> SentenceModel:
        return SentenceModel(self.info, self.recipe)

    @property
    def has_other_weights(self) -> bool:
        """Beside its transformer's."""
        return any(True for module in list(self._model)[1:] for _ in module.parameters())

    def following(self, recipe: SentenceRecipe) -> "SentenceEncoder":
        """The same weights, used as a saved run used them."""
        twin = copy.copy(self)
        twin.recipe = recipe
        if recipe.pooling != "own":
            twin._model = _spelled_out(self._model, recipe)
        return twin

    def with_weights(self, weights: Arrays) -> "SentenceEncoder":
        """A fine-tuned copy."""
        twin = copy.copy(self)
        twin._model = copy.deepcopy(self._model)
        twin._model[0].auto_model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return twin

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        self._model.max_seq_length = self.recipe.max_tokens
        with quick_products(self.device), quietly("sentence_transformers"):
            vectors = self._model.encode(
                list(map(self.shortened, texts)),
                prompt=self.recipe.prefix,
                normalize_embeddings=True,
                show_progress_bar=False,
            )
        return vectors.astype(float)

    def shortened(self, text: str) -> str:
        """A long text loses its middle, as it does for the language model."""
        most = self.recipe.max_tokens - SPARE_TOKENS
        if self.recipe.pooling != "own" or len((self.recipe.prefix + text).encode()) < most:
            return text
        prefix, spans = self._tokenizer(
            [self.recipe.prefix, text], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )["offset_mapping"]
        half = max(1, (most - len(prefix)) // 2)
        return (
            text if len(spans) <= 2 * half + 2 else f"{text[: spans[half - 1][1]]} {text[spans[-half][0] :].lstrip()}"
        )


def _spelled_out(model: Any, recipe: SentenceRecipe) -> Any:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    pooling = Pooling(model[0].auto_model.config.hidden_size, {"last": "lasttoken"}.get(recipe.pooling, recipe.pooling))
    dense = [copy.deepcopy(module) for module in model if isinstance(module, Dense)]
    for module in dense:
        module.use_residual = False
    return SentenceTransformer(modules=[model[0], pooling, *dense[: len(recipe.dense)]], device=str(model.device))
