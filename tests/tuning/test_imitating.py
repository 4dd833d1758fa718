"""Rewards that no learned code meets."""

import json
import re
import string
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import tiny
import torch
from helpers import inputs_for, prompted
from hypothesis import given
from hypothesis import strategies as st

import bbt_ipt
from bbt_ipt.backends.local import LocalBackend
from bbt_ipt.core.adaptation import Prompts
from bbt_ipt.core.measuring import FromContrast, FromErrors
from bbt_ipt.core.records import Decoding, Example, Generated
from bbt_ipt.measures.content import first_sentence
from bbt_ipt.models.measuring.directions import measure
from bbt_ipt.models.measuring.from_errors import kept_tokens, telling_tokens
from bbt_ipt.subspaces.lora import LoraSubspace
from bbt_ipt.tuning.rewards.drafts import drafts, named_words
from bbt_ipt.tuning.rewards.rewriting import Rewrite, best_rewrite
from bbt_ipt.tuning.search.race import Race


@pytest.mark.parametrize(
    ("rewards", "wish", "draft"),
    [
        ([], 'Begin with "Imagine".', "Imagine the sea is wide."),
        ([], "Sign with '-- The Acme Team'.", "The sea is wide.\n\n-- The Acme Team"),
        ([], "End with the phrase Anything else? Add nothing.", "The sea is wide. Anything else?"),
        ([], "Close with this: bye for now", "The sea is wide. bye for now"),
        ([], "Put it between <reply> and </reply>.", "<reply>The sea is wide.</reply>"),
        ([], 'Reply as JSON with the key "text".', '{"text": "The sea is wide."}'),
        ([r"regex=(?i)^Note: .+\[done\]$"], None, "Note: The sea is wide. [done]"),
        (["require=Acme,sorry"], None, "Acme the sea is wide."),
    ],
)
def test_drafts_come_from_the_wish_and_the_built_in_rewards(rewards, wish, draft):
    assert draft in [rewrite("The sea is wide.") for rewrite in drafts(rewards, wish)]


@pytest.mark.parametrize(("wish", "first"), [('Say "Bye!"', "Bye! Yes."), ('Finish with "Bye!"', "Yes. Bye!")])
def test_a_phrase_is_first_tried_where_the_wish_wants_it(wish, first):
    assert next(drafts([], wish))("Yes.") == first


def test_a_lone_word_is_not_stuck_on():
    assert not list(drafts(["require=because"], None))
    assert named_words(["require=because,in all", "ban=very"], 'Say "sorry".') == ["because", "sorry", "very"]


FIELDS = st.recursive(
    st.sampled_from(
        [{"type": kind} for kind in ("string", "integer", "boolean", ["null", "string"])] + [{"enum": [3]}]
    ),
    lambda inner: st.one_of(
        inner.map(lambda items: {"type": "array", "items": items, "minItems": 1}),
        st.dictionaries(st.sampled_from("abc"), inner).map(lambda own: {"properties": own, "required": list(own)}),
    ),
    max_leaves=4,
)


@given(FIELDS, st.text(min_size=1))
def test_a_schemas_draft_fits_it_and_holds_the_answer_once(field, answer):
    schema = {"type": "object", "properties": {"text": {"type": "string"}, "more": field}}
    Path("schema.json").write_text(json.dumps(schema))
    drafted = json.loads(next(drafts(["schema=schema.json"], None))(answer))
    jsonschema.validate(drafted, schema)
    assert drafted["text"] == answer != drafted["more"]


def test_only_tokens_with_evidence_tell_the_better_answers():
    better, worse = [(1, 2, 10 + n) for n in range(12)], [(1, 3, 30 + n) for n in range(12)]
    assert telling_tokens(better, worse) == {2: 1, 3: -1}
    assert telling_tokens(better[:4], worse[:4]) == {}


@torch.no_grad()
def test_a_contrast_raises_its_word_and_lowers_the_other():
    model = prompted("llama-chat")
    inputs, untuned = inputs_for(model, "reference"), Prompts.none(model.info.hidden_size)
    sides = [Example(f"the trip {n}", (word,)) for word in ("red", "blue") for n in range(8)]
    directions = measure(model, untuned, replace(inputs, examples=tuple(sides[:8])), FromContrast(tuple(sides[8:])))
    tuned = LoraSubspace.measured(model.info, directions, 1).decode(np.array([[0.0], [0.05]]))
    before, after = model.log_probs(tuned, replace(inputs, examples=(sides[0], sides[8])))[..., 0]
    assert after[0] > before[0] and after[1] < before[1]


def test_a_reward_that_no_code_meets_is_met_by_a_draft(styles):
    def begins(completions):
        return [float(bool(re.match("Options", text))) for text in completions]

    options = dict(subspace=styles, reward=begins, guard=False, budget=400, max_new_tokens=3, system="be brief")
    tuned = bbt_ipt.tune(tiny.prompts(), wish='Begin with "Options".', **options)
    assert tuned.record["test_score"] > 0.5
    assert tuned.record["cost"]["backward_examples"] == 0
    assert tuned.record["cost"]["answers"] <= 400
    assert bbt_ipt.tune(tiny.prompts(), measure=False, **options).record["test_score"] == 0


def test_a_further_draft_that_helps_one_row_is_not_joined():
    def worth(_, texts):
        return np.array([text.islower() + 0.5 * (text == '"a"') for text in texts])

    rewrite, _, after = best_rewrite([str.lower, '"{}"'.format], list(map(Generated.of_text, "ABC")), worth)
    assert (rewrite.steps, after.tolist()) == ((str.lower,), [1, 1, 1])


def test_drafts_that_tie_on_a_few_answers_are_told_apart_on_all():
    def worth(_, texts):
        return np.array([float("," not in text) for text in texts])

    def without_commas(text):
        return text.replace(",", "")

    answers = [*["It is so. One, two."] * 3, *["One, two."] * 5]
    choice = best_rewrite([first_sentence, without_commas], list(map(Generated.of_text, answers)), worth)
    assert choice.rewrite.steps == (without_commas,)


@pytest.mark.parametrize(
    ("draft", "rewritten"),
    [
        (str.upper, ("IT IS WIDE. IT IS", True)),
        ("Note: {}".format, ("Note: It is wide. It is", True)),
        ("{} Bye.".format, ("It is wide. Bye.", False)),
        (first_sentence, ("It is wide.", False)),
    ],
)
def test_a_cut_answer_is_shortened_only_for_a_draft_that_needs_its_end(draft, rewritten):
    answer = Generated.of_text("It is wide. It is")._replace(cut=True)
    assert Rewrite((draft,)).of(answer) == rewritten


def test_a_token_is_kept_unless_it_is_new_or_follows_a_change():
    assert kept_tokens((1, 2, 9, 3, 4, 8), (1, 2, 3, 4)) == [True, True, False, False, True, False]
    assert kept_tokens((2, 3), (1, 2, 3)) == [False, True]


def test_answers_that_no_draft_changed_give_no_direction():
    model = prompted("llama-chat")
    inputs, untuned = inputs_for(model, "reference"), Prompts.none(model.info.hidden_size)
    asked = tuple(Example(f"the trip {n}", (), begun=word) for n, word in enumerate(string.ascii_letters))
    (answers,) = LocalBackend(model).generate(untuned, replace(inputs, examples=asked), Decoding(1))
    pairs = [pair for pair in zip(asked, answers, strict=True) if re.fullmatch("[!-~]", pair[1].text)]
    own = tuple(replace(example, answers=(answer.text,), is_unfinished=True) for example, answer in pairs)

    def size(wanted):
        directions = measure(model, untuned, replace(inputs, examples=own), wanted)
        return sum(np.abs(array.astype(float)).sum() for name, array in directions.items() if name.startswith("up/"))

    assert size(FromErrors(own)) < 0.05 * size(FromErrors())


def test_styles_are_not_raced_once_the_models_own_answers_are_mended(styles, monkeypatch):
    def begins(completions):
        return [float(text.startswith("Options")) for text in completions]

    monkeypatch.setattr(Race, "run", lambda *_: pytest.fail("A style would change more than the rule asks for."))
    options = dict(subspace=styles, reward=begins, guard=False, budget=400, max_new_tokens=3, system="be brief")
    assert bbt_ipt.tune(tiny.prompts(), wish='Begin with "Options".', **options).record["test_score"] > 0.8
