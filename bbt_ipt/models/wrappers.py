"""A checkpoint that also reads images holds its language model inside a wrapper.

We may load the language model alone. Users and servers load the class that the checkpoint names, where the same layers
have longer names, so that is what an export must be for.
"""

from pathlib import Path
from typing import Any

from bbt_ipt.core.adaptation import Factors
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.settings import Loading
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.models.layers.stack import answering_half, find_stack
from bbt_ipt.models.loading import VISION_LOADER, load_config, load_model, loading


def in_its_wrapper(model: FrozenModel) -> FrozenModel:
    """The model itself, unless its checkpoint has a wrapper that was left out. That one is mapped, on the CPU."""
    name = model.model.name_or_path
    revision = model.info.revision
    if model.info.family != "causal" or not name or hasattr(model.model.config, "vision_config"):
        return model
    try:
        with loading(name):
            config = load_config(name, None if Path(name).is_dir() else revision)
    except BbtIptError:  # a model that the user has built or loaded need not have a checkpoint
        return model
    if not hasattr(config, "vision_config"):
        return model
    return load_model(name, Loading(device="cpu", revision=revision), VISION_LOADER)


def renamed(factors: Factors, ours: Any, theirs: Any) -> Factors:
    if ours is theirs:
        return factors
    old = _stack_name(ours)
    new = _stack_name(theirs)
    return {new + name.removeprefix(old): pair for name, pair in factors.items()}


def _stack_name(model: Any) -> str:
    stack = getattr(*find_stack(answering_half(model)))
    return next(name for name, module in model.named_modules() if module is stack)
