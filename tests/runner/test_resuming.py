"""A broken run ends where the unbroken one would have, and nothing is overwritten."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

import bbt_ipt
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tuning import gradient


def essentials(record):
    counts = [
        record["cost"][key] for key in ("evaluations", "dev_evaluations", "forward_examples", "backward_examples")
    ]
    return [record[key] for key in ("z", "checksum", "test_score", "train_loss", "calibration")], counts


def finish_despite_interruptions(run, monkeypatch, every):
    """Ctrl-C after every so many forward passes. It can end only if each attempt keeps some of its work."""
    monkeypatch.setattr(gradient, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(gradient, "_WORK_PER_SAVE", -1)
    score, calls = FrozenModel.score, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) % every == 0:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(FrozenModel, "score", interrupted)
    for attempt in range(40):
        try:
            result = run()
        except KeyboardInterrupt:
            continue
        assert attempt > 0
        return result
    pytest.fail("no progress between interruptions")


@pytest.mark.parametrize("method", ["surrogate", "cma", "ng:CMA", "ng:TBPSA", "adam", "prompt-tuning", "fine-tuning"])
def test_interrupted_runs(task, subspace, monkeypatch, method):
    def run(out):
        shared = dict(subspace=subspace, shots=4, out=out, resume=True)
        if method.endswith("tuning"):
            return bbt_ipt.baseline(task, method=method, steps=4, **shared).record
        return bbt_ipt.tune(task, optimizer=method, budget=32, **shared).record

    unbroken = run("unbroken")
    assert essentials(finish_despite_interruptions(lambda: run("broken"), monkeypatch, every=8)) == essentials(unbroken)


@pytest.mark.parametrize("recipe", ["plain", "derived"])
def test_interrupted_msf(suite, model, model_folder, monkeypatch, recipe):
    def run(out):
        small = dict(dim=2, prompt_steps=4, steps=6, shots=2, recipe=recipe, sentence_model=model_folder("bert"))
        return load_subspace(
            bbt_ipt.learn_subspace(suite, model=model, out=out, prompt_dir=f"{out}-prompts", resume=True, **small)
        )

    unbroken = run("unbroken")
    assert finish_despite_interruptions(lambda: run("broken"), monkeypatch, every=13).tasks == unbroken.tasks
    assert load_subspace("broken").checksum == unbroken.checksum


def test_kill_9(task, subspace, cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [
        "ist",
        task,
        "--subspace",
        subspace,
        "--optimizer",
        "cma",
        "--budget",
        "400",
        "--dtype",
        "float32",
        "--json",
        "--resume",
    ]
    with subprocess.Popen([sys.executable, "-m", "bbt_ipt_cli", *command, "--out", "killed"]) as process:
        while process.poll() is None and len(list(Path("killed").glob("work/*.safetensors"))) < 5:
            time.sleep(0.005)
        process.kill()
    assert not Path("killed/run.json").exists()
    cli("predict", "killed", task, fails="--resume")
    resumed, unbroken = (json.loads(cli(*command, "--out", out).stdout) for out in ("killed", "unbroken"))
    assert essentials(resumed) == essentials(unbroken)


def test_nothing_is_overwritten(task, subspace, cli, monkeypatch):
    command = ["ist", task, "--subspace", subspace, "--budget", 3, "--json"]
    first = cli(*command).stdout
    cli(*command, "--shots", 3)
    folder = "runs/reviews-surrogate-seed0"
    assert sorted(map(str, Path("runs").iterdir())) == [folder, f"{folder}-2"]
    cli(*command, "--out", folder, fails="already holds a run")
    cli(*command, "--out", folder, "--resume", "--seed", 1, fails="seed was 0, now 1")
    cli(*command, "--out", "runs", "--resume", fails="holds other files")
    cli(*command, "--out", task, fails="already exists")
    Path("busy").mkdir()
    with FileLock("busy/.lock"):
        cli(*command, "--out", "busy", fails="Another process")
    monkeypatch.setattr(FrozenModel, "score", None)
    assert cli(*command, "--resume").stdout == first
