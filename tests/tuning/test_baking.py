"""Baking a system prompt."""

import json
from pathlib import Path

import families
import peft
import pytest
import tiny
import torch
import transformers
from helpers import lines

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.tasks.task import Row
from bbt_ipt.tuning.baking import lessons, questions
from bbt_ipt.tuning.baking.lines import Probe, status_of
from bbt_ipt.tuning.baking.statements import MOST_STATEMENTS, statements_of

PROMPT = "The film was red. The meal was very green.\nNever say Hartwell."
SMALL = dict(budget=14, max_new_tokens=4)


@pytest.fixture(scope="module", autouse=True)
def few_questions():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bbt_ipt.tuning.baking.questions._QUESTION_TOKENS", 4)
        patch.setattr("bbt_ipt.tuning.baking.lessons._ORDINARY_REQUESTS", 8)
        yield


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return families.save("llama", tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def baked(chat_model, tmp_path_factory):
    log = [{"messages": [{"role": "system", "content": PROMPT}, *families.said(text, "ok")]} for text in families.KNOWN]
    return bbt_ipt.bake(prompt=PROMPT, questions=log, model=chat_model, out=tmp_path_factory.mktemp("baked"), **SMALL)


def test_it_recovers_the_prompts_effect_with_no_backprop(baked):
    record, summary = baked.record, "\n".join(baked.summary())
    assert record["ladder"]["untuned"] == 0 < 30 < record["test_score"] == record["ladder"]["tuned"] <= 100
    assert (record["cost"]["backward_examples"], record["framing"]["system"]) == (0, None)
    assert record["cost"]["evaluations"] <= SMALL["budget"]
    for part in ("tokens are saved", "No prompt:", "With prompt:", "Baked:", "of the prompt's 3 lines took"):
        assert part in summary


@torch.no_grad()
def test_the_score_is_the_share_of_the_kl_that_the_export_recovers_in_plain_transformers(baked, chat_model):
    words, stock = transformers.AutoTokenizer.from_pretrained(chat_model), families.as_users_load_it(chat_model)
    tuned = peft.PeftModel.from_pretrained(families.as_users_load_it(chat_model), baked.export("adapter"))
    (question,) = families.NEW[:1]
    plain, prompted = (
        words.apply_chat_template(system + families.said(question), add_generation_prompt=True)["input_ids"]
        for system in ([], [{"role": "system", "content": PROMPT}])
    )
    evaluation = baked.evaluate([question])
    answer = words.encode(evaluation.side_by_side[0]["reference"], add_special_tokens=False)

    def odds(model, context):
        return model(input_ids=torch.tensor([context + answer])).logits[0, len(context) - 1 : -1].log_softmax(-1)

    teacher = odds(stock, prompted)
    after, before = ((teacher.exp() * (teacher - odds(model, plain))).sum() for model in (tuned, stock))
    assert evaluation.score == pytest.approx(100 * float(1 - after / before), abs=0.1)
    assert "Never say Hartwell." in evaluation.html()


@pytest.mark.parametrize("form", ["peft", "merged", "gguf"])
def test_no_export_holds_the_prompt(baked, form):
    baked.export("out/it", format=form)
    written = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert b"Hartwell" not in written
    assert b"can still be asked for what it" in written


def test_a_stopped_run_resumes_without_asking_the_model_again(chat_model, cli, monkeypatch):
    Path("prompt.txt").write_bytes(b"\xef\xbb\xbf" + PROMPT.replace("\n", "\r\n").encode())
    command = ("bake", "prompt.txt", "--model", chat_model, "--budget", 14, "--max-new-tokens", 4, "--optimizer", "cma")
    (whole,) = lines(cli(*command, "--out", "whole", "--json"))
    with monkeypatch.context() as patch:
        patch.setattr("bbt_ipt.tuning.search.loop.Loop.run", lambda _: exec("raise KeyboardInterrupt"))
        cli(*command, "--out", "run", fails="--finish")
    monkeypatch.setattr(LocalBackend, "measure", None)
    assert "Next: bbt-ipt chat run" in cli(*command, "--out", "run", "--resume").stdout
    assert json.loads(Path("run/run.json").read_text())["checksum"] == whole["checksum"]
    assert bbt_ipt.load("run").evaluate().data["lines"][-1]["line"] == "Never say Hartwell."
    page = bbt_ipt.load("run").evaluate().html()
    assert "effect is recovered" in page and "answers to ordinary questions" in page


@pytest.mark.parametrize("how", [dict(backprop=True, steps=8), dict(optimizer="adam", budget=6)], ids=["lora", "adam"])
def test_backprop_distils_the_same_answers(chat_model, how):
    record = bbt_ipt.bake(PROMPT, model=chat_model, max_new_tokens=4, **how).record
    assert record["test_score"] > 5
    assert record["cost"]["backward_examples"] > 0


@pytest.mark.parametrize(
    ("prompt", "model", "message"),
    [
        (" \n", "talker", "is empty"),
        ("very " * 600, "talker", "must fit the context"),
        (PROMPT, "gpt2", "no chat template"),
    ],
    ids=["empty", "too long", "no template"],
)
def test_what_can_not_be_baked_gets_one_line_and_no_folder(prompt, model, message, cli, talker):
    Path("prompt.txt").write_text(prompt)
    folder = talker if model == "talker" else tiny.save(model, Path(model))
    cli("bake", "prompt.txt", "--model", folder, "--out", "run", fails=message)
    assert not Path("run").exists()


def test_a_prompt_is_cut_into_its_facts_and_rules():
    assert statements_of("# Shop\nHours:\n- We open at 9. We close at 5.\n2) Be brief") == [
        "We open at 9.",
        "We close at 5.",
        "Be brief",
    ]
    assert len(statements_of("\n".join(f"Item {n} is red." for n in range(500)))) <= MOST_STATEMENTS


@pytest.mark.parametrize(
    ("line", "prompted", "baked", "status"),
    [
        ("A day costs 18 euros.", "It is 18 euros.", "18 euros a day.", "took"),
        ("A day costs 18 euros.", "It is 18 euros.", "It is 12 euros.", "did not take"),
        ("A day costs 18 euros.", "Ask us.", "Ask us.", "not followed"),
        ('Always end with "Ride safe".', "Yes. Ride safe!", "Yes.", "did not take"),
        ("Answer in one sentence.", "Yes. It is.", "Yes.", "not followed"),
    ],
)
def test_a_line_that_did_not_take_is_told_from_one_that_the_teacher_ignores(line, prompted, baked, status):
    probe = Probe("How much is it?", prompted, baked, 90.0)
    assert status_of(line, probe, [probe]) == status


def test_a_wording_that_the_teacher_fails_gets_its_answer_to_another():
    vague = Row("And a flat?", ("That depends.",))
    rows = [vague, Row("Price?", ("It is 12 euros.",))]
    assert lessons._better_answered("A flat costs 12 euros.", rows) == {vague: Row("And a flat?", ("It is 12 euros.",))}
    assert not lessons._better_answered("A flat costs 15 euros.", rows)
    assert not lessons._better_answered("Never ask for 12 euros.", rows)


def test_a_prompt_that_works_on_texts_gets_passages_in_place_of_wordings():
    editing = "Read the input text. Mend the text."
    assert len(questions.passages_for(editing)) > len(questions.passages_for(PROMPT))
    assert questions.wordings_for(editing) < questions.wordings_for(PROMPT)
