"""The benchmarks, at their smallest."""

import json
import re
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner
from helpers import prompted

from bbt_ipt.models.loading import load_model
from experiments import gpu
from experiments.benchmarks import (
    backends,
    engine,
    matrix_rate,
    peft_population,
    population,
    random_models,
    workload,
)


@pytest.mark.parametrize("labels", [("good", "bad"), ("very good", "very very bad", "red", "the red film")])
@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
def test_the_benchmark_agrees_with_peft_and_reports(name, labels, model_folder, monkeypatch):
    monkeypatch.setitem(matrix_rate.LARGEST, "cpu", 256)
    monkeypatch.setattr(engine, "in_own_process", lambda work, case: work(case))
    task = tiny.write_csv(
        Path("task.csv"), [{"text": "a " * n + "film", "label": labels[n % len(labels)]} for n in range(24)]
    )
    flags = ["--model", model_folder(name), "--task", str(task), "--rows", "11", "--population", "2", "--repeats", "1"]
    flags += ["--dtype", "float32", "--json", "--results", "out.json", *["--scaling"] * (len(labels) == 2)]
    (result,) = json.loads(CliRunner().invoke(engine.main, flags, catch_exceptions=False).stdout)
    assert result["largest_score_difference"] < 1e-4
    assert result["share_of_peak"] == pytest.approx(result["useful_gflops"] / max(result["routines"].values()))
    assert result["share_of_peak"] < 0.5  # products of 16 columns can't come near the peak
    rates = result["evaluations_per_second"]
    assert result["speedup_vs_peft"] == pytest.approx(rates["ours"] / rates["peft"])
    assert f"| {result['speedup_vs_peft']:.1f}x |" in Path("out.md").read_text()


def test_the_useful_work_is_counted_for_each_row(task):
    model = prompted("flan")
    prompt, inputs = workload.benchmark_prompts(model, 1, 4), workload.benchmark_inputs(task, model.info, 1)
    flops, tokens = matrix_rate.useful_flops(model, prompt, inputs), 4 + len(model.encoder.encode(inputs, 4)[0].context)
    weights = sum(own.numel() for own in model.model.encoder.block.parameters() if own.dim() == 2)
    assert 1.5 * weights * tokens < flops < 6 * weights * tokens


def test_the_random_stand_in_has_the_real_models_shape():
    name, real = workload.MODELS[0], workload.transformers.AutoConfig.from_pretrained(workload.MODELS[0])
    made = random_models.config_of(name)
    for key in ("d_model", "d_ff", "d_kv", "num_heads", "num_layers", "num_decoder_layers", "vocab_size"):
        assert getattr(made, key) == getattr(real, key)


def test_the_backends_benchmark_measures_every_part(task, model):
    flags = ["--model", str(model), "--task", str(task), "--budget", "12", "--repeats", "1"]
    printed = CliRunner().invoke(backends.main, flags, catch_exceptions=False).stdout
    figures = json.loads(printed)
    assert 0 < figures["http"]["share_outside_model"] < 1
    assert figures["concurrent"]["largest_difference"] < 1e-4
    assert figures["cluster"]["seconds_for_64_empty_tasks"] > 0


def test_the_populations_peer_writes_our_answers(talker):
    model = load_model(talker)
    work = population.work_for(model, 3, 2, 5)
    peer = peft_population.Peer(load_model(talker).model, work.candidates, model.encoder.encode(work.inputs, 0), [2], 5)
    ours = model.generate(work.candidates, work.inputs, work.decoding)
    assert peer.answers() == [list(answer.tokens) for answers in ours for answer in answers]
    assert peer.loop() == peer.mixed()


def test_the_gpus_command_covers_generation_and_rewards(talker, monkeypatch):
    monkeypatch.setattr(gpu, "_TOKENS", 2)
    monkeypatch.setattr(engine, "precisions", lambda dtype, device: ["float32"])
    tables = gpu.generating(talker, "cpu", 2)
    for row in ("PEFT's mixed batch", "Ten times the prompts", "Measuring directions from errors", "A reward"):
        assert re.search(rf"\| {row} \| \d", tables)
