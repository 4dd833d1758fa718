"""The smooth recipe's batches."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bbt_ipt.core.records import Framing
from bbt_ipt.msf.batches import varied_batch
from bbt_ipt.tasks.task import FramedRows, Row


def classification(counts):
    labels = tuple(f"label {n}" for n in range(len(counts)))
    rows = (Row(f"{n} {row}", (labels[n],)) for n, count in enumerate(counts) for row in range(count))
    return FramedRows(Framing("classification", "{text}", 32, labels, tuple(map(str.upper, labels))), tuple(rows))


@given(
    counts=st.lists(st.integers(0, 9), min_size=2, max_size=7).filter(any),
    size=st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_a_varied_batch_keeps_each_rows_answer_and_is_balanced(counts, size, seed):
    train = classification(counts)
    batch = varied_batch(train, size, np.random.default_rng(seed))
    assert 0 < len(set(batch.rows)) == len(batch) <= size
    assert [batch.framing.words[target] for target in batch.targets] == [row.outputs[0].upper() for row in batch.rows]
    drawn, offered = (Counter(row.outputs[0] for row in part.rows) for part in (batch, train))
    assert all(drawn[label] >= min(offered[label], max(drawn.values()) - 1) for label in batch.framing.labels)


def test_varied_batches_change_the_order_and_the_number_of_answers():
    generator = np.random.default_rng(0)
    listed = {varied_batch(classification([3, 3, 3]), 4, generator).framing.labels for _ in range(100)}
    assert Counter(map(len, listed)) == {2: 6, 3: 6}
    question = FramedRows(Framing("choice", "{text}", 32), (Row("which", ("b",), ("a", "b")),))
    batches = [varied_batch(question, 4, generator) for _ in range(20)]
    assert {(batch.rows[0].options, batch.targets[0]) for batch in batches} == {(("a", "b"), 1), (("b", "a"), 0)}
