"""Which precision a model is loaded in, searched in and checked in."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.models.mapped import HALVES, as_stored
from bbt_ipt.models.products import has_bfloat16

_NARROWEST_TO_GAIN = 256


def pick_dtype(name: str, device: torch.device, quantized: bool = False) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if quantized and device.type == "cpu" and has_bfloat16() else torch.float32


def searches_in_bfloat16(model: Any) -> bool:
    """Whether `--dtype auto` steers a search by products in bfloat16. What is reported never comes from those."""
    table = model.get_input_embeddings().weight
    is_mapped = table.dtype == torch.float32 and as_stored(table).dtype == torch.bfloat16
    return is_mapped and table.shape[1] >= _NARROWEST_TO_GAIN and has_bfloat16()


def quantization_of(config: Any) -> str | None:
    quantizing = getattr(config, "quantization_config", None)
    if quantizing is None:
        return None
    quantizing = quantizing if isinstance(quantizing, dict) else quantizing.to_dict()
    method = quantizing.get("quant_method", "quantized")
    return (
        "int4"
        if quantizing.get("load_in_4bit")
        else "int8"
        if quantizing.get("load_in_8bit")
        else getattr(method, "value", method)
    )


QUANTIZING: dict[str, dict[str, Any]] = {
    "int8": {"load_in_8bit": True},
    "int4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


def quantization_config(name: str, dtype: torch.dtype) -> Any:
    if not transformers.utils.is_bitsandbytes_available():
        raise BbtIptError("--quantize needs bitsandbytes. Install the quantize extra: pip install '.[quantize]'.")
    return transformers.BitsAndBytesConfig(**QUANTIZING[name], bnb_4bit_compute_dtype=dtype)


def settle_quantized(model: Any) -> None:
    """Steers bitsandbytes around its traps on a CPU, and lets go of the checkpoint's file."""
    for module in model.modules():
        # It would repack 4-bit weights at first use. Backprop then misreads them, and odd sizes fail.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if type(module).__name__ == "Linear8bitLt" and module.weight.is_cpu:
            module.forward = MethodType(_widened_int8_product, module)
    # One weight that is left as a view of the file keeps all of its pages resident.
    for weight in (weight for weight in model.parameters() if weight.is_cpu and weight.is_floating_point()):
        weight.data = weight.data.clone()


def _widened_int8_product(layer: Any, x: Tensor) -> Tensor:
    """On a CPU without VNNI instructions, torch multiplies integers in a plain loop."""
    product = F.linear(x, layer.weight.data.to(x.dtype)) * (layer.weight.SCB / 127).to(x.dtype)
    return product if layer.bias is None else product + layer.bias


class InFloat32(TorchFunctionMode):
    """Does a half-precision model's arithmetic in float32, one weight at a time, so that no rounding hides a fault."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, given: Any = (), named: Any = None) -> Any:
        if function.__name__ not in ("__get__", "__setitem__", "size", "dim"):
            given, named = tree_map(_widened, (given, named))
        return function(*given, **named or {})


def _widened(value: object) -> object:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
