"""What is said of a run that writes text: by its summary, by `evaluate`, by `compare` and by its card."""

import json
from pathlib import Path

import families
import pytest
import tiny

import bbt_ipt

RECORD = '{"a": "yes"}'
ROWS = [{"prompt": f"{text}<b>", "completion": RECORD} for text in families.REQUESTS]


@pytest.fixture(scope="module")
def of_json(tmp_path_factory):
    model = families.save("llama", tmp_path_factory.mktemp("model"))
    return bbt_ipt.tune(ROWS, model=model, budget=1, max_new_tokens=16, out=tmp_path_factory.mktemp("run"))


def test_json_is_scored_as_json(of_json):
    assert of_json.record["metric"] == "json_match"
    assert "are valid JSON" in " ".join(of_json.summary())
    given = of_json.predict([ROWS[0]["prompt"]])[0]
    rows = [ROWS[0] | {"completion": text} for text in (json.dumps(json.loads(given), indent=1), '{"a": "no"}')]
    evaluation = of_json.evaluate(rows)
    assert (evaluation.score, evaluation.data["wrong"], evaluation.data["json"]["fields"]) == (50, 1, {"a": 50})


def test_a_start_that_is_kept_is_still_a_gain_over_the_untuned_model(of_json):
    comparison, ladder = bbt_ipt.compare(of_json.folder), of_json.record["ladder"]
    gain = f"{ladder['tuned'] - ladder['untuned']:+.1f}"
    card = (of_json.export("adapter") / "README.md").read_text()
    assert of_json.record["kept_start"] and ladder["tuned"] > 50
    for text in (" ".join(comparison.notes), " ".join(of_json.summary()), card, comparison.html()):
        assert f"{gain} on the untuned model" in text
        assert "gained nothing" not in text
    assert "&lt;b&gt;</td>" in comparison.html()


def test_a_paraphrase_is_not_called_wrong(rewarded, talker, cli):
    rows = [row | {"completion": "the very green film was good"} for row in tiny.prompts()]
    tuned = bbt_ipt.baseline(rows, method="zero-shot", model=talker, metric="chrf", kind="generation", out="run")
    texts = [row["prompt"] for row in rows[:3]]
    near = [
        {"prompt": text, "completion": f"{answer} too"}
        for text, answer in zip(texts, tuned.predict(texts), strict=True)
    ]
    said = cli("evaluate", "run", tiny.write_jsonl(Path("near.jsonl"), near)).stdout
    assert "0 are far from the reference" in said and "The exact match is 0%" in said and "wrong" not in said


def test_a_total_under_a_sheet_of_prompts_is_left_out(caplog):
    Path("prompts.csv").write_text("prompt,cost\n" + "".join(f"the film {n},1\n" for n in range(9)) + "Total,9\n")
    assert len(bbt_ipt.inspect("prompts.csv", rows=True, reward="json")["rows"]) == 9
    assert "'Total'" in caplog.text
