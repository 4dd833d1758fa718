"""The benchmarks, at their smallest."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import prompted

from experiments.benchmarks import adapters, precision, workload
from experiments.benchmarks import engine as benchmark


@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
def test_the_benchmark_agrees_with_peft_and_reports(name, model_folder, task, monkeypatch):
    monkeypatch.setattr(benchmark, "_CPU_MATRIX_SIZE", 256)
    flags = ["--model", model_folder(name), "--task", task, "--rows", "4", "--population", "3", "--scaling", "--json"]
    (result,) = json.loads(CliRunner().invoke(benchmark.main, flags, catch_exceptions=False).stdout)
    assert result["largest_score_difference"] < 1e-4
    assert result["share_of_peak"] == pytest.approx(result["useful_gflops"] / result["matrix_product_gflops"])
    assert result["share_of_peak"] < 0.5  # products of 16 columns can't come near the peak
    rates = result["evaluations_per_second"]
    assert result["speedup_vs_peft"] == pytest.approx(rates["ours"] / rates["peft"])
    assert result["speedup_vs_bbt"] == pytest.approx(rates["ours"] / rates["bbt"])
    assert set(result["ten_times"]) == {"rows", "population"}


def test_the_useful_work_is_counted_for_each_row(task):
    model = prompted("flan")
    prompt, inputs = workload.benchmark_prompts(model, 1, 4), workload.benchmark_inputs(task, model.info, 1)
    flops, tokens = benchmark.useful_flops(model, prompt, inputs), 4 + len(model.encoder.encode(inputs, 4)[0].context)
    weights = sum(own.numel() for own in model.model.encoder.block.parameters() if own.dim() == 2)
    assert 1.5 * weights * tokens < flops < 6 * weights * tokens


@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
def test_the_cost_of_an_adapters_evaluation_is_set_beside_a_prompts(name, task):
    figures = adapters.evaluation_cost(prompted(name), task, rows=4, repeats=1)
    assert figures["ratio"] == pytest.approx(figures["prompt_ms"] / figures["adapter_ms"], rel=0.05)


def test_rounding_is_measured_against_what_the_probes_change():
    exact = np.random.default_rng(0).standard_normal((4, 5, 3))
    label_bias, row_offset = np.arange(12).reshape(4, 1, 3), np.arange(20).reshape(4, 5, 1)
    assert precision.rounding_share(exact, exact + label_bias + row_offset) == pytest.approx(0)
    assert precision.rounding_share(exact, 1.25 * exact) == pytest.approx(0.25)
