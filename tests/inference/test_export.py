"""Exported adapters and their cards."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import bbt_ipt
from bbt_ipt.core.files import digest_arrays
from bbt_ipt.inference.exporting.plain_route import plain_predictions
from bbt_ipt.store.runs import Run
from bbt_ipt.tasks.task import FramedRows

AWKWARD = ["the film was <mask> </s> {text}", "yes" + " film" * 400 + " no", " café\r\ngood "]


DATA = {
    "classification": tiny.reviews(30, ("very", "very `good```", "no")),
    "choice": tiny.questions(),
    "generation": tiny.rewrites(),
}
FAMILIES = ["flan", "bart", "pegasus", "roberta", "bert", "gpt2", "llama-chat"]


def assert_the_snippet_reproduces(tuned, kind, monkeypatch, texts=AWKWARD):
    monkeypatch.chdir(tuned.export("adapter"))
    snippet = {}
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)[1], snippet)
    options = [["red", "very blue"]] * (kind == "choice")
    rows = [{"text": text, "options": options[0]} if options else text for text in texts]
    assert [snippet["predict"](text, *options) for text in texts] == tuned.predict(rows)
    assert bbt_ipt.load(".").predict(rows) == tuned.predict(rows)
    if kind != "generation":
        theirs = torch.stack([snippet["scores" if options else "logits"](text, *options) for text in texts])
        np.testing.assert_allclose(theirs.log_softmax(-1), np.log(tuned.predict_proba(rows)), atol=1e-4, rtol=1e-4)


def moved_off_its_start(data, model, tune):
    shape = {"prompt_length": 3} if tune == "prompt" else {"layers": 2}
    tuned = bbt_ipt.tune(data, model=model, tune=tune, subspace="random", dim=3, budget=1, shots=2, **shape)
    # A search this short keeps its start, which would leave both the adapter and its weight in the head at zero.
    solution = tuned._run.solution
    moved = solution.adaptation.values
    moved = moved + 0.02 * torch.randn(moved.shape, generator=torch.Generator().manual_seed(0))
    readout = solution.readout and replace(solution.readout, tuned_weight=0.5)
    solution = replace(solution, adaptation=solution.adaptation.with_values(moved), readout=readout)
    record = tuned._run.record.model_copy(update={"checksum": digest_arrays(solution.arrays())})
    return bbt_ipt.Tuned(Run(record, record.model_dump(), solution), tuned._compute, None, tuned._test_rows)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("tune", ["prompt", "adapter"])
def test_the_cards_snippet_reproduces_us_with_real_peft(name, kind, tune, model_folder, monkeypatch):
    if kind == "generation" and "bert" in name:
        return pytest.skip("masked models do not generate")
    tuned = moved_off_its_start(DATA[kind], model_folder(name), tune)
    assert_the_snippet_reproduces(tuned, kind, monkeypatch)
    config = json.loads(Path("adapter_config.json").read_text())
    assert config["peft_type"] == ("LORA" if tune == "adapter" else "PROMPT_TUNING")
    assert not config.get("alora_invocation_tokens")


@pytest.mark.parametrize("options", [{"readout": False}, {"calibrate": False}, {"sentence_model": "none"}])
def test_the_snippet_leaves_out_what_the_run_did(options, subspace, monkeypatch):
    tuned = bbt_ipt.tune(DATA["classification"], subspace=subspace, budget=8, shots=2, **options)
    assert_the_snippet_reproduces(tuned, "classification", monkeypatch)


@pytest.mark.parametrize("pooling", ["cls_token", "max_tokens", "lasttoken"])
def test_a_readout_alone_is_exported_with_its_encoders_recipe(pooling, model, monkeypatch):
    encoder = tiny.save_sentence_encoder(Path("encoder").resolve(), pooling, prefix="the ", dense=True)
    pairs = [row | {"text": row["text"].replace(" was", " [SEP] was")} for row in DATA["classification"]]
    tuned = bbt_ipt.baseline(pairs, method="readout", model=model, sentence_model=encoder, shots=2)
    assert "likeness" in tuned._run.solution.readout.weights
    assert_the_snippet_reproduces(tuned, "classification", monkeypatch, [*AWKWARD, "good [SEP] bad"])


def test_a_failed_export_leaves_nothing(run, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Run, "write", full)
    with pytest.raises(OSError, match="No space"):
        bbt_ipt.load(run).export("adapter")
    assert not list(Path().iterdir())


def test_export_refuses_a_run_without_a_prompt_and_a_used_folder(task, model, run, cli):
    cli("baseline", task, "--method", "zero-shot", "--model", model, "--out", "plain")
    cli("export", "plain", "--out", "adapter", fails="no soft prompt or LoRA")
    cli("export", run, "--out", "plain", fails="already exists")


@pytest.mark.parametrize("name", ["flan", "bart", "llama-chat"])
@pytest.mark.parametrize("tune", ["prompt", "adapter"])
def test_the_card_scores_pefts_ordinary_generate(name, tune, model_folder, monkeypatch):
    tuned = moved_off_its_start(tiny.reviews(20), model_folder(name), tune)
    monkeypatch.chdir(tuned.export("adapter"))
    card, snippet = Path("README.md").read_text(), {}
    exec(re.search(r"```py\n(.*?)```", card, re.S)[1], snippet)
    rows = FramedRows(tuned._run.record.framing, tuned._test_rows)
    ours = plain_predictions(tuned._run, tuned._compute.local(model_folder(name)), rows)
    assert [snippet["generate"](text) for text in rows.texts] == ours
    right = 100 * np.mean([text in row.outputs for text, row in zip(ours, rows.rows, strict=True)])
    assert f"| `generate`, as below | {right:.1f} |" in card
    assert re.search(r"~~~text\n{text}\n(OPTIONS:\n- bad\n- good|Options: bad, good)\n~~~", card)


def test_a_saved_run_finds_its_test_rows_again_or_says_that_it_can_not(subspace, cli):
    cli("ist", tiny.write_csv(Path("a.csv"), tiny.reviews(20)), "--subspace", subspace, "--budget", 1, "--out", "run")
    assert "held out" not in cli("export", "run", "--out", "found").stderr
    Path("a.csv").rename("b.csv")
    cli("export", "run", "--out", "lost")
    cli("export", "run", "--out", "told", "--test", "b.csv")
    found, lost, told = (Path(name, "README.md").read_text() for name in ("found", "lost", "told"))
    assert ("| On 4 test rows" in found, "unmeasured" in lost, "| On 20 test rows" in told) == (True, True, True)


def test_the_snippet_scores_only_the_likeliest_of_many_labels(model, monkeypatch):
    assert_the_snippet_reproduces(moved_off_its_start(tiny.intents(), model, "adapter"), "classification", monkeypatch)
