"""The rate that the best of the matrix-product routines sustains here, and the work that the engine asks of them."""

import math
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.records import Inputs
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.products import has_bfloat16, onednn_linear
from experiments.benchmarks import workload

LARGEST = {"cpu": 2048, "cuda": 8192}


def _routines(x: torch.Tensor, weight: torch.Tensor) -> dict[str, Callable[[], object]]:
    routines: dict[str, Callable[[], object]] = {"torch's default": partial(F.linear, x, weight)}
    has_onednn = x.is_cpu and torch.backends.mkldnn.is_available()
    if has_onednn and (x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and has_bfloat16())):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        routines |= {"oneDNN": partial(onednn_linear, x, weight), "oneDNN, packed": partial(onednn_linear, x, packed)}
    return routines


def rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Each routine's GFLOP/s: the median of five products, at the better of two sizes."""
    largest = LARGEST.get(device.type, LARGEST["cpu"])
    best = dict[str, float]()
    for size in (largest // 2, largest):
        for name, routine in _routines(*torch.randn(2, size, size, device=device, dtype=dtype)).items():
            routine()
            seconds = median(workload.median_seconds({"": routine}, 5).values())
            best[name] = max(best.get(name, 0), 2 * size**3 / seconds / 1e9)
    return best


def useful_flops(model: FrozenModel, prompt: Prompts, inputs: Inputs) -> int:
    """The engine's own matrix products. It multiplies no padding, so all are useful; attention is left out."""
    onednn = {torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * math.prod(x) * weight[0]}
    with FlopCounterMode(display=False, custom_mapping=onednn) as counter, torch.no_grad():
        model.log_probs(prompt, inputs)
    counts = counter.get_flop_counts()["Global"]
    return sum(count for op, count in counts.items() if "attention" not in str(op))
