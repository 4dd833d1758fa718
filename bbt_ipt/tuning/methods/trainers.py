"""For the rivals that train by a `transformers` Trainer, which by itself takes every GPU that it sees."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bbt_ipt.core.errors import BbtIptError


def confined(arguments: type, device: torch.device) -> Callable[..., Any]:
    """Makes training arguments of that class, for this device alone."""
    if device.index:
        raise BbtIptError(
            f"This method's library trains on the first GPU only. Set CUDA_VISIBLE_DEVICES={device.index}, "
            "and leave out --device."
        )
    on_one = type(arguments.__name__, (arguments,), {"n_gpu": int(device.type != "cpu")})
    return partial(on_one, use_cpu=device.type == "cpu")
