"""A LoRA as llama.cpp reads it."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from bbt_ipt.backends.gguf_tags import LIKELIEST, Tag, probes
from bbt_ipt.core.adaptation import Factors
from bbt_ipt.core.errors import BbtIptError, listed
from bbt_ipt.core.records import ChatFrame
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.paths.packing import id_tensor

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma": gguf.MODEL_ARCH.GEMMA,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
"""Those whose linear layers llama.cpp's converter leaves as they are, but for Llama's queries and keys."""
_FOR_OUTPUTS_ONLY = {
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
    "glm4": gguf.MODEL_ARCH.GLM4,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "ministral3": gguf.MODEL_ARCH.MISTRAL3,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "olmo2": gguf.MODEL_ARCH.OLMO2,
    "phi": gguf.MODEL_ARCH.PHI2,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}
"""The converter may reorder their other layers. A search only ever changes these."""
_OUTPUTS = ("down_proj", "o_proj", "fc2")
_LARGEST_HALF = 6e4


class GgufLayout:
    def __init__(self, config: Any, advice: str) -> None:
        config = config.get_text_config(decoder=True)  # llama.cpp keeps a model's vision in a file of its own
        known = _ARCHITECTURES | _FOR_OUTPUTS_ONLY
        if config.model_type not in known:
            raise BbtIptError(
                f"A GGUF LoRA can't be written for a {config.model_type} model, only for "
                f"{listed(sorted(known), len(known))}. {advice}"
            )
        self._config = config
        self._architecture = known[config.model_type]
        self._names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)

    def write(self, path: Path, factors: Factors, tag: Tag) -> None:
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._architecture])
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, len(next(iter(factors.values()))[0]))
        writer.add_string(gguf.Keys.Adapter.LORA_TASK_NAME, tag.model_dump_json())
        for name, (down, up) in factors.items():
            for side, matrix in (("a", down), ("b", up[self._row_order(name, len(up))])):
                stored = matrix.half() if matrix.abs().max() < _LARGEST_HALF else matrix.float()
                writer.add_tensor(self._tensor(name, side), stored.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def read(self, path: Path, names: list[str]) -> Factors:
        stored = {tensor.name: torch.tensor(np.array(tensor.data)).float() for tensor in gguf.GGUFReader(path).tensors}
        pairs = {name: [stored[self._tensor(name, side)] for side in "ab"] for name in names}
        return {name: (down, up[self._row_order(name, len(up)).argsort()]) for name, (down, up) in pairs.items()}

    def _tensor(self, name: str, side: str) -> str:
        if self._config.model_type in _FOR_OUTPUTS_ONLY and not name.endswith(_OUTPUTS):
            raise ValueError(f"its converter may reorder {name}")
        known = self._names.get_name(re.sub(r".*language_model\.(model\.)?", "model.", name))
        if known is None:
            raise ValueError(f"llama.cpp has no name for {name}")
        return f"{known}.weight.lora_{side}"

    def _row_order(self, name: str, rows: int) -> Tensor:
        """For Llama, llama.cpp rotates neighbours in a head, where transformers pairs its two halves."""
        if self._architecture != gguf.MODEL_ARCH.LLAMA or not name.endswith(("q_proj", "k_proj")):
            return torch.arange(rows)
        heads = self._config.num_attention_heads if name.endswith("q_proj") else self._config.num_key_value_heads
        return torch.arange(rows).view(heads, 2, -1).mT.flatten()


@torch.no_grad()
def likeliest(model: FrozenModel, frame: ChatFrame | None) -> list[dict[int, float]]:
    rows = model.encoder.encode(probes(frame), 0)
    logits = (model.model(id_tensor([row.context], model.device)).logits[0, -1] for row in rows)
    tops = (one.float().softmax(0).topk(LIKELIEST) for one in logits)
    return [{int(token): round(float(odds), 5) for odds, token in zip(*top, strict=True)} for top in tops]
