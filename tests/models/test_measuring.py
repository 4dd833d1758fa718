"""Mapped weights, and the fit that goes one layer at a time."""

from dataclasses import replace
from pathlib import Path

import families
import numpy as np
import pytest
import torch
from helpers import inputs_for, prompted, random_loras
from hypothesis import given
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.measuring import FromErrors
from bbt_ipt.core.records import Example
from bbt_ipt.models.loading import load_model
from bbt_ipt.models.mapped import MappedWeight
from bbt_ipt.models.measuring import batches
from bbt_ipt.models.measuring.directions import measure
from bbt_ipt.models.measuring.from_context import _same_tokens
from bbt_ipt.models.measuring.ridge import Ridge, Samples
from bbt_ipt.models.measuring.shelf import Shelf
from bbt_ipt.models.measuring.walk import Walk
from bbt_ipt.models.teacher_forcing import TeacherForcing


@pytest.mark.parametrize("name", ["gpt2", "llama-chat", "mistral-window", "bloom", "flan", "bart"])
@torch.no_grad()
def test_a_walk_in_small_batches_from_disk_gives_the_stock_models_states(name, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_TOKENS", 24)
    monkeypatch.setattr(batches, "_QUERIES_AT_ONCE", 5)
    model = prompted(name)
    rows, lora = model.encoder.encode(inputs_for(model, "reference"), 0), random_loras(model, 1)
    with Shelf(0) as shelf:
        walk = Walk(model, rows, lora, shelf)
        walk.advance_to(2)
        ours = [walk.final_states(spot.batch)[walk.answer_places(n)] for n, spot in enumerate(walk.spots)]
    with model.acting(lora):
        stock = TeacherForcing(model, rows).head_inputs()
    assert len(walk.numbers) > 1
    torch.testing.assert_close(torch.cat(ours), stock, atol=2e-4, rtol=1e-3)


@given(st.integers(8, 60), st.integers(1, 4))
def test_the_ridge_finds_a_map_of_low_rank_however_the_samples_come(samples, parts):
    generator = torch.Generator().manual_seed(samples)
    inputs = torch.randn(samples, 20, generator=generator)
    wanted = inputs[:, :1] @ torch.randn(1, 6, generator=generator)
    every = Samples(inputs, wanted, torch.ones(samples, 1), torch.arange(samples))
    split = [Samples(*fields) for fields in zip(*(field.tensor_split(parts) for field in every), strict=True)]
    (down, up), (whole_down, whole_up) = Ridge(4).fit(lambda: split), Ridge(4).fit(lambda: [every])
    assert len(down) == 1
    assert (inputs @ down.T @ up.T - wanted).norm() < 0.5 * wanted.norm()
    torch.testing.assert_close(up @ down, whole_up @ whole_down, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", ["llama-chat", "bloom", "flan"])
@torch.no_grad()
def test_losses_by_token_add_up_to_the_rows_scores(name):
    model = prompted(name)
    inputs, loras = inputs_for(model, "reference"), random_loras(model, 3)
    lengths = [len(row.answers[0]) for row in model.encoder.encode(inputs, 0)]
    means = [own.mean(1) for own in model.cross_entropies(loras, inputs).split(lengths, 1)]
    torch.testing.assert_close(-torch.stack(means, 1), model.log_probs(loras, inputs)[..., 0], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_mapped_weights_stay_as_they_are_stored_and_give_float32s_results():
    folder = families.save("llama", Path("model"), dtype=torch.bfloat16)
    mapped = load_model(folder).model
    assert all(
        isinstance(own, MappedWeight) and own.stored.dtype == torch.bfloat16
        for own in mapped.parameters()
        if own.ndim > 1
    )
    for tokens in (3, 200):
        ids = torch.arange(tokens)[None]
        torch.testing.assert_close(
            mapped(ids).logits, families.as_users_load_it(folder)(ids).logits, atol=1e-4, rtol=1e-4
        )


def test_what_waits_on_disk_gives_the_same_directions():
    model = load_model(families.save("gemma3_text", Path("model")))
    inputs = replace(inputs_for(model, "reference"), examples=tuple(Example(t, ("yes no",)) for t in families.KNOWN))
    untuned = Prompts.none(model.info.hidden_size)
    in_memory = measure(model, untuned, inputs, FromErrors())
    model.budget.cache_bytes = 0
    for name, array in measure(model, untuned, inputs, FromErrors()).items():
        np.testing.assert_array_equal(array, in_memory[name])


def test_every_row_that_is_no_test_row_ends_up_fitted():
    rows = [{"prompt": f"{text} {n}", "completion": families.ANSWER} for n in range(4) for text in families.KNOWN]
    tuned = bbt_ipt.tune(rows, model=families.save("llama", Path("model")), budget=4, out="run")
    counts = tuned.record["rows"]
    assert counts["fitted"] + counts["test"] == len(rows)
    assert tuned.evaluate(rows).data["fitted"] == counts["fitted"]


def test_the_estimate_gives_memory_and_a_job_that_can_not_fit_is_refused(talker, monkeypatch):
    estimate = bbt_ipt.estimate(families.chats(), model=talker)
    assert 100 < estimate["own_memory_mb"] <= estimate["memory_mb"]
    monkeypatch.setattr("bbt_ipt.runner.footprint.most_bytes", lambda: 10**7)
    with pytest.raises(bbt_ipt.BbtIptError, match=r"needs about .* GB .* needs no backprop"):
        bbt_ipt.baseline(families.chats(), method="lora", model=talker, out="run")
    assert not Path("run").exists()


def test_a_reworded_row_is_paired_by_its_answer_its_last_word_and_its_question():
    ours = (1, 2, 70, 71, 3, 4, 5, 9, 80)
    theirs = (70, 6, 9, 81, 7, 70, 71, 6, 9, 80)
    pairs = _same_tokens(ours[::-1], theirs[::-1], is_reworded=True)
    assert [(ours[-1 - one], theirs[-1 - other]) for one, other in pairs] == [
        (80, 80),
        (9, 9),
        (5, 6),
        (71, 71),
        (70, 70),
    ]
    assert _same_tokens(ours[::-1], theirs[::-1], is_reworded=False) == pairs[:2]
