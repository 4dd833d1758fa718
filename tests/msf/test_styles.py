"""The subspace of styles, and searches for generated text."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import lines

import bbt_ipt
from bbt_ipt.core.records import Generated
from bbt_ipt.models.frozen import FrozenModel
from bbt_ipt.msf import restyling
from bbt_ipt.msf.styles import NEVER_TOGETHER, STYLES, in_styles
from bbt_ipt.store.folders import SHIPPED
from bbt_ipt.store.subspaces import shipped_for, shipped_styles

BY_NAME = {style.name: style for style in STYLES}
BLUE = [{"prompt": row["prompt"], "completion": "blue"} for row in tiny.prompts()]


@pytest.fixture
def fluent(monkeypatch):
    """A random model writes no sentences to restyle."""

    def answers(self, requests, work):
        text = "The film is good, and you were red. The meal was a trip."
        said = Generated(text, tokens=self._model.encoder.plain(text))
        return [restyling.answered(request, None, said, False) for request in requests[:60]]

    monkeypatch.setattr(restyling.Restyler, "_answer", answers)


def test_styles_add_up_in_their_order():
    mix = [BY_NAME[name] for name in ("json answer", "hope", "title case", "one sentence")]
    assert json.loads(in_styles(mix, "It is red. It is round.", "?")) == {"answer": "It Is Red. Hope This Helps!"}


def test_msf_styles_learns_with_a_users_style_and_never_shows_a_held_out_pair(talker, fluent, cli, monkeypatch):
    shown, draw = [], restyling.Restyler.draw

    def noting(self, first, generator):
        lesson = draw(self, first, generator)
        shown.append({self.styles[part].name for part in lesson.parts})
        return lesson

    monkeypatch.setattr(restyling.Restyler, "draw", noting)
    Path("mine.py").write_text("def signed(answer):\n    return answer + ' yes'\n")
    cli("msf", "styles", "--model", talker, "--style", "mine.py:signed", "--steps", 16, "--out", "styles")
    record = json.loads(Path("styles/subspace.json").read_text())
    assert record["tasks"][-1]["name"] == "signed"
    assert record["history"][-1]["dev_loss"] < record["history"][0]["dev_loss"]
    assert max(map(len, shown)) > 2
    assert not any(pair <= names for pair in NEVER_TOGETHER for names in shown)
    assert "Before" in Path("styles/README.md").read_text()


@pytest.mark.parametrize("optimizer", ["surrogate", "cma", "adam"])
def test_a_search_finds_the_learned_code(optimizer, styles):
    record = bbt_ipt.tune(BLUE, subspace=styles, optimizer=optimizer, measure=False, budget=30).record
    assert record["ladder"]["untuned"] < 10 < record["test_score"] == 100


@pytest.mark.parametrize("name", ["qwen2", "flan", "opt"])
def test_measured_directions_alone_lower_the_loss_with_no_backprop(name, model_folder, monkeypatch, caplog):
    monkeypatch.setattr("torch.Tensor.backward", None)
    options = dict(model=model_folder(name), kind="generation")
    untuned = bbt_ipt.baseline(BLUE, method="zero-shot", **options).record
    record = bbt_ipt.tune(BLUE, budget=30, **options).record
    assert min(check["dev_loss"] for check in record["history"]) < 0.8 * untuned["history"][0]["dev_loss"]
    assert record["subspace"]["measured_dim"] == len(record["z"]) <= 100
    assert (record["cost"]["backward_examples"], record["ladder"]["start"]) == (0, record["start_score"])
    assert "bbt-ipt msf styles --model" in caplog.text


def test_predict_takes_conversations_and_marks_a_cut_answer(talker, cli, monkeypatch):
    read, generate = [], FrozenModel.generate
    bbt_ipt.baseline(BLUE, method="zero-shot", model=talker, system="be brief", max_new_tokens=2, out="run")
    monkeypatch.setattr(FrozenModel, "generate", lambda *given: read.extend(given[2].examples) or generate(*given))
    turns = [{"role": role, "content": said} for role, said in (("user", "a"), ("assistant", "no"), ("user", "good"))]
    (answer,) = lines(cli("predict", "run", tiny.write_jsonl(Path("a.jsonl"), [{"messages": turns}])))
    assert (read[0].earlier, answer["cut"]) == ((("system", "be brief"), ("user", "a"), ("assistant", "no")), True)


def test_short_references_do_not_shorten_later_answers(talker, monkeypatch):
    monkeypatch.setattr("bbt_ipt.tasks.task.DEFAULT_NEW_TOKENS", 40)
    record = bbt_ipt.tune(BLUE, model=talker, budget=2, test_rows=1).record
    assert record["framing"]["max_new_tokens"] == 40


def test_answers_that_the_model_can_not_spell_are_refused(talker, monkeypatch):
    from bbt_ipt.models.encoding import TextEncoder

    spell = TextEncoder.spell
    monkeypatch.setattr(
        TextEncoder, "spell", lambda self, texts: spell(self, texts)._replace(writable=[False] * len(texts))
    )
    with pytest.raises(bbt_ipt.BbtIptError, match=r"""can't write .* model="HuggingFaceTB"""):
        bbt_ipt.tune(Path(__file__).parents[1] / "tasks/samples/unspellable_answers.jsonl", model=talker)


def test_the_evaluation_page_sets_answers_side_by_side_as_text(styles):
    tuned = bbt_ipt.tune(BLUE, subspace=styles, measure=False, budget=30)
    evaluation = tuned.evaluate([{"prompt": "<script>good</script>", "completion": "<b>red"}])
    page = evaluation.html()
    assert ("<script>good" in page, "&lt;script&gt;good" in page, ">blue<" in page) == (False, True, True)
    assert np.isfinite(tuned.record["content_kept"])


@pytest.mark.parametrize("size", ["135M", "360M"])
def test_the_shipped_styles_are_small_and_picked_without_a_flag(size):
    subspace = shipped_styles(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    assert sum(path.stat().st_size for path in (SHIPPED / subspace.name).iterdir()) < 5e6
    assert shipped_for(subspace.model, "lora").checksum == subspace.checksum
    assert {task.name for task in subspace.tasks} <= set(BY_NAME)
