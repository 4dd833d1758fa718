"""The benchmarks and experiments, at their smallest."""

import json

import pytest
from click.testing import CliRunner

from experiments import benchmark


@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
def test_the_benchmark_agrees_with_peft_and_reports(name, model_folder, task, monkeypatch):
    monkeypatch.setattr(benchmark, "_CPU_MATRIX_SIZE", 256)
    flags = ["--model", model_folder(name), "--task", task, "--rows", "4", "--population", "3", "--scaling", "--json"]
    (result,) = json.loads(CliRunner().invoke(benchmark.main, flags, catch_exceptions=False).stdout)
    assert result["largest_score_difference"] < 1e-4
    assert 0 < result["share_of_peak"] <= 1
    assert min(result["speedup_vs_peft"], result["speedup_vs_bbt"], result["ten_times"]["rows"]["time"]) > 0
