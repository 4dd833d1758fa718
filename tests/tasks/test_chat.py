"""Chat files and prompts, and files as other tools save them."""

import json
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.limits import MOST_TURNS
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.names import ReadOptions

SAMPLES = Path(__file__).parent / "samples"
PAIRS = [(f"Settings for lamp {n}?", f'{{"Lamp": {n},\n  "on": true}}') for n in range(12)]
SYSTEM = {"role": "system", "content": "Be brief."}
SHAPES = {
    "openai": lambda asked, said: {"messages": [turn("user", asked), turn("assistant", said)]},
    "parts": lambda asked, said: {
        "messages": [turn("user", [{"type": "text", "text": asked}]), turn("assistant", said)]
    },
    "sharegpt": lambda asked, said: {
        "conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]
    },
    "trl": lambda asked, said: {"prompt": [turn("user", asked)], "completion": [turn("assistant", said)]},
    "completion": lambda asked, said: {"prompt": asked, "completion": said},
    "alpaca": lambda asked, said: {"instruction": asked, "input": "", "output": said},
}


def turn(role, content):
    return {"role": role, "content": content}


def rows_of(source, **options):
    task = load_task(source, options=ReadOptions(**options))
    return task.pool + task.test


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_rows_as_typed(shape):
    rows = rows_of(tiny.write_jsonl(Path("a.jsonl"), [SHAPES[shape](*pair) for pair in PAIRS]))
    assert {(row.text, *row.outputs) for row in rows} == set(PAIRS)


def test_earlier_turns_and_the_system_prompt_are_kept():
    before = [SYSTEM, turn("user", "Hi"), turn("assistant", "Hello")]
    rows = rows_of([{"messages": before + SHAPES["openai"](*pair)["messages"]} for pair in PAIRS])
    assert {row.earlier for row in rows} == {(("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"))}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], "line 13 has a tool call"),
        ([turn("user", [{"type": "image_url", "image_url": {}}])], "line 13 holds 'image_url' content"),
        ([turn("narrator", "Meanwhile")], "role 'narrator'"),
        ([turn("user", "a"), turn("assistant", "b")] * MOST_TURNS, "over the limit of 200"),
    ],
)
def test_what_can_not_be_learned_gets_one_line(extra, message):
    rows = [SHAPES["openai"](*pair) for pair in PAIRS]
    with pytest.raises(BbtIptError, match=message):
        load_task(tiny.write_jsonl(Path("a.jsonl"), [*rows, {"messages": extra + rows[0]["messages"]}]))


def test_an_object_as_the_answer_is_its_json():
    rows = rows_of([{"prompt": asked, "completion": {"é": n}} for n, (asked, _) in enumerate(PAIRS)])
    assert {json.loads(row.outputs[0])["é"] for row in rows} == set(range(12))


@given(st.text('aB {}"\\:\n', min_size=1).map(str.strip).filter(bool))
def test_an_answer_comes_through_as_typed(said):
    rows = rows_of([SHAPES["openai"](asked, f"{n}{said}") for n, (asked, _) in enumerate(PAIRS)], kind="generation")
    assert {row.outputs[0].lstrip("0123456789") for row in rows} == {said}


@pytest.mark.parametrize("name", ["label_prefix.txt", "label_scores.jsonl", "rejected_labels.jsonl"])
def test_other_tools_files_give_the_true_labels(name):
    clues = {"charged": "billing", "arrived": "delivery", "stopped": "repair"}
    rows = rows_of(SAMPLES / name)
    assert [row.outputs[0] for row in rows] == [next(clues[w] for w in clues if w in row.text) for row in rows]
    assert len(rows) == (24 if "rejected" in name else 36)


@pytest.mark.parametrize("name", ["joined_labels.csv", "labels_listed_in_a_cell.csv"])
def test_combinations_of_labels_do_not_become_classes(name):
    with pytest.raises(BbtIptError, match="several labels"):
        load_task(SAMPLES / name)


def test_an_instruction_is_read_with_its_input_or_without():
    texts = {row.text for row in rows_of(SAMPLES / "instruction_and_input.json")}
    assert {"Write this word in capitals.\n\nkettle", "Where do people keep a kettle?"} <= texts


def test_a_rare_slip_does_not_win(caplog):
    rows = [*tiny.reviews(20), *[{"text": "same", "label": "good"}] * 99, {"text": "same", "label": "bad"}]
    assert {row.outputs for row in rows_of(rows) if row.text == "same"} == {("good",)}
    assert "1 " in caplog.text


def test_prompts_need_no_answers():
    Path("a.txt").write_text("".join(f"{asked}\n" for asked, _ in PAIRS))
    assert {row.text for row in rows_of("a.txt", for_reward=True)} == {asked for asked, _ in PAIRS}


def test_the_fences_around_a_copied_table_are_no_prompts():
    Path("a.csv").write_text("```csv\nprompt,city\n" + "".join(f"Why {n}?,Graz\n" for n in range(5)) + "```\n")
    task = load_task("a.csv", options=ReadOptions(for_reward=True), holds_out=False)
    assert [row.text for row in task.pool] == [f"Why {n}?" for n in range(5)]
