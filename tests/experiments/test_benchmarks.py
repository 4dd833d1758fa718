"""The benchmarks, at their smallest."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from experiments.benchmarks import engine as benchmark
from experiments.benchmarks import precision


@pytest.mark.parametrize("name", ["flan", "roberta", "llama-chat"])
def test_the_benchmark_agrees_with_peft_and_reports(name, model_folder, task, monkeypatch):
    monkeypatch.setattr(benchmark, "_CPU_MATRIX_SIZE", 256)
    flags = ["--model", model_folder(name), "--task", task, "--rows", "4", "--population", "3", "--scaling", "--json"]
    (result,) = json.loads(CliRunner().invoke(benchmark.main, flags, catch_exceptions=False).stdout)
    assert result["largest_score_difference"] < 1e-4
    assert 0 < result["share_of_peak"] <= 1
    assert min(result["speedup_vs_peft"], result["speedup_vs_bbt"], result["ten_times"]["rows"]["time"]) > 0


def test_rounding_is_measured_against_what_the_probes_change():
    exact = np.random.default_rng(0).standard_normal((4, 5, 3))
    label_bias, row_offset = np.arange(12).reshape(4, 1, 3), np.arange(20).reshape(4, 5, 1)
    assert precision.rounding_share(exact, exact + label_bias + row_offset) == pytest.approx(0)
    assert precision.rounding_share(exact, 1.25 * exact) == pytest.approx(0.25)
