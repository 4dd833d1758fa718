"""What used to be misread without a word, or refused though it is ordinary. The samples are model-written."""

import csv
import shutil
import uuid
from pathlib import Path

import pytest
import tiny
from helpers import lines

import bbt_ipt
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.measures.metrics import measure
from bbt_ipt.tasks import tables
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.names import ReadOptions
from bbt_ipt.tasks.objects import Labelled

SAMPLES = Path(__file__).parent / "samples"
TEXTS = [f"the film {n}" for n in range(12)]
NAMES = [f"{a}_{b}" for a in tiny.WORDS[:3] for b in tiny.WORDS[6:10]]


def warnings(caplog):
    return " ".join(record.message for record in caplog.records if record.levelname == "WARNING")


def test_both_texts_of_a_question_and_a_sentence_are_read(caplog):
    assert load_task(SAMPLES / "qnli_style.tsv").text_columns == ("question", "sentence")
    assert not warnings(caplog)


@pytest.mark.parametrize("cell", ["what it is about", "这是一个很长的标题"])
def test_running_text_that_is_left_out_draws_a_warning(cell, caplog):
    rows = [row | {"title": cell, "when": "2024-01-05 10:00 UTC"} for row in tiny.reviews(12)]
    load_task(rows, options=ReadOptions("text"))
    assert not warnings(caplog)
    load_task(rows)
    assert "reads 'text' and not 'title'." in warnings(caplog)


def test_a_data_row_is_never_taken_for_the_header(run, cli):
    assert len(lines(cli("predict", run, SAMPLES / "one_column_semicolon.csv"))) == 4


def test_lines_above_the_header_draw_a_warning(caplog):
    Path("a.csv").write_text("An export\n" + tiny.write_csv(Path("a.csv"), tiny.reviews(12)).read_text())
    load_task("a.csv")
    assert "taken to be line 2" in warnings(caplog)


@pytest.mark.parametrize(
    "labels",
    [
        [[1, 0, 0], [0, 1, 1]] * 6,
        ["[1, 0, 0]", "[0 1 1]"] * 6,
        [(True, False), (False, True)] * 6,
        [["red", "blue"], ["blue"], ["green", "red"]] * 4,
        [[3, 7], [7, 9], [3]] * 4,
    ],
)
@pytest.mark.parametrize("kind", [None, "classification"])
def test_rows_with_several_labels_are_refused(labels, kind):
    with pytest.raises(BbtIptError, match="several labels are not supported"):
        load_task(Labelled(TEXTS, labels), options=ReadOptions(kind=kind))


def test_lists_of_accepted_answers_are_not_tags():
    task = load_task(Labelled(TEXTS, [["yes", "yeah"], ["no", "nope"]] * 6))
    assert (task.kind, len(task.pool[0].outputs)) == ("generation", 2)


@pytest.mark.parametrize(
    "choices",
    [
        lambda a, b: {"text": [a, b], "label": ["A", "B"]},
        lambda a, b: {"A": a, "B": b},
        lambda a, b: [{"label": "A", "text": a}, {"label": "B", "text": b}],
    ],
)
def test_lettered_choices_reach_the_model_as_texts(choices):
    task = load_task([{"question": t, "choices": choices(f"red {t}", "blue"), "answerKey": "A"} for t in TEXTS])
    row = task.pool[0]
    assert (task.kind, row.options, row.outputs) == ("choice", (f"red {row.text}", "blue"), (f"red {row.text}",))


@pytest.mark.parametrize("labels", [NAMES, [NAMES[0]] * 3 + NAMES[1:10]])
def test_rare_labels_are_labels_if_the_test_rows_repeat_them_and_else_a_question(labels):
    assert load_task(Labelled(TEXTS, labels), Labelled(["a", "b"], labels[-2:])).kind == "classification"
    with pytest.raises(BbtIptError, match='kind="classification" or kind="generation"'):
        load_task(Labelled(TEXTS, labels))


def test_short_outputs_are_generated_with_a_warning(caplog):
    assert load_task({"input": TEXTS, "output": tiny.WORDS[:12]}).kind == "generation"
    assert 'kind="classification"' in warnings(caplog)


def test_only_labels_are_merged():
    task = load_task(Labelled(TEXTS, ["10²", "102"] * 6), options=ReadOptions(kind="generation"))
    assert {row.outputs[0] for row in task.pool} == {"10²", "102"}
    assert measure("exact_match", ["102"], [["10²"]]) == 0
    rows = [{"text": text, "options": ["x²", "x2", text], "label": "x2"} for text in TEXTS]
    assert load_task(rows).pool[0].options[:2] == ("x²", "x2")


def test_the_cap_on_new_tokens_comes_from_tokens(model):
    answers = [str(uuid.UUID(int=n * 7**40)) for n in range(1, 13)]
    record = bbt_ipt.baseline(TEXTS, answers, method="zero-shot", model=model, kind="generation", shots=1).record
    assert record["framing"]["max_new_tokens"] > 36  # this tokenizer spells them byte by byte


def test_a_file_without_a_header(model, cli):
    path, command = SAMPLES / "cola_style_no_header.tsv", ["baseline", "--method", "zero-shot", "--model", model]
    cli(*command, path, fails="--no-header")
    cli(*command, path, "--no-header", fails="Give its number with --text-column")
    cli(*command, path, "--no-header", "--text-column", 4, "--label-column", 2, "--out", "run")
    count = len(path.read_text().splitlines())
    assert len(lines(cli("predict", "run", path, "--no-header"))) == count
    assert lines(cli("evaluate", "run", path, "--no-header", "--json"))[0]["rows"] == count
    Path("two.csv").write_text("text,up\nlabel,down\n")
    assert [row["input"] for row in lines(cli("inspect", "two.csv", "--rows", "--no-header"))] == ["text", "label"]


def test_a_test_file_without_labels_gives_way_to_dev(caplog):
    assert [row.text for row in load_task(SAMPLES / "glue_folder").test][:1] == ["a fine ladder"]
    assert "dev.tsv is the test set" in warnings(caplog)


@pytest.mark.parametrize("method", ["readout", "embedding-probe"])
@pytest.mark.parametrize("declared", [True, False])
def test_a_label_without_training_rows(method, declared, model, model_folder, caplog):
    shutil.copytree(
        SAMPLES / "label_without_shots", "mood", ignore=None if declared else shutil.ignore_patterns("*.toml")
    )
    options = {"model": model} if method == "readout" else {"probe_model": model_folder("bert")}
    assert sorted(bbt_ipt.baseline("mood", method=method, **options).labels) == ["bad", "fine", "good"]
    assert "no training row for 'fine'" in warnings(caplog)


def test_a_blank_text_is_left_out_with_a_notice(caplog):
    task = load_task([*tiny.reviews(12), {"text": " ", "label": "good"}])
    assert (len(task.pool + task.test), "row 13, left out" in warnings(caplog)) == (12, True)


def test_a_huge_cell_is_read():
    rows, limit = [row | {"log": "x"} for row in tiny.reviews(12)], csv.field_size_limit()
    rows[3]["log"] = "x" * 140_000
    assert len(load_task(tiny.write_csv(Path("a.csv"), rows)).test) == 2
    rows[3]["text"] = "start " + "x" * 140_000 + " end"
    task = load_task(tiny.write_csv(Path("a.csv"), rows))
    longest = max((row.text for row in task.pool + task.test), key=len)
    assert (longest[:5], longest[-3:], len(longest) <= 100_001) == ("start", "end", True)
    assert csv.field_size_limit() == limit


def test_a_nul_is_placed_and_a_folders_file_has_the_size_limit():
    Path("a.csv").write_text("text,label\na,b\nc\0,d\n")
    with pytest.raises(BbtIptError, match="line 3 holds a NUL"):
        load_task("a.csv")
    Path("task").mkdir()
    with Path("task/train.csv").open("wb") as file:
        file.truncate(tables.MOST_BYTES + 1)
    with pytest.raises(BbtIptError, match="over the limit of 1,000 MB"):
        load_task("task")


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["card_arrival", "CardLost", "TOP_UP", "lostCard"], ["card arrival", "card lost", "top up", "lost card"]),
        (["iPhone", "NASA", "New York_City", "_x"], ["iPhone", "NASA", "New York_City", "_x"]),
        (["top_up", "TopUp", "no_way"], ["top_up", "TopUp", "no way"]),
    ],
)
def test_labels_are_shown_as_words_and_come_back_as_typed(labels, words, model):
    tuned = bbt_ipt.baseline(TEXTS, labels * (12 // len(labels)), method="zero-shot", model=model)
    assert dict(zip(tuned.labels, tuned.record["framing"]["words"], strict=True)) == dict(
        zip(labels, words, strict=True)
    )
    assert tuned.predict(["the film"])[0] in labels


def test_no_keyword_or_flag_is_silently_ignored(task, subspace, run, model, cli, caplog):
    assert bbt_ipt.tune(task, subspace=subspace, method="cma", budget=1).record["method"] == "cma"
    assert not warnings(caplog)
    bbt_ipt.tune(task, subspace=subspace, budget=1, learning_rate=0.1, readout=False, sentence_model="none")
    assert "surrogate has no use for learning_rate=, sentence_model=." in warnings(caplog)
    bbt_ipt.sweep([task], methods=["zero-shot", "cma"], seeds=[0], subspace=subspace, budget=1, steps=3, seed=4)
    assert "This sweep has no use for seed=, steps=." in warnings(caplog)
    cli("inspect", run, "--test", task, fails="bbt-ipt evaluate")
    assert "no use for --shots" in cli("inspect", subspace, "--shots", 3, "--no-plot").stderr
