"""Varies a task's batches, so that MSF can't learn the order or the number of its labels."""

from dataclasses import replace

import numpy as np

from bbt_ipt.tasks.task import FramedRows

_SUBSET_SHARE = 0.5


def varied_batch(train: FramedRows, size: int, generator: np.random.Generator) -> FramedRows:
    """Rows with their answers listed in another order. Classification may lose labels, and is balanced."""
    framing = train.framing
    if framing.kind != "classification":
        rows = train.take(generator.permutation(len(train))[:size]).rows
        return FramedRows(
            framing, tuple(r._replace(options=tuple(map(str, generator.permutation(r.options)))) for r in rows)
        )
    kept = generator.permutation(len(framing.labels)).tolist()
    present = [label for label in kept if label in train.targets]
    if len(present) > 2 and generator.random() < _SUBSET_SHARE:
        kept = present = present[: generator.integers(2, len(present))]
    turns = [generator.permutation(np.flatnonzero(train.targets == label)) for label in present]
    numbers = [queue[turn] for turn in range(size) for queue in turns if turn < len(queue)][:size]
    labels, words = (tuple(names[n] for n in kept) for names in (framing.labels, framing.words))
    return FramedRows(replace(framing, labels=labels, words=words), train.take(numbers).rows)
