"""What a run says of itself."""

import numpy as np
import pytest
from scipy.special import log_softmax

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend


@pytest.mark.parametrize(("tested", "verdict"), [(4, "within noise on 4 test rows"), (40, "a real gain")])
def test_a_gain_is_claimed_only_if_the_test_rows_can_tell(tested, verdict, adapters, monkeypatch):
    def right_unless_untuned(self, candidates, inputs):
        truth = np.array([[-3, 0] if example.text.startswith("yes") else [0, -3] for example in inputs.examples])
        return log_softmax([truth * (1 if values.any() else -1) for values in candidates.values], -1)

    monkeypatch.setattr(LocalBackend, "log_probs", right_unless_untuned)
    rows = [{"text": f"{label} {number}", "label": label} for number, label in enumerate(["no", "yes"] * 40)]
    summary = bbt_ipt.tune(rows[:40], test=rows[-tested:], subspace=adapters, budget=20, calibrate=False).summary()
    assert f"(95% interval {({4: 39.8, 40: 91.2})[tested]} to 100.0)" in summary[0]
    assert summary[1:3] == ["The untuned model scores 0.0.", summary[2]]
    assert summary[2].startswith("The result scores 100.0: +100.0")
    assert summary[2].endswith(f"{verdict}.")


def test_each_part_is_credited_with_its_own_score(task, model, cli):
    lines = cli("ist", task, "--model", model, "--dim", 2, "--budget", 12, "--out", "run").stdout.splitlines()
    record = bbt_ipt.load("run").record
    assert record["config"]["tune"] == "adapter"
    for line, rung in zip(lines[1:4], ("untuned", "tuned", "untuned_readout"), strict=True):
        assert f"scores {record['ladder'][rung]:.1f}" in line
    assert lines[4].startswith("The result is the readout alone")
    assert sum("Next:" in line for line in lines) == 1


def test_help_begins_with_a_few_flags(cli):
    sections = cli("ist", "--help").stdout.split("Most used:")[1].split("\n\n")
    assert 5 <= sections[0].count("\n  --") <= 10
    assert len(sections) >= 5
