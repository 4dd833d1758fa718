import json
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import each_device
from scipy.special import log_softmax

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.shots import draw_shots, row_id
from bbt_ipt.tuning.evaluation import Evaluator
from bbt_ipt.tuning.objectives.base import Objective

METHODS = ["surrogate", "cma", "ng:TwoPointsDE", "adam"]


@pytest.mark.parametrize("optimizer", METHODS)
@pytest.mark.parametrize("name", ["moods.csv", "questions.jsonl", "rewrites.jsonl"])
def test_every_optimizer_lowers_the_loss_of_every_kind(suite, subspace, optimizer, name):
    record = bbt_ipt.tune(suite / name, subspace=subspace, optimizer=optimizer, budget=30, shots=4).record
    assert record["train_loss"] < record["history"][0]["train_loss"]
    assert record["dev_score"] >= record["start_dev_score"]
    assert 25 <= record["cost"]["evaluations"] <= 30
    assert (record["cost"]["backward_examples"] > 0) == (optimizer == "adam")
    assert (record["seen"], len(record["z"])) == (True, 3)
    (seen,) = (task for task in load_subspace(subspace).tasks if task.name == record["task"])
    shots = draw_shots(load_task(suite / name), 4, seed=0).train
    assert record["shots_seen_by_msf"] == len(set(map(row_id, shots)) & set(seen.row_hashes.split())) < len(shots)


@each_device
@pytest.mark.parametrize("method", ["surrogate", "cma", "adam", "prompt-tuning", "fine-tuning"])
def test_every_method_lowers_the_loss_in_bfloat16(suite, subspace, model, method, device):
    options = dict(shots=4, steps=10, device=device, dtype="bfloat16")
    if method.endswith("tuning"):
        run = bbt_ipt.baseline(suite / "moods.csv", method=method, model=model, **options)
    else:
        run = bbt_ipt.tune(suite / "moods.csv", subspace=subspace, optimizer=method, budget=30, **options)
    losses = [entry["train_loss"] for entry in run.record["history"]]
    assert np.isfinite(losses).all()
    assert min(losses) < losses[0]


@pytest.mark.parametrize("optimizer", METHODS)
@pytest.mark.parametrize("budget", [1, 2, 3, 7])
@pytest.mark.parametrize("start", ["centre", "codes"])
def test_the_budget_is_never_exceeded(task, subspace, optimizer, budget, start, monkeypatch):
    scored, score = [], FrozenModel.log_probs
    monkeypatch.setattr(FrozenModel, "log_probs", lambda s, p, i: scored.append(len(p) * len(i)) or score(s, p, i))
    options = dict(subspace=subspace, optimizer=optimizer, budget=budget, shots=4, start=start, readout=False)
    record = bbt_ipt.tune(task, **options).record
    cost, rows = record["cost"], record["rows"]
    only_for_the_report = rows["test"] * (2 + any(record["z"])) + rows["train"] + rows["dev"] * (optimizer == "adam")
    assert 0 < sum(scored) - only_for_the_report <= cost["forward_examples"]
    assert cost["forward_examples"] / 8 - cost["dev_evaluations"] <= cost["evaluations"] <= budget


@pytest.mark.parametrize("optimizer", METHODS[:3])
def test_search_builds_no_graph_and_changes_no_weight(task, optimizer, monkeypatch):
    model, tokenizer = tiny.build("flan")
    before = {name: weight.clone() for name, weight in model.train().state_dict().items()}
    outputs = []
    model.encoder.block[0].layer[0].SelfAttention.q.register_forward_hook(
        lambda m, i, out: outputs.append(out.requires_grad)
    )

    def refuse(*arguments, **keywords):
        raise AssertionError("autograd was used")

    monkeypatch.setattr(torch.autograd, "backward", refuse)
    monkeypatch.setattr(torch.autograd, "grad", refuse)
    with torch.autograd.graph.saved_tensors_hooks(refuse, refuse):
        bbt_ipt.tune(task, model=model, tokenizer=tokenizer, subspace="random", dim=4, optimizer=optimizer, budget=20)
    assert outputs
    assert not any(outputs)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("method", ["prompt-tuning", "fine-tuning"])
def test_gradient_baselines_leave_the_users_model_alone(task, method):
    model, tokenizer = tiny.build("bart")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    record = bbt_ipt.baseline(task, method=method, model=model, tokenizer=tokenizer, steps=4, shots=4).record
    assert record["train_loss"] < record["history"][0]["train_loss"]
    rates = 1 if method == "prompt-tuning" else 3
    assert record["cost"]["backward_examples"] == rates * 4 * 8  # the whole grid counts
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("optimizer", METHODS)
def test_the_same_seed_gives_the_same_result(task, subspace, optimizer):
    runs = [
        bbt_ipt.tune(task, subspace=subspace, optimizer=optimizer, budget=20, shots=4, seed=s).record for s in (0, 0, 1)
    ]
    assert runs[0]["train_loss"] == runs[1]["train_loss"] != runs[2]["train_loss"]
    assert runs[0]["z"] == runs[1]["z"]


def test_test_rows_choose_nothing(task, subspace):
    rows = tiny.reviews(20, ("yes", "no"), seed=9)
    flipped = [row | {"label": "yes" if row["label"] == "no" else "no"} for row in rows]
    first, second = (bbt_ipt.tune(task, test=test, subspace=subspace, budget=20).record for test in (rows, flipped))
    assert (first["z"], first["calibration"]) == (second["z"], second["calibration"])


@pytest.mark.parametrize("optimizer", ["surrogate", "cma"])
@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("moods.csv", "hinge"),
        ("questions.jsonl", "hinge"),
        ("moods.csv", "metric"),
        ("rewrites.jsonl", "metric"),
    ],
)
def test_other_losses(suite, subspace, optimizer, name, loss):
    record = bbt_ipt.tune(suite / name, subspace=subspace, optimizer=optimizer, loss=loss, budget=16, shots=2).record
    if loss == "hinge":
        assert record["train_loss"] < record["history"][0]["train_loss"]
    else:
        assert [1 - check["dev_score"] / 100 for check in record["history"]] == [
            c["dev_loss"] for c in record["history"]
        ]
        assert record["cost"]["evaluations"] >= 15


@pytest.mark.parametrize("optimizer", ["surrogate", "cma"])
def test_a_search_on_the_metric_raises_it(task, model, optimizer):
    options = dict(model=model, tune="adapter", dim=4, readout=False, calibrate=False)
    record = bbt_ipt.tune(task, optimizer=optimizer, loss="metric", budget=60, **options).record
    assert record["train_loss"] < record["history"][0]["train_loss"] - 0.05


@pytest.mark.parametrize("optimizer", ["surrogate", "cma"])
def test_rotating_rows_cut_the_cost(task, subspace, optimizer):
    whole, rotating = (
        bbt_ipt.tune(task, subspace=subspace, optimizer=optimizer, budget=60, batch_rows=rows).record
        for rows in (None, 8)
    )
    assert rotating["cost"]["forward_examples"] < 0.5 * whole["cost"]["forward_examples"]
    assert rotating["train_loss"] < rotating["history"][0]["train_loss"]


def test_it_says_when_tuning_did_not_help_and_when_all_predictions_agree(task, subspace, monkeypatch, cli):
    monkeypatch.setattr(
        LocalBackend, "log_probs", lambda self, prompts, inputs: np.zeros((len(prompts), len(inputs), 2))
    )
    printed = cli("ist", task, "--subspace", subspace, "--budget", 12, "--no-readout").stdout
    assert "No point beat the start" in printed
    assert "Every test prediction is the same" in printed


def test_a_point_that_is_only_surer_is_not_said_to_help(subspace, monkeypatch):
    def always_right(self, prompts, inputs):
        margins = np.array([1 + float(own.sum().sigmoid()) for own in prompts.values])
        truth = np.array([[-1, 0] if example.text.startswith("yes") else [0, -1] for example in inputs.examples])
        return log_softmax(margins[:, None, None] * truth, -1)

    monkeypatch.setattr(LocalBackend, "log_probs", always_right)
    labels = ["no", "yes"] * 30
    texts = [f"{label} {number}" for number, label in enumerate(labels)]
    record = bbt_ipt.tune(texts, labels, subspace=subspace, budget=12, shots=8, calibrate=False).record
    assert record["start_dev_score"] == record["dev_score"] == 100
    assert not record["gains"]["search"]["beyond_noise"]


def test_a_loss_that_is_not_finite(task):
    model, tokenizer = tiny.build("gpt2")
    model.transformer.ln_f.weight.data[0] = torch.nan
    for optimizer in ("cma", "adam"):
        with pytest.raises(BbtIptError, match="not finite"):
            bbt_ipt.tune(task, model=model, tokenizer=tokenizer, subspace="random", optimizer=optimizer)


def test_own_optimizer_and_score(task, subspace):
    told = []

    class Line:
        def __init__(self, start):
            self.start = start

        def ask(self):
            return [self.start + step for step in (-1, 1)]

        def tell(self, points, losses, scores):
            told.append((list(losses), scores.shape))

    record = bbt_ipt.tune(task, subspace=subspace, optimizer=Line, score=lambda p, a: 7.0, budget=12, shots=4).record
    assert len(told) >= 3
    assert all(own == ([-7, -7], (2, 8, 2)) for own in told)
    assert (record["method"], record["dev_score"]) == ("custom", 7)


def test_pycmas_own_object_is_an_optimizer(task, subspace):
    from bbt_ipt.optimizers.cmaes import cma

    strategy = cma.CMAEvolutionStrategy([0] * 3, 0.5, {"verbose": -9, "seed": 1})
    bbt_ipt.tune(task, subspace=subspace, optimizer=strategy, budget=24, shots=4)
    assert strategy.countiter >= 2


def test_the_library_is_silent_and_changes_no_global_setting(task, model, capfd):
    def state():
        levels = [logging.getLogger(name).level for name in ("", "transformers", "huggingface_hub")]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return levels, generators, torch.get_num_threads(), torch.is_grad_enabled(), dict(os.environ)

    capfd.readouterr()
    before = state()
    for optimizer in METHODS:
        bbt_ipt.tune(task, model=model, subspace="random", dim=3, optimizer=optimizer, budget=12, shots=2).predict(
            ["x"]
        )
    assert state() == before
    assert capfd.readouterr() == ("", "")
    assert not list(Path().iterdir())


def test_the_record_has_the_promised_fields(task, subspace, cli):
    record = json.loads(
        cli("ist", task, "--subspace", subspace, "--optimizer", "cma", "--budget", 9, "--out", "r", "--json").stdout
    )
    assert record == json.loads(Path("r/run.json").read_text())
    assert (record["format"], record["task"], record["method"], record["seed"]) == (4, "reviews", "cma", 0)
    assert (record["ran_on"], record["dtype"]) in (("cpu", "float32"), ("cuda:0", "float32"))
    assert {"metric", "start_score", "test_score", "train_loss", "z", "versions", "config"} < set(record)
    assert all(
        record["cost"][key] > 0
        for key in ("evaluations", "dev_evaluations", "forward_examples", "seconds", "peak_memory_mb")
    )
    assert sorted(path.name for path in Path("r").iterdir()) == [
        "config.json",
        "predictions.json",
        "prompt.safetensors",
        "run.json",
    ]


def test_another_model_falls_back_to_a_random_subspace(task, model_folder, cli):
    result = cli("ist", task, "--model", model_folder("bert"), "--budget", 4, "--json", "--tune", "prompt")
    assert "random one is used" in result.stderr
    assert len(json.loads(result.stdout)["z"]) == 500


def test_bad_input_gets_one_line_and_leaves_nothing(task, suite, subspace, model_folder, cli):
    cases = {
        "was learned for": ["--subspace", subspace, "--model", model_folder("bart")],
        "Cannot load the model": ["--model", Path.cwd(), "--subspace", "random"],
        "is not offered": ["--optimizer", "ng:NGOpt"],
        "no gradient": ["--optimizer", "adam", "--loss", "metric"],
        "--budget is 0": ["--budget", 0],
        "has 3": ["--subspace", subspace, "--dim", 7],
        "needs {text}": ["--template", "nothing"],
        "not a subspace": ["--subspace", "nowhere"],
        "Cannot use the device": ["--subspace", subspace, "--device", "abacus"],
        "needs gradients": ["--optimizer", "adam", "--backend", "http://127.0.0.1:1"],
    }
    for message, flags in cases.items():
        cli("ist", task, *flags, "--out", "run", fails=message)
        assert not Path("run").exists()
    cli("ist", suite / "rewrites.jsonl", "--model", model_folder("bert"), fails="cannot generate")


@pytest.mark.parametrize("method", ["surrogate", "lora"])
@pytest.mark.parametrize("metric", ["chrf", "rouge_l", "exact_match"])
def test_only_an_exact_score_can_veto_written_answers(styles, talker, monkeypatch, method, metric):
    scores = iter([50.0])
    monkeypatch.setattr(Objective, "dev_score", lambda *_: next(scores, 40.0))
    rows = [row | {"completion": "red"} for row in tiny.prompts()]
    if method == "lora":
        tuned = bbt_ipt.baseline(rows, method=method, model=talker, metric=metric, steps=4)
    else:
        tuned = bbt_ipt.tune(rows, subspace=styles, metric=metric, measure=False, budget=20)
    assert tuned.record["kept_start"] == (metric == "exact_match")


def test_a_label_too_rare_for_dev_still_counts_in_the_choice(subspace, monkeypatch):
    rows = [{"text": f"the film {n}", "label": "bad" if n < 3 else "good"} for n in range(30)]
    checked, check = [], Evaluator.check
    monkeypatch.setattr(Evaluator, "check", lambda self, *rest: checked.append(self.dev) or check(self, *rest))
    record = bbt_ipt.tune(rows, test=tiny.reviews(4), subspace=subspace, budget=2, shots=8).record
    assert record["rows"]["dev"] == 8
    assert checked[0].targets.tolist() == [1] * 8 + [0] * (record["rows"]["train"] - 8)
