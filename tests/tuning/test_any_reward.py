"""A reward's numbers may mean anything, and its code may do anything."""

import asyncio
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import families
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.core.records import Generated
from bbt_ipt.tasks.task import Row
from bbt_ipt.tuning.rewards.calling import Rewards
from bbt_ipt.tuning.search.mending import mend

SMALL = dict(budget=120, max_new_tokens=4, guard=False)
ROWS = [Row("a", columns='{"as_messages": false, "columns": {}}')]


def blue(completions, **_):
    return [float("blue" in text) for text in completions]


@pytest.fixture(scope="module")
def as_0_or_1(styles):
    return bbt_ipt.tune(tiny.prompts(), reward=[blue, "max-words=1"], subspace=styles, **SMALL | {"guard": True})


@settings(max_examples=4)
@given(st.sampled_from([-1000, -1, 1, 70]), st.sampled_from([1e-4, 4, 1e6]))
def test_neither_scale_nor_offset_changes_the_result(styles, as_0_or_1, offset, scale):
    def rescaled(completions):
        return [offset + scale * met for met in blue(completions)]

    tuned = bbt_ipt.tune(tiny.prompts(), reward=[rescaled, "max-words=1"], subspace=styles, **SMALL | {"guard": True})
    assert tuned.record["z"] == pytest.approx(as_0_or_1.record["z"])
    assert any(tuned.record["z"])


@pytest.mark.parametrize("has_styles", [True, False])
def test_a_constant_reward_changes_nothing_and_the_run_says_what_to_try(styles, talker, has_styles):
    where = {"subspace": styles} if has_styles else {"model": talker}
    tuned = bbt_ipt.tune(tiny.prompts(), reward=lambda completions: [3] * len(completions), max_new_tokens=4, **where)
    summary = " ".join(tuned.summary())
    assert not any(tuned.record["z"])
    assert "it was 3 for every answer" in summary and "learned nothing" in summary and "--wish" in summary


@pytest.mark.parametrize(
    "given, advised, not_advised",
    [({"wish": "Say blue."}, "--no-guard", "--wish"), ({"guard": False}, "--wish", "--no-guard")],
)
def test_a_run_that_learns_nothing_advises_no_flag_that_it_was_given(styles, given, advised, not_advised):
    options = dict(budget=120, max_new_tokens=4) | given
    tuned = bbt_ipt.tune(tiny.prompts(), reward=lambda completions: [3] * len(completions), subspace=styles, **options)
    (advice,) = [line for line in tuned.summary() if "learned nothing" in line]
    assert advised in advice and not_advised not in advice


def test_a_model_with_no_subspace_meets_a_reward_from_measured_directions():
    model = families.save("llama", Path("model"))
    options = dict(wish='Begin with "Options", for Hartwell.', guard=False, budget=500, max_new_tokens=3)
    tuned = bbt_ipt.tune(tiny.prompts(), reward="regex=^Options", model=model, **options)
    assert (tuned.record["test_score"], tuned.record["cost"]["backward_examples"]) == (1, 0)
    assert tuned.record["subspace"]["measured_dim"] == len(tuned.record["z"])
    assert not any(b"Hartwell" in path.read_bytes() for path in tuned.export("adapter").iterdir())


def test_a_check_that_is_met_by_ruining_the_answers_is_no_real_gain(rewarded):
    tuned = bbt_ipt.load(rewarded)
    card = (tuned.export("adapter") / "README.md").read_text()
    for text in (" ".join(tuned.summary()), card):
        assert "only with heavy harm" in text and "a real gain" not in text
        assert "The untuned model scores 0.00" in text and "answers to ordinary questions are harmed" in text


def test_rows_without_a_reward_are_left_out_of_the_score(styles):
    def for_even_rows(completions, number):
        return [math.nan if n % 2 else torch.tensor(met) for met, n in zip(blue(completions), number, strict=True)]

    record = bbt_ipt.tune(tiny.prompts(60), reward=for_even_rows, subspace=styles, **SMALL).record
    assert record["test_score"] == 1
    assert "left out of the score" in " ".join(record["notes"])


def test_all_calls_of_an_async_reward_share_a_loop():
    loops = set()

    async def judge(completions):
        loops.add(asyncio.get_running_loop())
        return [1]

    rewards = Rewards.given(judge)
    assert [rewards.apart(ROWS, [Generated("a")]).item() for _ in range(3)] == [1, 1, 1]
    assert len(loops) == 1


def test_a_pattern_that_backtracks_is_stopped_in_any_thread():
    rewards = Rewards.given(r"regex=^(.|.|..)*(.|.|..)*(?<=\d{9})", seconds=0.1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(bbt_ipt.BbtIptError, match="gave no answer"):
        pool.submit(rewards.apart, ROWS, [Generated("a sentence " * 20)]).result(10)


def test_a_mended_reward_is_not_taken_for_the_finished_runs(styles, cli):
    source = "def check(completions):\n    return [float({!r} in text) for text in completions]\n"
    command = ["ist", tiny.write_jsonl(Path("a.jsonl"), tiny.prompts()), "--reward", "checks.py:check", "--out", "run"]
    command += ["--subspace", styles, "--budget", 40, "--max-new-tokens", 3, "--resume"]
    Path("checks.py").write_text(source.format("bleu"))
    cli(*command)
    cli(*command)
    Path("checks.py").write_text(source.format("grene"))
    cli(*command, fails="another score function or reward")


def run_with(source, styles):
    Path("checks.py").write_text(source)
    flags = [
        "--reward",
        "checks.py:check",
        "--reward-timeout",
        0.5,
        "--subspace",
        styles,
        "--budget",
        40,
        "--out",
        "run",
    ]
    command = [sys.executable, "-m", "bbt_ipt_cli", "ist", tiny.write_jsonl(Path("a.jsonl"), tiny.prompts()), *flags]
    return subprocess.run(
        [*map(str, command), "--json", "--max-new-tokens", "2"], capture_output=True, text=True, timeout=90
    )


def test_a_reward_can_neither_corrupt_the_output_nor_move_the_folder(styles):
    Path("elsewhere").mkdir()
    noisy = f"    os.chdir({str(Path('elsewhere').resolve())!r}); print('a'); os.write(1, b'b')\n"
    ended = run_with(
        f"import os\nprint('c')\ndef check(completions):\n{noisy}    return [1] * len(completions)\n", styles
    )
    assert json.loads(ended.stdout)["metric"] == "reward"
    assert list(Path().rglob("run.json")) == [Path("run/run.json")]


def test_a_reward_that_swallows_every_exception_can_not_hang_the_command(styles):
    stuck = (
        "    while True:\n        try:\n            time.sleep(9)\n        except BaseException:\n            pass\n"
    )
    ended = run_with(f"import time\ndef check(completions):\n{stuck}", styles)
    assert ended.returncode
    assert "checks.py:check gave no answer in 0.5 s" in ended.stderr.splitlines()[-1]


def test_a_code_counts_by_what_it_mends_whatever_it_breaks():
    def judge(mixes):
        """Codes 3 and 7 each mend one token, and alone they break the other's. Every other code helps a little."""
        halves = [[0 if code in mix else 9 if mix & {3, 7} else 4 for code in (3, 7)] for mix in mixes]
        return np.array([np.array(own) - 0.01 * len(mix) for own, mix in zip(halves, mixes, strict=True)])

    assert mend([str(code) for code in range(20)], judge).mix == {3, 7}
