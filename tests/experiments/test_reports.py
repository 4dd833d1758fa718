"""The scripts that put reports together."""

from pathlib import Path

from click.testing import CliRunner
from helpers import fake_run

from experiments.reports import unseen


def test_the_unseen_tasks_tables_pair_runs_by_task_and_seed_and_outlive_the_runs():
    for task, score in (("a", 60), ("emotion", 80)):
        for seed in range(3):
            ladder = {"untuned": 40, "tuned": score, "untuned_readout": 70, "tuned_readout": 72}
            about = {"framing": {"kind": "classification"}, "ladder": ladder}
            fake_run(task, "adapter-surrogate", seed, 72, **about)
        fake_run(task, "random-adapter-surrogate", 0, 0, **about | {"ladder": ladder | {"tuned": 55}})
    printed = CliRunner().invoke(unseen.main, ["runs", "--results", "all.jsonl"], catch_exceptions=False).stdout
    # The gaps are 5 and 25, so the standard error is 10. With one degree of freedom, t is 12.71.
    assert "| adapter, surrogate | random adapter, surrogate | 1 | +15.0 | -112.1 to +142.1 | +5.0 |" in printed
    assert "| Its 95% interval over the seeds | ± 0.0 | ± 0.0 |" in printed
    assert "| Mean without a sibling | 40.0 | 80.0 |" in printed
    assert CliRunner().invoke(unseen.main, ["--results", "all.jsonl"]).stdout == printed


def test_runs_of_two_processors_are_not_put_in_one_table(monkeypatch):
    fake_run("emotion", "adapter-surrogate", 0, 72, framing={"kind": "classification"})
    CliRunner().invoke(unseen.main, ["runs", "--results", "all.jsonl"], catch_exceptions=False)
    before = Path("all.jsonl").read_text()
    monkeypatch.setattr(unseen, "processor", lambda: "another")
    result = CliRunner().invoke(unseen.main, ["runs", "--results", "all.jsonl"])
    assert "another processor" in result.output
    assert Path("all.jsonl").read_text() == before


def test_two_generations_with_one_name_are_two_processors(monkeypatch):
    names = []
    for wide in (False, True):
        known = {"cpu_name": "AMD EPYC", "avx2": True, "avx512_f": wide}
        monkeypatch.setattr("torch.cpu.get_capabilities", known.copy)
        names.append(unseen.processor())
    assert names == ["AMD EPYC (avx2)", "AMD EPYC (avx2, avx512_f)"]
