"""Tuning on a reward."""

import json
import math
import re
import time
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean

import numpy as np
import pytest
import tiny
from helpers import lines

import bbt_ipt
from bbt_ipt.tuning.rewards.built_in import built_in
from bbt_ipt.tuning.search.race import Race

SMALL = dict(budget=120, max_new_tokens=4, guard=False)


def saying(word):
    return lambda completions, **_: [float(text == word) for text in completions]


@pytest.mark.parametrize("optimizer", ["surrogate", "cma", "ng:TwoPointsDE"])
def test_each_optimizer_reaches_the_reward_within_its_answers(optimizer, styles):
    tuned = bbt_ipt.tune(tiny.prompts(), reward=saying("blue"), subspace=styles, optimizer=optimizer, **SMALL)
    ladder, cost = tuned.record["ladder"], tuned.record["cost"]
    assert (ladder["untuned"], ladder["tuned"], cost["backward_examples"]) == (0, 1, 0)
    assert 20 < cost["answers"] <= 120
    assert "'blue'" in "\n".join(tuned.summary())


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_reward_is_called_as_trl_calls_it(as_messages, styles):
    calls = []

    def noting(prompts, completions, completion_ids, number, trainer_state, **others):
        calls.extend(zip(prompts, completions, completion_ids, number, strict=True))
        return [None if n % 2 else 1.0 for n in number]

    async def other(completions, **_):
        return [0.5] * len(completions)

    texts = [row["prompt"] for row in tiny.prompts()]
    prompts = [[{"role": "user", "content": text}] for text in texts] if as_messages else texts
    rows = [{"prompt": prompt, "number": n} for n, prompt in enumerate(prompts)]
    record = bbt_ipt.tune(
        rows, test=rows[:4], reward=[noting, other], reward_weights=[1, 4], subspace=styles, **SMALL
    ).record
    assert all(prompt == prompts[n] and ids for prompt, _, ids, n in calls)
    assert {text[0]["role"] if as_messages else type(text) for _, text, _, _ in calls} == {
        "assistant" if as_messages else str
    }
    assert (record["test_score"], [reward["tuned"] for reward in record["rewards"]]) == (2.5, [1, 0.5])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: 1 / 0, "raised ZeroDivisionError .* at "),
        (lambda completions: time.sleep(5), "gave no answer in 0.05 s at "),
        (lambda completions: [math.inf] * len(completions), "returned inf at "),
        (lambda completions: [10**400] * len(completions), "returned a huge number at "),
        (
            lambda completions: re.search(r"^(.|.|..)*(.|.|..)*(?<=\d{9})", "a sentence " * 9),
            "gave no answer in 0.05 s at ",
        ),
        (lambda completions: ["1"] * len(completions), "returned '1' at "),
        (lambda completions: [1.0], "returned 1 values for 2 completions"),
    ],
)
def test_a_bad_reward_is_named_before_any_model_loads(reward, message):
    with pytest.raises(bbt_ipt.BbtIptError, match=f"<lambda> {message}.*row"):
        bbt_ipt.tune(tiny.prompts(), reward=reward, reward_timeout=0.05, model="no/such-model")


def test_resuming_keeps_the_texts_and_calls_the_function_again(styles):
    calls = iter(range(8))

    def reward(completions):
        next(calls)
        return saying("red")(completions)

    with pytest.raises(bbt_ipt.BbtIptError, match="work so far is kept"):
        bbt_ipt.tune(tiny.prompts(), reward=reward, subspace=styles, out="run", **SMALL)
    assert list(Path("run/work").glob("*.safetensors"))

    def reward(completions):
        return saying("green")(completions)

    tuned = bbt_ipt.tune(tiny.prompts(), reward=reward, subspace=styles, out="run", resume=True, **SMALL)
    assert tuned.predict(["the film 3 was good"]) == ["green"]


def test_a_reward_that_nothing_moves_is_said_to_be_so(styles):
    tuned = bbt_ipt.tune(tiny.prompts(), reward="json", subspace=styles, **SMALL)
    assert "No candidate moved the reward json" in "\n".join(tuned.summary())
    assert not any(tuned.record["z"])


@pytest.mark.parametrize(
    ("named", "good", "bad"),
    [
        ("json", '{"a": 1}', "{'a': 1}"),
        ("json", "[1]", "[NaN]"),
        ("schema=schema.json", '{"a": 1}', '{"b": 1}'),
        ("regex=^A.*z$", "A\nz", "a z"),
        ("max-words=2", "two words", "three whole words"),
        ("require=red,green", "Green and red.", "reddish green"),
        ("ban=sorry", "sorrel", '"Sorry'),
        ("matches=city", "paris", "Rome"),
    ],
)
def test_built_in_rewards(named, good, bad):
    Path("schema.json").write_text('{"type": "object", "required": ["a"]}')
    check = built_in(named)
    assert check(good, {"city": "Paris"}) == 1 > 0.5 >= check(bad, {"city": "Paris"})


def test_the_race_crosses_the_winners_of_different_checks():
    def judge(mixes, rows):
        return np.array([[[-(3 in mix), -(17 in mix)]] * len(rows) for mix in mixes], float)

    assert Race([str(n // 2) for n in range(20)], 16, judge, 0).run(None, lambda: False) == {3, 17}


@pytest.mark.parametrize("method", ["best-of-n", "grpo"])
def test_a_rival_spends_the_same_answers(method, talker):
    def short(completions):
        return [-float(len(text)) for text in completions]

    record = bbt_ipt.baseline(
        tiny.prompts(), method=method, reward=short, model=talker, **SMALL | {"budget": 48}
    ).record
    assert (record["cost"]["answers"], bool(record["cost"]["backward_examples"])) == (48, method == "grpo")
    assert method == "grpo" or record["test_score"] > record["start_score"]


def test_grpo_learns_a_reward_that_its_samples_differ_on(talker):
    def brief(completions):
        return [-float(len(text)) for text in completions]

    options = dict(guard=False, budget=320, learning_rate=0.03, max_new_tokens=4)
    record = bbt_ipt.baseline(tiny.prompts(), method="grpo", reward=brief, model=talker, **options).record
    assert record["test_score"] > record["start_score"]


def test_grpo_reports_nothing_to_the_hub(talker, monkeypatch):
    from huggingface_hub import constants
    from huggingface_hub.utils import _telemetry

    reports = SimpleQueue()
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "is_offline_mode", lambda: False)
    monkeypatch.setattr(_telemetry, "_start_telemetry_thread", lambda: None)
    monkeypatch.setattr(_telemetry, "_TELEMETRY_QUEUE", reports)
    bbt_ipt.baseline(tiny.prompts(), method="grpo", reward="max-words=1", model=talker, **SMALL | {"budget": 2})
    assert reports.empty()
    assert not constants.HF_HUB_DISABLE_TELEMETRY


def test_a_wish_adds_measured_directions(styles):
    record = bbt_ipt.tune(tiny.prompts(), reward="max-words=1", wish="very good", subspace=styles, **SMALL).record
    assert record["subspace"]["measured_dim"] == len(record["z"]) - 3 > 0


def test_the_other_commands_work_with_such_runs(styles, cli):
    Path("checks.py").write_text("def red(completions):\n    return [float(text == 'red') for text in completions]\n")
    Path("suite").mkdir()
    data = tiny.write_jsonl(Path("suite/a.jsonl"), tiny.prompts())
    small = ("--reward", "checks.py:red", "--no-guard", "--subspace", styles, "--budget", 120, "--max-new-tokens", 4)
    cli("sweep", "suite", "--methods", "surrogate,zero-shot", "--seeds", "0", "--out", "runs", *small)
    run = next(path.parent for path in Path("runs").rglob("run.json") if json.loads(path.read_text())["z"])
    share = fmean(row["prediction"] == "red" for row in lines(cli("predict", run, data)))
    assert share > 0.8
    cli("evaluate", run, data, fails="Name its rewards again")
    assert f"{share:.2f}" in cli("evaluate", run, data, "--reward", "checks.py:red").stdout
    assert f"{bbt_ipt.load(run).record['test_score']:.2f}" in cli("compare", "runs").stdout
