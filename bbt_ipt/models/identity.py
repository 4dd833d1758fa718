"""Describes a model without revealing its weights."""

import hashlib
import re
from typing import Any

import torch

from bbt_ipt.core.files import digest_arrays
from bbt_ipt.core.records import Family, ModelInfo
from bbt_ipt.models.mapped import as_stored
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed
from bbt_ipt.models.precision import quantization_of

_SIGNS_OF_A_TENSOR = 8192


@torch.no_grad()
def describe(model: Any, name: str, family: Family) -> ModelInfo:
    table = model.get_input_embeddings().weight
    ids = id_tensor(range(0, len(table), max(1, len(table) // 256)), table.device)
    # Rounded to bfloat16, a sample of the embeddings is the same in either precision.
    sample = table[ids].bfloat16().float().cpu()
    inner_scale = float(embed(model, ids).float().std() / table[ids].float().std())
    scale = float(f"{float(sample.std()) * inner_scale:.3g}")
    layers = sorted((name, weight) for name, weight in model.named_parameters() if re.search(r"\.\d+\.", name))
    quantized = quantization_of(model.config)
    return ModelInfo(
        name=name,
        family=family,
        hidden_size=sample.shape[1],
        embedding_scale=scale,
        fingerprint=digest_arrays({"embeddings": sample.numpy()}),
        weights=None if quantized else _digest_of_signs([table, *(weight for _, weight in layers)]),
        dtype=str(model.dtype).removeprefix("torch."),
        embedding_signs=_digest_of_signs([table]),
        quantized=quantized,
    )


def _digest_of_signs(weights: list[torch.Tensor]) -> str:
    """No rounding changes a weight's sign, and even slight training changes some of so many."""
    digest = hashlib.sha256()
    for weight in weights:
        sample = as_stored(weight).flatten()[:: (weight.numel() // _SIGNS_OF_A_TENSOR) | 1]
        digest.update(sample.signbit().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
