"""Precisions, quantized models, and the product routine."""

import json
import logging
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import each_device, each_family, inputs_for, prompted, random_adapters, random_prompts

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.quiet import quietly
from bbt_ipt.core.records import Example
from bbt_ipt.core.settings import Loading
from bbt_ipt.models import encoding, frozen, loading, precision, products
from bbt_ipt.models.loading import load_model, wrap_model
from bbt_ipt.models.paths.answers import AnswerScorer
from bbt_ipt.models.paths.packing import Step
from bbt_ipt.models.paths.plain import PlainPath


@pytest.fixture
def rounding(monkeypatch):
    """As on a processor with bfloat16, and for a model wide enough to gain by it."""
    monkeypatch.setattr(precision, "has_bfloat16", lambda: True)
    monkeypatch.setattr(precision, "_NARROWEST_TO_GAIN", 1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@each_family
def test_onednn_gives_torchs_own_scores_and_gradients(name, monkeypatch):
    def scores_and_gradients(uses_onednn):
        monkeypatch.setattr(products, "prefers_onednn", lambda: uses_onednn)
        model = wrap_model(*tiny.build(name))
        prompts = random_prompts(model).values.requires_grad_()
        scores = model.log_probs(Prompts(prompts), inputs_for(model, "several tokens"))
        return scores, torch.autograd.grad(
            scores[..., 0].sum(), [prompts, *model.model.parameters()], allow_unused=True
        )

    torch.testing.assert_close(scores_and_gradients(True), scores_and_gradients(False), atol=2e-4, rtol=1e-3)


def test_auto_rounds_only_what_steers_a_search(task, rounding):
    for part in tiny.build("flan"):
        (part.bfloat16() if isinstance(part, torch.nn.Module) else part).save_pretrained("stored")
    options = dict(model="stored", tune="prompt", subspace="random", dim=4, budget=12)
    auto, exact = (bbt_ipt.tune(task, dtype=own, **options) for own in ("auto", "float32"))
    assert (auto.record["dtype"], auto.record["model"]["dtype"]) == ("bfloat16", "float32")
    assert exact.record["dtype"] == "float32"
    assert 0 < abs(auto.record["history"][0]["train_loss"] - exact.record["history"][0]["train_loss"]) < 0.05
    assert auto.record["ladder"]["untuned"] == exact.record["ladder"]["untuned"]
    texts, saved = ["the film was fine"], auto.save("run")
    np.testing.assert_allclose(
        auto.predict_proba(texts), bbt_ipt.load(saved, dtype="float32").predict_proba(texts), atol=1e-6
    )


def test_a_users_own_model_is_never_rounded(rounding):
    model = prompted("flan")
    prompts, inputs = random_prompts(model), inputs_for(model, "one token")
    assert model.log_probs(replace(prompts, approximate=True), inputs).equal(model.log_probs(prompts, inputs))


def test_denominators_are_exact_in_bfloat16():
    generator = torch.Generator().manual_seed(0)
    weight = (torch.randn(20_000, 8, generator=generator) * 5).bfloat16()
    states = weight[None, :6] * 1
    best = (states[0].float() @ weight.float().T).log_softmax(-1).max(-1)
    scorer = AnswerScorer([[[Step(n, int(token), 1, True)]] for n, token in enumerate(best.indices)], 1, weight.device)
    torch.testing.assert_close(scorer(states, weight).flatten(), best.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fast_path_that_is_slightly_wrong_is_caught_in_every_precision(dtype, monkeypatch):
    stock, words = tiny.build("gpt2")
    assert not isinstance(wrap_model(stock.to(dtype), words).path, PlainPath)
    kind, family, config, fast = tiny.ARCHITECTURES["gpt2"]
    monkeypatch.setitem(
        tiny.ARCHITECTURES, "gpt2", (kind, family, config | {"scale_attn_by_inverse_layer_idx": True}, fast)
    )
    assert isinstance(wrap_model(tiny.build("gpt2")[0].to(dtype), words).path, PlainPath)


@each_device
@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
@pytest.mark.parametrize("how", [{"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "float16"}])
def test_a_smaller_copy_is_the_same_model_and_scores_alike(name, how, device, model_folder):
    full, small = prompted(name), load_model(model_folder(name), Loading(device, **how))
    assert small.info.same_weights(full.info)
    assert small.info.precision() in how.values()
    inputs, prompt = inputs_for(full, "several tokens"), random_prompts(full, 1).values.requires_grad_()
    (slope,) = torch.autograd.grad(small.log_probs(Prompts(prompt), inputs)[..., 0].sum(), prompt)
    for candidates in (random_prompts(full), random_adapters(full), Prompts.none(16)):
        ours, theirs = (LocalBackend(model).log_probs(candidates, inputs).ravel() for model in (small, full))
        assert np.corrcoef(ours, theirs)[0, 1] > 0.9
    assert slope.any()
    torch.testing.assert_close(
        torch.autograd.grad(small.log_probs(Prompts(prompt), inputs)[..., 0].sum(), prompt)[0], slope
    )


@pytest.mark.parametrize("kind", ["subspace", "adapters"])
def test_a_subspace_works_on_a_quantized_copy_and_predict_quantizes_too(kind, task, request, cli):
    cli("ist", task, "--subspace", request.getfixturevalue(kind), "--quantize", "int4", "--budget", 30, "--out", "run")
    tuned = bbt_ipt.load("run")
    assert tuned.record["dtype"] == "int4"
    assert tuned.record["train_loss"] < tuned.record["history"][0]["train_loss"]
    as_run, asked, full = (
        bbt_ipt.load("run", **how).predict_proba(["the film"])
        for how in ({}, {"quantize": "int4"}, {"dtype": "float32"})
    )
    assert as_run.tolist() == asked.tolist() != full.tolist()
    cli(
        "ist",
        task,
        "--subspace",
        request.getfixturevalue(kind),
        "--budget",
        30,
        "--out",
        "run",
        "--resume",
        fails="quantize was",
    )


def test_a_checkpoint_that_is_quantized_already(model, model_folder, task, subspace):
    made = load_model(model, Loading(quantize="int4"))
    for part in (made.model, made.encoder.tokenizer):
        part.save_pretrained("small")
    assert bbt_ipt.tune(task, subspace=subspace, model="small", budget=3).record["dtype"] == "int4"
    assert not load_model("small").info.same_weights(prompted("bart").info)
    with pytest.raises(BbtIptError, match="quantized already"):
        load_model("small", Loading(quantize="int8"))
    with pytest.raises(BbtIptError, match="can't be fine-tuned"):
        bbt_ipt.baseline(task, method="fine-tuning", model="small")


def test_a_revision_reaches_every_file_and_the_run_keeps_it(model, task, monkeypatch):
    asked = []

    def from_the_folder(function):
        return lambda name, *rest, revision=None, **more: asked.append(revision) or function(model, *rest, **more)

    for kind in ("AutoConfig", "AutoTokenizer", "AutoModelForSeq2SeqLM"):
        stand_in = type(
            kind, (), {"from_pretrained": from_the_folder(getattr(loading.transformers, kind).from_pretrained)}
        )
        monkeypatch.setattr(loading.transformers, kind, stand_in)
    monkeypatch.setattr(loading, "cached_file", from_the_folder(loading.cached_file))
    bbt_ipt.baseline(task, method="zero-shot", model="owner/name", revision="v2", out="run")
    bbt_ipt.load("run").predict(["the film"])
    assert (set(asked), len(asked) >= 8) == ({"v2"}, True)
    with pytest.raises(BbtIptError, match="is a folder"):
        load_model(model, Loading(revision="v2"))


def test_a_device_map_loads_and_clashes_are_refused(model, task, cli):
    flags = ["baseline", task, "--method", "zero-shot", "--model", model, "--json"]
    scores = [json.loads(cli(*flags, *more).stdout)["train_loss"] for more in ([], ["--device-map", "auto"])]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    cli(*flags, "--device-map", "auto", "--device", "cpu", fails="Leave out --device")
    cli(*flags, "--quantize", "int4", "--backend", "http://127.0.0.1:1", fails="Give them there")


def test_running_out_of_memory_while_loading_is_one_line(model, monkeypatch):
    def full(*given, **named):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(loading, "load_weights", full)
    with pytest.raises(BbtIptError, match='try quantize="int4"'):
        load_model(model)


def test_many_rows_times_many_labels_are_scored_in_parts(monkeypatch):
    model = prompted("flan")
    prompts, inputs = random_prompts(model), inputs_for(model, "ragged")
    whole, sizes, encode = model.log_probs(prompts, inputs), [], model.encoder.encode
    monkeypatch.setattr(frozen, "_MOST_ANSWERS_AT_ONCE", 6)
    monkeypatch.setattr(model.encoder, "encode", lambda own, *rest: sizes.append(len(own)) or encode(own, *rest))
    torch.testing.assert_close(model.log_probs(prompts, inputs), whole, atol=1e-4, rtol=0)
    assert sizes == [2, 2, 1]


def test_the_token_cache_forgets_by_size(monkeypatch):
    monkeypatch.setattr(encoding, "_REMEMBERED_CHARACTERS", 3000)
    model = wrap_model(*tiny.build("flan"))

    def encoded(text):
        return model.encoder.encode(replace(inputs_for(model, "one token"), examples=(Example(text, ("a", "b")),)), 0)[
            0
        ]

    first = encoded("good")
    assert encoded("good") is first
    for text in ("bad " * 400, "red " * 400):
        encoded(text)
    assert encoded("good") is not first


def test_threads_that_overlap_leave_nothing_silenced(run):
    def state():
        return list(warnings.filters), logging.getLogger("transformers").level

    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first():
        with quietly():
            first_in.set()
            second_in.wait()
        first_out.set()

    def second():
        first_in.wait()
        with quietly():
            second_in.set()
            first_out.wait()

    expected, tuned = bbt_ipt.load(run).predict([Path(run).name]), bbt_ipt.load(run)
    before = state()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda work: work(), (first, second)))
        assert list(pool.map(tuned.predict, [[Path(run).name]] * 8)) == [expected] * 8
    assert state() == before


def test_int8_on_a_cpu_needs_no_integer_product(model, monkeypatch):
    quantized = load_model(model, Loading("cpu", "float32", quantize="int8"))
    monkeypatch.delattr(torch, "_int_mm")
    layer = next(own for own in quantized.model.modules() if type(own).__name__ == "Linear8bitLt")
    name = next(name for name, own in quantized.model.named_modules() if own is layer)
    exact, x = load_model(model).model.get_submodule(name), torch.randn(20, layer.in_features)
    assert (layer(x) - exact(x)).norm() < 0.02 * exact(x).norm()
