"""How much a pass may hold at once, and what happens when that was too much."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import log
from bbt_ipt.models.mapped import as_stored

Result = TypeVar("Result")
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # MPS and the CPU raise no special type
_CPU_TOKENS = 1536
_CPU_ACTIVATIONS = 1536 * 1024
"""Tokens times their width. A wide model gets fewer tokens, so that its activations take no more memory."""
_CACHE_BYTES_PER_TOKEN = 200_000
"""Of the budget. On a CPU that makes about 300 MB for keys and values."""
_MOST_CPU_CACHE_BYTES = 2 * 10**9
_KEPT_KERNELS = 96
_CACHE_SHARE_OF_WEIGHTS = 0.2
"""A large model's steps are dear, and must serve more answers than that would hold."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def needing_memory(what: str, advice: str) -> Iterator[None]:
    """For work that can't be done in smaller parts."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise BbtIptError(f"{what} does not fit in memory. {advice}") from error


class TokenBudget:
    """On a CPU, what stays in cache. On a GPU, a share of the free memory."""

    def __init__(self, model: Any, hidden_size: int, on_halving: Callable[[], None]) -> None:
        device = model.device
        self._device = device
        self._on_halving = on_halving
        self._thread = threading.local()
        self.tokens = min(_CPU_TOKENS, _CPU_ACTIVATIONS // hidden_size) if device.type == "cpu" else 8192
        if device.type == "cuda":
            live_bytes_per_token = 160 * hidden_size
            self.tokens = max(1024, min(2**17, torch.cuda.mem_get_info(device)[0] // (2 * live_bytes_per_token)))
        cache_bytes = self.tokens * _CACHE_BYTES_PER_TOKEN
        if device.type == "cpu":
            weight_bytes = sum(as_stored(weight).nbytes for weight in model.parameters())
            cache_bytes = max(cache_bytes, min(_MOST_CPU_CACHE_BYTES, int(_CACHE_SHARE_OF_WEIGHTS * weight_bytes)))
        self.cache_bytes = cache_bytes
        self.bytes_per_cached_token = _bytes_per_cached_token(model, hidden_size)
        _keep_activations_mapped()

    @property
    def cached_tokens(self) -> int:
        """For how many tokens the keys and values may be kept while answers are generated."""
        return max(1, self.cache_bytes // self.bytes_per_cached_token)

    def fit(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, halving the budget for good each time that memory runs out.

        Only the outermost call tries again, as backprop holds on to every batch of the inner ones.
        """
        if getattr(self._thread, "fitting", False):
            return work()
        while True:
            self._thread.fitting = True
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self._thread.fitting = False
            self._halve()

    def _halve(self) -> None:
        if self.tokens == 1:
            raise BbtIptError(
                f"One row does not fit in the memory of {self._device}. Lower --max-tokens, "
                "or use a smaller model or another --device."
            )
        self.tokens //= 2
        self.cache_bytes //= 2
        self._on_halving()
        torch.cuda.empty_cache()
        log.info("Out of memory; going on with %d tokens a batch.", self.tokens)


def _bytes_per_cached_token(model: Any, hidden_size: int) -> int:
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or hidden_size // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    return 2 * config.num_hidden_layers * width * model.dtype.itemsize


def _keep_activations_mapped() -> None:
    """glibc hands freed activations back to the system, and then faults them in again in the next layer.

    It keeps twice the largest block that it has seen freed, up to 32 MB; so it is shown one, never touched.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def keep_few_kernels() -> None:
    """oneDNN and torch each keep a kernel for 1,024 shapes of product, which takes half a gigabyte in bfloat16.

    Our batches seldom have the same shape twice. Both read their limit at the first product, and only from these.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KEPT_KERNELS))
