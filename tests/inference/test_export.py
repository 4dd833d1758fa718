"""Exported adapters and their cards."""

import re
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import bbt_ipt

AWKWARD = ["the film was <mask> </s> {text}", "yes" + " film" * 400 + " no", " café\r\ngood "]


@pytest.mark.parametrize("name", ["flan", "bart", "pegasus", "roberta", "bert", "gpt2", "llama-chat"])
@pytest.mark.parametrize("kind", ["classification", "choice", "generation"])
def test_the_cards_snippet_reproduces_us_with_real_peft(name, kind, model_folder, monkeypatch):
    if kind == "generation" and "bert" in name:
        return pytest.skip("masked models do not generate")
    data = {
        "classification": tiny.reviews(30, ("very", "very `good```", "no")),
        "choice": tiny.questions(),
        "generation": tiny.rewrites(),
    }
    tuned = bbt_ipt.tune(
        data[kind], model=model_folder(name), subspace="random", dim=3, prompt_length=3, budget=1, shots=2
    )
    monkeypatch.chdir(tuned.export("adapter"))
    snippet = {}
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)[1], snippet)
    options = [["red", "very blue"]] * (kind == "choice")
    rows = [{"text": text, "options": options[0]} if options else text for text in AWKWARD]
    assert (
        [snippet["predict"](text, *options) for text in AWKWARD]
        == tuned.predict(rows)
        == bbt_ipt.load(".").predict(rows)
    )
    if kind != "generation":
        scores = torch.stack([snippet["scores"](text, *options) for text in AWKWARD])
        theirs = (scores / snippet.get("TEMPERATURE", 1) + torch.tensor(snippet.get("BIAS", 0))).log_softmax(-1)
        np.testing.assert_allclose(theirs, np.log(tuned.predict_proba(rows)), atol=2e-4)


def test_export_refuses_a_run_without_a_prompt_and_a_used_folder(task, model, run, cli):
    cli("baseline", task, "--method", "zero-shot", "--model", model, "--out", "plain")
    cli("export", "plain", "--out", "adapter", fails="no soft prompt")
    cli("export", run, "--out", "plain", fails="already exists")
