"""A broken run ends where the unbroken one would have, and nothing is overwritten."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from filelock import FileLock

import bbt_ipt
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.store.subspaces import load_subspace
from bbt_ipt.tuning import gradient


def essentials(record):
    counts = [
        record["cost"][key] for key in ("evaluations", "dev_evaluations", "forward_examples", "backward_examples")
    ]
    return json.dumps([record[key] for key in ("z", "checksum", "test_score", "train_loss", "calibration")]), counts


def finish_despite_interruptions(run, monkeypatch, every):
    """Ctrl-C after every so many forward passes. It can end only if each attempt keeps some of its work."""
    monkeypatch.setattr(gradient, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(gradient, "_WORK_PER_SAVE", -1)
    score, calls = FrozenModel.log_probs, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) % every == 0:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(FrozenModel, "log_probs", interrupted)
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


@pytest.mark.parametrize("recipe", ["plain", "smooth"])
def test_interrupted_msf(suite, model, model_folder, monkeypatch, recipe):
    def run(out):
        small = dict(dim=2, prompt_steps=4, steps=6, shots=2, recipe=recipe)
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
    monkeypatch.setattr(FrozenModel, "log_probs", None)
    assert cli(*command, "--resume").stdout == first


def stop(figures):
    if figures["generation"] == 3:
        raise KeyboardInterrupt


def broken_off(task, **options):
    with pytest.raises(KeyboardInterrupt):
        bbt_ipt.tune(task, out="run", callback=stop, **options)
    return sorted(Path("run/work").glob("*.safetensors"))


def resumed(task, **options):
    return essentials(bbt_ipt.tune(task, out="run", resume=True, **options).record)


@pytest.mark.parametrize("kind", ["subspace", "adapters"])
def test_damaged_entries_of_the_journal_are_scored_again(task, kind, request):
    options = dict(subspace=request.getfixturevalue(kind), budget=32, shots=4)
    damages = [lambda b: b[:-16] + bytes(16), lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b]
    for number, path in enumerate(broken_off(task, **options)):
        path.write_bytes(damages[number % 4](path.read_bytes()))
    assert resumed(task, **options) == essentials(bbt_ipt.tune(task, **options).record)


def test_work_in_another_precision_is_done_again(task, subspace):
    options = dict(subspace=subspace, budget=32, shots=4)
    broken_off(task, dtype="bfloat16", **options)
    assert resumed(task, dtype="float32", **options) == essentials(bbt_ipt.tune(task, **options).record)


def test_other_data_is_refused_in_words(subspace):
    broken_off(tiny.reviews(30), **(options := dict(subspace=subspace, budget=32, shots=4)))
    with pytest.raises(BbtIptError, match="the data has changed"):
        resumed(tiny.reviews(32), **options)


def test_a_changed_score_function_is_called_again(subspace):
    def counting(sign):
        return lambda guesses, accepted: (
            sign * sum(guess in right for guess, right in zip(guesses, accepted, strict=True))
        )

    options = dict(subspace=subspace, budget=32, shots=4)
    broken_off(tiny.reviews(30), score=counting(1), **options)
    fresh = bbt_ipt.tune(tiny.reviews(30), score=counting(-1), **options)
    assert resumed(tiny.reviews(30), score=counting(-1), **options) == essentials(fresh.record)


def test_a_model_that_moved_is_known_by_its_weights(task, model, model_folder):
    options = dict(subspace="random", dim=2, budget=32, shots=4)
    broken_off(task, model=shutil.copytree(model, "here"), **options)
    Path("here").rename("there")
    with pytest.raises(BbtIptError, match="model was"):
        resumed(task, model=model_folder("t5"), **options)
    assert resumed(task, model="there", **options) == essentials(bbt_ipt.tune(task, model=model, **options).record)


def test_repeating_a_sweep_with_keep_weights_keeps_them(task, model):
    grid = dict(methods=["fine-tuning"], seeds=[0], model=model, steps=1, shots=2, readout=False)
    (cell,) = bbt_ipt.sweep([task], **grid).cells
    with pytest.raises(BbtIptError, match="keep_weights=True"):
        bbt_ipt.load(cell.folder).predict(["a"])
    assert [bbt_ipt.sweep([task], keep_weights=True, **grid).cells[0].status for _ in "12"] == ["done", "finished"]
    assert bbt_ipt.load(cell.folder).predict(["a"])[0] in ("yes", "no")


def test_a_sweep_waits_for_a_cell_that_another_is_at(task, model):
    busy = Path("runs/sweep/reviews/zero-shot/seed-0")
    busy.mkdir(parents=True)
    with ThreadPoolExecutor(1) as pool, FileLock(busy / ".lock"):
        sweep = pool.submit(bbt_ipt.sweep, [task], methods=["zero-shot"], seeds=[0, 1], model=model)
        while not (sweep.done() or busy.with_name("seed-1").joinpath("run.json").exists()):
            time.sleep(0.01)
    assert [cell.status for cell in sweep.result().cells] == ["done", "done"]


def test_ctrl_c_under_workers_is_one_line(task, subspace):
    flags = ["--subspace", subspace, "--optimizer", "cma", "--budget", "99999", "--workers", "1", "--out", "run"]
    command = [sys.executable, "-m", "bbt_ipt_cli", "ist", task, "--no-readout", *flags]
    # A shell's background job ignores Ctrl-C, and so would its children.
    heeding = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **heeding) as process:
        while process.poll() is None and len(list(Path("run").glob("work/*.safetensors"))) < 5:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        try:
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, said.splitlines()[-1][:8]) == (130, "Stopped.")
    assert "Traceback" not in said
