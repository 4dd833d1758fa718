"""The readout in a run, and the four scores that show what each part bought."""

from pathlib import Path

import numpy as np
import pytest
import tiny

import bbt_ipt
from bbt_ipt.measures.metrics import measure
from bbt_ipt.models.sentences import SentenceEncoder
from bbt_ipt.tasks.loading import load_task


def test_each_rung_is_the_score_of_the_run_that_has_just_that_part(task, subspace):
    options = dict(subspace=subspace, shots=6)
    tuned = bbt_ipt.tune(task, budget=12, **options)
    ladder, rows = tuned.record["ladder"], load_task(task).test
    assert ladder["untuned"] == bbt_ipt.baseline(task, method="calibrated", **options).record["test_score"]
    assert ladder["untuned_readout"] == bbt_ipt.baseline(task, method="readout", **options).record["test_score"]
    plain = bbt_ipt.tune(task, budget=12, readout=False, **options).record
    assert (plain["z"], plain["test_score"]) == (tuned.record["z"], ladder["tuned"])
    assert plain["ladder"]["tuned_readout"] is None
    predicted = measure("macro_f1", tuned.predict([row.text for row in rows]), [row.outputs for row in rows])
    assert predicted == ladder["tuned_readout"] == tuned.record["test_score"]


@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat", "opt"])
def test_the_models_own_states_learn_what_its_scores_do_not_say(name, model_folder):
    rows = [{"text": f"{n} {'great ' * 4 if n % 2 else 'red ' * 4}", "label": ("yes", "no")[n % 2]} for n in range(80)]
    options = dict(model=model_folder(name), sentence_model="none", template="{text}")
    assert bbt_ipt.baseline(rows, method="readout", **options).record["test_score"] > 85


def test_the_head_never_sees_what_the_search_did_to_the_training_rows(task, subspace):
    heads = [bbt_ipt.tune(task, subspace=subspace, budget=budget)._run.solution.readout for budget in (1, 30)]
    np.testing.assert_array_equal(heads[0].weights["state"], heads[1].weights["state"])
    assert heads[0].score_weight == heads[1].score_weight
    without_dev = bbt_ipt.tune(tiny.reviews(12), test=tiny.reviews(8, seed=3), subspace=subspace, budget=30)
    assert without_dev._run.solution.readout.tuned_weight == 0


def test_gradient_baselines_get_the_head_and_a_bare_prompt_does_not(task, subspace):
    record = bbt_ipt.baseline(task, method="prompt-tuning", subspace=subspace, steps=1, shots=2).record
    assert None not in record["ladder"].values()
    bare = bbt_ipt.tune(task, subspace=subspace, budget=2, calibrate=False).record
    assert (bare["calibration"], bare["ladder"]["tuned_readout"]) == (None, None)


def test_without_the_default_encoder_the_run_goes_on_and_says_so(task, model, monkeypatch, cli):
    Path("empty").mkdir()
    monkeypatch.setenv("BBT_IPT_SENTENCE_MODEL", "empty")
    command = ["baseline", task, "--method", "readout", "--model", model]
    assert "goes without sentence embeddings" in cli(*command).stdout
    cli(*command, "--sentence-model", "empty", fails="Cannot load the model 'empty'")


def test_an_encoder_is_used_as_its_files_say(model_folder):
    folder = tiny.save_sentence_encoder(Path("encoder"), "cls_token", prefix="the ")
    model, tokenizer = tiny.build("bert")
    expected = model.bert(**tokenizer("the film", return_tensors="pt"))[0][0, 0].detach()
    np.testing.assert_allclose(SentenceEncoder(folder, "cpu").embed(["film"])[0], expected / expected.norm(), atol=1e-5)


def test_a_saved_run_holds_no_training_text(task, run):
    saved = b"".join(path.read_bytes() for path in Path(run).iterdir())
    assert not any(row.text.encode() in saved for row in load_task(task).pool)


def test_compare_shows_the_ladder_and_judges_searches_without_the_head(task, subspace):
    bbt_ipt.sweep([task], methods=["cma", "adam"], seeds=[0], subspace=subspace, budget=20, shots=4)
    comparison = bbt_ipt.compare("runs")
    ours, theirs = (bbt_ipt.load(f"runs/sweep/reviews/{name}/seed-0").record["ladder"] for name in ("cma", "adam"))
    (pair,) = comparison.data["groups"][0]["paired"]
    assert (pair["on"], pair["difference"]) == ("tuned", pytest.approx(ours["tuned"] - theirs["tuned"]))
    assert "readout" in comparison.markdown()


def test_a_search_that_adds_nothing_to_the_readout_ends_early_unless_it_has_a_budget(task, model, monkeypatch):
    monkeypatch.setattr("bbt_ipt.tuning.readout._LEAST_PROMISE", 100)
    short, whole = (bbt_ipt.tune(task, model=model, shots=4, **more).record for more in ({}, {"budget": 200}))
    assert short["cost"]["evaluations"] < 110 < 190 < whole["cost"]["evaluations"]
    assert any("ended early" in note for note in short["notes"])
    assert short["ladder"]["untuned_readout"] == short["test_score"]
