"""Adapters and states, against a plain pass through the stock model."""

import copy
import threading
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from helpers import (
    ANSWERS,
    TEXTS,
    each_family,
    every_architecture,
    inputs_for,
    prompted,
    random_adapters,
    random_prompts,
    texts_of,
)
from hypothesis import given
from hypothesis import strategies as st

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.adaptation import Basis, Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Example, Inputs
from bbt_ipt.models.loading import wrap_model
from bbt_ipt.models.paths.packing import fork, telling_beginnings
from bbt_ipt.models.places import hooked, updating


def stock_pass(model, row, answer, adapter=None):
    """The logits and the last states, from the answer's first token on."""
    stock, family = copy.deepcopy(model.model), model.info.family
    ids = row.context + (answer[:-1] if family == "causal" else ())
    start = {"causal": len(row.context) - 1, "masked": row.first_mask}.get(family, len(model.encoder.decoder_lead) - 1)
    for number, name in enumerate(adapter.basis.places if adapter else ()):
        change = adapter.basis.up[name] @ adapter.values[0, number] @ adapter.basis.down[name]
        active = (torch.arange(len(ids)) >= start)[:, None] if family == "causal" else 1
        stock.get_submodule(name).register_forward_hook(
            lambda module, given, output, change=change, active=active: output + active * (given[0] @ change.T)
        )
    more = (
        {"decoder_input_ids": torch.tensor([model.encoder.decoder_lead + answer[:-1]])} if family == "seq2seq" else {}
    )
    made = stock(input_ids=torch.tensor([ids]), output_hidden_states=True, **more)
    return made.logits[0, start:], (made.decoder_hidden_states if more else made.hidden_states)[-1][0, start:]


def stock_scores(model, row, adapter):
    picked = [stock_pass(model, row, a, adapter)[0].log_softmax(-1)[range(len(a)), list(a)] for a in row.answers]
    if len(picked) == 1:
        return picked[0].mean()[None]
    return torch.stack([own.mean() if model.info.family == "masked" else own.sum() for own in picked]).log_softmax(0)


@every_architecture
@pytest.mark.parametrize("layers", [1, 2])
@torch.no_grad()
def test_adapted_scores_equal_a_plain_forward_pass(name, layers):
    model = prompted(name)
    adapters = random_adapters(model, layers=layers)
    for case in ("one token", "ragged", "reference")[: 2 if model.info.family == "masked" else 3]:
        inputs = inputs_for(model, case, TEXTS[:3])
        scores = model.log_probs(adapters, inputs)
        assert (scores[0] - scores[1]).nan_to_num().abs().max() > 0.01
        for number, row in enumerate(model.encoder.encode(inputs, 0)):
            expected = stock_scores(model, row, adapters[1])
            torch.testing.assert_close(scores[1, number, : len(row.answers)], expected, atol=1e-4, rtol=0)


@every_architecture
@torch.no_grad()
def test_states_are_the_last_hidden_ones_where_the_answers_part(name):
    model = prompted(name)
    for case in ("one token", "same length"):
        inputs = inputs_for(model, case, TEXTS[:3])
        rows = model.encoder.encode(inputs, 0)
        expected = torch.stack([stock_pass(model, row, row.answers[0])[1][fork(row.answers)] for row in rows])
        for untouched in (random_prompts(model).untouched(), random_adapters(model).untouched()):
            torch.testing.assert_close(model.read(untouched, inputs).states[0], expected, atol=1e-4, rtol=0)
    assert fork(rows[0].answers) == 1


@each_family
def test_adapter_gradients_equal_a_plain_backward_pass(name):
    model = prompted(name)
    adapter, inputs = random_adapters(model, count=1), inputs_for(model, "several tokens", TEXTS[:1])
    LocalBackend(model).log_probs(adapter, inputs)  # so that the context is one that a search left
    cores = adapter.values.requires_grad_()
    (ours,) = torch.autograd.grad(model.log_probs(adapter, inputs)[0, 0, 0], cores)
    (plain,) = torch.autograd.grad(stock_scores(model, model.encoder.encode(inputs, 0)[0], adapter)[0], cores)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)


@each_family
@pytest.mark.parametrize("megabytes", [0, 0.004])
def test_past_the_limit_of_the_cache_the_result_is_the_same(name, megabytes, monkeypatch):
    roomy = prompted(name)
    adapters, inputs = random_adapters(roomy), inputs_for(roomy, "ragged")
    monkeypatch.setenv("BBT_IPT_CONTEXT_MB", str(megabytes))
    cramped = wrap_model(*tiny.build(name))
    for _ in range(2):
        np.testing.assert_allclose(*(LocalBackend(m).log_probs(adapters, inputs) for m in (roomy, cramped)), atol=1e-4)
    assert cramped.adapters.contexts.currsize <= megabytes * 1e6
    assert len(cramped.adapters.contexts) < len(inputs)


@each_family
def test_a_row_is_read_once_whatever_its_batch(name, monkeypatch):
    model = wrap_model(*tiny.build(name))
    backend, adapters, inputs = LocalBackend(model), random_adapters(model), inputs_for(model, "ragged")
    expected = backend.log_probs(adapters, inputs)
    monkeypatch.setattr(model.path, "below", None)
    np.testing.assert_allclose(backend.log_probs(adapters[2], inputs.take([4, 1])), expected[2:, [4, 1]], atol=1e-4)


@pytest.mark.parametrize("name", ["flan", "bart", "gpt2", "llama-chat", "opt"])
def test_generation_follows_the_adapter(name):
    model = prompted(name)
    adapter, inputs = random_adapters(model, scale=4)[0], inputs_for(model, "reference", TEXTS[:2])
    expected = []
    for row in model.encoder.encode(inputs, 0, 3):
        made = ()
        while len(made) < 3 and not {*made} & {*model.encoder.answer_end, 2}:
            made += (int(stock_pass(model, row, (*made, 0), adapter)[0][-1].argmax()),)
        expected.append(model.encoder.tokenizer.decode(made, skip_special_tokens=True).strip())
    tuned, untuned = (texts_of(model, own, inputs, 3) for own in (adapter, adapter.untouched()))
    assert tuned == expected != untuned


def test_a_text_of_one_token_has_nothing_to_keep():
    model = prompted("gpt2")
    inputs = Inputs("classification", "{text}", 64, (Example("good", ANSWERS["one token"][0]),))
    adapter = random_adapters(model)[0]
    expected = stock_scores(model, model.encoder.encode(inputs, 0)[0], adapter)
    torch.testing.assert_close(model.log_probs(adapter, inputs)[0, 0], expected, atol=1e-4, rtol=0)


def test_another_thread_does_not_see_the_adapter():
    model = prompted("flan")
    adapter, inputs, seen = random_adapters(model)[0], inputs_for(model, "one token"), []
    thread = threading.Thread(target=lambda: seen.append(model.log_probs(Prompts.none(16), inputs)))
    with hooked(model.adapters.places_of(adapter.basis), updating(adapter)):
        thread.start()
        thread.join()
    torch.testing.assert_close(seen[0], model.log_probs(Prompts.none(16), inputs))


def test_the_keys_and_values_of_the_text_are_no_place_for_an_adapter():
    model = prompted("flan")
    assert {name.rsplit(".")[-1] for name in model.adapters.places} == {"o", "wo"}
    assert all(name.startswith("decoder.") for name in model.adapters.places)
    name = "decoder.block.1.layer.1.EncDecAttention.k"
    with pytest.raises(BbtIptError, match="does not fit"):
        model.adapters.places_of(Basis({name: torch.zeros(2, 16)}, {name: torch.zeros(12, 2)}))


@pytest.mark.parametrize("name", ["flan", "bart", "llama-chat"])
@pytest.mark.parametrize("case", ["several tokens", "same length", "one begins another"])
@torch.no_grad()
def test_rough_scores_of_long_labels_are_exact_untuned_and_never_read_the_whole_head(name, case, monkeypatch):
    model = prompted(name)
    inputs, adapters = inputs_for(model, case), random_adapters(model, scale=0.3)
    adapters.values[0] = 0
    exact, approximate = (
        model.log_probs(replace(adapters, approximate=approximate), inputs) for approximate in (False, True)
    )
    torch.testing.assert_close(approximate[0], exact[0], atol=1e-4, rtol=1e-4)
    assert not approximate[1].allclose(approximate[0], atol=1e-4)
    monkeypatch.setattr("bbt_ipt.models.paths.answers._denominators", None)
    torch.testing.assert_close(model.log_probs(replace(adapters[1], approximate=True), inputs), approximate[1:2])


@given(st.lists(st.lists(st.integers(0, 2), max_size=4).map(lambda ids: (*ids, 9)), min_size=2, unique=True))
def test_a_telling_beginning_is_the_shortest_that_no_other_answer_has(answers):
    for answer, begun in zip(answers, telling_beginnings(answers), strict=True):
        having = [sum(other[:n] == answer[:n] for other in answers) for n in (len(begun) - 1, len(begun))]
        assert having[0] > having[1] == 1
