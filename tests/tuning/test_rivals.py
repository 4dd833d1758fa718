import random
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import inputs_for, prompted, random_prompts

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.meter import Meter
from bbt_ipt.core.records import Framing
from bbt_ipt.measures.losses import centred, cross_entropy
from bbt_ipt.models.loading import wrap_model
from bbt_ipt.tasks.task import FramedRows, Row
from bbt_ipt.tuning import gradient
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.methods.lora import Lora
from bbt_ipt.tuning.methods.mezo import Mezo
from bbt_ipt.tuning.objectives.likelihood import CrossEntropy

SMALL = {
    "lora": {"steps": 6},
    "mezo": {"steps": 20},
    "bbt": {"budget": 30, "dim": 5, "population": 6},
    "in-context": {},
}
ROWS = FramedRows(
    Framing("classification", "{text}", 32, ("good", "bad"), ("good", "bad")),
    tuple(Row(row["text"], (row["label"],)) for row in tiny.reviews(8)),
)


@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
@pytest.mark.parametrize("method", SMALL)
def test_a_rival_gets_the_same_shots_and_predicts_what_it_was_tested_on(method, name, model_folder, task):
    test = [row | {"text": f"a {row['text']}"} for row in tiny.reviews(10, ("yes", "no"), seed=5)]
    options = dict(model=model_folder(name), shots=4, test=test, readout=False)
    record = bbt_ipt.baseline(task, method=method, out="run", **options, **SMALL[method]).record
    assert record["rows"] == bbt_ipt.baseline(task, method="zero-shot", **options).record["rows"]
    assert (record["cost"]["backward_examples"] > 0) == (method == "lora")
    assert method == "in-context" or record["train_loss"] < record["history"][0]["train_loss"]
    assert bbt_ipt.evaluate("run", test).data["score"] == pytest.approx(record["test_score"])


@pytest.mark.parametrize("name", ["questions.jsonl", "rewrites.jsonl"])
def test_demonstrations_are_solved_training_rows_in_front_of_the_text(name, suite, model, monkeypatch):
    read, score = [], LocalBackend.log_probs
    monkeypatch.setattr(
        LocalBackend, "log_probs", lambda s, c, i: read.extend(e.text for e in i.examples) or score(s, c, i)
    )
    bbt_ipt.baseline(suite / name, method="in-context", model=model, shots=2)
    rows = tiny.questions() + tiny.rewrites()
    *shown, asked = read[0].split("\n\n")
    assert shown
    assert set(shown) <= {f"{row['input']}\nAnswer: {row['output']}" for row in rows}
    assert asked in {row["input"] for row in rows}


def test_a_demonstration_is_never_parsed_as_a_template(model):
    texts = [f"{{options}} {{mask}} {{oops}} {n}" for n in range(20)]
    tuned = bbt_ipt.baseline(texts, ["good", "bad"] * 10, method="in-context", model=model, shots=2)
    assert tuned.predict(["{text}"])[0] in ("good", "bad")


def test_a_lora_shares_the_frozen_weights_and_leaves_the_users_model_alone(task):
    stock, words = tiny.build("flan")
    names = set(stock.state_dict())
    twin = Lora().private_copy(wrap_model(stock, words), 0)
    assert twin.model.lm_head.weight.data_ptr() == stock.lm_head.weight.data_ptr()
    assert set(stock.state_dict()) == names
    assert all(weight.requires_grad for weight in stock.parameters())
    with torch.no_grad():
        for name, weight in twin.model.named_parameters():
            weight += 0.2 * ("lora_B" in name)
    prompts, inputs = random_prompts(twin), inputs_for(twin, "several tokens")
    fast = twin.log_probs(prompts, inputs)
    twin.path = type(prompted("pegasus").path)(twin.model, twin.encoder.decoder_lead)
    twin.forget()
    torch.testing.assert_close(fast, twin.log_probs(prompts, inputs), atol=1e-4, rtol=0)
    assert not torch.allclose(fast, prompted("flan").log_probs(prompts, inputs), atol=0.01)


def test_mezos_estimate_is_the_gradient_along_its_direction(monkeypatch):
    monkeypatch.setattr("bbt_ipt.tuning.methods.mezo.PERTURBATION", 1e-4)
    twin = Lora().private_copy(prompted("flan"), 0)
    leaves = [weight for weight in twin.model.parameters() if weight.requires_grad]
    evaluator = Evaluator(backend=LocalBackend(twin), train=ROWS, dev=ROWS, objective=CrossEntropy("accuracy"))
    before = [leaf.clone() for leaf in leaves]
    exact, guessed = (
        torch.cat([own.flatten() for own in method.gradients(twin, leaves, ROWS, evaluator, (0, 0))[1]])
        for method in (Lora(), Mezo())
    )
    torch.testing.assert_close(leaves, before, atol=0, rtol=0)
    direction = guessed / guessed.square().mean().sqrt()
    assert float(exact @ direction) == pytest.approx(float(guessed.square().mean().sqrt()), rel=0.15)


@pytest.mark.parametrize("method", ["lora", "mezo"])
def test_a_broken_descent_goes_on_to_the_same_end(method, task, model, monkeypatch):
    options = dict(method=method, model=model, shots=4, steps=6, readout=False)
    whole, step = bbt_ipt.baseline(task, **options).record, gradient.Descent._step

    def breaking(descent, number, rate):
        if number == 4:
            raise KeyboardInterrupt
        return step(descent, number, rate)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gradient, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
        patch.setattr(gradient.Descent, "_step", breaking)
        bbt_ipt.baseline(task, out="run", **options)
    resumed = bbt_ipt.baseline(task, out="run", resume=True, **options).record
    assert resumed["history"][-1]["train_loss"] == pytest.approx(whole["history"][-1]["train_loss"], abs=1e-6)


def test_setfit_trains_the_encoder_and_predicts_without_its_library(task, model_folder, monkeypatch, capsys):
    options, state = dict(probe_model=model_folder("bert"), shots=8), (random.getstate(), torch.get_rng_state())
    run = bbt_ipt.baseline(task, method="setfit", steps=30, learning_rate=0.01, out="run", **options).record
    assert run["train_loss"] < 0.3 < bbt_ipt.baseline(task, method="setfit", steps=1, **options).record["train_loss"]
    assert run["cost"]["backward_examples"] == 30 * 32
    assert (random.getstate(), capsys.readouterr().out) == (state[0], "")
    assert torch.get_rng_state().equal(state[1])
    assert {path.name for path in Path().iterdir()} <= {"run", "cache"}
    monkeypatch.setitem(sys.modules, "setfit", None)
    assert bbt_ipt.load("run").predict(["the film 2 was great", "the trip 3 was awful"]) == ["yes", "no"]
    with pytest.raises(BbtIptError, match="setfit extra"):
        bbt_ipt.baseline(task, method="setfit", **options)


def gradient_with(model, tokens):
    model.budget.tokens, leaf = tokens, random_prompts(model, 1).values.requires_grad_()
    loss = centred(cross_entropy, 1.0)
    return gradient.loss_gradients(model, Prompts(leaf), ROWS, loss=loss, meter=Meter(), leaves=[leaf])


def test_the_centred_loss_does_not_depend_on_how_many_rows_fit():
    model = wrap_model(*tiny.build("flan"))
    (whole, (slope,)), (parted, (slope_of_parts,)) = gradient_with(model, 5000), gradient_with(model, 100)
    assert parted == pytest.approx(whole, abs=1e-5)
    np.testing.assert_allclose(slope_of_parts, slope, atol=1e-5)


def test_backprop_recovers_when_only_a_few_rows_fit(monkeypatch):
    model = wrap_model(*tiny.build("flan"))
    expected, run = gradient_with(model, 5000)[1][0], model._run

    def cramped(plan, prompts):
        if torch.is_grad_enabled() and len(plan.original_order) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(plan, prompts)

    monkeypatch.setattr(model, "_run", cramped)
    np.testing.assert_allclose(gradient_with(model, 5000)[1][0], expected, atol=1e-5)
    assert model.budget.tokens > 200
