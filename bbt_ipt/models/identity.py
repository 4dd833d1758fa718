"""Describes a model without revealing its weights."""

from typing import Any

import torch

from bbt_ipt.core.files import digest_arrays
from bbt_ipt.core.records import Family, ModelInfo
from bbt_ipt.models.paths.packing import id_tensor
from bbt_ipt.models.paths.plain import embed


@torch.no_grad()
def describe(model: Any, name: str, family: Family, chat: bool = False) -> ModelInfo:
    table = model.get_input_embeddings().weight
    ids = id_tensor(range(0, len(table), max(1, len(table) // 256)), table.device)
    # Rounded to bfloat16, a sample of the embeddings is the same in either precision.
    sample = table[ids].bfloat16().float().cpu()
    inner_scale = float(embed(model, ids).float().std() / table[ids].float().std())
    scale = float(f"{float(sample.std()) * inner_scale:.3g}")
    return ModelInfo(name, family, sample.shape[1], scale, digest_arrays({"embeddings": sample.numpy()}), chat)
