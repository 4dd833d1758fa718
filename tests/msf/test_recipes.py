"""What MSF's recipes add to the paper's: derived tasks and whitened gradients."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bbt_ipt.core.records import Framing
from bbt_ipt.msf.derived import Splits, varied_batch
from bbt_ipt.msf.whitening import Whitener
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


def numbers_as_embeddings(texts):
    return np.array([[float(word) for word in text.split()] for text in texts])


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_a_splits_code_says_which_side_a_row_is_on(dim):
    """Rows vary within a task only along their second number, so that is the first feature."""
    encoder = SimpleNamespace(embed=numbers_as_embeddings)
    splits, generator = Splits([classification([40])], encoder, "{text}", dim), np.random.default_rng(0)
    sides = set()
    for _ in range(20):
        code, batch = splits.draw(8, 0.0, generator)
        assert batch.framing.labels == ("false", "true")
        assert np.abs(code) == pytest.approx(np.eye(dim)[0])
        high = numbers_as_embeddings([row.text for row in batch.rows])[:, 1] > 20
        sides.add((round(code[0]), *set(high == batch.targets)))
    assert sides in ({(1, True), (-1, False)}, {(1, False), (-1, True)})
    assert len({splits.draw(8, 0.9, generator)[1].framing.labels for _ in range(60)}) == 5


def test_splits_do_with_a_few_long_rows():
    train = FramedRows(Framing("generation", "{text}", 32), (Row("1 " * 200, ("a",)),))
    code, batch = Splits([train], SimpleNamespace(embed=numbers_as_embeddings), "{text}", 3).draw(
        1, 0, np.random.default_rng(0)
    )
    assert np.isfinite(code).all()
    assert batch.targets.tolist() == [0, 1]


def test_whitening_evens_out_directions():
    whitener, spread = Whitener(4, torch.device("cpu")), torch.tensor([5.0, 1, 1, 1])
    gradients = torch.randn(201, 30, 4, generator=torch.Generator().manual_seed(0)) * spread
    for step, gradient in enumerate(gradients):
        whitener.observe(gradient, step)
    evened = whitener(gradients).std((0, 1))
    assert evened.max() / evened.min() < 1.2
    untaught = Whitener(4, torch.device("cpu"))
    untaught.observe(torch.zeros(30, 4), 0)
    assert torch.equal(untaught(gradients), gradients)
