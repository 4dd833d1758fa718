"""Keeps `transformers` and the hub client from printing, for the length of one call."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from huggingface_hub import utils as hub


@contextmanager
def quietly(*others: str) -> Iterator[None]:
    from transformers.utils import logging as transformers_logging

    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, ("transformers", "huggingface_hub", *others)):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        undo.callback(transformers_logging.set_tqdm_hook, hook)
        if not hub.are_progress_bars_disabled():
            undo.callback(hub.enable_progress_bars)
            hub.disable_progress_bars()
        yield
