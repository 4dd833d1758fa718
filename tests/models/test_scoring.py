"""One suite for every family: the engine against a plain, unbatched forward pass."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from helpers import (
    ANSWERS,
    TEXTS,
    each_device,
    each_family,
    every_architecture,
    inputs_for,
    needs_gpu,
    prompted,
    random_prompts,
    texts_of,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.settings import Loading
from bbt_ipt.models.loading import load_model, wrap_model
from bbt_ipt.models.paths.plain import PlainPath


def unbatched(model, prompt, row):
    """One stock forward pass for each answer. An empty prompt goes by input_ids, which checks our embedding too."""
    stock, family, totals = model.model, model.info.family, []
    for answer in row.answers:
        ids = torch.tensor([row.context + (answer[:-1] if family == "causal" else ())])
        given_as = {"input_ids": ids}
        if len(prompt):
            given_as = {"inputs_embeds": torch.cat([prompt, model.embed(ids[0].tolist())])[None]}
        if family == "seq2seq":
            given_as["decoder_input_ids"] = torch.tensor([model.encoder.decoder_lead + answer[:-1]])
        logits = stock(**given_as).logits[0]
        logits = logits[len(prompt) + row.first_mask :] if family == "masked" else logits[-len(answer) :]
        picked = logits.log_softmax(-1)[range(len(answer)), list(answer)]
        totals.append(picked.mean() if family == "masked" or len(row.answers) == 1 else picked.sum())
    return torch.stack(totals).log_softmax(0) if len(totals) > 1 else totals[0][None]


@every_architecture
def test_fast_paths_are_taken_where_known(name):
    assert isinstance(prompted(name).path, PlainPath) != tiny.ARCHITECTURES[name][3]


@every_architecture
@pytest.mark.parametrize("length", [0, 4])
@torch.no_grad()
def test_scores_equal_a_plain_forward_pass(name, length):
    model = prompted(name)
    prompts = random_prompts(model, 2, length)
    for case in ANSWERS:
        if case == "reference" and model.info.family == "masked":
            continue
        inputs = inputs_for(model, case)
        scores = model.log_probs(prompts, inputs)
        for number, row in enumerate(model.encoder.encode(inputs, length)):
            torch.testing.assert_close(
                scores[1, number, : len(row.answers)], unbatched(model, prompts.values[1], row), atol=1e-4, rtol=0
            )
            assert scores[:, number, len(row.answers) :].isneginf().all()


@every_architecture
def test_gradients_equal_a_plain_backward_pass(name):
    model = prompted(name)
    prompts, inputs = (
        random_prompts(model, 1).values.requires_grad_(),
        inputs_for(model, "several tokens", TEXTS[:2]),
    )
    (ours,) = torch.autograd.grad(model.log_probs(Prompts(prompts), inputs)[0, :, 0].sum(), prompts)
    plain = sum(unbatched(model, prompts[0], row)[0] for row in model.encoder.encode(inputs, 4))
    torch.testing.assert_close(ours, torch.autograd.grad(plain, prompts)[0], atol=1e-4, rtol=1e-3)


@given(
    name=st.sampled_from(list(tiny.ARCHITECTURES)),
    mates=st.lists(st.text("ab good", min_size=1, max_size=30), max_size=4),
    budget=st.sampled_from([1, 100, 5000]),
)
def test_scores_do_not_depend_on_batch_mates(name, mates, budget):
    model = prompted(name)
    backend, prompts = LocalBackend(model), random_prompts(model)
    alone = backend.log_probs(prompts[2], inputs_for(model, "ragged", ["the film"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.budget, "tokens", budget)
        together = backend.log_probs(prompts, inputs_for(model, "ragged", ["the film", *mates]))
    np.testing.assert_allclose(together[2, 0, :2], alone[0, 0], atol=1e-4)


@pytest.mark.parametrize("name", ["flan", "bart", "pegasus", "gpt2", "llama-chat", "opt"])
def test_batched_generation_equals_one_row_at_a_time(name):
    model = prompted(name)
    prompt, inputs = random_prompts(model)[0], inputs_for(model, "reference")
    together = texts_of(model, prompt, inputs, 5)
    assert together == [texts_of(model, prompt, inputs.take([n]), 5)[0] for n in range(len(inputs))]
    assert any(together)


def test_batches_are_halved_when_memory_runs_out(monkeypatch):
    model = wrap_model(*tiny.build("flan"))
    backend, prompts, inputs = LocalBackend(model), random_prompts(model), inputs_for(model, "one token")
    expected, budget, score = backend.log_probs(prompts, inputs), model.budget.tokens, model.path.score
    room = 2

    def cramped(prompts, batch):
        if len(prompts) * batch.contexts.layout.rows > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return score(prompts, batch)

    monkeypatch.setattr(model.path, "score", cramped)
    np.testing.assert_allclose(backend.log_probs(prompts, inputs), expected, atol=1e-4)
    assert model.budget.tokens < budget / 4
    room = 0
    with pytest.raises(BbtIptError, match="One row does not fit"):
        backend.log_probs(prompts, inputs)


def test_a_model_that_a_fast_path_would_get_wrong_takes_the_plain_one():
    stock, words = tiny.build("gpt2")
    stock.lm_head.register_forward_hook(lambda module, given, logits: logits * 3)
    assert isinstance(wrap_model(stock, words).path, PlainPath)


@each_family
def test_fast_paths_keep_to_their_device_and_never_read_from_it(name):
    """The meta device holds no data, so it fails wherever a GPU would have to wait or a graph capture would."""
    model = wrap_model(*tiny.build(name))
    model.device = model.path.device = model.model.to("meta").device
    scores = model.log_probs(random_prompts(model), inputs_for(model, "ragged"))
    assert (scores.device.type, scores.shape) == ("meta", (3, 5, 3))


@each_family
@each_device
def test_bfloat16_ranks_candidates_as_float32_does(name, device, model_folder):
    exact, quick = (load_model(model_folder(name), Loading(device, dtype)) for dtype in ("float32", "bfloat16"))
    assert replace(exact.info, dtype="bfloat16") == quick.info
    assert type(exact.path) is type(quick.path)
    prompts, inputs = random_prompts(exact, 20, 12, scale=3), inputs_for(exact, "several tokens")
    scores = [LocalBackend(model).log_probs(prompts, inputs) for model in (exact, quick)]
    assert scores[1].dtype == np.float32
    assert spearmanr(*(own[..., 0].mean(1) for own in scores))[0] > 0.9


@needs_gpu
@pytest.mark.gpu
@each_family
def test_cuda_gives_the_scores_of_the_cpu(name, model_folder):
    cpu, gpu = (load_model(model_folder(name), Loading(device, "float32")) for device in ("cpu", "cuda"))
    inputs, prompts = inputs_for(cpu, "ragged"), random_prompts(cpu)
    np.testing.assert_allclose(*(LocalBackend(model).log_probs(prompts, inputs) for model in (gpu, cpu)), atol=1e-4)
