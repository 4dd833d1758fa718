"""New tasks out of the seen ones: fewer labels in another order, and splits by meaning."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bbt_ipt.core.records import Framing
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.tasks.task import FramedRows, Row

_SUBSET_SHARE = 0.5
_FIRST_NAMES = ("false", "true")
_OTHER_NAMES = (("no", "yes"), ("0", "1"), ("negative", "positive"), ("against", "favor"))
# Learning starts far sooner under one pair of names, so the others join late.
_OTHER_NAMES_FROM, _OTHER_NAMES_SHARE = 0.3, 0.5
_SHORT_CHARACTERS = 160
_MOST_TOKENS = 40
_ACROSS_TASKS_SHARE = 0.2
_EXTREME_SHARE = 0.15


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
    numbers = [own[turn] for turn in range(size) for own in turns if turn < len(own)][:size]
    labels, words = (tuple(names[n] for n in kept) for names in (framing.labels, framing.words))
    return FramedRows(replace(framing, labels=labels, words=words), train.take(numbers).rows)


class Splits:
    """Two-label tasks without end: texts on either side of a plane through their sentence embeddings.

    The plane's normal, in the embeddings' leading principal components, is the task's code. So these
    tasks need no prompt of their own, and they teach the decoder to make each coordinate of z a
    feature of the text that adds to the others.
    """

    def __init__(self, parts: Sequence[FramedRows], encoder: SentenceEncoder, template: str, dim: int) -> None:
        self._template = template
        groups = [_shorter_half_at_least([row.text for row in part.rows]) for part in parts]
        short = [group for group in groups if len(group[len(group) // 2]) <= _SHORT_CHARACTERS] or groups
        self._texts = [text for group in short for text in group]
        self._group = np.repeat(np.arange(len(short)), [len(group) for group in short])
        embedded = encoder.embed(self._texts)
        means = np.array([embedded[self._group == number].mean(0) for number in range(len(short))])
        # What varies within a task is what a new task's labels can depend on.
        components = np.linalg.svd(embedded - means[self._group], full_matrices=False)[2][:dim]
        self._features = np.pad(embedded @ components.T, ((0, 0), (0, dim - len(components))))

    def draw(self, size: int, progress: float, generator: np.random.Generator) -> tuple[np.ndarray, FramedRows]:
        """A unit code, and rows from both far sides of its plane. `progress` is the share of training done."""
        among = np.flatnonzero(self._group == generator.choice(self._group))
        if len(among) < 2 * size or generator.random() < _ACROSS_TASKS_SHARE:
            among = np.arange(len(self._texts))
        features = self._features[among] - self._features[among].mean(0)
        normal = generator.standard_normal(2) @ features[generator.choice(len(among), 2)]
        ranked = among[np.argsort(features @ normal)]
        half = max(1, size // 2)
        far = max(half, round(_EXTREME_SHARE * len(among)))
        names = _FIRST_NAMES
        if progress >= _OTHER_NAMES_FROM and generator.random() < _OTHER_NAMES_SHARE:
            names = _OTHER_NAMES[generator.integers(len(_OTHER_NAMES))]
        rows = tuple(
            Row(self._texts[number], (name,))
            for name, side in zip(names, (ranked[:far], ranked[-far:]), strict=True)
            for number in generator.permutation(side)[:half]
        )
        framing = Framing("classification", self._template, _MOST_TOKENS, names, names)
        return normal / (np.linalg.norm(normal) + 1e-12), FramedRows(framing, rows)


def _shorter_half_at_least(texts: list[str]) -> list[str]:
    """The short texts, which are cheap and which the model reads whole."""
    ordered = sorted(texts, key=len)
    return ordered[: max((len(texts) + 1) // 2, sum(len(text) <= _SHORT_CHARACTERS for text in texts))]
