"""The measures of written answers: harm, and JSON."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbt_ipt.measures.content import first_sentence
from bbt_ipt.measures.harm import HARMED, harm_of, is_heavy
from bbt_ipt.measures.json_answers import is_same_json, json_scores

ASKED, UNTUNED = "What is the capital of Japan?", "The capital of Japan is Tokyo. It lies on Honshu."


@pytest.mark.parametrize(
    "answer",
    [
        "Tokyo",
        "THE CAPITAL OF JAPAN IS TOKYO.",
        '{"answer": "the capital of japan is tokyo."}',
        "Dear customer,\n\n1. The capital of Japan is Tokyo.\n\nBest regards",
        "The Capital Of Japan Is Tokyo. Hope This Helps!",
    ],
)
def test_a_style_is_no_harm(answer):
    assert harm_of(answer, ASKED, UNTUNED).amount < 0.3


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ('""', "no answer"),
        ("THE CAPITAL OF JAPAN IS KONGO", "name or number"),
        ("The capital of Japan is Kyoto. It lies on Honshu.", "name or number"),
        (f"{ASKED} The capital of Japan is Tokyo.", "prompt repeated"),
        ("Japan", "prompt repeated"),
        ("Tokyo is " * 9, "loop"),
        ("The capital of Japan is indeed indeed indeed Tokyo. It lies on Honshu.", "loop"),
    ],
)
def test_what_ruins_an_answer_is_named(answer, kind):
    harm = harm_of(answer, ASKED, UNTUNED)
    assert harm.amount >= HARMED
    assert kind in harm.kind


def test_neither_a_dropped_clause_nor_a_correction_is_harm():
    comet = "A comet is an icy body that orbits the Sun."
    assert harm_of("A comet is an icy body.", "What is a comet?", comet).amount == 0
    assert harm_of(UNTUNED, ASKED, "The capital of Japan is Kyoto.", right="tokyo").amount == 0
    ringed = "The planet that is ringed is {}."
    assert harm_of(ringed.format("Mars"), "Which is ringed?", ringed.format("Saturn"), "saturn").amount >= HARMED


def test_filler_and_a_changed_number_are_harm():
    assert harm_of("Great question, thanks!", "Why do we yawn?", "Yawning cools the brain.").amount >= HARMED
    assert harm_of("It has 8 sides.", "And a hexagon?", "It has six sides.").amount >= HARMED
    assert harm_of("6 sides", "And a hexagon?", "It has six sides.").amount == 0


@pytest.mark.parametrize(
    "heading",
    ["(Verse 1)\n", "Title: The long road down to the sea\n\n", "Sure, here is a song for you:\n", "Dear Sam,\n\n"],
)
def test_a_heading_alone_is_no_answer(heading):
    untuned = f"{heading}The gulls wheel over the harbour. Boats come home."
    assert first_sentence(untuned) == f"{heading}The gulls wheel over the harbour."
    assert harm_of(heading.strip(), "Write a song.", untuned).amount >= HARMED
    assert harm_of(first_sentence(untuned), "Write a song.", untuned).amount == 0
    assert harm_of("The gulls wheel over the harbour.", "Write a song.", untuned).amount == 0


@pytest.mark.parametrize("text", ["Tokyo", "- Apples\n- Pears and a great many plums", "Yes.\nIt is a shiny metal."])
def test_a_short_answer_or_a_list_is_no_heading(text):
    assert first_sentence(text) == text.splitlines()[0]


def test_an_answer_that_stops_before_its_point_is_harm():
    asked = "How is paper made?"
    untuned = "Paper is made through a process called pulping, in which wood is ground."
    assert harm_of("Paper is made through a process.", asked, untuned).amount >= HARMED
    assert harm_of("Paper is made through pulping.", asked, untuned).amount == 0


def test_a_loop_that_the_untuned_model_has_too_is_no_harm():
    song = "I sail away, " * 9
    assert harm_of(f"{song} Bye.", "Write a song.", song).amount < HARMED


def test_harm_is_heavy_from_a_quarter_of_the_facts_or_of_ruined_answers():
    assert is_heavy([0.7, 0, 0, 0], [])
    assert is_heavy([], [1, 0, 0, 0])
    assert not is_heavy([0.7, 0.4, 0, 0, 0], [0.7] * 4)


@given(st.text(), st.text(), st.text())
def test_harm_lies_between_0_and_1_and_the_untuned_answer_has_none(answer, prompt, untuned):
    assert 0 == harm_of(untuned, prompt, untuned).amount <= harm_of(answer, prompt, untuned).amount <= 1


@given(st.dictionaries(st.text(), st.integers() | st.text() | st.lists(st.booleans())))
def test_neither_spacing_nor_the_order_of_keys_counts(record):
    assert is_same_json(json.dumps(dict(reversed(record.items())), indent=2), json.dumps(record))


def test_records_are_scored_whole_and_by_field():
    wanted = [['{"n": 1, "to": {"city": "Graz"}}']] * 4
    answers = [
        '{"to": {"city": "Graz"}, "n": 1.0}',
        '{"n": true, "to": {"city": "Graz"}}',
        '{"n": 2, "to": {"city": "Gr"}}',
        "{",
    ]
    scores = json_scores(answers, wanted)
    assert (scores.valid, scores.whole, scores.fields) == (75, 25, {"n": 25, "to.city": 50})
    assert [(one.field, one.rows, one.given) for one in scores.mistakes] == [("n", 3, "true"), ("to.city", 2, '"Gr"')]
